-- Raises the fencing counter for a holder: to the number that it proposes, to one drawn here, or to
-- at least one that was drawn before.
-- KEYS: the locks. ARGV for each: token, the number, this node's seat, and the modulus or 0 to store.
-- Reply for each: the number as a string, 0 if the key lacks the token, or -1 if it was broken.

-- Repair can leave several tokens on a key. A reservation or a handle's token draws no number, and is no rival.
local function has_rival(lock, token)
  if not lock.set or parse(token) ~= 'x' then return false end
  for _, entry in ipairs(call('ZRANGE', lock.set, '0', '-1')) do
    local draws = select(2, parse(entry)) ~= '?' and string.sub(id_of(entry) or '', 1, 1) ~= 'D'
    if entry ~= token and draws then return true end
  end
end

local values, i, stored, raised, micros = call('MGET', unpack(KEYS)), 0
local replies = each(4, function(key, token, number, seat, modulus)
  i = i + 1
  if broken(token) then return -1 end
  if values[i] ~= token then
    local lock = take(key)
    if not left(lock, token) then return 0 end
    if has_rival(lock, token) then return { err = 'RIVAL another token is on the key' } end
  end
  if not stored then
    local text, rubbish = counter()
    if rubbish then return rubbish end
    stored = tonumber(text)
  end
  number = tonumber(number)
  if modulus ~= '0' then
    if not micros then
      -- The clock keeps numbers rising after a total wipe. The cap keeps them exact in Lua.
      local time = call('TIME')
      micros = math.min(time[1] * 1e6 + time[2], 2 ^ 52)
    end
    -- A proposal far from the clock would spoil that, unless the counter is already beyond it.
    local fit = math.abs(number - micros) <= 5e5 or (stored > micros and number <= stored + 1e3)
    if number <= stored or not fit then
      -- Each seat has its own remainder, and proposals the last, so no two draws are the same.
      number = math.max(stored + 1, micros)
      number = number + (seat + modulus - math.fmod(number, modulus)) % modulus
    end
  end
  if number > stored then stored, raised = number, true end
  return digits(number)
end)
-- If this fails, the error is the reply for every key.
if raised then call('SET', COUNTER, digits(stored)) end
return replies
