-- Comes before every script. A script that fails half-way is not rolled back, so each checks first.

local P, call = KEYS[1], redis.call

-- In milliseconds, by the store's clock: the only one that all nodes share.
local function now()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function is_alive(node)
  return call('ZSCORE', P .. 'nodes', node) ~= false
end

local function live_nodes()
  return call('ZRANGE', P .. 'nodes', 0, -1)
end

-- A node's name is its process's, a slash, and how many times that has joined.
local function process_of(node)
  return string.match(node, '^[^/]*')
end

local function tell(node, kind, body)
  return call('PUBLISH', P .. 'in:' .. process_of(node), kind .. ' ' .. body)
end

local function tell_all(kind, body)
  for _, node in ipairs(live_nodes()) do tell(node, kind, body) end
end
