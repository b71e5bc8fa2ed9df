-- Finds free slots of a semaphore, looking upwards from one slot and wrapping around.
-- ARGV: the semaphore's name, its size, the first slot to look at. Reply: some free slots.
local name, size, start = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local free = {}
for from = 0, size - 1, 32 do
  local keys = {}
  for i = 1, math.min(32, size - from) do
    keys[i] = OWN .. 'slot:' .. (start + from + i - 1) % size .. ':' .. name
  end
  for i, value in ipairs(call('MGET', unpack(keys))) do
    if not value then free[#free + 1] = (start + from + i - 1) % size end
  end
  if #free > 0 then break end
end
return free
