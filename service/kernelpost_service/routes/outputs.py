"""The route that downloads a job's output. It holds one stored chunk in memory at a time."""

import asyncio
import math
import reprlib
from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from kernelpost_schemas.diagnostics import suggest_name
from kernelpost_schemas.request import normalize_name
from kernelpost_schemas.tensors.outputs import INLINE_ELEMENTS, Format, TensorEncoder, create_encoder, get_list_extents
from kernelpost_service import openapi
from kernelpost_service.http_errors import make_http_error
from kernelpost_service.request_context import RequestContext
from kernelpost_service.routes.jobs import get_existing_job
from kernelpost_store import StoredJob, Tensor

router = APIRouter(tags=["jobs"], responses=openapi.COMMON_ERRORS)

_FORMAT_DESCRIPTION = "`npy` widens bfloat16 and fp8 to float32. `raw` is little-endian and row-major."


@router.get(
    "/v1/jobs/{job_id}/outputs/{name}",
    response_class=Response,
    responses={200: {"description": "The tensor.", "content": openapi.OUTPUT_CONTENT}}
    | openapi.describe_errors(404, 409, 410, 422),
)
async def get_output(
    request: Request,
    job_id: str,
    name: str,
    output_format: Annotated[Format, Query(alias="format", description=_FORMAT_DESCRIPTION)] = "npy",
) -> Response:
    """One output of a job that has ended."""
    context, name = RequestContext(request), normalize_name(name)
    dtype, shape, data = _find_output(await get_existing_job(context, job_id), name)
    item_count = math.prod(get_list_extents(shape))
    if output_format == "json" and item_count > context.settings.max_job_bytes:
        raise make_http_error(
            422, "limit-exceeded", f"`{name}` is empty, but as JSON would be {item_count:,} empty lists"
        )
    file_writer = create_encoder(output_format, name, dtype, shape)
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}.{output_format}"}
    if isinstance(data, bytes) and item_count <= INLINE_ELEMENTS:
        return Response(file_writer.encode_all(data), headers=headers, media_type=file_writer.media_type)
    if file_writer.size is not None:
        headers["Content-Length"] = str(file_writer.size)
    chunks = context.store.tensors.stream(data)
    first_chunk = await anext(chunks, b"")  # Read before the status is sent, so that an expired tensor is a 410.
    return StreamingResponse(
        _encode_chunks(file_writer, first_chunk, chunks), headers=headers, media_type=file_writer.media_type
    )


def _find_output(job: StoredJob, name: str) -> Tensor:
    """Return the output `name`. Raise a 409 error if the job has not ended, or a 404 error if it lacks the output."""
    if not job.has_ended:
        hint = f"wait for it: GET /v1/jobs/{job.id} with `Prefer: wait=60`"
        raise make_http_error(409, "not-ready", f"the job is still {job.status}", hint)
    if not job.outputs:
        raise make_http_error(404, "not-found", f"the job has no outputs; its status is `{job.status}`")
    if name not in job.outputs:
        hint = suggest_name(name[:100], job.outputs) or f"its outputs are {reprlib.repr(list(job.outputs))}"
        raise make_http_error(404, "not-found", f"the job has no output `{name[:100]}`", hint)
    return job.outputs[name]


async def _encode_chunks(
    file_writer: TensorEncoder, first_chunk: bytes, later_chunks: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    """Yield the file's header, its encoded data and its trailer."""
    yield file_writer.header
    chunk = first_chunk
    while chunk:
        for encoded in file_writer.encode_part(chunk):
            yield encoded
            await asyncio.sleep(0)  # Sending to a fast client never blocks, so yield to other requests here.
        chunk = await anext(later_chunks, b"")
    for encoded in file_writer.encode_trailer():
        yield encoded
        await asyncio.sleep(0)
