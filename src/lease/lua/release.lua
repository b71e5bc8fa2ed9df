-- Removes a token from a key, and hands the key to the next waiter.
-- KEYS: the locks. ARGV: their tokens, joined by the byte 255, which is never in UTF-8.
-- Reply for each: 1 if the key had the token, or 0. A single 1 stands for all.
-- release_lone.lua has read `values` and `waiters`.
local i, tokens, slots = 0, string.gmatch(ARGV[3], '[^\255]+'), OWN .. 'slot:'
return each(0, function(key)
  local token = tokens()
  i = i + 1
  if values[i] == token then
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
    if not drop(lock, token) then return 0 end
    -- What is left may end sooner, as when the lease was passed to another process.
    if waiters and lock.value then call('SET', due_of(key), '', 'XX', 'PX', digits(RESERVATION)) end
    promote(lock)
  end
  return 1
end)
