-- Switches, budgets, rates and the untrusted mark.

local SWITCHES = PREFIX .. 'switches' -- of tools, services and all writes
local REVOKED = PREFIX .. 'revoked' -- sessions and users, which can be many
local SESSION_MEMORY = 30 * 24 * HOUR
local any_switch = call('EXISTS', SWITCHES, REVOKED) > 0

local function revoked(op)
  if not any_switch then return nil end
  local on = call('HMGET', REVOKED, 'session:' .. string.sub(op.scope, 1, 20), 'user:' .. op.user)
  return on[1] and 'session_revoked' or on[2] and 'user_revoked' or nil
end

local function disabled(op)
  if not any_switch or op.tool.builtin then return nil end
  local on = call('HMGET', SWITCHES, 'tool:' .. op.tool.name, 'service:' .. op.grant.service, 'writes:')
  return on[1] and 'tool_disabled' or on[2] and 'service_disabled' or on[3] and op.tool.write and 'writes_disabled'
    or nil
end

local function session_key(op) return PREFIX .. 'session:' .. op.scope end

local function untrusted(op)
  if op.untrusted == nil then op.untrusted = op.grant.untrusted or call('HEXISTS', session_key(op), 'untrusted') == 1 end
  return op.untrusted
end

local function mark_untrusted(op)
  call('HSET', session_key(op), 'untrusted', 1)
  call('PEXPIRE', session_key(op), SESSION_MEMORY)
end

local function run_key(name) return PREFIX .. 'run:' .. name end

-- A run's hash holds its counters, each step's round number, and what repeats.lua remembers.
local function open_run(name, step, seen_field)
  local key = run_key(name)
  local at = step and call('HMGET', key, 'calls', 'rounds', 'expires', 'resumed', 'step:' .. step, seen_field)
    or call('HMGET', key, 'calls', 'rounds', 'expires', 'resumed')
  local rounds = tonumber(at[2]) or 0
  return {
    name = name,
    key = key,
    calls = tonumber(at[1]) or 0,
    rounds = rounds,
    expires = tonumber(at[3]) or 0,
    resumed = at[4] or 0, -- rounds that resumes have opened, which spend no budget
    round = tonumber(at[5]) or rounds + 1,
    has_seen = at[6],
  }
end

local function over_budget(op, run)
  local grant = op.grant
  if run.round > run.rounds and run.round - run.resumed > grant.rounds then return 'round_budget' end
  if run.calls >= grant.calls then return 'call_budget' end
  if grant.session_calls and (tonumber(call('HGET', session_key(op), 'calls')) or 0) >= grant.session_calls then
    return 'session_budget'
  end
end

local function keep_run(op, run, ms)
  if run.expires >= now + ms then return end
  -- With an hour to spare, so that most calls skip this.
  run.expires = now + ms + HOUR
  call('HSET', run.key, 'expires', run.expires)
  call('PEXPIRE', run.key, ms + HOUR)
  call('PEXPIRE', session_key(op), SESSION_MEMORY)
end

-- A write that has to wait keeps its place among the run's rounds, which is what decides if it is a repeat.
local function hold_round(op, run)
  if run.round <= run.rounds then return end
  call('HSET', run.key, 'rounds', run.round, 'step:' .. (op.step or op.call), run.round)
  keep_run(op, run, math.max(op.deadline - now, 0) + HOUR)
end

local function spend_budget(op, run)
  run.rounds = math.max(run.round, run.rounds)
  if op.step then
    call('HSET', run.key, 'calls', run.calls + 1, 'rounds', run.rounds, 'step:' .. op.step, run.round)
  else
    call('HSET', run.key, 'calls', run.calls + 1, 'rounds', run.rounds)
  end
  keep_run(op, run, math.max(op.deadline - now, 0) + HOUR)
  if op.grant.session_calls then
    call('HINCRBY', session_key(op), 'calls', 1)
    call('PEXPIRE', session_key(op), SESSION_MEMORY)
  end
end

-- A rate is the list of its latest starts, so it is exact over every window.
local function rate_key(op, rate)
  local tenant = op.grant.tenant
  local by = rate.by == 'user' and op.user or rate.by == 'service' and tenant .. op.grant.service or tenant
  return PREFIX .. 'rate:' .. rate.name .. ':' .. by
end

local function rate_wait(op)
  local wait = 0
  for _, rate in ipairs(op.tool.rates) do
    local oldest = call('LINDEX', rate_key(op, rate), -rate.calls)
    if oldest then wait = math.max(wait, tonumber(oldest) + rate.per - now) end
  end
  return wait
end

local function spend_rates(op)
  for _, rate in ipairs(op.tool.rates) do
    local key = rate_key(op, rate)
    if call('RPUSH', key, now) > rate.calls then call('LPOP', key) end
    call('PEXPIRE', key, rate.per)
  end
end
