-- Puts valid leases' tokens back on a node that is out, if its mark is still the given one.
-- KEYS: the locks. ARGV: the mark, and for each key a token and its TTL.
-- Reply: nil if the mark has changed; else for each key 1, 0 if a foreign value or a rival that was
-- put back first is in the way, or -1 if the lease was broken.
if call('GET', OWN .. 'mark') ~= ARGV[3] then return false end
allow_when_full()
local back = {}
local replies = each(2, function(key, token, ttl)
  if broken(token) then return -1 end
  if not call('SET', key, token, 'NX', 'PX', ttl) then
    local lock = take(key)
    local stale = (lock.mode or not lock.value) and rivals(lock, token)
    if not stale then return 0 end
    -- The lease is valid, so whatever it excludes is left from an old copy of the data.
    for _, entry in ipairs(stale) do drop(lock, entry) end
    prolong(take(key), token, tonumber(ttl))
  end
  back[#back + 1] = '0'
  back[#back + 1] = id_of(token)
  return 1
end, 3)
if #back > 0 then call('ZADD', RECLAIMED, unpack(back)) end
return replies
