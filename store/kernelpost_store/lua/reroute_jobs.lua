-- Moves the jobs with the given device requirements out of a queue that has no live worker.
-- Arguments: queue, requirements (encoded), new_queues (space-separated).
-- Result: 0.
for _, id in ipairs(call('ZRANGE', KEY.queue .. args.queue, 0, -1)) do
  if call('HGET', KEY.job .. id, JOB_FIELD_ALIASES.requirements) == args.requirements then
    local job = load_job(id)
    dequeue_job(job)
    save_job(job, {queues = args.new_queues})
    enqueue_job(job, 'active_owner')
  end
end
call('SREM', KEY.requirements .. args.queue, args.requirements)
return 0
