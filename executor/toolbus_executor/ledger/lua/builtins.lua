-- What the built-in calls do: ask after a call, decide, settle, list and switch.

function ops.look(op)
  local record = load(op.id)
  local answer, replay = follow(record)
  return op.follow and seen(answer, replay, revoked(op)) or seen(record)
end

-- A call that is given up on gets a record, so that it cannot run when it turns up after all.
function ops.ask_after(op)
  local record = load(op.id)
  if record.head.state == 'absent' then
    if not op.cancel and not late(op) then return { 'wait', op.id } end
    if forgotten(op) then return { 'forgotten' } end
    record.head.deadline = op.deadline
    return refused(record, op.cancel and 'cancelled' or 'unseen')
  end
  local answer, replay = follow(record)
  local head = answer.head
  if op.cancel and (head.state == 'pending' or head.state == 'approved') then
    refuse(answer, 'cancelled')
  elseif op.cancel and head.state == 'running' and not head.cancel then
    head.cancel = true
    move(answer, 'lease')
  end
  return seen(answer, replay)
end

function ops.decide(op)
  local record = load(op.id)
  follow(record)
  local head = record.head
  if head.state == 'pending' then
    head.approver, head.note, head.decided_by, head.approved = op.approver, op.note, op.call, op.approve
    if op.approve then
      head.expires, head.decided = now + head.patience, now
      move(record, 'approve')
    else
      refuse(record, 'approval_denied')
    end
  end
  return seen(record)
end

function ops.settle(op, outcome)
  local record = load(op.id)
  local head = record.head
  -- While the handler runs, it may yet happen.
  if head.state == 'unknown' and not (op.effect == 'none' and held(head)) then
    head.settled_by = op.call
    store_outcome(record, op, outcome)
  end
  return seen(record)
end

-- One page of an index, oldest first: { cursor or '', record, record, ... }.
function ops.page(op)
  local PAGE, BYTES = 200, 300000
  local index = PREFIX .. op.index
  local ids = call('ZRANGEBYLEX', index, op.first, op.last, 'LIMIT', 0, PAGE)
  local page, size = { '' }, 0
  for position, id in ipairs(ids) do
    local record = follow(load(id))
    if record.head.state == op.state then
      page[#page + 1] = seen(record)
      size = size + #record.body
    else
      call('ZREM', index, id)
    end
    if size > BYTES or position == PAGE then
      page[1] = id
      break
    end
  end
  return page
end

function ops.switch(op, description)
  local key = op.revokes and REVOKED or SWITCHES
  if description == '' then call('HDEL', key, op.name) else call('HSET', key, op.name, description) end
  call('PEXPIRE', key, LONG)
  any_switch = true
  return 'stored'
end

function ops.switches()
  return call('HVALS', SWITCHES)
end

-- One page: { cursor or '0', { name, description, ... } }.
function ops.revoked(op)
  return call('HSCAN', REVOKED, op.cursor, 'COUNT', 200)
end
