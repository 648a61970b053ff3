-- Looks up a blob by its digest.
-- Arguments: owner, sha256.
-- Result: {format version, tensor id, size in bytes, description}, or {} if the owner has no such blob.
local id = call('GET', KEY.blob .. args.owner .. ':' .. args.sha256)
if not id then return {} end
local tensor = read_fields(KEY.tensor .. id, {'format', 'bytes', 'description'})
return {tensor.format, id, tensor.bytes - RECORD_OVERHEAD_BYTES, tensor.description}
