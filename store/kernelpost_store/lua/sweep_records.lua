-- Fails jobs that are past their queue timeout, deletes expired records, and retries jobs whose lease has expired.
-- Every process calls it once a second, and only the first call in each second does the work.
-- Arguments: force (optional: do the work even if the last sweep was less than a second ago).
-- Result: {1 if more records may be due else 0, a {queue, requirements} pair for each group of jobs in a queue that
-- has no live worker}.
local MAX_RECORDS_PER_SET = 100 -- Bounds the time for which one call blocks Redis.

local state = read_fields(KEY.sweep_state, {'last', 'grace'})
local elapsed = now - (state.last or 0)
if elapsed >= 0 and elapsed < 0.9 * SECOND and not args.force then return {0, {}} end
-- A long gap between sweeps means that Redis was unavailable, so no worker could renew its lease or send a heartbeat.
-- Leases and queues are then left unchanged for a grace period.
local grace_end = elapsed > 4 * SECOND and now + 3 * SECOND or tonumber(state.grace)
call('HSET', KEY.sweep_state, 'last', now, 'grace', grace_end)

local has_more = 0
-- Returns members of the sorted set `key` whose time has passed, and sets `has_more` if there may be others.
local function get_due_members(key)
  local members = call('ZRANGE', key, '-inf', now, 'BYSCORE', 'LIMIT', 0, MAX_RECORDS_PER_SET)
  if #members == MAX_RECORDS_PER_SET then has_more = 1 end
  return members
end

for _, id in ipairs(get_due_members(KEY.queue_deadlines)) do
  end_job(load_job(id), {status = 'failed', reason = 'timeout'})
end
for _, name in ipairs(get_due_members(KEY.expiry)) do
  local kind, id = string.match(name, '(%a+):(.*)')
  if kind == 'job' then
    delete_job(load_job(id))
  elseif kind == 'tensor' then
    delete_tensor(id)
  else -- A batch.
    increment_counter('bytes', 0 - call('HGET', KEY.prefix .. name, 'bytes'))
    call('UNLINK', KEY.prefix .. name)
    call('ZREM', KEY.expiry, name)
  end
end
if now < grace_end then return {has_more, {}} end

for _, id in ipairs(get_due_members(KEY.leases)) do retry_job(load_job(id), 'its worker stopped answering') end
call('ZREMRANGEBYSCORE', KEY.heartbeats, '-inf', now - POOL_RETENTION)
local unserved = {}
for _, queue in ipairs(call('HKEYS', KEY.pools)) do
  call('ZREMRANGEBYSCORE', KEY.queue_heartbeats .. queue, '-inf', now - POOL_RETENTION)
  if count_live_workers(queue) == 0 then
    for _, requirements in ipairs(call('SMEMBERS', KEY.requirements .. queue)) do
      unserved[#unserved + 1] = {queue, requirements}
    end
  end
end
return {has_more, unserved}
