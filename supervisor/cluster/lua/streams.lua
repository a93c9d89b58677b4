-- s:ID    Hash: a stream's `record` in JSON, its `node`, the last `seq` stored, and more
-- r:ID    Its request
-- c:ID    Stream: its chunks. Each entry is a row of lines, under the row's last `seq`
-- own:NODE  Set: the streams that a node holds
-- q:LINE  Sorted set: the streams of one owner for one upstream that no node holds, oldest first
-- lines   Sorted set: the lines that have streams, in the order of their turns
-- due     Sorted set: when each of those streams is to be claimed out of turn
-- waiting, waiting_bytes  Hashes: how much of the queue each owner has, and under '' all of them
-- ids, created, ended  Sorted sets: all streams, by id, by time, and if ended by number. Each owner
--         has these too, as ids:OWNER and so on
-- keys:OWNER  Hash: the stream of each idempotency key
-- content, bare  Sorted sets: ended streams with content and without, in the order they expire
-- bytes   Hash: the room that ended streams' `content` and `records` take

local PAGE_BYTES, CLAIM_BYTES, NEWS_BYTES = 256 * 1024, 4 * 1024 * 1024, 1024 * 1024
-- What a record's hash and index entries take, beyond its JSON.
local RECORD_BYTES = 1500

local function get(id, ...) return unpack(call('HMGET', P .. 's:' .. id, ...)) end
local function set(id, ...) call('HSET', P .. 's:' .. id, ...) end
local function unset(id, ...) call('HDEL', P .. 's:' .. id, ...) end

local function index(command, name, owner, ...)
  call(command, P .. name, ...)
  call(command, P .. name .. ':' .. owner, ...)
end

local function index_of(name, owner)
  return P .. name .. (owner == '' and '' or ':' .. owner)
end

local function create(id, new)
  set(id, 'owner', new.owner, 'created', new.created, 'seq', 0, 'n', call('INCR', P .. 'n'))
  for _, name in ipairs({'line', 'origin', 'due', 'key', 'trace'}) do
    if new[name] then set(id, name, new[name]) end
  end
  if new.key then call('HSETNX', P .. 'keys:' .. new.owner, new.key, id) end
  if new.request then call('SET', P .. 'r:' .. id, new.request) end
  index('ZADD', 'ids', new.owner, 0, id)
  index('ZADD', 'created', new.owner, new.created, id)
end

-- The queue

local function count_waiting(id, is_waiting)
  local owner, counted = get(id, 'owner', 'counted')
  if is_waiting == (counted ~= false) then return end
  local size = counted or call('STRLEN', P .. 'r:' .. id) + RECORD_BYTES
  for name, amount in pairs({waiting = 1, waiting_bytes = size}) do
    for _, whose in ipairs({owner, ''}) do
      if call('HINCRBY', P .. name, whose, is_waiting and amount or -amount) == 0 then
        call('HDEL', P .. name, whose)
      end
    end
  end
  if is_waiting then set(id, 'counted', size) else unset(id, 'counted') end
end

local function take(id, node)
  local line, holder = get(id, 'line', 'node')
  if holder then call('SREM', P .. 'own:' .. holder, id) end
  if line and call('ZREM', P .. 'q:' .. line, id) == 1 and call('EXISTS', P .. 'q:' .. line) == 0 then
    call('ZREM', P .. 'lines', line)
  end
  call('ZREM', P .. 'due', id)
  call('SADD', P .. 'own:' .. node, id)
  set(id, 'node', node)
end

-- One that has been sent, or cannot be run elsewhere, does not wait for its turn to be seen to.
local function let_go(id, is_deferred)
  local holder, line, created, due, sent, cancelled =
    get(id, 'node', 'line', 'created', 'due', 'sent', 'cancelled')
  if holder then call('SREM', P .. 'own:' .. holder, id) end
  unset(id, 'node')
  if is_deferred and sent == '1' then sent, due = false, false end
  local is_urgent = sent == '1' or cancelled or not line
  if is_urgent or due then call('ZADD', P .. 'due', is_urgent and 0 or due, id) end
  if line then
    count_waiting(id, true)
    call('ZADD', P .. 'q:' .. line, created, id)
    return call('ZADD', P .. 'lines', 'NX', 0, line) == 1 or is_urgent
  end
  return true
end

-- For a stream that this node cannot run.
local function defer(node, id, line)
  if get(id, 'node') ~= node then return end
  set(id, 'line', line)
  if let_go(id, true) then tell_all('work', '') end
end

local function claim(node, wish)
  local found, size = {}, 0
  local function has_room() return #found < wish.most and size < CLAIM_BYTES end
  local function add(id)
    take(id, node)
    local request = call('GET', P .. 'r:' .. id)
    size = size + #(request or '')
    found[#found + 1] = {id, request, get(id, 'record', 'seq', 'line', 'cancelled', 'trace', 'origin')}
  end
  for _, id in ipairs(wish.ids) do
    local owner, holder, ended = get(id, 'owner', 'node', 'ended_by')
    if owner and not (holder or ended) then add(id) end
  end
  for _, id in ipairs(call('ZRANGE', P .. 'due', 0, now() / 1000, 'BYSCORE', 'LIMIT', 0, wish.due)) do
    if size < CLAIM_BYTES then add(id) end
  end
  for _, line in ipairs(has_room() and call('ZRANGE', P .. 'lines', 0, -1) or {}) do
    local room = wish.ahead - (wish.held[line] or 0)
    if room > 0 and has_room() then
      call('ZADD', P .. 'lines', call('INCR', P .. 'turn'), line)
      for _, id in ipairs(call('ZRANGE', P .. 'q:' .. line, 0, room - 1)) do
        if has_room() then add(id) end
      end
    end
  end
  return found
end

-- The queue's limits are the caller's to judge. `most` and `most_bytes` are what it may reach.
local function accept(node, packed)
  local new = cmsgpack.unpack(packed)
  if not is_alive(node) then return {'fenced'} end
  local id, home = new.id, get(new.id, 'home')
  if home then return {home} end
  local first = new.key and call('HGET', P .. 'keys:' .. new.owner, new.key)
  if first then return {'repeat', (get(first, 'record'))} end
  local function total(name) return tonumber(call('HGET', P .. name, '') or 0) end
  if new.most and (total('waiting') > new.most or total('waiting_bytes') > new.most_bytes) then
    return {'full', call('HGETALL', P .. 'waiting'), call('HGETALL', P .. 'waiting_bytes')}
  end
  create(id, new)
  local stays = not new.line or (new.may_stay and call('EXISTS', P .. 'q:' .. new.line) == 0)
  home = stays and 'here' or 'queue'
  set(id, 'record', new.record, 'home', home)
  count_waiting(id, new.most ~= nil)
  if stays then take(id, node) elseif let_go(id) then tell_all('work', '') end
  return {home}
end

-- What a dead node held. If it has joined again, it goes on with those that only it can run.
local function release(node)
  local heir
  for _, other in ipairs(live_nodes()) do
    if process_of(other) == process_of(node) then heir = other end
  end
  for _, id in ipairs(call('SRANDMEMBER', P .. 'own:' .. node, 500)) do
    if heir and not get(id, 'line') then take(id, heir) else let_go(id) end
  end
  call('DEL', P .. 'round:' .. node)
  tell_all('work', '')
  return call('SCARD', P .. 'own:' .. node)
end

-- Returns whether it has ended, and who holds it; or nothing if there is no such stream.
local function cancel(id)
  local owner, holder, ended = get(id, 'owner', 'node', 'ended_by')
  if not owner then return false end
  if not ended then set(id, 'cancelled', 1) end
  if holder then tell(holder, 'cancel', id) end
  return {ended, holder}
end

-- Recording

local function finish(id, node, record)
  local owner, created, n = get(id, 'owner', 'created', 'n')
  count_waiting(id, false)
  call('SREM', P .. 'own:' .. node, id)
  unset(id, 'node', 'line', 'origin', 'due', 'sent', 'trace', 'watchers', 'cancelled')
  set(id, 'ended_by', process_of(node), 'size', #record + RECORD_BYTES)
  call('HINCRBY', P .. 'bytes', 'records', #record + RECORD_BYTES)
  index('ZADD', 'ended', owner, n, id)
  local bytes = 0
  for _, kind in ipairs({'r:', 'c:'}) do
    bytes = bytes + (call('MEMORY', 'USAGE', P .. kind .. id, 'SAMPLES', 0) or 0)
  end
  if bytes == 0 then return call('ZADD', P .. 'bare', created, id) end
  set(id, 'bytes', bytes)
  call('HINCRBY', P .. 'bytes', 'content', bytes)
  call('ZADD', P .. 'content', now(), id)
end

-- Returns nothing if it is written, and otherwise why not, or the `seq` to go on from.
local function update(node, news, id, before, last, lines, change)
  local seq, holder, watchers = get(id, 'seq', 'node', 'watchers')
  if not seq then
    if not (change and change.owner) then return 'missing' end
    create(id, change)
    set(id, 'record', change.record)
    seq = 0
  end
  if holder ~= node then
    local ended_by, line, bytes, deleted = get(id, 'ended_by', 'line', 'bytes', 'deleted')
    if ended_by then
      local is_end = change and change.state == 'ended'
      -- It was taken for interrupted while its node was cut off. Its usage is known after all.
      if is_end and not (bytes or deleted or change.kept) then set(id, 'record', change.record) end
      return not (is_end and ended_by == process_of(node)) and 'lost' or nil
    end
    if holder and (line or process_of(holder) ~= process_of(node)) then return 'lost' end
    take(id, node)
  end
  if tonumber(seq) ~= before then return tonumber(seq) end
  if last > before then
    call('XADD', P .. 'c:' .. id, string.format('%d-0', last), '', lines)
    set(id, 'seq', last)
    for watcher in string.gmatch(watchers or '', '%S+') do
      local theirs = news[watcher] or {rows = {}, size = 0}
      news[watcher], theirs.size = theirs, theirs.size + #lines
      -- A subscriber that is sent too much is disconnected. It can fetch the rest.
      theirs.rows[#theirs.rows + 1] = {id, before, last, theirs.size < NEWS_BYTES and lines or ''}
    end
  end
  if not change then return end
  set(id, 'record', change.record, 'sent', change.state == 'running' and 1 or 0)
  if change.state == 'ended' then return finish(id, node, change.record) and nil end
  if change.state == 'running' then count_waiting(id, false) end
  if change.leaves and let_go(id) then tell_all('work', '') end
end

local function write(node, round, packed)
  -- A call that timed out can still arrive, after later ones.
  if not is_alive(node) or tonumber(round) <= tonumber(call('GET', P .. 'round:' .. node) or 0) then
    return false
  end
  call('SET', P .. 'round:' .. node, round)
  local work, unwritten, news = cmsgpack.unpack(packed), {}, {}
  for _, parts in ipairs(work.updates) do
    local why = update(node, news, unpack(parts))
    if why then unwritten[#unwritten + 1] = {parts[1], why} end
  end
  for watcher, theirs in pairs(news) do tell(watcher, 'rows', cmsgpack.pack(theirs.rows)) end
  for _, id in ipairs(work.unwanted) do
    if get(id, 'node') == node and let_go(id) then tell_all('work', '') end
  end
  return {
    unwritten,
    work.wish and claim(node, work.wish) or {},
    call('EXISTS', P .. 'lines', P .. 'due'),
    work.lists and call('SMEMBERS', P .. 'own:' .. node) or {},
  }
end

-- Reading

local function records(ids)
  local found = {}
  for n, id in ipairs(ids) do found[n] = {get(id, 'record', 'bytes')} end
  return found
end

local function holder_of(id) return (get(id, 'node')) end
local function request(id) return call('GET', P .. 'r:' .. id) end

-- The next rows, and the record if it has ended. Until then, `watcher` is told of later rows.
local function rows(id, after, watcher)
  local record, seq, ended, watchers = get(id, 'record', 'seq', 'ended_by', 'watchers')
  if not record then return false end
  if watcher and not ended and not string.find(watchers or '', process_of(watcher), 1, true) then
    set(id, 'watchers', (watchers or '') .. ' ' .. process_of(watcher))
  end
  local found, size, count = {}, 0, 2
  local from = math.min(after + 1, seq + (ended and 0 or 1))
  while size < PAGE_BYTES and from <= tonumber(seq) do
    local entries = call('XRANGE', P .. 'c:' .. id, string.format('%d', from), '+', 'COUNT', count)
    if #entries == 0 then break end
    for _, entry in ipairs(entries) do
      from = tonumber(string.match(entry[1], '^%d+')) + 1
      found[#found + 1], size = {from - 1, entry[2][2]}, size + #entry[2][2] + 32
    end
    count = math.min(2 * count, 32)
  end
  return {found, ended and record, tonumber(seq)}
end

local function find(prefix, owner)
  local key = index_of('ids', owner)
  return records(call('ZRANGE', key, '[' .. prefix, '(' .. prefix .. 'g', 'BYLEX', 'LIMIT', 0, 2))
end

local function find_by_key(owner, key)
  return records({call('HGET', P .. 'keys:' .. owner, key) or nil})
end

local function latest(owner)
  for start = 0, call('ZCARD', index_of('created', owner)) - 1 do
    local ids = call('ZRANGE', index_of('created', owner), start, start, 'REV')
    if not get(ids[1], 'deleted') then return records(ids) end
  end
  return {}
end

local function page(owner, before, limit)
  local key = index_of('ended', owner)
  local ids = call('ZRANGE', key, '(' .. before, 0, 'BYSCORE', 'REV', 'LIMIT', 0, limit + 1)
  local has_more = #ids > tonumber(limit) and table.remove(ids)
  return {records(ids), has_more and get(ids[#ids], 'n')}
end

-- Some records created after `since`, and the `since` that gives the next.
local function created_after(owner, since, limit)
  local key = index_of('created', owner)
  local last = call('ZRANGE', key, '(' .. since, '+inf', 'BYSCORE', 'LIMIT', limit, 1, 'WITHSCORES')[2]
  return {records(call('ZRANGE', key, '(' .. since, last or '+inf', 'BYSCORE')), last or false}
end

-- How many streams no node holds, and the first of them.
local function queued(owner, limit)
  local count, ids = 0, {}
  for _, line in ipairs(call('ZRANGE', P .. 'lines', 0, -1)) do
    count = count + call('ZCARD', P .. 'q:' .. line)
    if #ids < tonumber(limit) and (owner == '' or string.match(line, '^[^\n]*') == owner) then
      for _, id in ipairs(call('ZRANGE', P .. 'q:' .. line, 0, limit - #ids - 1)) do
        ids[#ids + 1] = id
      end
    end
  end
  return {count, records(ids)}
end

-- Erasing

local function erase_content(id)
  local bytes, created = get(id, 'bytes', 'created')
  call('UNLINK', P .. 'r:' .. id, P .. 'c:' .. id)
  if bytes then call('HINCRBY', P .. 'bytes', 'content', -bytes) end
  unset(id, 'bytes')
  call('ZREM', P .. 'content', id)
  call('ZADD', P .. 'bare', created, id)
end

local function hide(id)
  local owner, key = get(id, 'owner', 'key')
  if key and call('HGET', P .. 'keys:' .. owner, key) == id then
    call('HDEL', P .. 'keys:' .. owner, key)
  end
  unset(id, 'key')
  index('ZREM', 'ids', owner, id)
  index('ZREM', 'ended', owner, id)
end

local function delete(id, record)
  if not get(id, 'ended_by') then return end
  erase_content(id)
  hide(id)
  set(id, 'record', record, 'deleted', 1)
end

-- Records get half of `most` at most. Returns 1 if there may be more to erase.
local function prune(retain, retain_records, most)
  local function taken(name) return tonumber(call('HGET', P .. 'bytes', name) or 0) end
  for _ = 1, 200 do
    local bare, created = unpack(call('ZRANGE', P .. 'bare', 0, 0, 'WITHSCORES'))
    local full, ended = unpack(call('ZRANGE', P .. 'content', 0, 0, 'WITHSCORES'))
    if bare and (now() / 1000 - created > tonumber(retain_records) or taken('records') > most / 2) then
      local owner, size = get(bare, 'owner', 'size')
      hide(bare)
      index('ZREM', 'created', owner, bare)
      call('HINCRBY', P .. 'bytes', 'records', -size)
      call('ZREM', P .. 'bare', bare)
      call('DEL', P .. 's:' .. bare)
    elseif full and (now() - ended > 1000 * retain or taken('content') + taken('records') > most + 0) then
      erase_content(full)
    else
      return 0
    end
  end
  return 1
end
