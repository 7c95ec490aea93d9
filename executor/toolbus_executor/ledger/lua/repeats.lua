-- Whether an earlier call, a twin, already answers this one. The first rule that fits decides.

local function id_of(op, call_id) return call_id .. '.' .. op.scope end
local function host_key(op) return PREFIX .. 'host:' .. op.host end
local function effects_key(run_name) return PREFIX .. 'effects:' .. run_name end
local function request_key(op)
  local which = op.host or op.tool.repeatable and op.key .. ':' .. op.run or ''
  return PREFIX .. 'asked:' .. op.scope .. ':' .. op.hash .. ':' .. which
end

local function existing(id)
  local record = id and follow(load(id))
  if record and record.head.state ~= 'absent' then return record end
end

local function in_run(op, run, field)
  local call_id = field and call('HGET', run.key, field)
  return existing(call_id and id_of(op, call_id))
end

local function step_field(op) return op.step and 'key:' .. op.hash .. ':' .. op.key .. ':' .. op.step end
local function host_field(op) return 'host:' .. op.host end
local function round_field(op, round) return 'write:' .. round .. ':' .. op.hash end

-- Set for every write of the run, so that most are known to be new at one look.
local function seen_field(op) return 'w:' .. string.sub(op.hash, 1, 12) end

local function had_no_effect(record)
  return record.head.state == 'done' and record.head.effect == 'none'
end

local function may_have_happened(record)
  return record.head.state == 'running' or record.head.state == 'unknown' or record.head.effect == 'applied'
end

-- The latest round, up to `round`, with a write whose effect is not `none`. 0 if there is none.
local function latest_effect(run, round)
  local latest = call('ZREVRANGEBYSCORE', effects_key(run.name), round, 0, 'LIMIT', 0, 1)[1]
  return latest and tonumber(string.match(latest, '^%d+')) or 0
end

-- Whether a round has had an effect. If that rests on writes that are still running, one of those.
local function effect_in(op, run, round)
  local running
  for _, member in ipairs(call('ZRANGEBYSCORE', effects_key(run.name), round, round)) do
    local write = existing(id_of(op, string.match(member, ':(.*)')))
    if write and write.head.state == 'running' then
      running = write
    elseif not (write and had_no_effect(write)) then
      return true
    end
  end
  return false, running
end

-- The same write in the latest earlier round with an effect. Which round that is may not be known yet.
local function twin_in_earlier_round(op, run)
  local round, undecided = latest_effect(run, run.round - 1), nil
  while round > 0 do
    local had_effect, running = effect_in(op, run, round)
    local earlier = (had_effect or running) and in_run(op, run, round_field(op, round))
    if earlier and not had_no_effect(earlier) then return undecided or earlier, undecided and 'behind' or 'repeat' end
    if had_effect then return nil end
    round, undecided = latest_effect(run, round - 1), undecided or running
  end
end

-- The same write of this user, unknown or still running, which is to say possibly about to be unknown.
local function unsettled(op)
  return existing(call('SRANDMEMBER', same_writes(op.user, op.hash)))
end

-- Gives the twin, and how its outcome is told: 'stored', 'repeat' or 'conflict'. 'behind' only waits for it.
local function twin_of_write(op, run)
  local keyed = op.host and existing(call('GET', host_key(op)))
  if keyed and not had_no_effect(keyed) then
    return keyed, keyed.head.hash == op.hash and 'stored' or 'conflict'
  end

  -- A step that took effect is answered by its own outcome, whatever became of the same write elsewhere.
  local recorded = not keyed and in_run(op, run, step_field(op))
  if recorded and may_have_happened(recorded) then return recorded, 'stored' end

  local twin = unsettled(op)
  if twin and twin.head.state == 'unknown' then return twin, 'repeat' end
  if keyed then return twin, 'behind' end
  if recorded then return recorded, 'stored' end
  if op.tool.repeatable then return nil end
  if not run.has_seen then return twin, 'behind' end

  local this_round = run.round <= run.rounds and in_run(op, run, round_field(op, run.round))
  if this_round then return this_round, 'repeat' end

  local earlier, replay = twin_in_earlier_round(op, run)
  if earlier then return earlier, replay end

  -- While it waited for its turn in its round, the model may have asked for it again in a later one.
  for round = run.round + 1, run.rounds do
    local later = in_run(op, run, round_field(op, round))
    if later and may_have_happened(later) then return later, 'repeat' end
  end

  return twin, 'behind'
end

local function open_request(op)
  local request = existing(call('GET', request_key(op)))
  if request and (request.head.state == 'pending' or request.head.state == 'approved') then return request end
end

local function remember_write(op, run, ms, joined)
  if op.step then call(joined and 'HSETNX' or 'HSET', run.key, step_field(op), op.call) end
  -- A round that was not counted has no number of its own yet.
  local field = run.round <= run.rounds and round_field(op, run.round)
  local first = joined and in_run(op, run, field)
  if field and (not first or had_no_effect(first)) then
    call('HSET', run.key, field, op.call, seen_field(op), 1)
  end
  keep_run(op, run, ms)
  if op.host then
    call('SET', host_key(op), id_of(op, op.call), 'PX', ms)
    call('HSET', run.key, host_field(op), op.call)
  end
end

-- Whether the host's key has led to a write that this run has not met, and that no effect of the run follows.
local function news_to_run(op, run, twin)
  local own = in_run(op, run, host_field(op))
  if own and own.id == twin.id then return false end
  if twin.head.state == 'running' then return true end
  local latest = latest_effect(run, '+inf')
  for _, member in ipairs(call('ZRANGEBYSCORE', effects_key(run.name), latest, latest)) do
    local write = existing(id_of(op, string.match(member, ':(.*)')))
    -- An id starts with the time of sending.
    if write and not had_no_effect(write) and string.sub(write.id, 1, 11) > string.sub(twin.id, 1, 11) then return false end
  end
  return true
end

-- The model may try again in a later step. If this step is then replayed, it must not run the write as well.
local function remember_refusal(op, run, ms)
  if op.tool.write and op.hash and op.step and not op.host then
    call('HSETNX', run.key, step_field(op), op.call)
    keep_run(op, run, ms)
  end
end

local function read_field(op) return 'read:' .. op.hash .. op.view end

-- An entry holds how many of the run's writes had started, so it no longer matches after the next one.
local function twin_of_read(op, run)
  local at = call('HMGET', run.key, read_field(op), 'started', 'ended')
  run.writes = at[2] or '0'
  run.writing = at[2] ~= at[3]
  if not at[1] or run.writing then return nil end
  local call_id, writes, fresh_until = string.match(at[1], '(%w+) (%d+) (%d+)')
  local twin = writes == run.writes and existing(id_of(op, call_id))
  if twin and (twin.head.state == 'running' and held(twin.head) or twin.head.firm and now < tonumber(fresh_until)) then
    return twin, 'cached'
  end
end

local function twin_of(op, run)
  if op.resumes then return existing(id_of(op, op.resumes)), 'stored' end
  if op.tool.cache and not op.refused then return twin_of_read(op, run) end
  if not (op.tool.write and op.hash) then return nil end
  local twin, replay = twin_of_write(op, run)
  if twin then return twin, replay end
  -- Also for a tool that needs no approval: it may have, when the request was made.
  return open_request(op), 'repeat'
end

local function remember_read(op, run)
  if not run.writing then
    call('HSET', run.key, read_field(op), op.call .. ' ' .. run.writes .. ' ' .. (now + op.tool.cache))
  end
end

-- A write whose outcome changes later counts as starting and ending once more.
local function count_start(run_name) call('HINCRBY', run_key(run_name), 'started', 1) end

local function count_end(run_name)
  local key = run_key(run_name)
  -- If Redis has forgotten the start, the end must not count.
  if call('HINCRBY', key, 'ended', 1) == 1 and call('HEXISTS', key, 'started') == 0 then call('HDEL', key, 'ended') end
end

local function count_change(run_name)
  if call('EXISTS', run_key(run_name)) == 0 then return end
  count_start(run_name)
  count_end(run_name)
end

-- Without the scope, since short members keep the set in Redis's compact form.
local function effect_of(round, id) return round .. ':' .. string.sub(id, 1, 38) end

-- `id` is the run's own call, if that only leads to the record.
local function note_effect(run, record, id)
  local key = effects_key(run.name)
  call('ZADD', key, run.round, effect_of(run.round, id or record.id))
  keep_for(key, lifetime(record.head), HOUR)
end

local function note_no_effect(head, id)
  if head.run then call('ZREM', effects_key(head.run), effect_of(head.round, id)) end
end
