-- Ends a running job with its result. A stale token has no effect.
-- Arguments: id, token, status ('succeeded' or 'failed'), outputs (space-separated tensor ids), phases (a list of
-- {name, detail, age}). ARGV[2] is the packed result.
-- Result: 1, or 0 if the token is stale.
local job = load_leased_job(args.id, args.token)
if not job then return 0 end
for _, id in ipairs(split_list(args.outputs)) do
  schedule_tensor_expiry(id, job.retention, job.large_tensor_retention)
end
end_job(job, {status = args.status, outputs = args.outputs}, ARGV[2], format_phase_events(args.phases))
return 1
