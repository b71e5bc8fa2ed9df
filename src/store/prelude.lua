-- The start of every store script. KEYS[1] is the user's key.

-- Whether the library would take this value on the user's key for a lock, under any prefix.
local function is_lock(value, will_expire)
  return type(value) == 'string'
    and string.find(value, '^rlk1:%d+:%w+[:?*]')
    and (will_expire or redis.call('PTTL', KEYS[1]) >= 0)
end

-- Whether the key is a lock, or would pass for one with the value `new`. A value written there
-- would expire with the lock, or be cleared by a repair.
local function clashes(new, ttl)
  return is_lock(redis.pcall('GET', KEYS[1])) or is_lock(new, ttl)
end

-- How long, in milliseconds, a value's companions outlast it: a day.
local GRACE = 86400000

-- The milliseconds that the value has left, or nil if it does not expire. KEYS[2] is its highest
-- token. A missing value has expired if that token expires; otherwise it may yet be written for good.
local function time_left()
  local left = redis.call('PTTL', KEYS[1])
  if left >= 0 then return left end
  if left == -2 and redis.call('PTTL', KEYS[2]) >= 0 then return 0 end
end

-- Has a companion hold `text` for as long as the value, which has `left`, needs it.
local function keep(key, text, left)
  if left then
    redis.call('SET', key, text, 'PX', string.format('%.0f', left + GRACE))
  elseif redis.call('GET', key) ~= text or redis.call('PTTL', key) >= 0 then
    redis.call('SET', key, text)
  end
end

-- Tokens are compared as decimal strings, since a Lua number cannot hold every one exactly.
local function above(a, b) return #a > #b or (#a == #b and a > b) end

