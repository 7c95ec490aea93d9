-- A call's record, and every way it may change. Only `move` writes one.

local TRANSITIONS = {
  absent = {
    start = 'running',
    refuse = 'done',
    join = 'alias', -- another call's outcome answers this one
    ask = 'pending',
    restore = 'running', -- Redis forgot a call that is still running
    doubt = 'unknown', -- it may have run in an earlier epoch
  },
  running = {
    lease = 'running', -- renewed, taken over, or asked to stop
    finish = 'done',
    refuse = 'done', -- it never started, or is a read whose executor died
    doubt = 'unknown',
  },
  unknown = {
    lease = 'unknown', -- the handler may still be running
    finish = 'done', -- by the late outcome, `reconcile` or an operator
  },
  pending = {
    ask = 'pending', -- another run waits for it too
    approve = 'approved',
    refuse = 'done',
    join = 'alias', -- Redis lost its approval, and its write is running
  },
  approved = { join = 'alias', refuse = 'done' }, -- it joins the resume that runs it
  done = {
    lease = 'done',
    finish = 'done', -- settled as `none`, and then the handler reported `applied`
  },
  alias = {},
}

local function record_key(id) return PREFIX .. 'call:' .. id end

-- Stored as a JSON head, then a newline and any body: the outcome once there is one, else a write's request.
local function load(id)
  local key = record_key(id)
  local stored = call('GET', key)
  if not stored then return { id = id, key = key, head = { state = 'absent' }, body = '' } end
  local split = string.find(stored, '\n', 1, true)
  local head = cjson.decode(split and string.sub(stored, 1, split - 1) or stored)
  return { id = id, key = key, head = head, body = split and string.sub(stored, split + 1) or '' }
end

local function same_writes(user, hash) return PREFIX .. 'same:' .. user .. ':' .. hash end

-- The indexes that list a record while it is in a state. They are called with 'ZADD' and with 'ZREM'.
local function list(command, index, id, score)
  if command == 'ZADD' then call(command, PREFIX .. index, score, id) else call(command, PREFIX .. index, id) end
end

local INDEXES = {}

-- The deadline of each write that this batch has left running, and false for each that it has ended.
-- A command costs far more than its arguments, so the index is changed once, at the end.
local running = {}

local function index_running()
  local added, removed = {}, {}
  for id, deadline in pairs(running) do
    if deadline then
      added[#added + 1] = deadline
      added[#added + 1] = id
    else
      removed[#removed + 1] = id
    end
  end
  if removed[1] then call('ZREM', PREFIX .. 'writes', unpack(removed)) end
  if added[1] then
    call('ZADD', PREFIX .. 'writes', unpack(added))
    changed.writes = true
  end
end

function INDEXES.running(command, id, head, transition)
  if not head.write then return end
  running[id] = command == 'ZADD' and head.deadline
  if not head.repeatable then
    local same = same_writes(head.user, head.hash)
    call(command == 'ZADD' and 'SADD' or 'SREM', same, id)
    -- With an unknown write in it, the set must not expire. A write starts only if there is none.
    if transition == 'start' or transition == 'restore' and call('SCARD', same) == 1 then call('PEXPIRE', same, LONG) end
  end
end

function INDEXES.unknown(command, id, head)
  list(command, 'unknown', id, 0)
  list(command, 'unknown:' .. head.tenant, id, 0)
  local same = same_writes(head.user, head.hash)
  call(command == 'ZADD' and 'SADD' or 'SREM', same, id)
  call('PERSIST', same)
end

function INDEXES.pending(command, id, head)
  list(command, 'pending', id, head.expires)
  list(command, 'pending:' .. head.tenant, id, 0)
  changed.pending, changed['pending:' .. head.tenant] = true, true
end

local function lifetime(head)
  return math.max((head.expires or 0) - now, head.deadline - now, 0) + (head.retain or RETENTION)
end

-- Gives the head as it was stored.
local function move(record, transition)
  local head = record.head
  local from = head.state
  local to = TRANSITIONS[from][transition]
  if not to then error('a call that is ' .. from .. ' cannot ' .. transition) end
  head.state = to
  if to ~= from then
    if INDEXES[from] then INDEXES[from]('ZREM', record.id, head) end
    if INDEXES[to] then INDEXES[to]('ZADD', record.id, head, transition) end
  end
  if to == 'done' and head.write and not head.lease then
    -- It is kept for a day, so it keeps only what is read again.
    head.user, head.tenant, head.run, head.round, head.repeatable, head.tried = nil, nil, nil, nil, nil, nil
    if head.askers then head.askers = nil end
  end
  local encoded = cjson.encode(head)
  local stored = record.body == '' and encoded or encoded .. '\n' .. record.body
  if to == 'unknown' then call('SET', record.key, stored) else call('SET', record.key, stored, 'PX', lifetime(head)) end
  return encoded
end

-- `why` is a word that the executor turns into a code and a message.
local function refuse(record, why)
  record.head.why, record.head.effect = why, 'none'
  move(record, 'refuse')
end

local function held(head)
  return head.lease ~= nil and (head.lease - now >= 0 or in_grace())
end

-- The record that holds a call's outcome, and whether it was reached as a replay.
local function follow(record)
  local replay
  while record.head.state == 'alias' do
    replay = replay or record.head.replay
    record = load(record.head.to)
  end
  local head = record.head
  if head.state == 'pending' or head.state == 'approved' then
    -- A failover since its last change may have lost its approval, and the write that followed.
    head.doubted = head.doubted or head.expires - head.patience < epoch().rolled_back or nil
    if now >= head.expires then refuse(record, 'approval_expired') end
  elseif head.state == 'running' and head.write and not held(head) and head.lease - LEASE < epoch().since then
    -- Redis may have lost its outcome, and then it is never delivered again.
    head.cause = 'forgotten'
    move(record, 'doubt')
  end
  return record, replay
end

local function seen(record, replay, revoked)
  return { 'seen', record.id, cjson.encode(record.head), record.body, replay or '', revoked or '' }
end
