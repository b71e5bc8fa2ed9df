-- Puts a client on the roll, and looks at the two entries that have waited longest for that. The
-- clients that have gone thus never much outnumber those that run. A look wakes its client, so an
-- entry gets one every three seconds at most.
-- ARGV: the client's entry. Reply: 1.
local entry, time = ARGV[3], redis.call('TIME')
local now = string.format('%.0f', time[1] * 1e6 + time[2])
-- A script that has begun with a removal may go on to add, even on a node whose memory is full.
if type(redis.pcall('ZREM', roll, entry)) == 'table' then redis.call('DEL', roll) end
local due = string.format('%.0f', now - 3e6)
for _, other in ipairs(redis.call('ZRANGE', roll, '-inf', due, 'BYSCORE', 'LIMIT', '0', '2')) do
  if is_connected(other) then redis.call('ZADD', roll, now, other) else redis.call('ZREM', roll, other) end
end
redis.call('ZADD', roll, now, entry)
return 1
