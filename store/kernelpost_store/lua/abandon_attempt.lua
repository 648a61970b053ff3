-- Retries a job whose attempt was lost, for example because its executor died. A stale token has no effect.
-- Arguments: id, token, reason (text for the event log and the final diagnostic).
-- Result: 0.
local job = load_leased_job(args.id, args.token)
if job then retry_job(job, args.reason) end
return 0
