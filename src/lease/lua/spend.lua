-- Records that a caller has resumed a handle. A node says yes only while it has no other's receipt.
-- KEYS: the handle's 'used' key. ARGV for each: the caller's receipt, TTL.
-- Reply for each: 1, or -2 if the key has another receipt too.
return each(2, function(key, receipt, ttl)
  local lock = take(key)
  if lock.value and not lock.mode then clear(lock) end
  prolong(lock, receipt, tonumber(ttl))
  return count(lock) == 1 and 1 or -2
end)
