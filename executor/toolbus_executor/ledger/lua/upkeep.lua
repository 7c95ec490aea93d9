-- What executors do between calls.

-- Twice a second from every executor. Gives the counts of unknown outcomes and of waiting approvals.
function ops.tick(op)
  epoch(op.nothing_runs)
  call('PEXPIRE', PREFIX .. 'epoch', LONG)
  call('PEXPIRE', SWITCHES, LONG)
  call('PEXPIRE', REVOKED, LONG)
  -- A write that is past its deadline and has no live owner may never be delivered again.
  for _, id in ipairs(call('ZRANGEBYSCORE', PREFIX .. 'writes', 0, now - LEASE, 'LIMIT', 0, 100)) do
    local record = load(id)
    if record.head.state ~= 'running' then
      call('ZREM', PREFIX .. 'writes', id)
    elseif not held(record.head) then
      record.head.cause = 'executor_lost'
      move(record, 'doubt')
    end
  end
  for _, id in ipairs(call('ZRANGEBYSCORE', PREFIX .. 'pending', 0, now, 'LIMIT', 0, 100)) do
    follow(load(id))
    call('ZREM', PREFIX .. 'pending', id)
  end
  return { call('ZCARD', PREFIX .. 'unknown'), call('ZCARD', PREFIX .. 'pending') }
end

-- Each executor lists its tools here while it takes calls. Without `tools`, it has left.
function ops.enlist(op, tools)
  local roster, key = PREFIX .. 'executors', PREFIX .. 'executor:' .. op.executor
  if tools == '' then
    call('DEL', key)
  elseif call('PEXPIRE', key, op.ttl) == 0 then
    call('SET', key, tools, 'PX', op.ttl)
  end
  call('ZADD', roster, now + op.ttl, op.executor)
  call('ZREMRANGEBYSCORE', roster, 0, now)
  keep_for(roster, op.ttl)
  return 'stored'
end

function ops.roster()
  local lists, listed = {}, {}
  for _, executor in ipairs(call('ZRANGE', PREFIX .. 'executors', 0, -1)) do
    local tools = call('GET', PREFIX .. 'executor:' .. executor)
    if tools and not listed[tools] then lists[#lists + 1], listed[tools] = tools, true end
  end
  return lists
end
