-- One step of a scan that also reads the locks that it finds, changing nothing.
-- ARGV: cursor, how many keys to look at, pattern.
-- Reply: { the next cursor, how many calls it made for single keys, for each lock its key, value and
-- milliseconds in one flat list }. The value is '' if the key has a queue.
local page, found, queues = call('SCAN', ARGV[3], 'MATCH', ARGV[5], 'COUNT', ARGV[4]), {}, {}
local keys, pcall, sub, locks = page[2], redis.pcall, string.sub, 0
local calls, waiters = #keys, call('EXISTS', OWN .. 'waiting') == 1
for i = 1, #keys do
  local key = keys[i]
  local ttl = call('PTTL', key)
  if ttl >= 0 then
    calls = calls + 1
    local value = pcall('GETRANGE', key, '0', '511')
    if type(value) == 'string' and sub(value, 1, #TAG) == TAG then
      found[3 * locks + 1], found[3 * locks + 2], found[3 * locks + 3] = key, value, ttl
      locks = locks + 1
      if waiters then queues[locks] = queue_of(key) end
    end
  end
end
-- Few locks have a queue, so they are asked after many at a time.
for first = 1, #queues, 100 do
  local last = math.min(first + 99, locks)
  if call('EXISTS', unpack(queues, first, last)) > 0 then
    for i = first, last do
      if call('EXISTS', queues[i]) == 1 then found[3 * i - 1] = '' end
    end
  end
end
return { page[1], calls, found }
