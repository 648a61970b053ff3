-- Makes an uploaded tensor a blob, and restarts the blob's retention period. A duplicate upload is deleted.
-- Arguments: owner, sha256, id (of the tensor), retention, large_tensor_retention. ARGV[2] is the description.
-- Result: 'created'; 'exists' if the owner already had the blob; 'expired' if the tensor no longer exists.
local blob_key = KEY.blob .. args.owner .. ':' .. args.sha256
local id = call('GET', blob_key) or args.id
if call('EXISTS', KEY.tensor .. id) == 0 then return 'expired' end
if id == args.id then
  call('SET', blob_key, id)
  call('HSET', KEY.tensor .. id, 'blob', blob_key, 'description', ARGV[2])
else
  delete_tensor(args.id)
end
schedule_tensor_expiry(id, args.retention, args.large_tensor_retention)
return id == args.id and 'created' or 'exists'
