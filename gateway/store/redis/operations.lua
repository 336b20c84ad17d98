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
--   counters           hash of values                        counter-expiry  sorted set
--   serial WRITER      the number of that writer's last commit
--   revision           the number of commits so far
--   seen PROCESS       the revision that a process was last told of
--   format             the store's format

local input = cmsgpack.unpack(ARGV[1])
local now = tonumber(input[2])
local SLICE = 500 -- the most that one run looks at, so that Redis is never held for long
local WRITER_SECONDS = 7 * 86400 -- how long the keys of a writer or a process outlive it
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

-- Out of memory, Redis refuses a script's writes unless one has been made, and this one it always takes.
-- A replica refuses it.
local function allow_when_full()
  call('DEL', key('nothing'))
end

-- Each process has a key of its own, so that what others write after a loss cannot hide that loss.
local function has_lost_writes(process, seen)
  return tonumber(call('GET', key('seen', process)) or 0) < seen
end

local function note_seen(process, revision)
  call('SET', key('seen', process), whole(revision), 'EX', WRITER_SECONDS)
  return revision
end

-- The rows that `row_at` gives for 1, 2 and so on, until it gives none. Each has its value at `field`.
local function rows_up_to(count, max_bytes, field, row_at)
  local rows, size = {}, 0
  for i = 1, count do
    rows[i] = row_at(i)
    size = size + #(rows[i] and rows[i][field] or '')
    if not rows[i] or size >= max_bytes then
      break
    end
  end
  return rows
end

local function as_row(entry)
  return entry and {string.match(entry[1], '%d+'), entry[2][2], entry[2][4]}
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
end

-- Each returns {1} if it has to be run again to finish, or else {0, result}.
local operations = {}

function operations.commit(process, seen, list, writer, number)
  if has_lost_writes(process, seen) then
    return {0, {}}
  end
  if writer and number <= tonumber(call('GET', key('serial', writer)) or -1) then
    return {0, {0, ''}}
  end
  local deletes = false
  for _, write in ipairs(list) do
    deletes = deletes or write[1] == 'delete'
    if (write[1] == 'put' or write[1] == 'delete') and write[4] then
      local found = call('HMGET', key('record', write[2], write[3]), 'version', 'expires')
      if (found[1] and is_live(found[2]) and found[1] or '') ~= write[4] then
        return {0, {0, 'conflict'}}
      end
    end
  end
  if deletes then -- so that on a full Redis a key can still be revoked, and room made
    allow_when_full()
  end
  -- Otherwise this is the write that a full Redis refuses, so no commit is half done.
  local revision = note_seen(process, call('INCR', key('revision')))
  if writer then
    call('SET', key('serial', writer), whole(number), 'EX', WRITER_SECONDS)
  end
  for _, write in ipairs(list) do
    writes[write[1]](unpack(write, 2))
  end
  return {0, {revision, ''}}
end

function operations.epoch(process, seen, tbl, name)
  allow_when_full()
  if has_lost_writes(process, seen) then
    return {0, {}}
  end
  local revision = tonumber(call('GET', key('revision')) or 0)
  if revision > seen or call('TTL', key('seen', process)) < WRITER_SECONDS / 2 then
    note_seen(process, math.max(revision, seen))
  end
  return {0, {revision, call('HGET', key('record', tbl, name), 'value') or ''}}
end

function operations.new_epoch(process, seen, tbl, name, epoch)
  if has_lost_writes(process, seen) then
    allow_when_full()
    call('HSET', key('record', tbl, name), 'value', epoch, 'version', epoch, 'expires', '', 'indexes', '{}')
    local revision = math.max(seen, tonumber(call('GET', key('revision')) or 0))
    call('SET', key('revision'), whole(note_seen(process, revision)))
  end
  return {0, ''}
end

function operations.get_many(tbl, names, max_bytes)
  return {0, rows_up_to(#names, max_bytes, 1, function(i)
    local found = call('HMGET', key('record', tbl, names[i]), 'value', 'version', 'expires')
    return found[2] and is_live(found[3]) and found or {}
  end)}
end

function operations.scan(tbl, index, limit, max_bytes, after, descending)
  if remove_expired(tbl) then
    return {1}
  end
  local from = after and '(' .. after or (descending and '+' or '-')
  local members = descending and call('ZREVRANGEBYLEX', key('index', tbl, index), from, '-', 'LIMIT', 0, limit + 1)
    or call('ZRANGEBYLEX', key('index', tbl, index), from, '+', 'LIMIT', 0, limit + 1)
  local rows = rows_up_to(math.min(#members, limit), max_bytes, 2, function(i)
    local name = string.sub(members[i], string.find(members[i], '\0', 1, true) + 1)
    return {members[i], unpack(call('HMGET', key('record', tbl, name), 'value', 'version', 'expires'))}
  end)
  return {0, {rows, #members - #rows}}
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

-- Entries are fetched one by one, since any of them may be megabytes.
function operations.read(log, limit, max_bytes, tag, after, descending)
  local stream, last = key('log', log), after and whole(after)
  return {0, rows_up_to(limit, max_bytes, 3, function()
    local row
    if tag then
      local from = last and '(' .. last or (descending and '+inf' or '-inf')
      local command, to = descending and 'ZREVRANGEBYSCORE' or 'ZRANGEBYSCORE', descending and '-inf' or '+inf'
      local position = call(command, key('tag', log, tag), from, to, 'LIMIT', 0, 1)[1]
      row = position and as_row(call('XRANGE', stream, position, position)[1])
    elseif descending then
      row = as_row(call('XREVRANGE', stream, last and whole(math.max(last - 1, 0)) or '+', '-', 'COUNT', 1)[1])
    else
      row = as_row(call('XRANGE', stream, last and whole(last + 1) or '-', '+', 'COUNT', 1)[1])
    end
    last = row and row[1]
    return row
  end)}
end

function operations.read_at(log, positions, max_bytes)
  return {0, rows_up_to(#positions, max_bytes, 3, function(i)
    return as_row(call('XRANGE', key('log', log), whole(positions[i]), whole(positions[i]))[1]) or {}
  end)}
end

function operations.trim(log, before, max_bytes)
  local last, finished = 0, false
  rows_up_to(SLICE, max_bytes, 3, function()
    local entry = call('XRANGE', key('log', log), whole(last + 1), '+', 'COUNT', 1)[1]
    finished = not entry or tonumber(entry[2][2]) >= tonumber(before)
    if not finished then
      last = string.match(entry[1], '%d+')
      for _, tag in ipairs(cmsgpack.unpack(entry[2][6])) do
        call('ZREM', key('tag', log, tag), last)
      end
      return as_row(entry)
    end
  end)
  call('XTRIM', key('log', log), 'MINID', whole(last + 1))
  return finished and {0, ''} or {1}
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
  allow_when_full()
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
