-- Takes, keeps or gives up a place among the witnesses. Clients on one host fail together, so a host
-- with no place takes one from a host that has several.
-- ARGV: the client as '<id>@<host>', the number of places, and how long a place lasts or 0 to give it up.
-- Reply: 1 if the client now has a place, or 0.
local client, places, life = ARGV[3], {}, ARGV[5]
for place = 1, tonumber(ARGV[4]) do places[place] = ARGV[1] .. 'witness:' .. place end
local function host_of(occupant) return string.sub(occupant, 18) end

local own, vacant, second
local hosts = {}
for place, occupant in ipairs(redis.call('MGET', unpack(places))) do
  if not occupant then
    vacant = vacant or places[place]
  else
    if occupant == client then own = places[place] end
    if hosts[host_of(occupant)] then second = places[place] end
    hosts[host_of(occupant)] = true
  end
end
if life == '0' then
  if own then redis.call('DEL', own) end
  return 0
end
local place = own or vacant or (not hosts[host_of(client)] and second)
if not place then return 0 end
redis.call('SET', place, client, 'PX', life)
return 1
