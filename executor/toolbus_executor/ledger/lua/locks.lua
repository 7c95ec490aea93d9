-- Resource locks. A lock names a call, and holds for as long as that call's lease does.

local BETWEEN_ASKS = 300

local function lock_key(name) return PREFIX .. 'lock:' .. name end

local function promise_key(name) return PREFIX .. 'next:' .. name end

local function held_by_another(holder, id)
  return holder and holder ~= id and held(load(holder).head)
end

-- The first of these locks that the call cannot have now.
local function blocked(names, id)
  for _, name in ipairs(names or {}) do
    local holder, promised = unpack(call('MGET', lock_key(name), promise_key(name)))
    if now < epoch().locks_from or held_by_another(holder, id) then return name end
    -- A call that has a record has started, or has been cancelled.
    if promised and holder ~= id and promised < id and call('EXISTS', record_key(promised)) == 0 then return name end
  end
end

-- An executor hands a lock to its own next call before any other can ask. So one that has waited long is
-- promised its locks, ahead of calls that were sent later, for as long as it keeps asking.
local function promise(names, id, ms)
  for _, name in ipairs(names or {}) do
    local promised = call('GET', promise_key(name))
    if not promised or id <= promised then call('SET', promise_key(name), id, 'PX', ms) end
  end
end

local function drop_promises(names, id)
  for _, name in ipairs(names or {}) do
    if call('GET', promise_key(name)) == id then call('DEL', promise_key(name)) end
  end
end

-- A mark on free locks that taking one erases. It shows whether a write got in while a policy was being asked.
local function watch(names, id)
  local marks = ''
  for _, name in ipairs(names or {}) do
    call('SET', lock_key(name), '?' .. now .. id, 'PX', HOUR, 'NX')
    marks = marks .. call('GET', lock_key(name))
  end
  return marks
end

local function lock(record)
  for _, name in ipairs(record.head.locks or {}) do
    call('SET', lock_key(name), record.id, 'PX', RETENTION)
  end
end

local function relock(record)
  for _, name in ipairs(record.head.locks or {}) do
    local key = lock_key(name)
    if not held_by_another(call('GET', key), record.id) then call('SET', key, record.id, 'PX', RETENTION) end
  end
end

local function unlock(record)
  for _, name in ipairs(record.head.locks or {}) do
    -- It is nearly always this call's, and then one command does.
    local holder = call('GETDEL', lock_key(name))
    if holder and holder ~= record.id then call('SET', lock_key(name), holder, 'PX', RETENTION) end
  end
end
