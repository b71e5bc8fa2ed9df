-- The start of every lock script: reading and changing the entries of a key.
-- ARGV[1] starts the library's own keys and ARGV[2] starts its tokens.
--
-- A key with one entry holds it as a plain string. A key with more holds '<tag><mode>*', where the
-- mode is 'm' if they differ, and the entries are in a sorted set, scored by expiry.
local OWN, TAG = ARGV[1], ARGV[2]
local call = redis.call

-- Some servers pass large Lua numbers on in exponent form. All are slow to format small ones, so
-- the scripts give constant arguments as strings.
local function digits(number) return string.format('%.0f', number) end

local clock
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

-- The mode of an entry, and its form: ':' for a token, '?' for a ticket, '*' for a set.
local function parse(value)
  if string.sub(value, 1, #TAG) == TAG then return string.match(value, '^(%w+)([:?*])', #TAG + 1) end
end

local function id_of(entry) return string.match(entry, '[:?](%x+):', #TAG + 1) end

local function clear(lock)
  if lock.set then call('DEL', lock.key, lock.set) else call('DEL', lock.key) end
  lock.value, lock.mode, lock.set = nil, nil, nil
end

-- Makes a set and its key expire with the last entry.
local function seal(lock)
  local last = call('ZRANGE', lock.set, '-1', '-1', 'WITHSCORES')[2]
  if not last or tonumber(last) < now() then return clear(lock) end
  last = digits(last + 1)
  call('PEXPIREAT', lock.key, last)
  call('PEXPIREAT', lock.set, last)
end

-- Reads a key, changing nothing. `value` is nil if it is free; `mode` is nil unless it is ours;
-- `data` is set if it cannot be anybody's lock. A user's large string is never read whole.
local function open(key)
  local lock, ttl = { key = key }, call('PTTL', key)
  if ttl == -2 then return lock end
  local value = ttl >= 0 and redis.pcall('GETRANGE', key, '0', '511')
  if type(value) ~= 'string' then
    lock.value, lock.data = '', true
    return lock
  end
  local mode, form = parse(value)
  lock.value, lock.ttl, lock.mode = value, ttl, mode
  if form == '*' then lock.set = OWN .. 'set:' .. key end
  return lock
end

-- Reads a key in order to change it, and removes the entries that have expired.
local function take(key)
  local lock = open(key)
  if lock.set and call('ZREMRANGEBYSCORE', lock.set, '-inf', digits(now() - 1)) > 0 then seal(lock) end
  return lock
end

-- The milliseconds that an entry has left, or nil if the key lacks it.
local function left(lock, entry)
  if not lock.set then return lock.value == entry and lock.ttl or nil end
  local expiry = call('ZSCORE', lock.set, entry)
  return expiry and tonumber(expiry) >= now() and expiry - now() or nil
end

local function count(lock)
  return lock.set and call('ZCARD', lock.set) or lock.value and 1 or 0
end

-- Makes an entry last exactly `ms` from now, beside any others. The key must be free or ours.
local function put(lock, entry, ms)
  local mode = parse(entry)
  if not lock.value or lock.value == entry then
    call('SET', lock.key, entry, 'PX', digits(ms))
    lock.value, lock.ttl, lock.mode = entry, ms, mode
    return
  end
  if mode ~= lock.mode then mode = 'm' end
  if not lock.set then
    local set = OWN .. 'set:' .. lock.key
    clock = nil -- An older reading than the TTL's would shorten the first entry.
    call('DEL', set)
    call('ZADD', set, digits(now() + lock.ttl + 1), lock.value)
    lock.set = set
  end
  call('ZADD', lock.set, digits(now() + ms), entry)
  local value = TAG .. mode .. '*'
  -- Even if it had this value: before Redis 7.2 the clock runs during a script, so an earlier `seal`
  -- may have deleted the key.
  call('SET', lock.key, value)
  lock.value, lock.mode = value, mode
  seal(lock)
end

-- Makes an entry last at least `ms` from now.
local function prolong(lock, entry, ms)
  if (left(lock, entry) or -1) < ms then put(lock, entry, ms) end
end

-- Removes an entry, and says whether the key had it.
local function drop(lock, entry)
  if lock.set then
    if call('ZREM', lock.set, entry) == 0 then return false end
    seal(lock)
    -- A lease that has changed hands is a plain string again, which is smaller and quicker.
    if lock.mode == 'x' and count(lock) == 1 then
      local only = call('ZRANGE', lock.set, '0', '0', 'WITHSCORES')
      clear(lock)
      put(lock, only[1], math.max(only[2] - now(), 0) + 1)
    end
  elseif lock.value == entry then
    clear(lock)
  else
    return false
  end
  return true
end

-- Whether an operator has broken the lease with this token.
local tombstones
local function broken(token)
  tombstones = tombstones or open(OWN .. 'broken')
  return tombstones.value and left(tombstones, TAG .. 'r:' .. id_of(token) .. ':')
end

-- Calls `step(key, ...)` for each key with its `width` arguments, which follow ARGV[skip], and
-- lists the replies. An error, such as full memory, is the reply for that key alone.
local function each(width, step, skip)
  local replies = {}
  -- In a Cluster, this key stands for none.
  if KEYS[1] == OWN .. 'probe' then return replies end
  for i, key in ipairs(KEYS) do
    local first = (skip or 2) + (i - 1) * width + 1
    local ok, reply = pcall(step, key, unpack(ARGV, first, first + width - 1))
    if ok then
      replies[i] = reply
    else
      replies[i] = { err = type(reply) == 'table' and reply.err or tostring(reply) }
    end
  end
  return replies
end

