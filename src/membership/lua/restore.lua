-- Writes entries to a node under repair, if its mark is still the given one.
-- KEYS: the locks. ARGV: the mark, a floor for the fencing counter, and for each key an entry
-- and its milliseconds, or 0 to remove it.
-- A token that its holder has put back needs no copy, and may since have been released. An entry that
-- such a token excludes is left from an old copy of the data. Both are skipped.
-- Reply: nil if the mark has changed; else for each key 1, or 0 if a foreign value is in the way.
if call('GET', OWN .. 'mark') ~= ARGV[3] then return false end
allow_when_full()
if tonumber(ARGV[4]) > tonumber(counter() or ARGV[4]) then call('SET', COUNTER, ARGV[4]) end
local reclaims = call('EXISTS', RECLAIMED) == 1
return each(2, function(key, entry, ms)
  if reclaims and key ~= OWN .. 'broken' and call('ZSCORE', RECLAIMED, id_of(entry) or '') then return 1 end
  local lock = take(key)
  if ms == '0' then
    drop(lock, entry)
  elseif lock.value and not lock.mode then
    return 0
  elseif rivals(lock, entry) then
    prolong(lock, entry, tonumber(ms))
  end
  return 1
end, 4)
