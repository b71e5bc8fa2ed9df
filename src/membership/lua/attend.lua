-- Adds to the time for which a recovery's leaders have been in touch with the node under this mark.
-- ARGV: the node's mark, the milliseconds to add. Reply: the total, or nil if the mark has changed.
local key, mark, more = ARGV[1] .. 'attended', unpack(ARGV, 3)
local present, before = unpack(redis.call('MGET', ARGV[1] .. 'mark', key))
if present ~= mark then return false end
local total = tonumber(string.match(before or '', '^%d%d?%d?%d?$') or 0) + more
allow_when_full()
redis.call('SET', key, math.min(total, 9999))
return total
