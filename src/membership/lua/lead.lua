-- Takes or keeps the lead of a node's repair, and saves how far it has come.
-- ARGV: the node's mark, the client's id, how long the lead lasts, the progress or ''.
-- Reply: the saved progress or ''; nil if the mark has changed; the size of the roll if another
-- client leads.
local OWN, mark, client, life, progress = ARGV[1], unpack(ARGV, 3)
if redis.call('GET', OWN .. 'mark') ~= mark then return false end
-- A lead lasts a second at most. Anything else in these two keys is rubbish, and is overwritten.
local leader, saved = unpack(redis.call('MGET', OWN .. 'repairer', OWN .. 'repair'))
local left = redis.call('PTTL', OWN .. 'repairer')
if leader and leader ~= client and left >= 0 and left <= 1000 then
  return redis.call('ZCARD', OWN .. 'roll')
end
allow_when_full()
redis.call('SET', OWN .. 'repairer', client, 'PX', life)
if progress == '' then return saved or '' end
redis.call('SET', OWN .. 'repair', progress)
return progress
