-- Follows tickets.lua in scripts that admit: who fits on a key, and whose turn it is.
--
-- Tickets stand in a sorted set, by arrival. One whose turn has come leaves the set and becomes an
-- entry of the key, which reserves the key until its waiter takes it or the reservation lapses. So
-- no step depends on the length of the queue. Only `admits` bears on safety: whatever else is found
-- in a queue is thrown away, and waiters join again.
local RESERVATION = 1000

local function admits(lock, mode)
  if not lock.value then return true end
  if mode == 'x' then return false end
  if lock.mode == 'm' then
    for _, entry in ipairs(call('ZRANGE', lock.set, '0', '-1')) do
      if parse(entry) ~= mode then return false end
    end
  elseif lock.mode ~= mode then
    return false
  end
  return mode == 'r' or count(lock) < tonumber(string.sub(mode, 2))
end

-- Whether a key has several readers, or several permits, and nothing else.
local function is_shared(lock) return lock.set and lock.mode ~= 'x' and lock.mode ~= 'm' end

-- Sends a message to the client of a ticket. Returns how long the key may be kept for it, or nil if
-- the client is gone: it has given no sign of life, or it listened and its connection has closed.
local function hail(ticket, message)
  local sign = alive(ticket)
  local heard = redis.pcall('PUBLISH', OWN .. 'wake:' .. string.sub(sign, -32, -17), message)
  local life = call('PTTL', sign)
  if life <= 0 or heard == 0 and redis.pcall('GET', sign) == 'listens' then return nil end
  return math.min(life, RESERVATION)
end

-- When the waiter with this ticket came. Release 0.1 has that only in the queue.
local function arrival_of(ticket) return string.match(ticket, '^%w+%?%d+%.(%d+)', #TAG + 1) end

-- Reserves the key for the waiters that now fit, and wakes them. If it stops at one that keeps
-- out others who might fit, it returns how soon that one must be looked at again.
local function promote(lock)
  local queue, last = queue_of(lock.key), nil
  while not lock.value or lock.mode and lock.mode ~= 'x' do
    local ticket = redis.pcall('ZRANGE', queue, '0', '0')[1]
    if not ticket or ticket == last then return end
    local mode, life = parse(ticket), nil
    if mode and admits(lock, mode) then
      -- A waiter that is only taken for gone hears this too, and so joins again.
      local named = arrival_of(ticket) and ticket .. '\255' .. resource_of(lock.key)
      life = hail(ticket, named or id_of(ticket) or '')
    elseif mode then
      if mode == lock.mode then return end
      life = hail(ticket, '')
      if life then return life end
    end
    -- A ticket that does not tell its arrival could not be put back, and so stays.
    if not life or arrival_of(ticket) then call('ZREM', queue, ticket) end
    if life then
      put(lock, ticket, life)
      call('SET', due_of(lock.key), '', 'XX', 'PX', digits(life))
    end
    last = ticket
  end
end

-- Puts a ticket in the queue, which is made to last `ms`.
local function enqueue(key, ticket, arrival, ms)
  local queue = queue_of(key)
  if type(redis.pcall('ZADD', queue, arrival, ticket)) == 'table' then
    call('DEL', queue)
    call('ZADD', queue, arrival, ticket)
  end
  call('PEXPIRE', queue, ms)
end

-- Sends those back to the queue who have the key reserved and came no earlier than `arrival`.
local function unreserve(lock, arrival)
  local entries = { lock.mode and lock.value }
  if lock.set then
    local soon = digits(now() + RESERVATION)
    entries = call('ZRANGE', lock.set, '-inf', soon, 'BYSCORE', 'LIMIT', '0', '256')
  end
  for _, entry in ipairs(entries) do
    local came = arrival_of(entry)
    if select(2, parse(entry)) == '?' and tonumber(came or arrival) >= tonumber(arrival) then
      drop(lock, entry)
      -- Longer than any waiter leaves its ticket alone.
      if came then enqueue(lock.key, entry, came, '60000') end
    end
  end
end

-- A refusal: { the newest entry, the milliseconds until the first expires or -1 for data, a checksum
-- of a small set's entries }.
local function blocker(lock)
  if lock.data then return { '', -1, 0 } end
  if not lock.set then return { lock.value or '', lock.ttl or 0, 0 } end
  local first = call('ZRANGE', lock.set, '0', '0', 'WITHSCORES')[2] or now()
  local sum = 0
  for _, entry in ipairs(count(lock) <= 32 and call('ZRANGE', lock.set, '0', '-1') or {}) do
    sum = sum + tonumber(string.sub(id_of(entry), -6), 16)
  end
  return { call('ZRANGE', lock.set, '-1', '-1')[1] or '', math.max(first - now(), 0), sum }
end

