-- Sets the number of bytes that an upload counts against the storage budget, and extends its expiry.
-- Arguments: id, preferred_bytes, required_bytes (used if preferred_bytes exceeds the budget), create (true for the
-- upload's first call), budget (optional: no limit applies without it).
-- Result: the reserved size; 'full' if required_bytes exceeds the budget; 'expired' if the upload no longer exists.
local key = KEY.tensor .. args.id
local reserved_bytes = tonumber(call('HGET', key, 'bytes'))
if not reserved_bytes and not args.create then return 'expired' end
for _, size in ipairs({args.preferred_bytes, args.required_bytes}) do
  local increase = RECORD_OVERHEAD_BYTES + size - (reserved_bytes or 0)
  if increase <= 0 or not args.budget or get_stored_bytes() + increase <= args.budget then
    increment_counter('bytes', increase)
    call('HSET', key, 'format', FORMAT_VERSION, REFERENCE_COUNT_FIELD, 0, 'bytes', RECORD_OVERHEAD_BYTES + size)
    extend_expiry('tensor:' .. args.id, now + UPLOAD_RETENTION)
    return size
  end
end
return 'full'
