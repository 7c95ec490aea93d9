-- Run the batch. An operation's bytes travel beside the JSON, and it names them by position.

local replies = {}
for position, op in ipairs(batch.ops) do
  local ok, reply = pcall(ops[op.op], op, op.body and ARGV[op.body] or '', op.request and ARGV[op.request] or '')
  replies[position] = ok and reply or { 'error', type(reply) == 'table' and reply.err or tostring(reply) }
end
return replies
