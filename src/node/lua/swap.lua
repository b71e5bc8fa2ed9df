-- Replaces the node's mark, if it is still the given one, and forgets the progress of its repair.
-- ARGV: the old mark or '', the new mark. Reply: 1 if the node now has the new mark, or 0.
local OWN, old, new = ARGV[1], ARGV[3], ARGV[4]
local mark = redis.call('GET', OWN .. 'mark') or ''
if mark ~= old then return mark == new and 1 or 0 end
redis.call('SET', OWN .. 'mark', new)
redis.call('DEL', OWN .. 'repair', OWN .. 'repairer')
return 1
