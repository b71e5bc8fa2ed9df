-- Puts a handle's token beside a valid lease's, or where that could be filled in.
-- KEYS: the locks. ARGV for each: the lease's token, the handle's, TTL.
-- Reply for each: 1, 0 if it does not fit or comes too late, or -1 if the lease was broken.
return each(3, function(key, old, new, ttl)
  if broken(old) then return -1 end
  local lock = take(key)
  if spent(new) or (not left(lock, old) and rival(lock, old, new)) then return 0 end
  prolong(lock, new, tonumber(ttl))
  return 1
end)
