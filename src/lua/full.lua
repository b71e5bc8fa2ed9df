-- Comes before the scripts that write to a node that is out. A recovery needs them even if the node's
-- memory is full, and a script that has begun with a removal may go on to add.
local function allow_when_full() redis.call('DEL', ARGV[1] .. 'probe') end

