-- Cancels a job unless it has ended. A worker that is running it learns of this when it next renews its lease.
-- Arguments: owner, id, delete (optional: also delete the job and its outputs).
-- Result: the serialized job, without its result if it was deleted; '' if the owner has no such job.
local job = load_owned_job(args.id)
if not job then return '' end
if not job.ended then end_job(job, {status = 'cancelled'}) end
if not args.delete then return serialize_job_with_result(job) end
delete_job(job)
return serialize_job(job)
