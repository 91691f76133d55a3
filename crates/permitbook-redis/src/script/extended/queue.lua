-- One wait queue across processes.
--
-- Each process orders its own waiters, and has one entry here for each priority: the positions of
-- its first and last waiter, the permits of the first and of all, and when it will call next. A
-- position is the time of arrival, negated in a newest-first queue. Waiters are granted only permits
-- that those before them do not need, so the first one overall is never passed.
--
-- An entry that misses its call is removed. If its process is alive, the next call restores it at
-- the same position.

local ENTRY, SERVE_HEADER, LEVEL, WAITER = '<dc24Bddddd', '<c24HH', '<Bdddd', '<Bddc16'
local HEARTBEAT_INTERVAL, ENTRY_GRACE_PERIOD = 2e6, 0.5e6

local function precedes(a, b)
  if a.priority ~= b.priority then return a.priority > b.priority end
  return a.first < b.first
end

-- Returns the live entries that start at `offset`, or nil if there is none.
local function decode_queue(state, stored, offset, end_offset)
  local queue
  while offset < end_offset do
    local id, address, priority, first, last, first_permits, permits, due_at
    id, address, priority, first, last, first_permits, permits, due_at, offset = unpack_at(ENTRY, stored, offset)
    if due_at + ENTRY_GRACE_PERIOD > now then
      queue = queue or {}
      queue[#queue + 1] = {
        id = id, address = address, priority = priority, first = first, last = last,
        first_permits = first_permits, permits = permits, due_at = due_at,
      }
    else
      state.is_changed = true
    end
  end
  return queue
end

-- Returns the entries as bytes, and when the last one expires.
local function encode_queue(queue)
  if not queue then return '', 0 end
  local pieces, expires_at = {}, 0
  for index, entry in ipairs(queue) do
    pieces[index] = pack(ENTRY, entry.id, entry.address, entry.priority, entry.first, entry.last,
      entry.first_permits, entry.permits, entry.due_at)
    expires_at = max(expires_at, entry.due_at + ENTRY_GRACE_PERIOD)
  end
  return table.concat(pieces), expires_at
end

-- Returns the permits that other processes' waiters need before one at `position`, and when the
-- first of their entries expires. A process's waiters are taken to have arrived evenly.
local function count_ahead(queue, own_id, priority, position)
  local ahead, expires_at = 0, math.huge
  for _, entry in ipairs(queue) do
    if entry.id ~= own_id and (entry.priority > priority or entry.priority == priority and entry.first < position) then
      local permits = entry.permits
      if entry.priority == priority and position < entry.last then
        local fraction = (position - entry.first) / (entry.last - entry.first)
        permits = entry.first_permits + floor((permits - entry.first_permits) * fraction)
      end
      ahead, expires_at = ahead + permits, min(expires_at, entry.due_at + ENTRY_GRACE_PERIOD)
    end
  end
  return ahead, expires_at
end

-- Returns the permits that must be available for the first waiter of `entry` to be granted, and
-- when the first entry ahead of it expires.
local function count_required(extension, entry)
  local ahead, ahead_expires_at = count_ahead(extension.queue, entry.id, entry.priority, entry.first)
  return ahead + entry.first_permits + (entry.priority == 0 and extension.kept or 0), ahead_expires_at
end

-- Returns when the process of `entry` should call, whether its first waiter can be granted now,
-- and the time until it can, or 0 if time alone will not suffice.
local function compute_due_time(state, meter, entry)
  local extension = state.extension
  local required, ahead_expires_at = count_required(extension, entry)
  local wait = max(get_blocked_until(state, meter.limit) - now, 0)
  if count_available(state, meter, true) >= required then
    if wait == 0 then return now, true, 0 end
  else
    local refill_wait = compute_wait_with_holds(state, meter, required)
    wait = refill_wait > 0 and max(wait, refill_wait) or math.huge
  end
  local due_at = min(now + min(wait, HEARTBEAT_INTERVAL), ahead_expires_at,
    extension.held > 0 and extension.sweep_at or math.huge)
  return due_at, false, wait < math.huge and wait or 0
end

-- Holds permits for the longest prefix of the offered waiters that fits, and replaces the caller's
-- entries with those of the rest. Returns the answer.
local function serve_waiters(state, meter, data, queue_id, direction)
  local extension, limit = state.extension, meter.limit
  local queue = extension.queue or {}
  for index = #queue, 1, -1 do
    if queue[index].id == queue_id then
      table.remove(queue, index)
      state.is_changed = true
    end
  end
  extension.queue = queue
  local entries, has_other_entries = {}, #queue > 0
  local address, offered_count, level_count, offset = unpack_at(SERVE_HEADER, data)
  for index = 1, level_count do
    local priority, permits, first_permits, first_age, last_age
    priority, permits, first_permits, first_age, last_age, offset = unpack_at(LEVEL, data, offset)
    entries[index] = {
      id = queue_id, address = address, priority = priority, first = direction * (now - first_age),
      last = direction * (now - last_age), first_permits = first_permits, permits = permits, due_at = 0,
    }
  end
  local is_blocked, granted_count, due_at, wait = get_blocked_until(state, limit) > now, 0, now, 0
  while offset < #data do
    local level_index, age, amount, hold_id, _
    level_index, age, amount, hold_id, offset = unpack_at(WAITER, data, offset)
    local entry = entries[level_index + 1]
    entry.first, entry.first_permits = direction * (now - age), amount
    if granted_count < offered_count and not is_blocked
      and count_available(state, meter, true) >= count_required(extension, entry) then
      add_hold(state, hold_id, amount, limit.hold_life)
      granted_count, entry.permits = granted_count + 1, entry.permits - amount
    else
      due_at, _, wait = compute_due_time(state, meter, entry)
      for index = level_index + 1, level_count do
        entries[index].due_at, queue[#queue + 1] = due_at, entries[index]
      end
      state.is_changed = true
      break
    end
  end
  local is_contended = extension.held > 0 or has_other_entries
  return pack(ANSWER, granted_count, OK, max(count_available(state, meter), 0), due_at - now, wait, is_contended and 0 or wait, 0)
end

-- Tells the processes that should call earlier than they said. After the first one that must still
-- wait, the others are told when it has been served.
local function notify_waiters(state)
  local extension = state.extension
  local meter = extension.meters and extension.meters[1] or state
  table.sort(extension.queue, precedes)
  -- A caller that lacks the key's override cannot tell whose turn it is.
  local knows_limit = extension.override == (meter.limit.override or '')
  for _, entry in ipairs(extension.queue) do
    local due_at, fits = now, true
    if knows_limit then due_at, fits = compute_due_time(state, meter, entry) end
    if due_at < entry.due_at then
      local channel = state.key:match('^[^{]*') .. string.format('wake:%08x%08x', unpack_at('>I4I4', entry.address))
      -- Without the right to publish, this fails. Such a user cannot subscribe either, and polls.
      if type(protected_call('PUBLISH', channel, entry.address:sub(9))) == 'number' then
        entry.due_at, state.is_changed = due_at, true
      end
    end
    if not fits then break end
  end
end

