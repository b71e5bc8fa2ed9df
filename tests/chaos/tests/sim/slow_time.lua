-- Goes before a script on the real server, to give it the simulated time: the last two arguments.
-- A simulated millisecond of TTL is stored as SCALE real ones, so none passes during the test.
local SCALE = 1000000
local micros, seconds = table.remove(ARGV), table.remove(ARGV)
local real = redis
local function scaled(ms)
  return ms + 0 <= 0 and 0 or string.format('%.0f', (ms + 1) * SCALE - 1)
end
local function through(call)
  return function(name, key, a, b, c, d, ...)
    if name == 'TIME' then return { seconds, micros } end
    if name == 'PTTL' then
      local left = call(name, key)
      return left < 0 and left or math.floor(left / SCALE)
    end
    if name == 'PEXPIRE' then return call(name, key, scaled(a)) end
    if name == 'PEXPIREAT' then
      return call('PEXPIRE', key, scaled(a - seconds * 1000 - math.floor(micros / 1000)))
    end
    if name == 'SET' and b == 'PX' then c = scaled(c) end
    if name == 'SET' and c == 'PX' then d = scaled(d) end
    local reply = call(unpack({ name, key, a, b, c, d, ... }))
    -- The order within a page is the server's own business.
    if name == 'SCAN' then table.sort(reply[2]) end
    return reply
  end
end
local redis = { call = through(real.call), pcall = through(real.pcall) }
