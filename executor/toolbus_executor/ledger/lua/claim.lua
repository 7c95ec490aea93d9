-- claim: decide what becomes of a call. It is safe to repeat: the owner's token is recognised.
--   'run'               start the handler; a write gets { 'run', head } to restore its record from
--   { 'rerun', head }   an idempotent write whose executor died: start it again
--   { 'recover', head } any other such write: reconcile it, or report it unknown
--   { 'wait', on }      ask again later
--   { 'ask', ... }      ask again with the approval policy's answer
--   { 'seen', ... }     the record that answers it
-- `body` is the gate's refusal if op.refused, and `request` describes a write.

local function late(op) return now > op.deadline end

local function lease(record, op, transition)
  record.head.owner, record.head.lease = op.owner, now + LEASE
  move(record, transition)
end

local function release(record)
  local head = record.head
  unlock(record)
  if head.writing then count_write(head.run, -1) end
  head.owner, head.lease, head.locks, head.host, head.writing = nil, nil, nil, nil, nil
end

local function proceed(record, verdict)
  return record.head.write and { verdict, cjson.encode(record.head) } or verdict
end

local function refused(record, why)
  refuse(record, why)
  return seen(record)
end

local function refused_by_executor(record, body)
  record.body = body
  return refused(record, nil)
end

-- The same call id again.
local function claim_again(record, op, body)
  local head = record.head
  if head.hash and op.hash and head.hash ~= op.hash then return { 'conflict' } end
  if head.state ~= 'running' then
    local answer, replay = follow(record)
    if answer.head.state == 'running' and not late(op) then return { 'wait', answer.id } end
    return seen(answer, replay, revoked(op))
  end

  local mine = head.owner == op.owner
  if not mine and held(head) then return { 'wait', record.id } end
  local why = switched_off(op) or head.cancel and 'cancelled' or late(op) and 'deadline'
  head.tried = head.tried or not mine or nil
  if not (head.write and head.tried) then
    if why or op.refused then
      release(record)
      note_no_effect(head, record.id)
      return why and refused(record, why) or refused_by_executor(record, body)
    end
  elseif why or op.refused or not op.tool.idempotent then
    lease(record, op, 'lease')
    return proceed(record, 'recover')
  end
  local busy = blocked(head.locks, record.id)
  if busy then return { 'wait', busy } end
  lock(record)
  lease(record, op, 'lease')
  return proceed(record, head.write and head.tried and 'rerun' or 'run')
end

local function describe_write(record, op, request)
  local head = record.head
  head.write, head.user, head.tenant, head.repeatable = true, op.who.user, op.who.tenant, op.tool.repeatable
  record.body = request
end

local function join(record, twin, replay)
  local head = record.head
  head.to, head.replay, head.expires = twin.id, replay, head.expires or twin.head.expires
  move(record, 'join')
  if twin.head.state ~= 'unknown' then keep_for(record_key(twin.id), lifetime(head)) end
end

local function ask_for_approval(record, op, run, request)
  local head = record.head
  describe_write(record, op, request)
  head.terms, head.cause, head.round = op.terms, op.cause, run.round
  head.patience, head.expires = op.patience, now + op.patience
  move(record, 'ask')
  call('SET', request_key(op), record.id, 'PX', 2 * op.patience)
  remember_write(op, run, lifetime(head))
end

-- From here on, the write answers for its repeats.
local function enter_write(record, op, run, request)
  local head = record.head
  describe_write(record, op, request)
  head.run, head.round = run.name, run.round
  remember_write(op, run, lifetime(head))
  note_effect(head, record.id)
end

local function start_write(record, op, run, request)
  enter_write(record, op, run, request)
  record.head.locks, record.head.host, record.head.writing = op.locks, op.host, true
  count_write(run.name, 1)
  lock(record)
end

-- An approval is good for one resume.
local function use_approval(request, record)
  if request and request.head.state == 'approved' then join(request, record) end
end

-- A write with no record that may have run all the same. If it is still running, its owner will adopt it.
local function orphan(record, op, request, approved)
  if not op.hash or too_old(op) then return { 'forgotten' } end
  local run = open_run(op)
  spend_budget(op, run)
  enter_write(record, op, run, request)
  record.head.orphan = true
  move(record, 'doubt')
  use_approval(approved, record)
  return seen(record)
end

function ops.claim(op, body, request)
  local record = load(id_of(op, op.call))
  if record.head.state ~= 'absent' then return claim_again(record, op, body) end
  local tool, head = op.tool, record.head
  head.tool, head.hash, head.deadline, head.retain = tool.name, op.hash, op.deadline, op.retain

  local approved = op.resumes and existing(id_of(op, op.resumes))
  if tool.write and forgotten(op) then return orphan(record, op, request, approved) end

  -- A resume takes the place of an approved request. Of any other call it only reports.
  if op.resumes and not approved then return { 'forgotten' } end
  if approved and approved.head.state ~= 'approved' then
    if approved.head.state == 'running' and not late(op) then return { 'wait', approved.id } end
    local replay = approved.head.state ~= 'pending' and not approved.head.why and 'stored' or nil
    join(record, approved, replay)
    return seen(approved, replay, revoked(op))
  end

  local why = switched_off(op)
  if why then return refused(record, why) end
  if op.who.untrusted then mark_untrusted(op) end

  if tool.builtin then
    if op.refused then return refused_by_executor(record, body) end
    if late(op) then return refused(record, 'deadline') end
    lease(record, op, 'start')
    return 'run'
  end

  local run = open_run(op)
  if approved then run.round = approved.head.round end
  local twin, replay
  if op.refused or approved then
    twin, replay = approved and not op.refused and unsettled(op), 'repeat'
  elseif tool.write then
    twin, replay = twin_of_write(op, run)
    if not twin then twin, replay = open_request(op), 'repeat' end
  elseif tool.cache then
    twin, replay = twin_of_read(op, run)
  end
  if twin and replay == 'conflict' then return refused(record, 'key_conflict') end

  -- A model that loops on refused or repeated calls spends its budget too. A resumed checkpoint does not.
  local counted = not approved and not (twin and replay == 'stored') and not (op.refused and not op.counted)
  why = counted and over_budget(op, run)
  if why then return refused(record, why) end
  if op.refused then
    if counted then spend_budget(op, run) end
    return refused_by_executor(record, body)
  end

  if twin then
    if twin.head.state == 'running' and not late(op) then return { 'wait', twin.id } end
    if replay == 'cached' then replay = 'stored' end
    if counted then spend_budget(op, run) end
    if tool.untrusted then mark_untrusted(op) end
    join(record, twin, replay)
    if tool.write and not approved then remember_write(op, run, lifetime(head)) end
    return seen(twin, replay)
  end

  if late(op) then return refused(record, 'deadline') end

  if tool.write then
    -- A write never runs before the time it says it was sent. So whatever the client's clock,
    -- one that ran in an earlier epoch was also sent before this one began.
    if op.sent > now then return { 'wait', record.id } end
    local busy = blocked(op.locks, record.id)
    if busy then return { 'wait', busy } end

    local cause = approved and approved.head.cause or not tool.trusting and untrusted(op) and 'untrusted_session'
    if cause or tool.approval then
      local marks = watch(op.locks, record.id)
      if marks ~= op.marks or cause and not op.terms then return { 'ask', cause or '', marks } end
    end
    if op.terms and not (approved and approved.head.terms == op.terms) then
      if counted then spend_budget(op, run) end
      ask_for_approval(record, op, run, request)
      use_approval(approved, record)
      return seen(record)
    end
  end

  if counted then spend_budget(op, run) end
  if tool.rates then
    local wait = rate_wait(op)
    if wait > 0 then
      head.retry_after = wait
      return refused(record, 'rate')
    end
    spend_rates(op)
  end

  if tool.untrusted then mark_untrusted(op) end
  if tool.write then start_write(record, op, run, request) elseif tool.cache then remember_read(op, run) end
  if approved then head.approval, head.approver = approved.id, approved.head.approver end
  lease(record, op, 'start')
  use_approval(approved, record)
  return proceed(record, 'run')
end
