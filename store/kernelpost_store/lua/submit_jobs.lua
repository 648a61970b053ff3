-- Queues one job or all the jobs of a batch, or writes nothing if any limit would be exceeded.
-- Arguments:
--   owner; batch_id (optional); channel (optional: subscribed to a single job's completion)
--   jobs: a list of {id, requirements, queues, inputs (tensor ids), output_bytes, timeout, queue_timeout}
--   idempotency_key, request_digest (optional, both hashed)
--   max_queued_jobs, max_jobs_per_owner, budget (in bytes), retention, large_tensor_retention
--   ARGV[2] is the batch's description, and ARGV[2 + i] is the packed task of jobs[i].
-- Result:
--   {'accepted', RECORD}, where RECORD is the batch's id or the serialized job
--   {'duplicate', RECORD} with the record that the idempotency key created earlier
--   {'idempotency_conflict'} if the key was used with another request
--   {'owner_limit', unfinished job count}, {'queue_limit', queued job count} or {'storage_limit', required bytes}
--   {'input_expired'} if an input tensor no longer exists
local BATCH_ENTRY_BYTES = 33 -- A job id and a space.
local kind = args.batch_id and 'batch:' or 'job:'
local id = args.batch_id or args.jobs[1].id

local function make_reply(outcome, record_id)
  if args.batch_id then return {outcome, record_id} end
  local job = load_job(record_id)
  if args.channel then add_channel(job, 'completion_channels', args.channel) end
  return {outcome, serialize_job_with_result(job)}
end

-- The record exists if the client resends this call after a lost reply.
if call('EXISTS', KEY.prefix .. kind .. id) == 1 then return make_reply('accepted', id) end
local idempotency_key = args.idempotency_key and KEY.idempotency .. args.owner .. ':' .. args.idempotency_key
if idempotency_key then
  local earlier_digest, earlier_kind, earlier_id = unpack(split_list(call('GET', idempotency_key)))
  if earlier_digest and call('EXISTS', KEY.prefix .. earlier_kind .. earlier_id) == 1 then
    if earlier_digest ~= args.request_digest or earlier_kind ~= kind then return {'idempotency_conflict'} end
    return make_reply('duplicate', earlier_id)
  end
end

local unfinished_count = tonumber(call('HGET', KEY.unfinished_counts, args.owner)) or 0
if unfinished_count + #args.jobs > args.max_jobs_per_owner then return {'owner_limit', unfinished_count} end
local queued_count = call('ZCARD', KEY.queue_deadlines)
if queued_count + #args.jobs > args.max_queued_jobs then return {'queue_limit', queued_count} end
local batch_bytes = args.batch_id and RECORD_OVERHEAD_BYTES + #ARGV[2] + BATCH_ENTRY_BYTES * #args.jobs or 0
local total_bytes = batch_bytes
for i, request in ipairs(args.jobs) do
  request.bytes = RECORD_OVERHEAD_BYTES + #ARGV[2 + i] + request.output_bytes
  total_bytes = total_bytes + request.bytes
  for _, tensor_id in ipairs(split_list(request.inputs)) do
    if call('EXISTS', KEY.tensor .. tensor_id) == 0 then return {'input_expired'} end
  end
end
if get_stored_bytes() + total_bytes > args.budget then return {'storage_limit', total_bytes} end

increment_counter('bytes', total_bytes)
call('HINCRBY', KEY.unfinished_counts, args.owner, #args.jobs)
local job_ids, max_queue_timeout = {}, 0
for i, request in ipairs(args.jobs) do
  local job = {id = request.id}
  save_job(job, {
    format = FORMAT_VERSION, owner = args.owner, status = 'queued', created = now, attempts = 0,
    events = format_event('queued'), task = ARGV[2 + i], inputs = request.inputs, bytes = request.bytes,
    queues = request.queues, requirements = request.requirements,
    timeout = request.timeout, queue_timeout = request.queue_timeout,
    retention = args.retention, large_tensor_retention = args.large_tensor_retention,
  })
  for _, tensor_id in ipairs(split_list(request.inputs)) do
    call('HINCRBY', KEY.tensor .. tensor_id, REFERENCE_COUNT_FIELD, 1)
    call('ZREM', KEY.expiry, 'tensor:' .. tensor_id)
  end
  call('ZADD', KEY.owner_jobs .. args.owner, 0, job.id)
  call('ZADD', KEY.queue_deadlines, now + request.queue_timeout, job.id)
  enqueue_job(job, unfinished_count + i > 1 and 'active_owner' or 'idle_owner')
  job_ids[i], max_queue_timeout = job.id, math.max(max_queue_timeout, request.queue_timeout)
end
local lifetime = max_queue_timeout + args.retention
if args.batch_id then
  call('HSET', KEY.batch .. id, 'format', FORMAT_VERSION, 'owner', args.owner, 'jobs', table.concat(job_ids, ' '),
    'description', ARGV[2], 'bytes', batch_bytes)
  extend_expiry(kind .. id, now + lifetime)
end
if idempotency_key then
  call('SET', idempotency_key, args.request_digest .. ' ' .. kind .. ' ' .. id, 'PX', math.ceil(lifetime / 1000))
end
return make_reply('accepted', id)
