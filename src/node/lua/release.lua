-- Removes a token from a key, and hands the key to the next waiter.
-- KEYS: the locks. ARGV for each: token.
-- Reply for each: 1 if the key had the token, or 0. A single 1 stands for all.
-- release_lone.lua has read `values` and `waiters`, and deleted the keys that held only their token.
local i, slots = 0, OWN .. 'slot:'
return each(1, function(key, token)
  i = i + 1
  if values[i] == token then
    if waiters then promote({ key = key }) end
    -- The free slots of a nearly full semaphore would otherwise take a long search to find.
    if string.sub(key, 1, #slots) == slots then
      local slot, name = string.match(key, '^(%d+):(.*)', #slots + 1)
      redis.pcall('ZADD', OWN .. 'freed:' .. name, '0', slot)
      call('PEXPIRE', OWN .. 'freed:' .. name, '900')
    end
  else
    local lock = take(key)
    if not drop(lock, token) then return 0 end
    promote(lock)
  end
  return 1
end)
