-- Reads the worker pools, the counters and Redis's memory limits.
-- Arguments: none.
-- Result: {pools, counters (names and values alternating), live workers, queued jobs, running jobs, maxmemory, the
-- machine's memory}. Each pool is {queue, device JSON, live workers, queued jobs, age of the job at its front}.
local pools, queues_and_devices = {}, call('HGETALL', KEY.pools)
for i = 1, #queues_and_devices, 2 do
  local queue, device = queues_and_devices[i], queues_and_devices[i + 1]
  local first_id = call('ZRANGE', KEY.queue .. queue, 0, 0)[1]
  local wait_time = first_id and now - call('HGET', KEY.job .. first_id, 'created') or 0
  if call('ZCOUNT', KEY.queue_heartbeats .. queue, now - POOL_RETENTION, '+inf') > 0 then
    pools[#pools + 1] = {queue, device, count_live_workers(queue), call('ZCARD', KEY.queue .. queue), wait_time}
  end
end
local memory_info = call('INFO', 'memory')
return {
  pools,
  call('HGETALL', KEY.counters),
  call('ZCOUNT', KEY.heartbeats, now - HEARTBEAT_TIMEOUT, '+inf'),
  call('ZCARD', KEY.queue_deadlines),
  call('ZCARD', KEY.leases),
  tonumber(string.match(memory_info, 'maxmemory:(%d+)')) or 0,
  tonumber(string.match(memory_info, 'total_system_memory:(%d+)')) or 0,
}
