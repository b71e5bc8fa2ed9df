-- Puts a new token beside a handle's, if nothing else is in its way.
-- KEYS: the locks. ARGV for each: the handle's token, the new one, TTL, the id of the detached token.
-- Reply for each: the milliseconds that the handle's token has left, as a string; 0 if the key lacks
-- that token; -1 if it was broken; -2 if it is spent; or { a rival, its milliseconds, 0 }.
return each(4, function(key, old, new, ttl, predecessor)
  if spent(old) then return -2 end
  if broken(old) then return -1 end
  local lock = take(key)
  local life = left(lock, old)
  if not life then return 0 end
  local other = rival(lock, old, new, predecessor)
  if other then return { other, left(lock, other) or 0, 0 } end
  prolong(lock, new, tonumber(ttl))
  return digits(life)
end)
