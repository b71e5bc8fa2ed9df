-- Records that a client has put its leases back, if the node's mark is still the given one.
-- ARGV: the mark, the report. Reply: nothing.
local OWN, mark, report = ARGV[1], ARGV[3], ARGV[4]
allow_when_full()
if redis.call('GET', OWN .. 'mark') == mark then redis.call('ZADD', OWN .. 'reports', '0', report) end
