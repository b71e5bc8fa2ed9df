-- One step of a scan for the library's own keys under every prefix, changing nothing.
-- ARGV: cursor, how many keys to look at, the node's hash tag.
-- Reply: { the next cursor, how many calls it made for single keys, the keys found }. Those are the
-- marks and the keys that hold rubbish, each as { key, 1 if it holds rubbish }.
local RESERVED, KINDS = '__redlock:', {
  mark = 'string', annex = 'string', fence = 'string', repair = 'string',
  broken = 'expiring', waiting = 'expiring', repairer = 'expiring',
  ['alive:'] = 'expiring', ['due:'] = 'expiring', ['slot:'] = 'expiring', ['witness:'] = 'expiring',
  ['claim:'] = 'expiring', ['used:'] = 'expiring',
  register = 'set', roll = 'set', reports = 'set', reclaimed = 'set', lingering = 'set',
  ['set:'] = 'set', ['queue:'] = 'set', ['freed:'] = 'set',
}

-- Any other error is the ACL's, which may keep this user out of other prefixes.
local function wrong_type(...)
  local reply = redis.pcall(...)
  return type(reply) == 'table' and reply.err and string.find(reply.err, 'WRONGTYPE') ~= nil
end

local function is_rubbish(key, kind)
  if kind == 'set' then return wrong_type('ZCARD', key) end
  return wrong_type('GETRANGE', key, '0', '0') or kind == 'expiring' and redis.pcall('PTTL', key) == -1
end

-- A resource may have the reserved word in its name.
local function is_lock(key)
  return redis.pcall('GETRANGE', key, '0', '4') == 'rlk1:'
end

local page, found = redis.call('SCAN', ARGV[3], 'MATCH', ARGV[5] .. '*' .. RESERVED .. '*', 'COUNT', ARGV[4]), {}
for _, key in ipairs(page[2]) do
  local name = string.match(key, RESERVED .. '([^:]*:?)')
  local rubbish = KINDS[name] and is_rubbish(key, KINDS[name])
  if (rubbish or name == 'mark') and not is_lock(key) then found[#found + 1] = { key, rubbish and 1 or 0 } end
end
return { page[1], 3 * #page[2], found }
