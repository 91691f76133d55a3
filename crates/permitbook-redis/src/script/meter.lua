-- How the timed kinds count: the twin of permitbook's algorithms, in whole microseconds.
--
-- A limit is (kind, size, refill, period). A meter is a limit and its usage (used, anchor, carry,
-- log). docs/redis-format.md says what each field means for each kind. Lua's numbers are doubles,
-- and the client's bounds on a limit keep every stored value an integer below 2^53.

local BUCKET, FIXED, RATE, SLIDING, AT_MOST, CONCURRENCY, CALENDAR = 1, 2, 3, 4, 5, 6, 7
local MAX_USED = 4e15
-- Up to this many permits, AT_MOST logs each timestamp separately. Above it, each segment.
local MAX_EXACT_PERMITS = 100
local LOG_ENTRY, LOG_ENTRY_BYTES = '<dd', 16
local pack, unpack_at, ceil, floor, min, max =
  struct.pack, struct.unpack, math.ceil, math.floor, math.min, math.max

-- Returns the quotient and remainder of a * b / c, exact even where a * b exceeds 2^53.
local function multiply_divide(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  local quotient, remainder, whole, part = 0, 0, floor(a / c), a % c
  while b > 0 do
    if b % 2 == 1 then
      quotient, remainder = quotient + whole, remainder + part
      if remainder >= c then quotient, remainder = quotient + 1, remainder - c end
    end
    whole, part, b = whole * 2, part * 2, floor(b / 2)
    if part >= c then whole, part = whole + 1, part - c end
  end
  return quotient, remainder
end

-- Clears the usage. The next period starts at `time`.
local function restart(meter, time)
  local limit = meter.limit
  meter.used, meter.anchor, meter.carry, meter.log = 0, time, limit.kind <= FIXED and limit.refill or 0, ''
end

-- Applies the refills up to `time`. A time before the meter's own changes nothing.
local function advance(meter, time)
  local elapsed = time - meter.anchor
  if elapsed < 0 then return end
  if meter.used == 0 then return restart(meter, time) end
  local limit, returned = meter.limit, 0
  local kind, period = limit.kind, limit.period
  if kind == RATE then
    local part
    returned, part = multiply_divide(elapsed, limit.refill, period)
    part = part + meter.carry
    if part >= period then returned, part = returned + 1, part - period end
    meter.anchor, meter.carry = time, part
  elseif kind == CALENDAR then
    returned = meter.used
  else
    local periods = (elapsed - elapsed % period) / period
    meter.anchor = meter.anchor + periods * period
    if kind >= SLIDING then
      local log, offset = meter.log, 1
      while offset < #log do
        local expires_at, permits = unpack_at(LOG_ENTRY, log, offset)
        if expires_at > time then break end
        returned, offset = returned + permits, offset + LOG_ENTRY_BYTES
      end
      if offset > 1 then meter.log = log:sub(offset) end
    elseif periods > 0 then
      returned, meter.carry = meter.carry + (periods - 1) * limit.refill, limit.refill
    end
  end
  if returned < meter.used then meter.used = meter.used - returned else restart(meter, time) end
end

-- Counts `permits` as used at `time`, to which the meter has been advanced.
local function charge(meter, permits, time)
  local limit, used = meter.limit, meter.used
  local kind, period = limit.kind, limit.period
  if kind == FIXED and used + permits > limit.size then
    -- An overrun is debt, so it goes above all that the end of a lowered window will clear.
    permits = permits - max(limit.size - used, 0) + max(meter.carry - used, 0)
  elseif kind == CALENDAR and used == 0 then
    if time < limit.window_start then return end
    meter.anchor = limit.window_end
  end
  if permits > MAX_USED - used then permits = MAX_USED - used end
  if permits <= 0 then return end
  meter.used = used + permits
  if kind < SLIDING or kind == CALENDAR then return end

  -- An AT_MOST charge expires after one period, and a SLIDING one a period after its segment began.
  local log, anchor, segments, expires_at = meter.log, meter.anchor, limit.refill, time + period
  if kind == SLIDING then
    local segment = multiply_divide(max(time - anchor, 0), segments, period)
    local offset, remainder = multiply_divide(segment + segments, period, segments)
    expires_at = anchor + offset + (remainder > 0 and 1 or 0)
  end
  if #log > 0 then
    local newest_expires_at, newest_permits = unpack_at(LOG_ENTRY, log, #log - LOG_ENTRY_BYTES + 1)
    -- An entry's expiry never decreases, even if the clock stepped back.
    local should_merge = newest_expires_at >= expires_at
    if should_merge then
      expires_at = newest_expires_at
    elseif kind == AT_MOST and (limit.size > MAX_EXACT_PERMITS or used >= MAX_EXACT_PERMITS) then
      -- Segment boundaries repeat every period, so two charges share a segment if their expiries do.
      should_merge = multiply_divide(newest_expires_at - anchor, segments, period)
        == multiply_divide(expires_at - anchor, segments, period)
    end
    if should_merge then
      log, permits = #log > LOG_ENTRY_BYTES and log:sub(1, -LOG_ENTRY_BYTES - 1) or '', newest_permits + permits
    end
  end
  meter.log = log .. pack(LOG_ENTRY, expires_at, permits)
end

-- Returns when `permits` of those in use, at least one, will have been refilled.
local function compute_refill_time(meter, permits)
  local limit, carry = meter.limit, meter.carry
  local kind, refill = limit.kind, limit.refill
  if kind <= FIXED then
    -- The larger step of a lowered window clears only what is in use.
    if carry > refill then carry = min(carry, max(meter.used, refill)) end
    local later_periods = permits > carry and ceil((permits - carry) / refill) or 0
    return meter.anchor + (1 + later_periods) * limit.period
  elseif kind == RATE then
    local time, part = multiply_divide(permits, limit.period, refill)
    return meter.anchor + time + ceil((part - carry) / refill)
  elseif kind == CALENDAR then
    return meter.used > 0 and meter.anchor or limit.window_end
  end
  local log = meter.log
  local offset = permits == meter.used and #log - LOG_ENTRY_BYTES + 1 or 1
  while true do
    local expires_at, expiring = unpack_at(LOG_ENTRY, log, offset)
    permits, offset = permits - expiring, offset + LOG_ENTRY_BYTES
    if permits <= 0 or offset > #log then return expires_at end
  end
end

-- Returns the time from `now` until `permits` are available. They exceed the limit only with the
-- permits of waiters, which must each be granted and expire again, one limit's worth in a period.
local function compute_wait(meter, permits, now)
  local limit, wait = meter.limit, 0
  local size = limit.size
  if permits > size and limit.kind >= SLIDING then
    local rounds = ceil(permits / size) - 1
    permits, wait = permits - rounds * size, rounds * limit.period
    if limit.kind == CALENDAR and permits <= size - meter.used then
      return limit.window_end - now + wait - limit.period
    end
  end
  local missing = permits - (size - meter.used)
  return missing > 0 and compute_refill_time(meter, missing) - now + wait or wait
end

