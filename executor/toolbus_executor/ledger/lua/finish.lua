-- What the owner of a running call does: renew its lease, and store its outcome. Both are safe to repeat.

-- The call's record. If Redis has forgotten it, a write is put back from the head that `claim` gave.
local function owned(op, request, claimed)
  local record = load(op.id)
  if record.head.state == 'absent' then
    record.head = claimed and cjson.decode(claimed) or { deadline = now, retain = batch.read_retention, tool = op.tool }
    record.head.state, record.body = 'absent', request or ''
    lease(record, op, 'restore')
    restore_write(record)
  elseif record.head.orphan and claimed then
    record.head.orphan, record.head.locks, record.head.owner = nil, cjson.decode(claimed).locks, op.owner
  end
  return record
end

function ops.renew(op, request, claimed)
  local record = owned(op, request, claimed)
  if record.head.owner ~= op.owner then return 'lost' end
  relock(record)
  lease(record, op, 'lease')
  return record.head.cancel and 'cancel' or 'held'
end

local function store_outcome(record, op, outcome)
  local head = record.head
  head.effect, record.body = op.effect, outcome
  -- Lua makes room even for a nil, so these rare fields are left alone when none is there.
  if op.firm or op.args or head.args or head.why then head.firm, head.args, head.why = op.firm, op.args, nil end
  if op.effect == 'none' then note_no_effect(head, record.id) end
  if head.run and head.state ~= 'running' then count_change(head.run) end
  move(record, 'finish')
end

-- With op.overdue the handler has not returned, so its lease and locks stay.
function ops.finish(op, outcome, request, claimed)
  local record = owned(op, request, claimed)
  local head = record.head
  local mine = head.owner == op.owner
  if mine and not op.overdue then release(record) end

  -- That a write happened is true whoever says it, and however late. Nothing else outranks the owner.
  local news = op.effect == 'applied' and head.effect ~= 'applied' and TRANSITIONS[head.state].finish
  if news or mine and head.state == 'running' and not (head.write and op.effect == 'unknown') then
    store_outcome(record, op, outcome)
    return 'stored'
  end
  if mine and head.state == 'running' then
    head.cause = op.reason
    move(record, 'doubt')
  elseif mine then
    move(record, 'lease')
  elseif head.state == 'running' then
    return { 'wait', record.id }
  end
  return seen(follow(record))
end
