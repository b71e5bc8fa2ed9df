-- Tries each command that the library uses on a key that never exists, which changes nothing.
-- ARGV[1] starts the library's own keys. With a third argument, it tries nothing.
-- Reply: { the commands that the ACL denies, those that the server lacks }.
if ARGV[3] then return 0 end
local key, denied, disabled = ARGV[1] .. 'probe', {}, {}
for _, command in ipairs({
  { 'GET', key }, { 'MGET', key }, { 'GETRANGE', key, 0, 0 }, { 'SET', key, '', 'XX' }, { 'DEL', key },
  { 'EXISTS', key }, { 'PTTL', key }, { 'PEXPIRE', key, 1 }, { 'PEXPIREAT', key, 1 },
  { 'SCAN', 0, 'MATCH', key, 'COUNT', 1 }, { 'ZADD', key, 'XX', 0, '' }, { 'ZREM', key, '' },
  { 'ZSCORE', key, '' }, { 'ZCARD', key }, { 'ZRANK', key, '' }, { 'ZRANGE', key, 0, 0 },
  { 'ZREMRANGEBYSCORE', key, 0, 0 }, { 'PUBLISH', ARGV[1] .. 'wake:probe', '' },
}) do
  local reply = redis.pcall(unpack(command))
  local err = type(reply) == 'table' and reply.err
  if err and (string.find(err, 'permission') or string.find(err, 'user executing')) then
    denied[#denied + 1] = command[1]
  elseif err and string.find(err, 'Unknown') then
    disabled[#disabled + 1] = command[1]
  end
end
return { denied, disabled }
