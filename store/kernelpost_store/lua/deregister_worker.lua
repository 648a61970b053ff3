-- Removes a worker that is shutting down. Its running job is requeued, and the attempt does not count.
-- Arguments: worker, physical_device, queues.
-- Result: 0.
local job, holds_lease = get_device_job()
if holds_lease then requeue_job(job, job.attempts - 1, 'its worker stopped') end
if holds_lease or not job then call('HDEL', KEY.device_jobs, args.physical_device) end
-- Backdating the heartbeat marks the worker as dead, while its queues still accept jobs for POOL_RETENTION.
for _, queue in ipairs(args.queues) do
  call('ZADD', KEY.queue_heartbeats .. queue, 'XX', now - HEARTBEAT_TIMEOUT - 1, args.worker)
end
call('ZREM', KEY.heartbeats, args.worker)
return 0
