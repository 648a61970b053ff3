-- Lists an owner's jobs, newest first.
-- Arguments: owner, upper_bound (on the id, in ZRANGE's BYLEX syntax: '+' or '(ID'), limit.
-- Result: a list of serialized jobs, without their results.
local ids = call('ZRANGE', KEY.owner_jobs .. args.owner, args.upper_bound, '-', 'BYLEX', 'REV', 'LIMIT', 0, args.limit)
local jobs = {}
for i, id in ipairs(ids) do jobs[i] = serialize_job(load_job(id)) end
return jobs
