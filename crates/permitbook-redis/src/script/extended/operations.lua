-- What decide.lua calls for a key that needs an extension.

local CHARGE, PAUSE, RESUME, RESET, RENEW, SETTLE, OVERRIDE = 4, 5, 6, 7, 8, 9, 10
local extended = {
  extend_timed = extend_timed, load_concurrency = load_concurrency, charge_key = charge_key, add_hold = add_hold,
  count_available = count_available, compute_wait = compute_wait_with_holds, get_blocked_until = get_blocked_until,
  serve_waiters = serve_waiters,
}

-- Adds the optional settings in `options` to `limit`.
function extended.decode_options(limit, options)
  local age, lockout, max_lockout, offset
  age, lockout, max_lockout, limit.override, offset = unpack_at('<dddHc0', options)
  limit.changed_at = age >= 0 and now - age or nil
  if lockout > 0 then limit.lockout, limit.max_lockout = lockout, max_lockout end
  -- The client lists the windows around its own time, and the server's time selects one.
  while offset + 8 < #options do
    local window_start, window_end = unpack_at('<dd', options, offset)
    if window_start <= now and now < window_end then limit.window_start, limit.window_end = window_start, window_end end
    offset = offset + 8
  end
end

-- Release 0.1.0 counted each tier in a key of its own. That key is left to expire, and to any
-- process of that release. Meanwhile its leases count, and its usage if that is the higher.
local function import_tier_key(state, meter, tier_key)
  local limit, tier = meter.limit
  if limit.kind == CONCURRENCY then
    tier = load_concurrency(tier_key, limit)
    if not tier then return end
    if tier.extension.sweep_at <= now then sweep_holds(tier, 0) end
    state.used = state.used + tier.extension.held
  else
    tier = load_timed(tier_key, limit)
    if not tier or tier.anchor == 0 then return end
    local imported = select_meter(extend_timed(tier), limit)
    advance(imported, now)
    if imported.used > meter.used then
      meter.used, meter.anchor, meter.carry, meter.log = imported.used, imported.anchor, imported.carry, imported.log
      state.is_changed = true
    end
  end
  state.paused_until = max(state.paused_until, tier.paused_until)
end

-- Brings a key up to date for a call under `limit`, and returns that limit's meter.
function extended.prepare(state, limit, tier_key)
  if not state.extension then extend_timed(state) end
  local extension, meter = state.extension, state
  local meters = extension.meters
  extension.is_prepared = true
  if meters then meter = select_meter(state, limit) else state.limit = limit end
  if extension.sweep_at <= now then
    local expired = sweep_holds(state, limit.hold_life)
    -- A reservation whose holder died is charged its estimate, dated at its expiry.
    for _, hold in ipairs(meters and expired or {}) do
      for _, other in ipairs(meters) do advance(other, hold[2]) end
      charge_key(state, meter, hold[1], hold[2])
    end
  end
  if meters then
    for _, other in ipairs(meters) do advance(other, now) end
  end
  if tier_key and not extension[tier_key] then
    extension[tier_key] = true
    import_tier_key(state, meter, tier_key)
  end
  return meter
end

-- Returns the permits that other processes' waiters need before an incoming request.
function extended.count_ahead(state, queue_id, priority, direction)
  return (count_ahead(state.extension.queue, queue_id, priority, direction * (now + 1)))
end

-- Applies any operation that decides nothing, and returns its status.
function extended.apply(operation, state, meter, amount, amount_if_missing, data, tier_key)
  local extension = state.extension
  if operation == SETTLE then
    local permits = remove_hold(state, data)
    charge_key(state, meter, permits and amount or amount_if_missing, now)
    return permits and OK or HOLD_MISSING
  elseif operation == RENEW then
    local permits = remove_hold(state, data)
    if not permits then return HOLD_MISSING end
    add_hold(state, data, permits, meter.limit.hold_life)
  elseif operation == CHARGE then
    charge_key(state, meter, amount, now)
    return OK
  elseif operation == PAUSE then
    state.paused_until = max(state.paused_until, now + amount)
  elseif operation == RESUME then
    state.paused_until = 0
  elseif operation == RESET and extension.meters then
    restart(meter, now)
    extension.meters, extension.locked_until, extension.level_expires_at = { meter }, 0, 0
  elseif operation == OVERRIDE then
    extension.override = data
  end
  -- Otherwise the next call would import the usage or the pause again.
  if tier_key and extension.meters and (operation == RESET or operation == RESUME) then extension.obsolete_key = tier_key end
  state.is_changed = true
  return OK
end

-- A server that is out of memory refuses a script's first write, unless that write frees memory.
-- So this runs for every key before `save`, and leases can always be released.
function extended.delete(state)
  local extension = state.extension
  if not extension.meters then delete_leases(state) end
  if extension.obsolete_key then call('DEL', extension.obsolete_key) end
end

function extended.save(state)
  if not state.extension.is_prepared then return end
  if state.extension.queue then notify_waiters(state) end
  if state.is_changed then (state.extension.meters and save_extended_timed or save_concurrency)(state) end
end

return extended
