-- Removes a token from a key, and hands the key to the next waiter.
-- KEYS: the locks. ARGV: their tokens, joined by the byte 255, which is never in UTF-8.
-- Reply for each: 1 if the key had the token, or 0. A single 1 stands for all.
-- release_lone.lua has read `waiters`, and the keys' `values` from the second on.
local i, tokens, slots = 1, string.gmatch(ARGV[3], '[^\255]+'), OWN .. 'slot:'

local function hand_on(lock)
  -- What is left may end sooner, as when the lease was passed to another process.
  if waiters and lock.value then call('SET', due_of(lock.key), '', 'XX', 'PX', digits(RESERVATION)) end
  promote(lock)
end

-- A key that many readers or permits leave is read once, and handed on once.
local shared = {}
local function leave(lock, token)
  local removed = call('ZREM', lock.set, token)
  lock.changed = lock.changed or removed == 1
  return removed
end

local replies = each(0, function(key)
  local token = tokens()
  i = i + 1
  if shared[key] then
    return leave(shared[key], token)
  elseif values[i] == token then
    call('DEL', key)
    if waiters then promote({ key = key }) end
    -- The free slots of a nearly full semaphore would otherwise take a long search to find.
    if string.sub(key, 1, #slots) == slots then
      local slot, name = string.match(key, '^(%d+):(.*)', #slots + 1)
      redis.pcall('ZADD', OWN .. 'freed:' .. name, '0', slot)
      call('PEXPIRE', OWN .. 'freed:' .. name, '900')
    end
  else
    local lock = take(key)
    if is_shared(lock) then
      shared[key] = lock
      return leave(lock, token)
    end
    if not drop(lock, token) then return 0 end
    hand_on(lock)
  end
  return 1
end)
for _, lock in pairs(shared) do
  if lock.changed then
    seal(lock)
    -- Should this fail, the waiters find the key free by themselves.
    pcall(hand_on, lock)
  end
end
return replies
