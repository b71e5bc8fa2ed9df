-- Replaces the node's mark and annex, if they are still the given ones, forgets the progress of its
-- repair, and tells every client.
-- ARGV: the old mark or '', the old annex or '', the new mark, the new annex or '' to keep it.
-- Reply: 1 if the node now has the new mark, or 0.
local OWN, old_mark, old_annex, mark, annex = ARGV[1], unpack(ARGV, 3)
local present = redis.pcall('GET', OWN .. 'mark') or ''
if type(present) ~= 'string' then return { err = 'RUBBISH ' .. OWN .. 'mark' } end
if present ~= old_mark or (redis.call('MGET', OWN .. 'annex')[1] or '') ~= old_annex then
  return present == mark and 1 or 0
end
allow_when_full()
redis.call('DEL', OWN .. 'repair', OWN .. 'repairer', OWN .. 'reports', OWN .. 'reclaimed', OWN .. 'attended')
redis.call('SET', OWN .. 'mark', mark)
if annex ~= '' then
  local time = redis.call('TIME')
  redis.call('SET', OWN .. 'annex', string.format('%.0f ', time[1] * 1000 + time[2] / 1000) .. annex)
end
redis.pcall('PUBLISH', OWN .. 'wake:all', '')
return 1
