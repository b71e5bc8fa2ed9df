-- Grants a key to a token, if it fits and nobody who came earlier is waiting.
-- KEYS: the locks. ARGV for each: token, TTL, time of arrival, the caller's ticket or ''.
-- Reply for each: 1, or the blocker. A single 1 stands for all.
local function is_passing(key, arrival)
  return redis.pcall('ZRANGE', queue_of(key), '-inf', '(' .. arrival, 'BYSCORE', 'LIMIT', '0', '1')[1]
end

return each(4, function(key, token, ttl, arrival, ticket)
  local lock, mode = take(key), parse(token)
  local waiting, unsettled = ticket ~= '', false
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
  return 1
end)
