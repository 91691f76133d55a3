-- Reads and writes extensions, as docs/redis-format.md describes them.

local FURTHER_METER, EXTENSION, SUMMARY = '<dBddddddHc0', '<dddddddHc0I4', '<Bdddd'
-- Ends the meters. Release 0.1.0 reads it as a meter that has expired, and ignores what follows.
local END_OF_METERS = string.rep('\0', 59)

local function create_extension(meters)
  return {
    meters = meters, held = 0, sweep_at = math.huge, last_expiry = 0, hold_count = 0, edits = {},
    reservations = meters and '', removed_offsets = meters and {}, queue = false, override = '',
    locked_until = 0, level = 0, level_expires_at = 0, is_prepared = false,
  }
end

-- Raises an error if `trailer` is cut short.
local function decode_trailer(state, trailer)
  local extension, offset = state.extension, 1
  -- Release 0.1.0 stores no time for the first meter.
  state.retained_until = now + MIN_RETENTION
  while offset <= #trailer do
    local retained_until, kind, size, refill, period, used, anchor, carry, log
    retained_until, kind, size, refill, period, used, anchor, carry, log, offset = unpack_at(FURTHER_METER, trailer, offset)
    if kind == 0 then
      local queue_bytes
      state.retained_until, extension.held, extension.sweep_at, extension.last_expiry, extension.locked_until,
        extension.level, extension.level_expires_at, extension.override, queue_bytes, offset =
        unpack_at(EXTENSION, trailer, offset)
      extension.queue = decode_queue(state, trailer, offset, offset + queue_bytes)
      extension.reservations = trailer:sub(offset + queue_bytes)
      extension.hold_count = #extension.reservations / HOLD_BYTES
      return
    end
    table.insert(extension.meters, {
      limit = { kind = kind, size = size, refill = refill, period = period },
      used = used, anchor = anchor, carry = carry, log = log, retained_until = retained_until,
    })
  end
end

-- Gives a timed state its extension. Returns the state, or false if `trailer` is malformed.
local function extend_timed(state, trailer)
  state.extension = create_extension({ state })
  return (not trailer or pcall(decode_trailer, state, trailer)) and state
end

local function save_extended_timed(state)
  local extension = state.extension
  local meters, first = extension.meters, extension.meters[1]
  local queue, needed_until = encode_queue(extension.queue)
  local pieces, version = {}, 1
  for index = 2, #meters do
    local meter = meters[index]
    local limit = meter.limit
    pieces[index - 1] = pack(FURTHER_METER, meter.retained_until, limit.kind, limit.size, limit.refill,
      limit.period, meter.used, meter.anchor, meter.carry, #meter.log, meter.log)
    needed_until = max(needed_until, meter.retained_until)
    if limit.kind == CALENDAR then version = 2 end
  end
  -- If the holder dies, the next call must find the reservation, and charge it.
  if extension.held > 0 then needed_until = max(needed_until, extension.last_expiry + compute_retention(first.limit)) end
  needed_until = extension.override ~= '' and math.huge or max(needed_until, extension.level_expires_at)
  local trailer = needed_until > now and table.concat(pieces) .. END_OF_METERS
    .. pack(EXTENSION, first.retained_until or 0, extension.held, extension.sweep_at, extension.last_expiry,
      extension.locked_until, extension.level, extension.level_expires_at, #extension.override, extension.override, #queue)
    .. queue .. encode_reservations(extension)
  save_timed(state, first, trailer, max(needed_until, state.paused_until), version)
end

local function decode_summary(state, stored)
  local extension, version, offset = state.extension
  version, state.paused_until, extension.held, extension.sweep_at, extension.last_expiry, offset = unpack_at(SUMMARY, stored)
  assert(version == 1)
  if offset > #stored then return end
  extension.override, offset = unpack_at('<Hc0', stored, offset)
  extension.queue = decode_queue(state, stored, offset, #stored)
end

-- Returns the state of a concurrency key, or false if it has another type or an unknown version.
local function load_concurrency(key, limit)
  local state = {
    limit = limit, used = 0, key = key, paused_until = 0, is_changed = false, extension = create_extension(false),
  }
  local stored = protected_call('HGET', key, SUMMARY_FIELD)
  if not stored then return #call('HGETALL', key) == 0 and state end
  if stored.err then return not stored.err:find('WRONGTYPE') and error(stored) end
  return pcall(decode_summary, state, stored) and state
end

local function delete_leases(state)
  for id, stored in pairs(state.extension.edits) do
    if not stored then call('HDEL', state.key, id) end
  end
end

local function save_concurrency(state)
  local extension = state.extension
  local queue, needed_until = encode_queue(extension.queue)
  needed_until = extension.override ~= '' and math.huge
    or max(needed_until, state.paused_until, extension.held > 0 and extension.last_expiry or 0)
  if needed_until <= now then return call('DEL', state.key) end
  local summary = pack(SUMMARY, 1, state.paused_until, extension.held, extension.sweep_at, extension.last_expiry)
  if queue ~= '' or extension.override ~= '' then
    summary = summary .. pack('<Hc0', #extension.override, extension.override) .. queue
  end
  local fields = { SUMMARY_FIELD, summary }
  for id, stored in pairs(extension.edits) do
    if stored then fields[#fields + 1], fields[#fields + 2] = id, stored end
  end
  call('HSET', state.key, unpack(fields))
  call('PEXPIRE', state.key, format_lifetime(needed_until))
end

