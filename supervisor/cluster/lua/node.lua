-- format, secret  The version of all these keys, and the cluster's secret
-- nodes           Sorted set: when each node's lease ends
-- about           Hash: what each node says of itself
-- dead            Set: nodes that can write no more, and whose holdings are yet to be released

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
  return {call('HGETALL', P .. 'about'), call('SMEMBERS', P .. 'dead')}
end

local function join(node, lease, about, format, secret)
  local found = call('GET', P .. 'format') or format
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
