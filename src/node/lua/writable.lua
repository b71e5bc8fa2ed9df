-- Fails as a grant would on a node that is full or cannot save. The key never exists, so nothing changes.
-- ARGV[1] starts the library's own keys. Reply: nothing, or the node's error.
return redis.pcall('SET', ARGV[1] .. 'probe', '', 'XX')
