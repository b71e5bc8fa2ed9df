-- Reads or writes a value, unless a higher fencing token has been seen for it.
-- KEYS: the value, its highest token; with a TTL, also the readers' note.
-- ARGV: the token; for a write, the new value, and its TTL in milliseconds unless that is kept.
-- Reply: { the highest token, the value if this is a read that was allowed }; nil for a lock.
local token, new, ttl = ARGV[1], ARGV[2], ARGV[3]
if clashes(new, ttl) then return false end
local newest = redis.call('GET', KEYS[2]) or ''
if above(newest, token) then return { newest, false } end

if not new then
  local value = redis.call('GET', KEYS[1])
  keep(KEYS[2], token, time_left())
  return { token, value }
elseif ttl then
  local note = redis.call('GET', KEYS[3])
  keep(KEYS[2], token, tonumber(ttl))
  if note then keep(KEYS[3], note, tonumber(ttl)) end
  redis.call('SET', KEYS[1], new, 'PX', ttl)
else
  -- A value that has expired is written anew, for good.
  keep(KEYS[2], token, redis.call('PTTL', KEYS[1]) >= 0 and time_left())
  redis.call('SET', KEYS[1], new, 'KEEPTTL')
end
return { token, false }
