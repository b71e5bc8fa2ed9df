-- Puts a ticket in a key's queue, or keeps it there, or prolongs its reservation.
-- KEYS: the locks. ARGV for each: ticket, time of arrival, how long the queue lasts, the value of
-- the client's sign of life, and how long that lasts.
-- Reply for each: 1 if the key is reserved for the ticket, or the blocker and how many are ahead.
local signed
return each(5, function(key, ticket, arrival, life, sign, sign_life)
  local lock, mode = take(key), parse(ticket)
  if lock.data then return blocker(lock) end
  if not signed then
    call('SET', alive(ticket), sign, 'PX', sign_life)
    call('SET', OWN .. 'waiting', '', 'PX', life)
    signed = true
  end
  if left(lock, ticket) then
    put(lock, ticket, RESERVATION)
    return 1
  end
  enqueue(key, ticket, arrival, life)
  local ahead = call('ZRANK', queue_of(key), ticket)
  -- Nodes that saw the tickets in another order must come to agree.
  if ahead == 0 and not admits(lock, mode) then unreserve(lock, arrival) end
  local soon = promote(lock)
  if left(lock, ticket) then return 1 end
  local refusal = blocker(lock)
  if mode ~= 'x' then
    call('SET', due_of(key), '', 'PX', digits(math.min(refusal[2] + 1, soon or tonumber(life))))
  end
  refusal[4] = ahead
  return refusal
end)
