-- Extends a running job's lease and records its new phases. The lease is rewritten only after a fifth of it has
-- passed, so most calls cause no disk write.
-- Arguments: id, token, lease_duration, phases (a list of {name, detail, age}).
-- Result: 1, or 0 if the token is stale.
local job = load_leased_job(args.id, args.token)
if not job then return 0 end
if call('ZSCORE', KEY.leases, job.id) - now < 0.8 * args.lease_duration then
  call('ZADD', KEY.leases, now + args.lease_duration, job.id)
end
if #args.phases > 0 then
  update_job(job, {phase = args.phases[#args.phases][1]}, format_phase_events(args.phases))
end
return 1
