-- The start of release.lua, and all of it that most calls run. It stands before the prelude, whose
-- functions take longer to define than a release takes.
local values, waiters = redis.call('MGET', unpack(KEYS)), false
do
  local keys, argv, lone, queues, size, queue = KEYS, ARGV, {}, {}, 0, ARGV[1] .. 'queue:'
  for i = 1, #keys do
    if values[i] == argv[i + 2] then
      size = size + 1
      lone[size], queues[size] = keys[i], queue .. keys[i]
    end
  end
  if size > 0 then
    redis.call('DEL', unpack(lone))
    waiters = redis.call('EXISTS', unpack(queues)) > 0
    if size == #keys and not waiters then return 1 end
  end
end

