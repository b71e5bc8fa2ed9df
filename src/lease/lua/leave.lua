-- Takes a ticket out of a key's queue and passes on its reservation.
-- KEYS: the locks. ARGV for each: ticket. Reply for each: 1.
return each(1, function(key, ticket)
  redis.pcall('ZREM', queue_of(key), ticket)
  local lock = take(key)
  drop(lock, ticket)
  promote(lock)
  return 1
end)
