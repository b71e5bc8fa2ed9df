-- Reads a value for one of several readers, unless a writer with a higher token has been seen.
-- KEYS: the value, its highest token, the readers' note. ARGV: the token.
-- Reply: { the token, the value }, or { the writer's token, nil } if that is higher; nil for a lock.
--
-- Readers raise the highest token like anyone else, which is what refuses a late writer. Their note
-- is '<the token that they raised it to> <the last writer's token>'. If the highest token is not
-- the one in the note, a writer has been here since. So writers need know nothing of the note.
if clashes() then return false end
local token, newest = ARGV[1], redis.call('GET', KEYS[2]) or ''
local raised, writer = string.match(redis.call('GET', KEYS[3]) or '', '^(%d+) (%d*)$')
if raised ~= newest then writer = newest end
if above(writer, token) then return { writer, false } end
local value = redis.call('GET', KEYS[1])
if above(token, newest) then
  local left = time_left()
  keep(KEYS[2], token, left)
  keep(KEYS[3], token .. ' ' .. writer, left)
end
return { token, value }
