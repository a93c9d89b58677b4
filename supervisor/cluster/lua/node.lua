-- format, secret  The version of all these keys, and the cluster's secret
-- nodes           Sorted set: when each node's lease ends
-- about           Hash: what each node says of itself
-- dead            Set: nodes that can write no more, and whose holdings are yet to be released
-- revoked         Sorted set: how often each key's links were revoked, and under `*` everybody's
-- keys_at:SEAT    The keys that a node had last, and with no SEAT those that any node had

local KEYS_SECONDS = 90 * 86400

local function retire(node)
  if call('ZREM', P .. 'nodes', node) == 1 then
    call('HDEL', P .. 'about', node)
    call('SADD', P .. 'dead', node)
    tell_all('nodes', '')
  end
end

local function beat(node, lease, about, may_reap)
  if not is_alive(node) then return false end
  call('ZADD', P .. 'nodes', now() + lease, node)
  call('HSET', P .. 'about', node, about)
  if may_reap == '1' then
    for _, other in ipairs(call('ZRANGE', P .. 'nodes', 0, now(), 'BYSCORE')) do retire(other) end
  end
  -- An inbox that hears nothing knows that its connection is dead.
  tell(node, 'beat', '')
  return {call('HGETALL', P .. 'about'), call('SMEMBERS', P .. 'dead'), call('INFO', 'memory')}
end

local function format_of_keys() return call('GET', P .. 'format') end

local function join(node, lease, about, format, secret)
  local found = format_of_keys() or format
  if found ~= format then return {found} end
  call('SET', P .. 'format', format)
  call('SET', P .. 'secret', secret, 'NX')
  local function count(name) return tonumber(string.match(name, '%d+$')) end
  for _, other in ipairs(live_nodes()) do
    if process_of(other) == process_of(node) and count(other) < count(node) then retire(other) end
  end
  call('ZADD', P .. 'nodes', now() + lease, node)
  return {format, call('GET', P .. 'secret'), beat(node, lease, about, '0')}
end

local function announce(node, lease, about)
  beat(node, lease, about, '0')
  tell_all('nodes', '')
end

local function forget(node)
  call('SREM', P .. 'dead', node)
end

-- `owners` is empty if they have not changed. A new seat may be an old node's replacement.
local function revocations(seat, owners, known)
  for owner, count in pairs(cmsgpack.unpack(known)) do
    call('ZADD', P .. 'revoked', 'GT', count, owner)
  end
  if owners ~= '' then
    local before, kept = call('GET', P .. 'keys_at:' .. seat) or call('GET', P .. 'keys_at:'), {}
    for _, owner in ipairs(cmsgpack.unpack(owners)) do kept[owner] = true end
    for _, owner in ipairs(before and cmsgpack.unpack(before) or {}) do
      if not kept[owner] then call('ZINCRBY', P .. 'revoked', 1, owner) end
    end
    call('SET', P .. 'keys_at:' .. seat, owners, 'EX', KEYS_SECONDS)
    call('SET', P .. 'keys_at:', owners)
  end
  return call('ZRANGE', P .. 'revoked', 0, -1, 'WITHSCORES')
end
