-- Records a worker's heartbeat, and creates its pools and their wake-up streams if they do not exist.
-- Arguments: worker, pools (each queue's device as JSON, or '' for the NVRTC queue).
-- Result: 0.
for queue, device in pairs(args.pools) do
  call('HSET', KEY.pools, queue, device)
  call('ZADD', KEY.queue_heartbeats .. queue, now, args.worker)
  redis.pcall('XGROUP', 'CREATE', KEY.wakeups .. queue, 'workers', '$', 'MKSTREAM') -- Fails if the group exists.
end
call('ZADD', KEY.heartbeats, now, args.worker)
return 0
