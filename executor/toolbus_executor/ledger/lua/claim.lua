-- claim: decide what becomes of a call. It is safe to repeat: the owner's token is recognised.
--   'run'               start the handler; a write gets { 'run', head } to restore its record from
--   { 'rerun', head }   an idempotent write whose executor died: start it again
--   { 'recover', head } any other such write: reconcile it, or report it unknown
--   { 'wait', on }      ask again later
--   { 'ask', ... }      ask again with the approval policy's answer
--   { 'seen', ... }     the record that answers it
-- `refusal` is the executor's own, if op.refused, and `request` describes a write.

local function late(op) return now - op.deadline > 0 end

local function lease(record, op, transition)
  record.head.owner, record.head.lease = op.owner, lease_ends
  return move(record, transition)
end

local function proceed(record, op, transition, verdict)
  local stored = lease(record, op, transition)
  return record.head.write and { verdict, stored } or verdict
end

-- For the ledger's own reason `why`, or else with the executor's refusal.
local function refused(record, why, refusal)
  if not why then record.body = refusal end
  refuse(record, why or nil)
  return seen(record)
end

-- A write that another call answers may have happened since the run last read.
local function outdate_reads(op, twin)
  if op.tool.write and may_have_happened(twin) then count_change(op.scope .. ':' .. op.run) end
end

-- The same call id again.
local function claim_again(record, op, refusal)
  local head = record.head
  if head.hash and op.hash and head.hash ~= op.hash then return { 'conflict', head.write and 'write' or '' } end
  if head.why and not head.tool then
    -- It was barred before it got here.
    remember_refusal(op, open_run(op.scope .. ':' .. op.run), lifetime(head))
  end
  if head.state ~= 'running' then
    local answer, replay = follow(record)
    if answer.head.state == 'running' and not late(op) then return { 'wait', answer.id } end
    if answer ~= record then outdate_reads(op, answer) end
    return seen(answer, replay, revoked(op))
  end

  local mine = head.owner == op.owner
  if not mine and held(head) then return { 'wait', record.id } end
  local why = revoked(op) or disabled(op) or head.cancel and 'cancelled' or late(op) and 'deadline'
  head.tried = head.tried or not mine or nil
  if not (head.write and head.tried) then
    if why or op.refused then
      release(record)
      note_no_effect(head, record.id)
      return refused(record, why, refusal)
    end
  elseif why or op.refused or not op.tool.idempotent then
    return proceed(record, op, 'lease', 'recover')
  end
  local busy = blocked(head.locks, record.id)
  if busy then return { 'wait', busy } end
  lock(record)
  return proceed(record, op, 'lease', head.write and head.tried and 'rerun' or 'run')
end

local function claim_builtin(record, op, refusal)
  local why = revoked(op) or not op.refused and late(op) and 'deadline'
  if why or op.refused then return refused(record, why, refusal) end
  return proceed(record, op, 'start', 'run')
end

-- What another run did or asked for becomes a write of this run too, so that its repeats here are known.
local function adopt(record, op, run, twin, replay, counted)
  local head = twin.head
  local keyed = op.host and replay == 'stored' and news_to_run(op, run, twin) and not over_budget(op, run)
  if keyed then spend_budget(op, run) end
  remember_write(op, run, lifetime(record.head), true)
  if head.state == 'pending' then
    if add_asker(twin, op, run) then move(twin, 'ask') end
  elseif keyed and may_have_happened(twin) or counted and head.state == 'unknown' and head.run ~= run.name then
    note_effect(run, record)
  end
end

local function answer_by_twin(record, op, run, twin, replay, counted)
  local head = twin.head
  local waits = head.state == 'running' and not late(op)
  -- The very same write joins at once, so that asking after it or cancelling it finds the one that runs.
  if waits and replay ~= 'stored' then
    if counted and op.tool.write then hold_round(op, run) end
    return { 'wait', twin.id }
  end
  if counted then spend_budget(op, run) end
  if op.tool.untrusted then mark_untrusted(op) end
  if replay == 'cached' then replay = 'stored' end
  if op.resumes and (head.state == 'pending' or head.why) then replay = nil end
  join(record, twin, replay)
  if op.tool.write and not op.resumes then adopt(record, op, run, twin, replay, counted) end
  outdate_reads(op, twin)
  return waits and { 'wait', twin.id } or seen(twin, replay, revoked(op))
end

-- What keeps a write that may run from starting now: the clock, a lock, or the approval policy's answer.
local function delay_of_write(record, op, approved)
  -- A write never runs before the time it says it was sent. So whatever the client's clock,
  -- one that ran in an earlier epoch was also sent before this one began.
  if op.sent > now then return { 'wait', record.id } end
  local busy = blocked(op.locks, record.id)
  if busy and op.starving then promise(op.locks, record.id, BETWEEN_ASKS) end
  if busy then return { 'wait', busy } end
  local cause = approved and approved.head.cause or not op.tool.trusting and untrusted(op) and 'untrusted_session'
  if cause or op.tool.approval then
    local marks = watch(op.locks, record.id)
    if marks ~= op.marks or cause and not op.terms then
      -- Each write that gets in makes the policy's answer stale, so it would be asked for ever.
      if op.starving then promise(op.locks, record.id, math.min(LEASE, op.deadline - now + 1)) end
      return { 'ask', cause or '', marks }
    end
  end
end

local function turn_down(record, op, run, counted, why, refusal)
  if counted then spend_budget(op, run) end
  remember_refusal(op, run, lifetime(record.head))
  return refused(record, why, refusal)
end

-- The call goes ahead, in a round of its run. A resume was counted when it was asked for.
local function take_place(op, run, counted, approved)
  if counted then
    spend_budget(op, run)
  elseif approved then
    place_resumed(run, run.name == approved.head.run and approved.head.round)
  end
end

-- A call that nothing earlier answers. `approved` is the request that it would use up.
local function claim_fresh(record, op, run, counted, approved, request)
  local tool, head = op.tool, record.head
  if late(op) then return turn_down(record, op, run, counted, 'deadline') end

  if tool.write then
    local delay = delay_of_write(record, op, approved)
    if delay then
      if counted then hold_round(op, run) end
      return delay
    end
    if op.terms and not (approved and approved.head.terms == op.terms) then
      take_place(op, run, counted, approved)
      -- Another session may run it under the host's key, and this one then reads its result.
      if tool.untrusted then mark_untrusted(op) end
      ask_for_approval(record, op, run, request, approved)
      use_approval(approved, record)
      return seen(record)
    end
  end

  if tool.rates then
    local wait = rate_wait(op)
    if wait > 0 then
      head.retry_after = wait
      return turn_down(record, op, run, counted, 'rate')
    end
    spend_rates(op)
  end

  take_place(op, run, counted, approved)
  if tool.untrusted then mark_untrusted(op) end
  if tool.write then
    start_write(record, op, run, request, approved)
  elseif tool.cache then
    remember_read(op, run)
  end
  if approved then head.approval, head.approver, head.doubted = approved.id, approved.head.approver, nil end
  local verdict = proceed(record, op, 'start', 'run')
  use_approval(approved, record)
  return verdict
end

-- A call id that is new. It may be a repeat of an earlier call, its twin.
local function claim_new(record, op, refusal, request)
  local write = op.tool.write
  local run = open_run(op.scope .. ':' .. op.run, op.step or write and op.call, write and op.hash and seen_field(op) or '')
  local twin, replay = twin_of(op, run)
  if op.resumes and not twin then return { 'forgotten' } end
  -- A model that loops on refused or repeated calls spends its budget too. A resumed checkpoint does not.
  local counted = not (twin and replay == 'stored') and (op.counted or not op.refused)
  -- An approved request answers nothing: it lets the write run.
  local approved = twin and replay ~= 'conflict' and twin.head.state == 'approved' and twin or nil
  if approved then twin, replay = op.hash and unsettled(op), 'repeat' end
  -- These answer for the call whatever would refuse it now, since `none` would be a lie.
  local outranks = twin and (replay == 'stored' or replay == 'repeat' and twin.head.state == 'unknown')

  if op.tool.write and (forgotten(op) or approved and approved.head.decided < epoch().rolled_back) then
    if not op.hash or too_old(op) then return { 'forgotten' } end
    if replay == 'conflict' then op.host = nil end
    if not (outranks and may_have_happened(twin)) then return orphan(record, op, run, request, approved) end
  end

  -- If it is refused or has to ask again, the request's write may still have run.
  if approved then record.head.doubted = approved.head.doubted end
  local why = not outranks and revoked(op) or counted and over_budget(op, run)
  if why then return turn_down(record, op, run, false, why) end
  if not outranks then
    why = disabled(op) or not op.refused and twin and replay == 'conflict' and 'key_conflict'
    if why or op.refused then return turn_down(record, op, run, counted, why, refusal) end
  end
  if twin and not (replay == 'behind' and late(op)) then
    return answer_by_twin(record, op, run, twin, replay, counted)
  end
  return claim_fresh(record, op, run, counted, approved, request)
end

function ops.claim(op, refusal, request)
  local record = load(id_of(op, op.call))
  if op.starving then drop_promises(op.locks, record.id) end
  if record.head.state ~= 'absent' then return claim_again(record, op, refusal) end
  record.head = { state = 'absent', tool = op.tool.name, hash = op.hash, deadline = op.deadline, retain = op.retain }
  if op.grant.untrusted or op.taints then mark_untrusted(op) end
  if op.tool.builtin then return claim_builtin(record, op, refusal) end
  return claim_new(record, op, refusal, request)
end
