-- Deletes tensors, except blobs and those that an unfinished job references.
-- Arguments: ids.
-- Result: 0.
for _, id in ipairs(args.ids) do
  local tensor = read_fields(KEY.tensor .. id, {REFERENCE_COUNT_FIELD, 'blob'})
  if tensor[REFERENCE_COUNT_FIELD] == '0' and not tensor.blob then
    delete_tensor(id)
    -- A write that is still in flight would recreate the hash, so it must expire too.
    extend_expiry('tensor:' .. id, now + UPLOAD_RETENTION)
  end
end
return 0
