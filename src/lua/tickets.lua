-- Follows the prelude in scripts that look at waiters: where tickets are, and who is behind one.
-- A ticket is '<tag><mode>?<serial>.<arrival>.<tasks>?<client>:<holder>'.
local function queue_of(key) return OWN .. 'queue:' .. key end

-- The sign of life that stands for all tickets of a client.
local function alive(ticket) return OWN .. 'alive:' .. (id_of(ticket) or '') end

local function resource_of(key) return string.sub(key, #OWN - #'__redlock:' + 1) end

-- A key that expires when readers or permits should ask again, as something may have lapsed.
local function due_of(key) return OWN .. 'due:' .. resource_of(key) end

