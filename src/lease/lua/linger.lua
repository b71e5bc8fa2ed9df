-- Leaves a released token on its key for a set time.
-- KEYS: the locks. ARGV for each: token, milliseconds. Reply for each: 1 if the key had it, or 0.
return each(2, function(key, token, ms)
  local lock = take(key)
  if not left(lock, token) then return 0 end
  put(lock, token, tonumber(ms))
  call('DEL', due_of(key))
  return 1
end)
