-- Grants a key to a token, if it fits and nobody who came earlier is waiting.
-- KEYS: the locks. ARGV for each: token, TTL, time of arrival, the caller's ticket or ''.
-- Reply for each: 1, or the blocker. A single 1 stands for all.
local function is_passing(key, arrival)
  return redis.pcall('ZRANGE', queue_of(key), '-inf', '(' .. arrival, 'BYSCORE', 'LIMIT', '0', '1')[1]
end

-- While nobody waits, a free key takes one call, and so do further readers or permits of a key. It
-- stays in `shared` until something else is done to it, and is then given its new expiry once.
local is_quiet, shared = call('EXISTS', OWN .. 'waiting') == 0, {}
local function settle(key)
  local lock = shared[key]
  shared[key] = nil
  -- If its first entry had only a moment left, the key may have gone meanwhile.
  call('SET', key, lock.value)
  seal(lock)
end

local replies = each(4, function(key, token, ttl, arrival, ticket)
  local waiting, unsettled, known = ticket ~= '', false, shared[key]
  if known then
    if not waiting and admits(known, (parse(token))) then
      call('ZADD', known.set, 'GT', digits(now() + ttl), token)
      return 1
    end
    settle(key)
  end
  if is_quiet and not waiting and call('SET', key, token, 'NX', 'PX', ttl) then return 1 end
  local lock, mode = take(key), parse(token)
  if not left(lock, token) then
    if waiting and drop(lock, ticket) then
      -- Its turn has come.
    elseif is_passing(key, arrival) then
      promote(lock)
      if not (waiting and drop(lock, ticket)) and is_passing(key, arrival) then return blocker(lock) end
    elseif waiting then
      -- Its reservation has lapsed or is yet to come, and those who came later give way.
      if not admits(lock, mode) then unreserve(lock, arrival) end
      unsettled = true
    end
    if not admits(lock, mode) then
      promote(lock)
      return blocker(lock)
    end
  end
  prolong(lock, token, tonumber(ttl))
  if waiting then redis.pcall('ZREM', queue_of(key), ticket) end
  if unsettled then promote(lock) end
  if is_quiet and is_shared(lock) then shared[key] = lock end
  return 1
end)
for key in pairs(shared) do settle(key) end
return replies
