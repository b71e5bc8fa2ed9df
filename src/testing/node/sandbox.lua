-- Sets up what Redis gives a script.
-- Argument: a function that runs a command and returns its reply and whether that is an error.
-- Returns: the function that runs a script, given the number of keys, the keys and the arguments.
local command = ...

redis = {
  call = function(...)
    local reply, failed = command(...)
    if failed then error(reply) end
    return reply
  end,
  pcall = function(...) return (command(...)) end,
  error_reply = function(text) return { err = text } end,
  status_reply = function(text) return { ok = text } end,
}
KEYS, ARGV = {}, {}
io, os, package, require, debug, print = nil

setmetatable(_G, {
  __index = function(_, name) error('read of the unknown global ' .. name, 2) end,
  __newindex = function(_, name) error('write to the global ' .. name, 2) end,
})

return function(script, key_count, ...)
  KEYS, ARGV = { unpack({ ... }, 1, key_count) }, { select(key_count + 1, ...) }
  local finished, reply = pcall(script)
  if finished or type(reply) == 'table' then return reply end
  error(reply, 0)
end
