-- The request's header, and the state of a timed key.
--
-- A state is the key's first meter, with (key, paused_until, is_changed). A key with anything more,
-- or with a concurrency limit, also has an `extension`. Only the files in extended/ look inside it.

local TAKE, LOOK, SERVE = 1, 2, 3
local OK, REFUSED, HOLD_MISSING, UNREADABLE, OVERRIDDEN, CLOCK_SKEW = 0, 1, 2, 3, 4, 5
local HEADER, TIMED, TIMED_BYTES, ANSWER = '<ddH', '<BdBddddddHc0', 60, '<HBddddd'
local SERVER_TIME, MAX_TIME = -1, 3.2e15
local call, protected_call = redis.call, redis.pcall

local request = ARGV[1]
local now, expiry_margin, limit_count, request_offset = unpack_at(HEADER, request)
if now == SERVER_TIME then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end

-- Returns the state of a timed key, not yet advanced, and any bytes that follow its first meter.
-- Returns false if the key has another type or an unknown version.
local function load_timed(key, limit)
  local state = {
    limit = limit, used = 0, anchor = 0, carry = 0, log = '', key = key, paused_until = 0, is_changed = false,
  }
  local stored = protected_call('GET', key)
  if not stored then return state end
  if stored.err then return not stored.err:find('WRONGTYPE') and error(stored) end
  if #stored < TIMED_BYTES then return false end
  local version, kind, size, refill, period, log_bytes
  version, state.paused_until, kind, size, refill, period, state.used, state.anchor, state.carry, log_bytes =
    unpack_at('<BdBddddddH', stored)
  local meter_end = TIMED_BYTES + log_bytes
  if version < 1 or version > 2 or #stored < meter_end then return false end
  if log_bytes > 0 then state.log = stored:sub(TIMED_BYTES + 1, meter_end) end
  if kind ~= limit.kind or size ~= limit.size or refill ~= limit.refill or period ~= limit.period then
    state.limit = { kind = kind, size = size, refill = refill, period = period }
  end
  return state, #stored > meter_end and stored:sub(meter_end + 1)
end

-- Formatting a number costs as much as a command, and most keys of a batch have the same lifetime.
local last_seconds, last_lifetime

-- Returns, as milliseconds in decimal, the lifetime of a key that is needed until `time`.
local function format_lifetime(time)
  local lifetime = (time - now < MAX_TIME and time - now or MAX_TIME) + expiry_margin + 999999
  local seconds = (lifetime - lifetime % 1e6) / 1e6
  if seconds ~= last_seconds then last_seconds, last_lifetime = seconds, string.format('%d000', seconds) end
  return last_lifetime
end

-- Stores `meter` and then `trailer`, until `needed_until` or until the meter has refilled.
local function save_timed(state, meter, trailer, needed_until, version)
  local limit, used, log = meter.limit, meter.used, meter.log
  local refilled_at = used > 0 and compute_refill_time(meter, used) or 0
  if refilled_at > needed_until then needed_until = refilled_at end
  if needed_until <= now then return call('DEL', state.key) end
  local stored = pack(TIMED, limit.kind == CALENDAR and 2 or version, state.paused_until,
    limit.kind, limit.size, limit.refill, limit.period, used, meter.anchor, meter.carry, #log, log)
  call('SET', state.key, trailer and stored .. trailer or stored, 'PX', format_lifetime(needed_until))
end

