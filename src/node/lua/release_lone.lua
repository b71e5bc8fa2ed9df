-- The start of release.lua, and all of it that most calls run: every key holds only its token, and
-- nobody waits. It stands before the prelude, whose functions take longer to define than this takes.
-- 'waiting' exists while any queue does, which saves looking for each key's queue.
local values = redis.call('MGET', ARGV[1] .. 'waiting', unpack(KEYS))
local lone, waiters = {}, table.remove(values, 1)
do
  local keys, argv, size = KEYS, ARGV, 0
  for i = 1, #keys do
    if values[i] == argv[i + 2] then
      size = size + 1
      lone[size] = keys[i]
    end
  end
  if size > 0 then redis.call('DEL', unpack(lone)) end
  if size > 1 and waiters then
    local queues, queue = {}, argv[1] .. 'queue:'
    for i = 1, size do queues[i] = queue .. lone[i] end
    waiters = redis.call('EXISTS', unpack(queues)) > 0
  end
  if size == #keys and not waiters then return 1 end
end
