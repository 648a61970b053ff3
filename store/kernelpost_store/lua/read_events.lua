-- Reads a job's event log, and in the same atomic step subscribes a channel to its later events.
-- Arguments: owner, id, channel.
-- Result: one line of JSON for each event, or '' if the owner has no such job.
local job = load_owned_job(args.id)
if not job then return '' end
add_channel(job, 'event_channels', args.channel)
return job.events
