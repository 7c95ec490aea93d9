-- Run the batch. Its operations lie end to end in one array, which is far cheaper to decode than objects.
-- Each has its name, the count of its byte strings in ARGV, and its named fields or false.
-- Every call makes a claim and a finish, so their usual fields follow by position, with false for none.

local rows = batch.rows

-- Many calls of a batch have the same tool, and sessions with the same grant.
local decoded = {}
local function shared(json)
  if not decoded[json] then decoded[json] = cjson.decode(json) end
  return decoded[json]
end

local replies, count, at, argument = {}, 0, 1, 2
while rows[at] do
  local name, strings, named, op = rows[at], rows[at + 1], rows[at + 2], nil
  if name == 'claim' then
    op = {
      call = rows[at + 3],
      owner = rows[at + 4],
      scope = rows[at + 5],
      user = rows[at + 6],
      grant = shared(rows[at + 7]),
      tool = shared(rows[at + 8]),
      run = rows[at + 9],
      deadline = rows[at + 10],
      hash = rows[at + 11] or nil,
      step = rows[at + 12] or nil,
      retain = rows[at + 13] or nil,
    }
    at = at + 14
  elseif name == 'finish' then
    op, at = { id = rows[at + 3], owner = rows[at + 4], tool = rows[at + 5], effect = rows[at + 6] }, at + 7
  else
    op, at = {}, at + 3
  end
  if named then
    for field, value in pairs(named) do op[field] = value end
  end
  local ok, reply = pcall(ops[name], op, unpack(ARGV, argument, argument + strings - 1))
  argument, count = argument + strings, count + 1
  replies[count] = ok and reply or { 'error', type(reply) == 'table' and reply.err or tostring(reply) }
end
index_running()
for index in pairs(changed) do call('PEXPIRE', PREFIX .. index, LONG) end
return replies
