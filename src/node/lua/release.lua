-- Removes a token from a key, and hands the key to the next waiter.
-- KEYS: the locks. ARGV for each: token.
-- Reply for each: 1 if the key had the token, or 0. A single 1 stands for all.
local values, plain, queues = call('MGET', unpack(KEYS)), {}, {}
local size, queue = 0, queue_of('')
for i, key in ipairs(KEYS) do
  if values[i] == ARGV[i + 2] then
    size = size + 1
    plain[size], queues[size] = key, queue .. key
  end
end
local waiters = false
if size > 0 then
  call('DEL', unpack(plain))
  waiters = call('EXISTS', unpack(queues)) > 0
  if size == #KEYS and not waiters then return 1 end
end

local i = 0
return each(1, function(key, token)
  i = i + 1
  if values[i] == token then
    if waiters then promote(take(key)) end
  else
    local lock = take(key)
    if not drop(lock, token) then return 0 end
    promote(lock)
  end
  return 1
end)
