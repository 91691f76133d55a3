-- Several limits on one key: during a deploy, after a change of limit, or for another tier.
--
-- The key has a meter for each limit that was applied recently, and every grant is charged to all
-- of them. So each caller sees all grants under its own limit, and a rollback finds its old usage.

local MAX_METERS, MIN_RETENTION, RETENTION_STEP = 4, 60e6, 1e6

-- Returns how long the meter of `limit` is kept after its last use.
local function compute_retention(limit)
  local periods = (limit.kind == BUCKET or limit.kind == RATE) and ceil(limit.size / limit.refill) or 1
  return max(MIN_RETENTION, periods * limit.period) + RETENTION_STEP
end

local function has_log(limit)
  return limit.kind == SLIDING or limit.kind == AT_MOST
end

-- Whether one meter serves both limits, since its usage changes alike under them.
local function can_share_meter(a, b)
  return a.kind == b.kind and a.period == b.period and (a.kind == FIXED or a.refill == b.refill)
end

local function copy_meter(meter)
  return { limit = meter.limit, used = meter.used, anchor = meter.anchor, carry = meter.carry, log = meter.log }
end

local function resize(meter, limit)
  meter.limit = limit
  if limit.kind == BUCKET then
    meter.carry = limit.refill
  elseif limit.kind == FIXED then
    -- Lowering the limit must not turn this window's grants into a debt.
    meter.carry = meter.used > 0 and max(meter.carry, limit.refill) or limit.refill
  end
end

-- Charges permits that were granted under another limit. Only a log counts them beyond its size:
-- any other kind would keep a debt long after that limit has gone.
local function charge_foreign(meter, permits, time, is_capped)
  local limit = meter.limit
  if limit.kind == CALENDAR and meter.used == 0 and not limit.window_end then
    -- Only a caller with that limit knows when its new window ends.
    meter.retained_until = 0
  else
    charge(meter, (is_capped or not has_log(limit)) and min(permits, limit.size - meter.used) or permits, time)
  end
end

-- Returns a meter for `limit` with the usage of `source`. That is dated when the caller changed to
-- `limit`, as in a local limiter, or else at the latest time at which it could have been charged.
local function derive_meter(source, limit)
  local old, changed_at, meter = source.limit, limit.changed_at or 0, copy_meter(source)
  advance(meter, changed_at)
  if old.kind == limit.kind and old.period == limit.period and old.kind <= RATE then
    resize(meter, limit)
    return meter
  end
  local used, anchor, log = meter.used, meter.anchor, meter.log
  meter.limit = limit
  restart(meter, 0)
  local function replay(permits, time)
    time = min(max(time, changed_at), now)
    advance(meter, time)
    charge_foreign(meter, permits, time, time == changed_at)
  end
  if has_log(old) then
    local segment = old.kind == SLIDING and ceil(old.period / old.refill) or 0
    for offset = 1, #log, LOG_ENTRY_BYTES do
      local expires_at, permits = unpack_at(LOG_ENTRY, log, offset)
      replay(permits, limit.changed_at and changed_at >= expires_at - old.period and changed_at
        or expires_at - old.period + segment)
    end
  else
    local charged_by = old.kind <= FIXED and anchor + old.period or anchor
    replay(min(used, limit.size), limit.changed_at and (old.kind == CALENDAR or changed_at >= anchor)
      and changed_at or charged_by)
  end
  return meter
end

-- Returns the key's meter for `limit`, which it makes the first in `meters`.
local function select_meter(state, limit)
  local meters = state.extension.meters
  local meter
  for index, candidate in ipairs(meters) do
    -- A further meter that is not retained has missed a grant in `charge_foreign`.
    if can_share_meter(candidate.limit, limit) and (index == 1 or candidate.retained_until > 0) then
      meter = table.remove(meters, index)
      break
    end
  end
  if meter then
    local old = meter.limit
    if old.size ~= limit.size then
      advance(meter, limit.changed_at or now)
      state.is_changed = true
    end
    resize(meter, limit)
  else
    local source = meters[1]
    meter, state.is_changed = derive_meter(source, limit), true
    if #meters == 1 then
      local current = copy_meter(source)
      advance(current, now)
      source.retained_until = current.used > 0 and now + compute_retention(source.limit) or 0
    end
  end
  for index = #meters, 1, -1 do
    if index >= MAX_METERS or meters[index].retained_until <= now then
      table.remove(meters, index)
      state.is_changed = true
    end
  end
  table.insert(meters, 1, meter)
  if #meters > 1 then
    local retained_until = now + compute_retention(limit)
    if retained_until > (meter.retained_until or 0) + RETENTION_STEP then
      meter.retained_until, state.is_changed = retained_until, true
    end
  end
  return meter
end

-- Charges all of a key's meters, and starts a lock-out if that uses the caller's last permit.
local function charge_key(state, meter, permits, time)
  local extension, limit = state.extension, meter.limit
  if permits <= 0 or not extension.meters then return end
  for _, other in ipairs(extension.meters) do
    (other == meter and charge or charge_foreign)(other, permits, time)
  end
  if limit.lockout and meter.used >= limit.size and extension.locked_until <= time then
    local level = time < extension.level_expires_at and extension.level or 0
    extension.locked_until = time + min(limit.lockout * 2 ^ level, limit.max_lockout)
    extension.level, extension.level_expires_at = min(level + 1, 64), extension.locked_until + limit.max_lockout
  end
  state.is_changed = true
end

