-- What holds for a whole shard: its clock, and how far back its memory can be trusted.
-- The files of this folder are joined into one script, which runs a batch of operations.

local PREFIX = KEYS[1] -- holds the hash tag, so every key below is in this slot
local batch = cjson.decode(ARGV[1])
local call = redis.call

local HOUR = 3600 * 1000
local RETENTION = 24 * HOUR -- of a write's record, after its deadline
local LONG = 400 * 24 * HOUR -- of keys that every tick renews
local LEASE = batch.lease
local GRACE = math.floor(LEASE * 3 / 8) -- every live executor renews its leases within this

local time = call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
-- cjson is slow to write a number, so a head keeps its deadline, lease and retention as text. Arithmetic reads it.
local lease_ends = tostring(now + LEASE)

-- The first command is a write on purpose: a full Redis then refuses the batch before it has changed anything.
local last_batch = call('SET', PREFIX .. 'beat', now, 'PX', LONG, 'GET')

-- If nobody could reach the ledger, nobody could renew. Leases do not lapse until they have had the chance.
if not last_batch or now - tonumber(last_batch) > LEASE / 4 then
  call('SET', PREFIX .. 'grace', 1, 'PX', GRACE)
end

local function in_grace()
  return call('EXISTS', PREFIX .. 'grace') == 1
end

-- A restart, a failover, an eviction or a flush starts a new epoch: what came before may have been forgotten.
local known_epoch
local function epoch(nothing_runs)
  if known_epoch then return known_epoch end
  local info = call('INFO', 'server', 'stats')
  local server = string.match(info, 'run_id:(%w+)') .. ':' .. (string.match(info, 'evicted_keys:(%d+)') or '')
  local stored = call('GET', PREFIX .. 'epoch')
  known_epoch = stored and cjson.decode(stored)
  if not known_epoch or known_epoch.server ~= server then
    -- Running writes may have lost their locks. None is granted until they have been put back.
    -- An executor that has only just started may well be the fleet's first, so it asks for less.
    local hold = nothing_runs and 0 or batch.warm and LEASE or GRACE
    -- A promoted replica may lack the last writes to records that it does have.
    local promoted = string.match(call('INFO', 'replication'), 'second_repl_offset:%d')
    local rolled_back = promoted and now or known_epoch and known_epoch.rolled_back or 0
    known_epoch = { server = server, since = now, locks_from = now + hold, rolled_back = rolled_back }
    call('SET', PREFIX .. 'epoch', cjson.encode(known_epoch), 'PX', LONG)
  end
  return known_epoch
end

local function too_old(op)
  return now > op.deadline + RETENTION
end

-- Whether a write could have run although it has no record.
local function forgotten(op)
  return op.sent < epoch().since or too_old(op)
end

-- With time to `spare`, most later calls need not extend it.
local function keep_for(key, ms, spare)
  if call('PTTL', key) < ms then call('PEXPIRE', key, ms + (spare or 0)) end
end

-- Indexes that this batch has changed. Each is given its lifetime once, at the end.
local changed = {}

local ops = {}
