-- What a claim records about a write, so that its repeats and its approval find it.

local function join(record, twin, replay)
  local head = record.head
  head.to, head.replay, head.expires = twin.id, replay, head.expires or twin.head.expires
  -- An approval at the last moment gives the request as long again.
  if twin.head.state == 'pending' then head.expires = twin.head.expires + twin.head.patience end
  move(record, 'join')
  if twin.head.state ~= 'unknown' then keep_for(twin.key, lifetime(head)) end
end

-- An approval is good for one run of the write.
local function use_approval(request, record)
  if request and TRANSITIONS[request.head.state].join then join(request, record) end
end

local function describe_write(record, op, run, request)
  local head = record.head
  head.write, head.user, head.tenant, head.repeatable = true, op.user, op.grant.tenant, op.tool.repeatable
  head.run, head.round, record.body = run.name, run.round, request
  remember_write(op, run, lifetime(head))
end

-- The runs that wait for a request, the first asker first. Each has the round and the id of its own call.
local MOST_ASKERS = 32

local function add_asker(request, op, run)
  local askers = request.head.askers
  for _, asker in ipairs(askers) do
    if asker.run == run.name then return false end
  end
  if #askers == MOST_ASKERS then table.remove(askers, 2) end
  askers[#askers + 1] = { run = run.name, round = run.round <= run.rounds and run.round or nil, call = op.call }
  return true
end

local function ask_for_approval(record, op, run, request, approved)
  local head = record.head
  head.askers = approved and approved.head.askers or {}
  add_asker(record, op, run)
  head.terms, head.cause, head.patience, head.expires = op.terms, op.cause, op.patience, now + op.patience
  describe_write(record, op, run, request)
  move(record, 'ask')
  call('SET', request_key(op), record.id, 'PX', 2 * op.patience)
end

-- A resumed write stays in its round, unless the run has had effects since: then it is the newest round.
local function place_resumed(run, round)
  if round and latest_effect(run, '+inf') <= round then
    run.round = round
  else
    run.round, run.rounds = run.rounds + 1, run.rounds + 1
    call('HSET', run.key, 'rounds', run.rounds, 'resumed', run.resumed + 1)
  end
end

-- The runs that asked for it may go on too, and must neither repeat it nor read from before it.
local function tell_askers(record, op, run, approved)
  local told = {}
  for _, asker in ipairs(approved.head.askers) do
    if asker.run ~= run.name then
      local other = open_run(asker.run)
      place_resumed(other, asker.round)
      remember_write({ call = asker.call, hash = op.hash, scope = op.scope }, other, lifetime(record.head))
      note_effect(other, record, asker.call)
      count_start(other.name)
      told[#told + 1] = other.name
    end
  end
  record.head.told = told[1] and told or nil
end

local function start_write(record, op, run, request, approved)
  local head = record.head
  describe_write(record, op, run, request)
  note_effect(run, record)
  if approved then tell_askers(record, op, run, approved) end
  head.locks, head.host, head.step, head.writing = op.locks, op.host, step_field(op), true
  count_start(run.name)
  lock(record)
end

local function release(record)
  local head = record.head
  head.owner, head.lease = nil, nil
  if not head.write then return end
  unlock(record)
  if head.writing then count_end(head.run) end
  if head.told then
    for _, name in ipairs(head.told) do count_end(name) end
    head.told = nil
  end
  head.locks, head.host, head.step, head.writing = nil, nil, nil, nil
end

-- Redis forgot a write that is still running.
local function restore_write(record)
  local head = record.head
  if head.host then call('SET', host_key(head), record.id, 'PX', lifetime(head), 'NX') end
  if head.step then
    call('HSETNX', run_key(head.run), head.step, string.match(record.id, '^%x+'))
    keep_for(run_key(head.run), lifetime(head))
  end
  use_approval(existing(head.approval), record)
end

-- A write with no record that may have run all the same. If it is still running, its owner will adopt it.
local function orphan(record, op, run, request, approved)
  spend_budget(op, run)
  describe_write(record, op, run, request)
  note_effect(run, record)
  record.head.orphan = true
  move(record, 'doubt')
  use_approval(approved, record)
  return seen(record)
end
