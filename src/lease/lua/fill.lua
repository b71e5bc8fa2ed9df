-- Puts a valid lease's token on a node that lacks it, ahead of any waiter.
-- KEYS: the locks. ARGV for each: token, TTL.
-- Reply for each: 1, 0 if it does not fit, or -1 if the lease was broken.
return each(2, function(key, token, ttl)
  if broken(token) then return -1 end
  local lock, mode = take(key), parse(token)
  if not left(lock, token) then
    if not admits(lock, mode) then unreserve(lock, '0') end
    if not admits(lock, mode) then return 0 end
  end
  prolong(lock, token, tonumber(ttl))
  return 1
end)
