-- board              Hash: `epoch` names this run of the store, which began for us at `since`;
--                    `version` grows at each change, and is about the time in microseconds
-- board:members      Hash: each process's last call
-- board:topics       Hash: for each topic, each process's stake. Tables are MessagePack
-- board:changed      Sorted set: the version of each topic
-- board:starts:TOPIC Sorted set: the versions at which its requests of the last minute started
-- board:told         Set: the processes that have been told of a change, and have yet to call

local BOARD, MEMBERS, TOPICS = P .. 'board', P .. 'board:members', P .. 'board:topics'
local CHANGED, TOLD = P .. 'board:changed', P .. 'board:told'
local STARTS, SPENDING = P .. 'board:starts:', 'spent:'
local MINUTE, DAY = 6e4, 864e5
-- A process that has been silent for so long is not waited for. It keeps what it has.
local ALERT_FOR = 3000

local me, time, version
-- `live` has the processes whose nodes have a lease, and `alert` those of them that call.
local live, alert = {}, {}

local function digits(number) return string.format('%.0f', number) end
local function is_spending(name) return string.sub(name, 1, #SPENDING) == SPENDING end

local function next_version()
  version = math.max(version + 1, time * 1000)
  return version
end

local topics, written = {}, {}

local function topic(name)
  if not topics[name] then
    local packed = call('HGET', TOPICS, name)
    topics[name] = packed and cmsgpack.unpack(packed) or {}
    for process in pairs(is_spending(name) and {} or topics[name]) do
      if not live[process] then topics[name][process] = nil end
    end
  end
  return topics[name]
end

local function post(name, stake)
  local before = topic(name)[me]
  stake.ticket = stake.wants and (before and before.ticket or next_version())
  topic(name)[me], written[name] = next(stake) and stake or nil, true
end

local function holds(name, count, _, ceiling, plus)
  local sum, ticket = 0, topic(name)[me] and topic(name)[me].ticket or math.huge
  if count == 'starts' then
    sum = call('ZCOUNT', STARTS .. name, '(' .. digits((time - MINUTE) * 1000), '+inf')
  end
  for process, stake in pairs(topic(name)) do
    sum = sum + (stake.has and stake.has[count] or 0)
    if alert[process] and stake.wants and stake.ticket < ticket then
      sum = sum + (stake.wants[count] or 0)
    end
  end
  for _, stake in pairs(plus == '' and {} or topic(plus)) do sum = sum + stake.has.dollars end
  return sum < ceiling
end

local function take(name, count, amount)
  local stake = topic(name)[me] or {}
  if count == 'starts' then
    call('ZREMRANGEBYSCORE', STARTS .. name, 0, (time - MINUTE) * 1000)
    call('ZADD', STARTS .. name, next_version(), version)
    call('PEXPIRE', STARTS .. name, MINUTE)
  else
    stake.has = stake.has or {}
    stake.has[count] = (stake.has[count] or 0) + amount
    -- It has had its turn.
    stake.ticket = stake.ticket and next_version()
    topic(name)[me] = stake
  end
  written[name] = true
end

local function grant(stages)
  for number, claims in ipairs(stages) do
    for _, claim in ipairs(claims) do
      if not holds(unpack(claim)) then return number - 1 end
    end
    for _, claim in ipairs(claims) do take(unpack(claim)) end
  end
  return #stages
end

local function save()
  for name in pairs(written) do
    if next(topics[name]) then
      call('HSET', TOPICS, name, cmsgpack.pack(topics[name]))
    else
      call('HDEL', TOPICS, name)
    end
    call('ZADD', CHANGED, next_version(), name)
  end
  local too_old = (time - 33 * DAY) * 1000
  for _, name in ipairs(call('ZRANGE', CHANGED, 0, too_old, 'BYSCORE', 'LIMIT', 0, 100)) do
    call('ZREM', CHANGED, name)
    call('HDEL', TOPICS, name)
  end
  call('HSET', BOARD, 'version', version)
end

local function changes(after)
  local found = {}
  after = '(' .. digits(after)
  for n, name in ipairs(call('ZRANGE', CHANGED, after, '+inf', 'BYSCORE')) do
    local starts = is_spending(name) and {} or call('ZRANGE', STARTS .. name, after, '+inf', 'BYSCORE')
    found[n] = {name, call('HGET', TOPICS, name), starts}
  end
  return found
end

-- A store that has restarted, failed over or been emptied may have lost seats. It grants nothing
-- until each process that it or a caller knows of has posted all its stakes, or a lease has passed.
local function take_roll(request)
  local epoch, since, last = unpack(call('HMGET', BOARD, 'epoch', 'since', 'version'))
  local run = string.match(call('INFO', 'server'), 'run_id:(%x+)')
  if not epoch or string.sub(epoch, 1, #run) ~= run then
    epoch, since = run .. time, time
    call('HSET', BOARD, 'epoch', epoch, 'since', since)
  end
  version = tonumber(last) or 0
  local is_new = time < since + request.lease
  for _, peer in ipairs(is_new and request.epoch ~= epoch and request.peers or {}) do
    call('HSETNX', MEMBERS, peer, cmsgpack.pack({epoch = '', number = 0, time = 0}))
  end
  for _, node in ipairs(live_nodes()) do live[process_of(node)] = true end
  -- A caller that is new itself knows of nobody, so the others get a moment to connect.
  local is_learning = time < since + 500
  local members, all = {}, call('HGETALL', MEMBERS)
  for n = 1, #all, 2 do
    local process, member = all[n], cmsgpack.unpack(all[n + 1])
    if is_new and member.epoch ~= epoch and not (process == me and live[me]) then
      is_learning = true
    elseif live[process] then
      members[process], alert[process] = member, time < member.time + ALERT_FOR or nil
    else
      call('HDEL', MEMBERS, process)
      call('SREM', TOLD, process)
    end
  end
  return epoch, members, is_learning
end

-- Stakes are totals, never differences, so a call that is repeated or lost does no harm.
local function sync(packed)
  local request = cmsgpack.unpack(packed)
  me, time = request.process, now()
  local epoch, members, is_learning = take_roll(request)
  local member = members[me]
  if not live[me] or (member and member.number >= request.number) then return false end
  if not request.is_whole and not (member and member.epoch == epoch) then return {} end
  member = {epoch = epoch, number = request.number, time = time}
  call('HSET', MEMBERS, me, cmsgpack.pack(member))
  call('SREM', TOLD, me)

  for name, stake in pairs(request.stakes) do post(name, stake) end
  local granted, is_news = {}, request.is_news
  for n, stages in ipairs(is_learning and {} or request.asks) do
    granted[n] = grant(stages)
    is_news = is_news or granted[n] > 0
  end
  save()

  local others = {}
  for process in pairs(live) do
    if process ~= me then
      others[#others + 1] = {process, alert[process] and 1 or 0}
      if is_news and call('SADD', TOLD, process) == 1 then tell(process, 'board', '') end
    end
  end
  return {epoch, time, version, others, granted, changes(request.is_whole and 0 or request.version)}
end
