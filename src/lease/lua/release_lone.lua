-- The start of release.lua, and all of it that most calls run: every key holds only its token, and
-- nobody waits. It stands before the prelude, whose functions take longer to define than this takes.
local values = redis.call('MGET', ARGV[1] .. 'waiting', unpack(KEYS))
-- 'waiting' lasts as long as any queue, and its absence saves looking for each key's.
local waiters = values[1]
if waiters then
  local queues, queue = {}, ARGV[1] .. 'queue:'
  for i, key in ipairs(KEYS) do queues[i] = queue .. key end
  waiters = redis.call('EXISTS', unpack(queues)) > 0
end
-- No token has the separator, so the lists are equal only if each pair is. A missing key fails `concat`.
if not waiters and select(2, pcall(table.concat, values, '\255', 2)) == ARGV[3] then
  redis.call('DEL', unpack(KEYS))
  return 1
end

