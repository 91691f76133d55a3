-- Answers a batch of calls, in order, at one instant. script.rs writes ARGV[1] and reads the reply.
-- A script's error does not undo its writes, so everything is decided first and written last.

local LIMIT, CALL, PART = '<BddddHc0', '<BBHBHc0', '<HHHbBBdddd'

-- The functions of extended/. Most batches need none, and creating them costs as much as a decision.
local extended

local limits = {}
for i = 1, limit_count do
  local kind, size, refill, period, hold_life, options
  kind, size, refill, period, hold_life, options, request_offset = unpack_at(LIMIT, request, request_offset)
  limits[i] = { kind = kind, size = size, refill = refill, period = period, hold_life = hold_life, options = options }
  if options ~= '' then
    extended = extended or load_extended()
    extended.decode_options(limits[i], options)
  end
end

-- Each key's state by its index in KEYS, false if it is unreadable.
local states = {}
-- The state, meter, amount, `ahead`, `kept`, `holds` and status of each part of a chain.
local chain_parts
local answers, answer_count, overrides, request_bytes = {}, 0, '', #request
local granted_once = pack(ANSWER, 1, OK, 0, 0, 0, 0, 0)

while request_offset <= request_bytes do
  local operation, needs_quota, repeats, part_count, data
  operation, needs_quota, repeats, part_count, data, request_offset = unpack_at(CALL, request, request_offset)

  -- Identical calls arrive as one, with a count. As many are granted as fit every part, after the
  -- permits of the waiters `ahead`, which a probe for 0 permits ignores, and those `kept` from priority 0.
  local granted_count, is_valid = operation == TAKE and repeats or 0, true
  local key, tier_key, limit, direction, holds, priority, amount, ahead, queue_id, kept, state, meter, status
  for i = 1, part_count do
    key, tier_key, limit, direction, holds, priority, amount, ahead, queue_id, kept, request_offset = unpack_at(PART, request, request_offset)
    limit, tier_key, holds = limits[limit], KEYS[tier_key], holds == 1
    local trailer
    state = states[key]
    if state == nil and limit.kind ~= CONCURRENCY then state, trailer = load_timed(KEYS[key], limit) end
    local needs_extension = state == nil or state and (trailer or state.extension or state.limit ~= limit
      or holds or tier_key or limit.lockout or operation > LOOK)
    if needs_extension then
      extended = extended or load_extended()
      if state == nil then state = extended.load_concurrency(KEYS[key], limit) end
      if trailer then state = extended.extend_timed(state, trailer) end
    end
    states[key] = state

    local available, blocked_until = 0, 0
    status, meter = OK, state
    local override = state and state.extension and state.extension.override or ''
    if not state then
      status = UNREADABLE
    elseif limit.kind == CALENDAR and not limit.window_end then
      status = CLOCK_SKEW
    elseif operation <= SERVE and override ~= (limit.override or '') then
      status, overrides = OVERRIDDEN, overrides .. pack('<Hc0', #override, override)
    elseif needs_extension then
      meter = extended.prepare(state, limit, tier_key)
      available, blocked_until = extended.count_available(state, meter, holds), extended.get_blocked_until(state, limit)
      if kept > 0 then state.extension.kept = kept end
      if state.extension.queue and operation <= LOOK then
        ahead = ahead + extended.count_ahead(state, queue_id, priority, direction)
      end
    else
      advance(state, now)
      available, blocked_until = limit.size - state.used, state.paused_until
    end
    if priority > 0 then kept = 0 end
    available = available - kept
    if amount > 0 then available = available - ahead end
    if available <= 0 or blocked_until > now then
      granted_count, is_valid = 0, is_valid and status == OK
    elseif amount * granted_count > available then
      granted_count = floor(available / amount)
    end
    if part_count > 1 then
      chain_parts = chain_parts or {}
      chain_parts[i] = { state, meter, amount, ahead, kept, holds, status }
    end
  end

  for i = 1, part_count do
    if part_count > 1 then state, meter, amount, ahead, kept, holds, status = unpack(chain_parts[i]) end
    local permits, answer = amount * granted_count
    if not is_valid then
      answer = pack(ANSWER, 0, status, 0, 0, 0, 0, 0)
    elseif operation == SERVE then
      answer = extended.serve_waiters(state, meter, data, queue_id, direction)
    elseif operation > SERVE then
      answer = pack(ANSWER, 0, extended.apply(operation, state, meter, amount, ahead, data, tier_key), 0, 0, 0, 0, 0)
    else
      local extension = state.extension
      limit = meter.limit
      if permits > 0 and holds then
        extended.add_hold(state, data, permits, limit.hold_life)
      elseif permits > 0 and extension then
        extended.charge_key(state, meter, permits, now)
      elseif permits > 0 then
        charge(state, permits, now)
        state.is_changed = true
      end
      if granted_count == repeats and needs_quota == 0 then
        answer = repeats == 1 and granted_once or pack(ANSWER, repeats, OK, 0, 0, 0, 0, 0)
      else
        -- A time of 0 or less means that waiting will not help, or is not needed.
        local remaining, more_in, wait, wait_alone = 0, 0, 0, 0
        local available = (extension and extended.count_available(state, meter, holds) or limit.size - meter.used) - kept
        local blocked_for = (extension and extended.get_blocked_until(state, limit) or state.paused_until) - now
        if available > ahead and blocked_for <= 0 then remaining = available - ahead end
        ahead = ahead + kept
        if remaining < limit.size - kept then
          more_in = extension and extended.compute_wait(state, meter, ahead + remaining + 1)
            or compute_wait(meter, ahead + remaining + 1, now)
        end
        if granted_count < repeats and (blocked_for > 0 or available <= 0 or amount > remaining) then
          status, amount = REFUSED, max(amount, 1)
          wait = extension and extended.compute_wait(state, meter, ahead + amount) or compute_wait(meter, ahead + amount, now)
          wait_alone = limit.kind ~= CONCURRENCY and compute_wait(meter, amount + kept, now) or 0
          wait, wait_alone = max(wait, blocked_for), max(wait_alone, blocked_for)
        end
        answer = pack(ANSWER, granted_count, status, remaining, blocked_for > more_in and blocked_for or more_in,
          wait, wait_alone, state.paused_until - now)
      end
    end
    answer_count = answer_count + 1
    answers[answer_count] = answer
  end
end

for i = 1, extended and #KEYS or 0 do
  local state = states[i]
  if state and state.extension then extended.delete(state) end
end
for i = 1, #KEYS do
  local state = states[i]
  if state and state.extension then
    extended.save(state)
  elseif state and state.is_changed then
    save_timed(state, state, false, state.paused_until, 1)
  end
end

return table.concat(answers) .. overrides
