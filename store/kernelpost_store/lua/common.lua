-- The key schema and the functions that all scripts share. `connection.py` prepends this file to each script.
--
-- Arguments: ARGV[1] is a JSON object, decoded here as `args`. Any further ARGV are binary payloads, which no script
-- parses, because cjson does not preserve empty arrays or 64-bit integers.
-- Times and durations are in microseconds, by Redis's clock. A list inside a hash field is separated by spaces.
--
-- Invariant: Redis does not roll back a script, and a client may send a call twice. So each script validates before
-- its first write, and is idempotent.

-- The strings in KEY, JOB_FIELD_ALIASES and REFERENCE_COUNT_FIELD are in users' data and must not change.
-- A key that ends in ':' is a prefix. keys.py has the keys that Python accesses directly.
local KEY = {
  prefix = 'kernelpost:',
  job = 'kernelpost:job:', -- + id. Hash: JOB_FIELDS, `task` and `result`.
  owner_jobs = 'kernelpost:jobs:', -- + owner. Sorted set of job ids, whose lexical order is their creation order.
  batch = 'kernelpost:batch:', -- + id. Hash: the owner, the job ids and a description.
  idempotency = 'kernelpost:once:', -- + owner:key. String: the request's digest, the record's kind and its id.
  unfinished_counts = 'kernelpost:unfinished', -- Hash: each owner's number of queued and running jobs.
  queue = 'kernelpost:queue:', -- + queue. Sorted set of job ids by start tag. A job may be in several queues.
  last_start_tags = 'kernelpost:turns:', -- + queue. Hash: the start tag of each owner's last queued job.
  requirements = 'kernelpost:needs:', -- + queue. Set of the device requirements of the queued jobs.
  wakeups = 'kernelpost:bell:', -- + queue. Stream with an entry for each queued job. An entry wakes one worker.
  queue_deadlines = 'kernelpost:deadlines', -- Sorted set of all queued jobs, by the time at which they time out.
  leases = 'kernelpost:leases', -- Sorted set of all running jobs, by the time at which their lease expires.
  device_jobs = 'kernelpost:chips', -- Hash: the job that last ran on each physical device.
  tensor = 'kernelpost:tensor:', -- + id. Hash: numbered chunks, `bytes`, a reference count, and any blob's key.
  blob = 'kernelpost:blob:', -- + owner:sha256. String: a tensor id.
  expiry = 'kernelpost:expiry', -- Sorted set of "KIND:ID" by expiry time: ended jobs, batches, unreferenced tensors.
  pools = 'kernelpost:pools', -- Hash: each queue's device as JSON, or '' for the NVRTC queue.
  queue_heartbeats = 'kernelpost:seen:', -- + queue. Sorted set of the queue's workers, by their last heartbeat.
  heartbeats = 'kernelpost:workers', -- The same for all queues together.
  counters = 'kernelpost:totals', -- Hash of counters. `bytes` is the total that is stored or reserved.
  sweep_state = 'kernelpost:sweeps', -- Hash: the time of the `last` sweep, and the end of the leases' `grace` period.
}

local JOB_FIELDS = {
  'format', 'owner', 'status', 'phase', 'reason', 'created', 'started', 'ended', 'attempts', 'token', 'events',
  'queues', 'requirements', 'timeout', 'queue_timeout', 'retention', 'large_tensor_retention', 'bytes', 'inputs',
  'outputs', 'completion_channels', 'event_channels',
}
-- The stored name of each job field that has a different name in these scripts.
local JOB_FIELD_ALIASES = {
  requirements = 'need', queue_timeout = 'patience', retention = 'keep', large_tensor_retention = 'keep_large',
  completion_channels = 'watchers', event_channels = 'followers',
}
-- The field of a tensor that counts the unfinished jobs that read it.
local REFERENCE_COUNT_FIELD = 'holds'

local FORMAT_VERSION = '1'
local SECOND = 1000000
local HEARTBEAT_TIMEOUT = 8 * SECOND -- A worker is alive for this long after its last heartbeat.
local POOL_RETENTION = 600 * SECOND -- A queue accepts jobs for this long after its last heartbeat.
local UPLOAD_RETENTION = 600 * SECOND -- An upload that no job or blob references is kept for this long.
local MAX_ATTEMPTS = 3
local LARGE_TENSOR_BYTES = 1048576 -- A larger tensor has the shorter retention.
local MAX_PUBLISHED_RESULT_BYTES = 65536 -- Subscribers read a larger result themselves, so their buffers stay small.
local RECORD_OVERHEAD_BYTES = 2048 -- Redis's approximate overhead for a record. Every `bytes` field includes it.

local call = redis.call
local args = cjson.decode(ARGV[1])
local clock = call('TIME')
local now = clock[1] * SECOND + clock[2]

-- Splits a space-separated list. nil gives an empty list.
local function split_list(text)
  local items = {}
  for item in string.gmatch(text or '', '%S+') do items[#items + 1] = item end
  return items
end

-- Returns the fields `names` of the hash `key` as a table, in which a missing field is nil.
local function read_fields(key, names)
  local record, values = {}, call('HMGET', key, unpack(names))
  for i, name in ipairs(names) do record[name] = values[i] or nil end
  return record
end

local function increment_counter(name, amount)
  call('HINCRBY', KEY.counters, name, string.format('%d', amount))
end

local function get_stored_bytes()
  return tonumber(call('HGET', KEY.counters, 'bytes')) or 0
end

local function count_live_workers(queue)
  return call('ZCOUNT', KEY.queue_heartbeats .. queue, now - HEARTBEAT_TIMEOUT, '+inf')
end

-- Schedules the record `name` ("KIND:ID") for deletion at `time`, unless it is already scheduled for later.
local function extend_expiry(name, time)
  call('ZADD', KEY.expiry, 'GT', time, name)
end

-- Tensors

-- Deletes a tensor and any blob that names it, and releases its bytes from the storage budget.
local function delete_tensor(id)
  local tensor = read_fields(KEY.tensor .. id, {'bytes', 'blob'})
  if tensor.blob then call('DEL', tensor.blob) end
  increment_counter('bytes', 0 - (tensor.bytes or 0))
  call('UNLINK', KEY.tensor .. id)
  call('ZREM', KEY.expiry, 'tensor:' .. id)
end

-- Starts the retention period of a tensor, unless an unfinished job references it.
local function schedule_tensor_expiry(id, retention, large_tensor_retention)
  local tensor = read_fields(KEY.tensor .. id, {'bytes', REFERENCE_COUNT_FIELD})
  if tonumber(tensor[REFERENCE_COUNT_FIELD]) == 0 then
    local is_large = tonumber(tensor.bytes) > LARGE_TENSOR_BYTES + RECORD_OVERHEAD_BYTES
    call('ZADD', KEY.expiry, now + (is_large and large_tensor_retention or retention), 'tensor:' .. id)
  end
end

-- Removes the reference of `job` to an input. After the last reference, a blob starts to expire and any other tensor
-- is deleted.
local function release_input(id, job)
  local key = KEY.tensor .. id
  if call('HINCRBY', key, REFERENCE_COUNT_FIELD, -1) > 0 then return end
  if call('HEXISTS', key, 'blob') == 1 then
    schedule_tensor_expiry(id, job.retention, job.large_tensor_retention)
  else
    delete_tensor(id)
  end
end

-- Job records

-- Returns the job's `id` and JOB_FIELDS as a table of strings, or nil if there is no such job.
local function load_job(id)
  local stored_names = {}
  for i, name in ipairs(JOB_FIELDS) do stored_names[i] = JOB_FIELD_ALIASES[name] or name end
  local job, values = {id = id}, call('HMGET', KEY.job .. id, unpack(stored_names))
  for i, name in ipairs(JOB_FIELDS) do job[name] = values[i] or nil end
  return job.status and job or nil
end

-- Returns the job if it belongs to `args.owner`, else nil.
local function load_owned_job(id)
  local job = load_job(id)
  return job and job.owner == args.owner and job or nil
end

-- Returns the job if `token` is the fencing token of its running attempt, else nil.
local function load_leased_job(id, token)
  local job = load_job(id)
  return job and job.status == 'running' and job.token == token and job or nil
end

-- Writes `changes` to both the table `job` and its hash.
local function save_job(job, changes)
  local names_and_values = {}
  for name, value in pairs(changes) do
    job[name] = type(value) == 'number' and string.format('%d', value) or value
    names_and_values[#names_and_values + 1] = JOB_FIELD_ALIASES[name] or name
    names_and_values[#names_and_values + 1] = job[name]
  end
  call('HSET', KEY.job .. job.id, unpack(names_and_values))
end

-- Deletes an ended job with its outputs, and releases their bytes from the storage budget.
local function delete_job(job)
  for _, id in ipairs(split_list(job.outputs)) do delete_tensor(id) end
  increment_counter('bytes', 0 - job.bytes)
  call('UNLINK', KEY.job .. job.id)
  call('ZREM', KEY.owner_jobs .. job.owner, job.id)
  call('ZREM', KEY.expiry, 'job:' .. job.id)
end

-- Returns the job's state as one line of JSON, followed by the binary `result` if given. `unpack_job` in formats.py
-- reads it. An ended job is published to processes that may run an earlier release, so its JSON keys must not change.
local function serialize_job(job, result)
  local state = {
    id = job.id, format = job.format, status = job.status, reason = job.reason, attempts = job.attempts,
    created = job.created, started = job.started, ended = job.ended,
  }
  if job.status == 'running' then state.phase = job.phase end
  if job.status == 'queued' or job.reason == 'timeout' then state[JOB_FIELD_ALIASES.requirements] = job.requirements end
  if job.status == 'queued' then
    state.worker_count, state.queue_position = 0, math.huge
    for _, queue in ipairs(split_list(job.queues)) do
      state.queue_position = math.min(state.queue_position, call('ZRANK', KEY.queue .. queue, job.id) + 1)
      state.worker_count = state.worker_count + count_live_workers(queue)
    end
  end
  return cjson.encode(state) .. '\n' .. (result or '')
end

local function serialize_job_with_result(job)
  return serialize_job(job, job.ended and call('HGET', KEY.job .. job.id, 'result'))
end

-- Events and notifications

local function publish_message(channels, message)
  for _, channel in ipairs(split_list(channels)) do call('PUBLISH', channel, message) end
end

-- Adds `channel` to the list in `field` ('completion_channels' or 'event_channels') of an unfinished job.
local function add_channel(job, field, channel)
  if not job.ended and not string.find(job[field] or '', channel, 1, true) then
    save_job(job, {[field] = (job[field] or '') .. ' ' .. channel})
  end
end

-- Returns one line of a job's event log. `time` defaults to now.
local function format_event(status, phase, detail, time)
  return cjson.encode({string.format('%d', time or now), status, phase or '', detail or ''}) .. '\n'
end

-- Returns the event log lines for `phases`, a list of {name, detail, age}.
local function format_phase_events(phases)
  local lines = ''
  for _, phase in ipairs(phases) do
    lines = lines .. format_event('running', phase[1], phase[2], now - phase[3])
  end
  return lines
end

-- Saves `changes`, appends `new_events` to the event log, and notifies the job's event streams.
local function update_job(job, changes, new_events)
  changes.events = (job.events or '') .. new_events
  save_job(job, changes)
  publish_message(job.event_channels, job.id)
end

-- Queues and state transitions

-- Adds a job to each of its queues, by start-time fair queueing: jobs run in the order of their start tags, and the
-- tag of the first job is the queue's virtual time. `placement` selects the new job's tag:
--   'front'        the virtual time, with no effect on the owner's later jobs (a retry)
--   'idle_owner'   the virtual time (the owner has no other unfinished job)
--   'active_owner' one more than the owner's last tag, and at least the virtual time
local function enqueue_job(job, placement)
  for _, queue in ipairs(split_list(job.queues)) do
    local start_tag = tonumber(call('ZRANGE', KEY.queue .. queue, 0, 0, 'WITHSCORES')[2]) or 0
    if placement ~= 'front' then
      local last_tag = placement == 'active_owner' and call('HGET', KEY.last_start_tags .. queue, job.owner)
      start_tag = math.max(start_tag, (last_tag or -1) + 1)
      call('HSET', KEY.last_start_tags .. queue, job.owner, start_tag)
    end
    call('ZADD', KEY.queue .. queue, start_tag, job.id)
    call('SADD', KEY.requirements .. queue, job.requirements)
    call('XADD', KEY.wakeups .. queue, '*', 'job', job.id)
  end
end

-- Removes a job from each of its queues, and trims their wake-up streams to the number of jobs that remain.
local function dequeue_job(job)
  for _, queue in ipairs(split_list(job.queues)) do
    call('ZREM', KEY.queue .. queue, job.id)
    local length = call('ZCARD', KEY.queue .. queue)
    call('XTRIM', KEY.wakeups .. queue, 'MAXLEN', length)
    if length == 0 then call('DEL', KEY.last_start_tags .. queue, KEY.requirements .. queue) end
  end
end

-- Moves a queued or running job to the final status in `changes`. Releases its inputs and its reserved bytes, stores
-- the optional `result` and `phase_events`, starts its retention period, and notifies the clients that wait for it.
local function end_job(job, changes, result, phase_events)
  if job.status == 'queued' then
    dequeue_job(job)
    call('ZREM', KEY.queue_deadlines, job.id)
  else
    call('ZREM', KEY.leases, job.id)
    increment_counter('run_us', now - job.started)
  end
  for _, id in ipairs(split_list(job.inputs)) do release_input(id, job) end
  if call('HINCRBY', KEY.unfinished_counts, job.owner, -1) <= 0 then call('HDEL', KEY.unfinished_counts, job.owner) end
  local new_events, result_bytes = (phase_events or '') .. format_event(changes.status), #(result or '')
  changes.ended, changes.result = now, result
  changes.bytes = RECORD_OVERHEAD_BYTES + result_bytes + #job.events + #new_events
  increment_counter('bytes', changes.bytes - job.bytes)
  increment_counter(changes.status, 1)
  update_job(job, changes, new_events)
  call('HDEL', KEY.job .. job.id, 'task', 'inputs', 'queues', 'token', 'phase',
    JOB_FIELD_ALIASES.completion_channels, JOB_FIELD_ALIASES.event_channels)
  extend_expiry('job:' .. job.id, now + job.retention)
  if job.completion_channels then
    local payload = result_bytes <= MAX_PUBLISHED_RESULT_BYTES and serialize_job(job, result) or ''
    publish_message(job.completion_channels, job.id .. payload)
  end
end

-- Moves a running job to the front of its queues, with `attempts` as its attempt count.
local function requeue_job(job, attempts, reason)
  call('ZREM', KEY.leases, job.id)
  call('ZADD', KEY.queue_deadlines, now + job.queue_timeout, job.id)
  update_job(job, {status = 'queued', attempts = attempts, token = '', phase = ''}, format_event('queued', nil, reason))
  enqueue_job(job, 'front')
end

-- Requeues a job whose attempt was lost, or fails it with `reason` after MAX_ATTEMPTS.
local function retry_job(job, reason)
  if tonumber(job.attempts) >= MAX_ATTEMPTS then return end_job(job, {status = 'failed', reason = reason}) end
  increment_counter('retries', 1)
  requeue_job(job, job.attempts, reason)
end

-- Returns the job that is running on `args.physical_device`, and whether `args.worker` holds its lease.
-- Returns nil if the device is idle.
local function get_device_job()
  local id = call('HGET', KEY.device_jobs, args.physical_device)
  local job = id and load_job(id)
  if not job or job.status ~= 'running' then return nil end
  local physical_device, worker = string.match(job.token, '^(%S+) (%S+)')
  if physical_device == args.physical_device then return job, worker == args.worker end
end
