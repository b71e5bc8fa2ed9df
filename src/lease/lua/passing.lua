-- Follows the prelude in the scripts that put a new token beside the one that it succeeds.

-- Whether a token is that of a handle which someone has resumed.
local function spent(token)
  local id = id_of(token) or ''
  return string.sub(id, 1, 1) == 'D' and open(OWN .. 'used:' .. id).mode
end

-- A value on the key, other than `old`, that `new` cannot stand beside. Tickets give way, as they do
-- to any lease. A spent token is only a release that this node missed, and is removed. So is the one
-- with the id `predecessor`, if that is given.
local function rival(lock, old, new, predecessor)
  if not lock.mode then return lock.value end
  local mode = parse(new)
  if mode ~= 'x' and lock.mode == mode then return nil end
  for _, entry in ipairs(lock.set and call('ZRANGE', lock.set, '0', '-1') or { lock.value }) do
    local theirs, form = parse(entry)
    if form == ':' and entry ~= old and entry ~= new and (mode == 'x' or theirs ~= mode) then
      local released = predecessor and id_of(entry) == predecessor or spent(entry)
      if not released then return entry end
      drop(lock, entry)
    end
  end
end

