-- The start of acquire.lua, and all of it that a hand-over runs: every key is reserved for the
-- caller alone. Like release_lone.lua, it spares the node the prelude.
if ARGV[6] ~= '' then
  local values, i = redis.call('MGET', unpack(KEYS)), 1
  -- A request with no ticket gives '', which somebody's empty string must not match.
  while values[i] and values[i] == ARGV[4 * i + 2] and values[i] ~= '' do i = i + 1 end
  if i > #KEYS then
    for i, key in ipairs(KEYS) do
      redis.call('SET', key, ARGV[4 * i - 1], 'PX', ARGV[4 * i])
      -- A release by a client of 0.1 leaves the ticket in the queue.
      redis.pcall('ZREM', ARGV[1] .. 'queue:' .. key, values[i])
    end
    return 1
  end
end

