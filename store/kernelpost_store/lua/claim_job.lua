-- Leases the next queued job to a worker, unless its physical device is busy. If the worker already holds that
-- device's job, the reply to an earlier call was lost, and the same lease is returned again.
-- Arguments: worker, physical_device, queues, first_queue (a zero-based index modulo #queues, at which the search
-- starts), lease_duration.
-- Result: {job id, fencing token, the job's queues, its timeout, the tuning generation, its task}, or {} for no job.
local function grant_lease(job)
  call('ZADD', KEY.leases, now + args.lease_duration, job.id)
  local tuning_generation = call('HGET', KEY.counters, 'tunings') or '0'
  return {job.id, job.token, job.queues, job.timeout, tuning_generation, call('HGET', KEY.job .. job.id, 'task')}
end

local running_job, holds_lease = get_device_job()
if running_job then return holds_lease and grant_lease(running_job) or {} end

for offset = 0, #args.queues - 1 do
  local queue = args.queues[(args.first_queue + offset) % #args.queues + 1]
  local id = call('ZRANGE', KEY.queue .. queue, 0, 0)[1]
  if id then
    local job = load_job(id)
    dequeue_job(job)
    call('ZREM', KEY.queue_deadlines, id)
    call('HSET', KEY.device_jobs, args.physical_device, id)
    if not job.started then increment_counter('queue_us', now - job.created) end
    local token = string.format('%s %s %d', args.physical_device, args.worker, now)
    local changes = {status = 'running', started = now, attempts = job.attempts + 1, token = token}
    update_job(job, changes, format_event('running'))
    return grant_lease(job)
  end
end
return {}
