-- Follows the prelude in the scripts that write to a node that is out, whose mark is ARGV[3].
local RECLAIMED = OWN .. 'reclaimed'

-- Whether one token is a handle's, and the other that of the lease which is passing to it or from it.
-- Their ids then have the same time after the first digit. On a node that has lost data, the handle's
-- is more likely left from a snapshot.
local function are_passing(one, other)
  if not string.find(ARGV[3], '"cause":"displaced"', 1, true) then return false end
  one, other = id_of(one) or '', id_of(other) or ''
  return (string.sub(one, 1, 1) == 'D') ~= (string.sub(other, 1, 1) == 'D')
    and string.sub(one, 2, 12) == string.sub(other, 2, 12)
end

-- The entries of a key that a token cannot stand beside; nil if a holder has put one of them back.
local function rivals(lock, token)
  local mode, found = parse(token), {}
  if not lock.value or lock.value == token or (mode ~= 'x' and lock.mode == mode) then return found end
  for _, entry in ipairs(lock.set and call('ZRANGE', lock.set, '0', '-1') or { lock.value }) do
    if entry ~= token and (mode == 'x' or parse(entry) ~= mode) and not are_passing(entry, token) then
      if call('ZSCORE', RECLAIMED, id_of(entry) or '') then return nil end
      found[#found + 1] = entry
    end
  end
  return found
end

