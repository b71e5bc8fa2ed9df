-- Reads or writes a value, unless a higher fencing token has been seen for it.
-- KEYS: the value, its highest token. ARGV: the token, and the new value if this is a write.
-- Reply: { the highest token, the value if this is a read that was allowed }.
local token, newest = ARGV[1], redis.call('GET', KEYS[2]) or ''
-- Tokens are compared as decimal strings, since a Lua number cannot hold every one exactly.
if #newest > #token or (#newest == #token and newest > token) then return { newest, false } end
local value = not ARGV[2] and redis.call('GET', KEYS[1])
if newest ~= token then redis.call('SET', KEYS[2], token) end
if ARGV[2] then redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL') end
return { token, value }
