-- Lengthens a token's life. It never shortens it, and never brings a token back.
-- KEYS: the locks. ARGV for each: token, TTL.
-- Reply for each: 1, 0 if the key lacks the token, or -1 if the lease was broken.
local values, i = call('MGET', unpack(KEYS)), 0
-- A key with many readers or permits is read once, and given its new expiry once.
local sets, unsealed = {}, {}
local replies = each(2, function(key, token, ttl)
  i = i + 1
  if broken(token) then return -1 end
  if values[i] == token then
    if call('PTTL', key) < tonumber(ttl) then call('PEXPIRE', key, ttl) end
    return 1
  end
  local lock = sets[key] or take(key)
  local life = lock.set and left(lock, token)
  if not life then return 0 end
  if not sets[key] then sets[key], unsealed[#unsealed + 1] = lock, lock end
  if life < tonumber(ttl) then call('ZADD', lock.set, digits(now() + ttl), token) end
  return 1
end)
for _, lock in ipairs(unsealed) do seal(lock) end
return replies
