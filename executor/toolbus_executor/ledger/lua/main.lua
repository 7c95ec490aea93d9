-- Run the batch. Its operations lie end to end in one array, which is far cheaper to decode than objects.
-- Each has its name, the count of its byte strings in ARGV, and its named fields or false.
-- Every call makes a claim and a finish, so their usual fields follow by position, with false for none.

local rows = batch.rows

-- Many calls of a batch have the same tool, and sessions with the same grant.
local decoded = {}
local function shared(json)
  decoded[json] = decoded[json] or cjson.decode(json)
  return decoded[json]
end

local POSITIONAL = {}

function POSITIONAL.claim(at)
  return at + 11, {
    call = rows[at],
    owner = rows[at + 1],
    scope = rows[at + 2],
    user = rows[at + 3],
    grant = shared(rows[at + 4]),
    tool = shared(rows[at + 5]),
    run = rows[at + 6],
    deadline = rows[at + 7],
    hash = rows[at + 8] or nil,
    step = rows[at + 9] or nil,
    retain = rows[at + 10] or nil,
  }
end

function POSITIONAL.finish(at)
  return at + 4, { id = rows[at], owner = rows[at + 1], tool = rows[at + 2], effect = rows[at + 3] }
end

local replies, at, argument = {}, 1, 2
while rows[at] do
  local name, strings, named = rows[at], rows[at + 1], rows[at + 2]
  local op = named
  at = at + 3
  if POSITIONAL[name] then
    at, op = POSITIONAL[name](at)
    if named then
      for field, value in pairs(named) do op[field] = value end
    end
  end
  local ok, reply = pcall(ops[name], op, unpack(ARGV, argument, argument + strings - 1))
  argument = argument + strings
  replies[#replies + 1] = ok and reply or { 'error', type(reply) == 'table' and reply.err or tostring(reply) }
end
for index in pairs(changed) do call('PEXPIRE', PREFIX .. index, LONG) end
return replies
