-- Reads jobs. With a channel, it also subscribes that to each job's completion in the same atomic step, so that no
-- completion is missed between reading and waiting.
-- Arguments: owner, ids, channel (optional).
-- Result: for each id, the serialized job with its result, or '' if the owner has no such job.
local jobs = {}
for i, id in ipairs(args.ids) do
  local job = load_owned_job(id)
  if job and args.channel then add_channel(job, 'completion_channels', args.channel) end
  jobs[i] = job and serialize_job_with_result(job) or ''
end
return jobs
