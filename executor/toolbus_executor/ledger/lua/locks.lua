-- Resource locks. A lock names a call, and holds for as long as that call's lease does.

local function lock_key(name) return PREFIX .. 'lock:' .. name end

local function held_by_another(name, id)
  local holder = call('GET', lock_key(name))
  return holder and holder ~= id and held(load(holder).head)
end

-- The first of these locks that the call cannot have now.
local function blocked(names, id)
  for _, name in ipairs(names or {}) do
    if now < epoch().locks_from or held_by_another(name, id) then return name end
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
    if not held_by_another(name, record.id) then call('SET', lock_key(name), record.id, 'PX', RETENTION) end
  end
end

local function unlock(record)
  for _, name in ipairs(record.head.locks or {}) do
    if call('GET', lock_key(name)) == record.id then call('DEL', lock_key(name)) end
  end
end
