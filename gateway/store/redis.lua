-- The store contract's operations, each atomic because Redis runs one script at a time.
-- ARGV[1] is a MessagePack array: the operation's name, the time, then its arguments.
-- ARGV[2] is a commit's values, end to end; the writes give their lengths. (Redis's MessagePack has no bytes.)
-- Times travel as text, since Lua would round them; '' stands for none.
--
-- Keys, after the prefix and with NUL between their parts:
--   record TABLE KEY   hash: value, version, expires, indexes
--   index TABLE NAME   sorted set of RANK NUL KEY, in byte order
--   expiry TABLE       sorted set of keys, by expiry         tables    set of those tables
--   queue NAME         sorted set of jobs, by due time
--   log NAME           stream, with the position as its id   position  the last one given out
--   tag LOG TAG        sorted set of positions
--   times LOG          for each second, the first position at or after it
--   counters           hash of values                        counter-expiry  sorted set
--   serial WRITER      the number of that writer's last commit
--   format             the store's format

local input = cmsgpack.unpack(ARGV[1])
local now = tonumber(input[2])
local SLICE = 500 -- the most that one run looks at, so that Redis is never held for long
local SERIAL_SECONDS = 7 * 86400
local call = redis.call

local function key(...)
  return 'mcp-gateway:' .. table.concat({...}, '\0')
end

local function whole(number)
  return string.format('%d', number)
end

local function is_live(expires)
  return expires == '' or tonumber(expires) > now
end

local function remove(tbl, name)
  local indexes = call('HGET', key('record', tbl, name), 'indexes')
  if indexes then
    for index, rank in pairs(cjson.decode(indexes)) do
      call('ZREM', key('index', tbl, index), rank .. '\0' .. name)
    end
    call('DEL', key('record', tbl, name))
  end
  call('ZREM', key('expiry', tbl), name)
end

-- True if there may be more to remove.
local function remove_expired(tbl)
  local expired = call('ZRANGE', key('expiry', tbl), '-inf', input[2], 'BYSCORE', 'LIMIT', 0, SLICE)
  for _, name in ipairs(expired) do
    remove(tbl, name)
  end
  return #expired == SLICE
end

local function set_counter(name, value, expires)
  call('HSET', key('counters'), name, value)
  call('ZADD', key('counter-expiry'), expires == '' and '+inf' or expires, name)
end

local taken = 0

local function next_value(length)
  taken = taken + length
  return string.sub(ARGV[2], taken - length + 1, taken)
end

local writes = {}

function writes.put(tbl, name, _, length, version, expires, indexes)
  local value = next_value(length)
  remove(tbl, name)
  call('HSET', key('record', tbl, name), 'value', value, 'version', version, 'expires', expires, 'indexes', indexes)
  for index, rank in pairs(cjson.decode(indexes)) do
    call('ZADD', key('index', tbl, index), 0, rank .. '\0' .. name)
  end
  if expires ~= '' then
    call('ZADD', key('expiry', tbl), expires, name)
    call('SADD', key('tables'), tbl)
  end
end

writes.delete = remove
writes.counter = set_counter

function writes.schedule(queue, name, due)
  call('ZADD', key('queue', queue), due, name)
end

function writes.unschedule(queue, name)
  call('ZREM', key('queue', queue), name)
end

local latest_second = {}

function writes.append(log, time, length, tags, restored)
  local value = next_value(length)
  local position = whole(restored or call('INCR', key('position')))
  if restored then
    local last = call('XREVRANGE', key('log', log), '+', '-', 'COUNT', 1)[1]
    if last and tonumber(string.match(last[1], '%d+')) >= restored then
      return
    end
    call('SET', key('position'), whole(math.max(restored, tonumber(call('GET', key('position')) or 0))))
  end
  call('XADD', key('log', log), position, 'time', time, 'value', value, 'tags', cmsgpack.pack(tags))
  for _, tag in ipairs(tags) do
    call('ZADD', key('tag', log, tag), position, position)
  end
  local second = math.floor(tonumber(time))
  latest_second[log] = latest_second[log] or tonumber(call('ZRANGE', key('times', log), -1, -1, 'WITHSCORES')[2] or -1)
  if second > latest_second[log] then
    latest_second[log] = second
    call('ZADD', key('times', log), second, position)
  end
end

-- Each returns {1} if it has to be run again to finish, or else {0, result}.
local operations = {}

function operations.commit(list, writer, number)
  if writer and number <= tonumber(call('GET', key('serial', writer)) or -1) then
    return {0, ''}
  end
  for _, write in ipairs(list) do
    if (write[1] == 'put' or write[1] == 'delete') and write[4] then
      local found = call('HMGET', key('record', write[2], write[3]), 'version', 'expires')
      if (found[1] and is_live(found[2]) and found[1] or '') ~= write[4] then
        return {0, 'conflict'}
      end
    end
  end
  -- Out of memory, Redis refuses a script's first growing write only. This is it, so none is half done.
  call('SET', key('serial', writer or ''), whole(number or 0), 'EX', SERIAL_SECONDS)
  for _, write in ipairs(list) do
    writes[write[1]](unpack(write, 2))
  end
  return {0, ''}
end

function operations.scan(tbl, index, limit, after, descending)
  if remove_expired(tbl) then
    return {1}
  end
  local from, rows = after and '(' .. after or (descending and '+' or '-'), {}
  local members = descending and call('ZREVRANGEBYLEX', key('index', tbl, index), from, '-', 'LIMIT', 0, limit)
    or call('ZRANGEBYLEX', key('index', tbl, index), from, '+', 'LIMIT', 0, limit)
  for i, member in ipairs(members) do
    local name = string.sub(member, string.find(member, '\0', 1, true) + 1)
    rows[i] = {member, unpack(call('HMGET', key('record', tbl, name), 'value', 'version', 'expires'))}
  end
  return {0, rows}
end

function operations.count(tbl, index)
  return remove_expired(tbl) and {1} or {0, call('ZCARD', key('index', tbl, index))}
end

function operations.claim(queue, lease_end, limit)
  local due = call('ZRANGE', key('queue', queue), '-inf', input[2], 'BYSCORE', 'LIMIT', 0, limit)
  for _, name in ipairs(due) do
    writes.schedule(queue, name, lease_end)
  end
  return {0, due}
end

-- One slice of a read: the entries found, and the position to go on from, or 0 at the end.
function operations.read(log, limit, tags, since, after, descending)
  local low, high = 1, '+inf'
  if since then
    local second = math.floor(tonumber(since))
    low = tonumber(call('ZRANGE', key('times', log), second, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1])
    if not low then
      return {0, {{}, 0}}
    end
  end
  if after and descending then
    high = whole(math.max(after - 1, 0))
  elseif after then
    low = math.max(low, after + 1)
  end
  low = whole(low)
  local stream, size = key('log', log), (#tags > 1 or since) and SLICE or math.min(limit, SLICE)
  local candidates
  if #tags > 0 and descending then
    candidates = call('ZREVRANGEBYSCORE', key('tag', log, tags[1]), high, low, 'LIMIT', 0, size)
  elseif #tags > 0 then
    candidates = call('ZRANGEBYSCORE', key('tag', log, tags[1]), low, high, 'LIMIT', 0, size)
  elseif descending then
    candidates = call('XREVRANGE', stream, high == '+inf' and '+' or high, low, 'COUNT', size)
  else
    candidates = call('XRANGE', stream, low, '+', 'COUNT', size)
  end
  local found, position = {}, 0
  for _, candidate in ipairs(candidates) do
    position = #tags > 0 and candidate or string.match(candidate[1], '%d+')
    local matches = true
    for i = 2, #tags do
      matches = matches and call('ZSCORE', key('tag', log, tags[i]), position)
    end
    local entry = matches and (#tags > 0 and call('XRANGE', stream, position, position)[1] or candidate)
    if entry and (not since or tonumber(entry[2][2]) >= tonumber(since)) then
      found[#found + 1] = {position, entry[2][2], entry[2][4]}
      if #found == limit then
        return {0, {found, 0}}
      end
    end
  end
  return {0, {found, #candidates == size and position or 0}}
end

function operations.trim(log, before)
  local removed, last = 0, nil
  for _, entry in ipairs(call('XRANGE', key('log', log), '-', '+', 'COUNT', SLICE)) do
    if tonumber(entry[2][2]) >= tonumber(before) then
      break
    end
    removed, last = removed + 1, string.match(entry[1], '%d+')
    for _, tag in ipairs(cmsgpack.unpack(entry[2][6])) do
      call('ZREM', key('tag', log, tag), last)
    end
  end
  if last then
    call('XTRIM', key('log', log), 'MINID', whole(last + 1))
  end
  if removed == SLICE then
    return {1}
  end
  -- The second that `before` falls in stays, as does the last one: both still bound a read.
  local newest = tonumber(call('ZRANGE', key('times', log), -1, -1, 'WITHSCORES')[2] or 0)
  call('ZREMRANGEBYSCORE', key('times', log), '-inf', '(' .. math.min(math.floor(tonumber(before)), newest))
  return {0, ''}
end

function operations.increment(name, by, expires)
  local ends = call('ZSCORE', key('counter-expiry'), name)
  if not ends or (ends ~= 'inf' and tonumber(ends) <= now) then
    set_counter(name, 0, expires)
  end
  return {0, call('HINCRBY', key('counters'), name, whole(by))}
end

function operations.counter(name)
  local ends = call('ZSCORE', key('counter-expiry'), name)
  local live = ends and (ends == 'inf' or tonumber(ends) > now)
  return {0, live and {call('HGET', key('counters'), name), ends} or {}}
end

function operations.raise_format(number)
  if tonumber(call('GET', key('format')) or 0) < number then
    call('SET', key('format'), whole(number))
  end
  return {0, ''}
end

function operations.sweep()
  for _, tbl in ipairs(call('SMEMBERS', key('tables'))) do
    if remove_expired(tbl) then
      return {1}
    end
  end
  local expired = call('ZRANGE', key('counter-expiry'), '-inf', input[2], 'BYSCORE', 'LIMIT', 0, SLICE)
  for _, name in ipairs(expired) do
    call('HDEL', key('counters'), name)
    call('ZREM', key('counter-expiry'), name)
  end
  return #expired == SLICE and {1} or {0, ''}
end

return operations[input[1]](unpack(input, 3))
