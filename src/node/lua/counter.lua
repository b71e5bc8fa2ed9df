-- Reads the fencing counter. ARGV[1] starts the library's own keys. Reply: the counter.
return redis.call('GET', ARGV[1] .. 'fence') or '0'
