"""Runs a validation function and does the I/O that it requires. Slow validation never runs on the event loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kernelpost_schemas.task import Payload
from kernelpost_service.http_errors import make_http_error
from kernelpost_service.request_context import RequestContext
from kernelpost_service.submission.bodies import Body
from kernelpost_service.submission.files import TensorFile, make_blob_file
from kernelpost_service.submission.process_pool import ProcessPool
from kernelpost_service.submission.validation import BlobLookupRequiredError, OffloadRequiredError, RawRequest
from kernelpost_store import Submission

_MAX_EVENT_LOOP_JSON_BYTES = 256 << 10
_MAX_EVENT_LOOP_JSON_FIELDS = 256
_MAX_INLINE_BYTES = 1 << 20


async def run_validation[R](context: RequestContext, validate: Callable[[RawRequest], R], body: Body) -> R:
    """Return the result of `validate` for `body`, retrying it after any offload or blob lookup that it requests.

    A small request runs on the event loop. Others run in the process pool, because a thread would hold the GIL.
    """
    json = body.json or b""
    is_small = len(json) <= _MAX_EVENT_LOOP_JSON_BYTES and json.count(b":") <= _MAX_EVENT_LOOP_JSON_FIELDS
    raw_request = RawRequest(json, body.files, {}, context.settings.request_limits, on_event_loop=is_small)
    process_pool: ProcessPool = context.request.app.state.process_pool
    while True:
        try:
            if raw_request.on_event_loop:
                return validate(raw_request)
            return await process_pool.run_function(context.owner, partial(validate, raw_request))
        except OffloadRequiredError:
            raw_request = replace(raw_request, on_event_loop=False)
        except BlobLookupRequiredError as lookup:
            blobs = {sha256: await _find_blob_file(context, sha256) for sha256 in lookup.args}
            raw_request = replace(raw_request, blobs=blobs)


async def _find_blob_file(context: RequestContext, sha256: str) -> TensorFile:
    """Return the owner's blob `sha256`, or raise a 404 error."""
    blob = await context.store.tensors.find_blob(context.owner, sha256)
    if blob is None:
        hint = f"upload it with PUT /v1/blobs/{sha256}"
        raise make_http_error(404, "bad-input", f"there is no blob {sha256}", hint)
    return make_blob_file(sha256, blob)


async def upload_large_tensors(context: RequestContext, submission: Submission) -> Submission:
    """Move the submission's inline data to the tensor store if it exceeds `_MAX_INLINE_BYTES`."""
    if len(submission.inline_data) <= _MAX_INLINE_BYTES:
        return submission
    stored = await context.store.tensors.put(submission.inline_data)
    for source in (*submission.task.inputs.values(), *submission.task.expect.values()):
        if isinstance(source.origin, Payload) and source.origin.key is None:
            source.origin.key = stored.id
    return replace(submission, inline_data=b"")
