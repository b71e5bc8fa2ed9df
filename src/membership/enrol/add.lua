-- Adds members to a set that is scored by expiry, or lengthens them, and drops those that have ended.
-- KEYS: the set. ARGV: the number of witnesses to tell, or 0; then for each member its text and its
-- milliseconds, or 0 to remove it. Reply: 1.
local OWN, witnesses, set = ARGV[1], tonumber(ARGV[3]), KEYS[1]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A script that has begun with a removal may go on to add, even on a node whose memory is full.
if type(redis.pcall('ZREMRANGEBYSCORE', set, '-inf', string.format('%.0f', now))) == 'table' then
  redis.call('DEL', set)
end

local channels = {}
if witnesses > 0 then
  local places = {}
  for place = 1, witnesses do places[place] = OWN .. 'witness:' .. place end
  for _, client in ipairs(redis.call('MGET', unpack(places))) do
    if client then channels[#channels + 1] = OWN .. 'wake:' .. string.sub(client, 1, 16) end
  end
end

for i = 4, #ARGV, 2 do
  local member, ms = ARGV[i], ARGV[i + 1]
  if ms == '0' then
    redis.call('ZREM', set, member)
  else
    redis.call('ZADD', set, 'GT', string.format('%.0f', now + ms + 1), member)
    for _, channel in ipairs(channels) do redis.pcall('PUBLISH', channel, ms .. ' ' .. member) end
  end
end
return 1
