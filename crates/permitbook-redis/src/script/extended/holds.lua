-- Holds: the leases of a concurrency limit, and the reservations of a timed one.
--
-- A hold has an id, permits and an expiry. Changes collect in `edits`, with false for a removal,
-- since nothing is written until the end. Leases are fields of a hash, and reservations are
-- concatenated in the key's string, so that a decision on a timed key reads one value.

local HOLD, HOLD_ID_BYTES, HOLD_BYTES = '<dd', 16, 32
local SUMMARY_FIELD, SWEEPS_PER_LIFE = 'summary', 100
-- Bounds the string that each write of a timed key replaces, to 512 KiB.
local MAX_RESERVATIONS = 16384

local function add_hold(state, id, permits, life)
  local extension, expires_at = state.extension, now + life
  extension.edits[id], extension.held = pack(HOLD, permits, expires_at), extension.held + permits
  extension.sweep_at, extension.last_expiry = min(extension.sweep_at, expires_at), max(extension.last_expiry, expires_at)
  extension.hold_count, state.is_changed = extension.hold_count + 1, true
end

-- Returns the permits of the removed hold, or nil if it does not exist.
local function remove_hold(state, id)
  local extension = state.extension
  local stored, reservations = extension.edits[id], extension.reservations
  if stored == nil and reservations then
    local offset = reservations:find(id, 1, true)
    if not offset then return nil end
    stored = reservations:sub(offset + HOLD_ID_BYTES, offset + HOLD_BYTES - 1)
    table.insert(extension.removed_offsets, offset)
  elseif stored == nil then
    stored = call('HGET', state.key, id)
  end
  if not stored then return nil end
  local permits = unpack_at(HOLD, stored)
  extension.edits[id], extension.held = false, extension.held - permits
  extension.hold_count, state.is_changed = extension.hold_count - 1, true
  return permits
end

-- Removes the expired holds, and returns them as {permits, expires_at}, earliest first. It runs
-- before any edit. Living holds are renewed well ahead, so it is seldom due.
local function sweep_holds(state, life)
  local extension, expired = state.extension, {}
  extension.held, extension.sweep_at, state.is_changed = 0, math.huge, true
  local function is_live(permits, expires_at)
    if expires_at <= now then return table.insert(expired, { permits, expires_at }) end
    extension.held, extension.sweep_at = extension.held + permits, min(extension.sweep_at, expires_at)
    return true
  end
  local reservations = extension.reservations
  if reservations then
    local live = {}
    for offset = 1, #reservations, HOLD_BYTES do
      if is_live(unpack_at(HOLD, reservations, offset + HOLD_ID_BYTES)) then
        live[#live + 1] = reservations:sub(offset, offset + HOLD_BYTES - 1)
      end
    end
    extension.reservations, extension.hold_count = table.concat(live), #live
  else
    local fields = call('HGETALL', state.key)
    for i = 1, #fields, 2 do
      if fields[i] ~= SUMMARY_FIELD and not is_live(unpack_at(HOLD, fields[i + 1])) then
        extension.edits[fields[i]] = false
      end
    end
  end
  -- A dead holder's holds expire one by one, and each must not cost a pass over all the rest.
  extension.sweep_at = max(extension.sweep_at, now + floor(life / SWEEPS_PER_LIFE))
  table.sort(expired, function(a, b) return a[2] < b[2] end)
  return expired
end

-- Returns a timed key's reservations with its edits applied.
local function encode_reservations(extension)
  if not next(extension.edits) then return extension.reservations end
  local reservations, pieces, start = extension.reservations, {}, 1
  table.sort(extension.removed_offsets)
  for _, offset in ipairs(extension.removed_offsets) do
    pieces[#pieces + 1], start = reservations:sub(start, offset - 1), offset + HOLD_BYTES
  end
  pieces[#pieces + 1] = reservations:sub(start)
  for id, stored in pairs(extension.edits) do
    if stored then pieces[#pieces + 1], pieces[#pieces + 2] = id, stored end
  end
  return table.concat(pieces)
end

-- Returns the time before which the key grants nothing under `limit`.
local function get_blocked_until(state, limit)
  return limit.lockout and max(state.paused_until, state.extension.locked_until) or state.paused_until
end

-- Returns the permits that are neither used nor held. It can be negative.
local function count_available(state, meter, will_hold)
  local extension = state.extension
  if will_hold and extension.reservations and extension.hold_count >= MAX_RESERVATIONS then return 0 end
  return meter.limit.size - meter.used - extension.held
end

-- Returns the time until `permits` are available if every hold is charged now, or 0 for a
-- concurrency limit.
local function compute_wait_with_holds(state, meter, permits)
  local extension = state.extension
  if not extension.meters then return 0 end
  if extension.held > 0 then
    meter = copy_meter(meter)
    charge(meter, extension.held, now)
  end
  return compute_wait(meter, permits, now)
end

