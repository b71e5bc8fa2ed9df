-- Takes or keeps the lead of a node's repair, and saves how far it has come.
-- ARGV: the node's mark, the client's id, how long the lead lasts, the progress or ''.
-- Reply: the saved progress or ''; nil if the mark has changed or another client leads.
local OWN, mark, client, life, progress = ARGV[1], unpack(ARGV, 3)
if redis.call('GET', OWN .. 'mark') ~= mark then return false end
if (redis.call('GET', OWN .. 'repairer') or client) ~= client then return false end
redis.call('SET', OWN .. 'repairer', client, 'PX', life)
if progress ~= '' then redis.call('SET', OWN .. 'repair', progress) end
return redis.call('GET', OWN .. 'repair') or ''
