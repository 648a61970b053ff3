"""Routes for blobs: files that are uploaded once for many jobs. A blob is stored only if its SHA-256 matches."""

import hashlib
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from kernelpost_schemas.blobs import Blob, BlobTensor
from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.request import SHA256_PATTERN
from kernelpost_schemas.task import Layout
from kernelpost_schemas.tensors.files import MAX_HEADER_BYTES, TensorIndex
from kernelpost_service import openapi
from kernelpost_service.http_errors import make_not_found_error
from kernelpost_service.request_context import RequestContext, make_json_response
from kernelpost_service.submission.bodies import stream_body
from kernelpost_service.submission.files import BlobRecord, FileReceiver, make_blob_file

router = APIRouter(prefix="/v1/blobs", tags=["blobs"], responses=openapi.COMMON_ERRORS)

Sha256 = Annotated[str, Path(pattern=SHA256_PATTERN, description="Of the file, in hexadecimal.")]


@router.put(
    "/{sha256}",
    status_code=201,
    response_model=Blob,
    response_description="The file is stored.",
    responses={200: {"model": Blob, "description": "It was already there."}}
    | openapi.describe_errors(408, 413, 415, 422),
    openapi_extra={"requestBody": openapi.BLOB_BODY},
)
async def put_blob(request: Request, sha256: Sha256) -> Response:
    """Stores a `.npy`, `.npz` or `.safetensors` file. A job then names it as `{"blob": SHA256}`."""
    context, sha256 = RequestContext(request), sha256.lower()
    limit = context.settings.max_job_bytes
    receiver, digest = FileReceiver(context.store, "the file", limit), hashlib.sha256()
    try:
        async for chunk in stream_body(context, "the file", limit, None, overhead_bytes=MAX_HEADER_BYTES):
            digest.update(chunk)
            await receiver.write(chunk)
        if digest.hexdigest() != sha256:
            hint = "send the file's bytes as they are: `curl -T FILE`"
            raise make_error(
                "bad-input", f"the body's SHA-256 is {digest.hexdigest()}, not the one in the URL", hint=hint
            )
        tensors, stored = await receiver.read_index(), await receiver.finish_upload()
    except BaseException:
        await receiver.abort()
        raise
    record = BlobRecord(tensors=list(tensors.items())).model_dump_json().encode()
    is_new = await context.store.tensors.register_blob(context.owner, sha256, stored, record)
    return make_json_response(_make_blob_view(sha256, stored.size, tensors), 201 if is_new else 200)


@router.get("/{sha256}", response_model=Blob, responses=openapi.describe_errors(404, 422))
@router.head("/{sha256}", include_in_schema=False)
async def get_blob(request: Request, sha256: Sha256) -> Response:
    """Says whether the key has the file, and what is in it."""
    context, sha256 = RequestContext(request), sha256.lower()
    blob = await context.store.tensors.find_blob(context.owner, sha256)
    if blob is None:
        raise make_not_found_error("blob", sha256)
    return make_json_response(_make_blob_view(sha256, blob.data.size, make_blob_file(sha256, blob).tensors))


def _make_blob_view(sha256: str, size: int, tensors: TensorIndex) -> Blob:
    blob = Blob(sha256=sha256, size=size, tensors=[])
    for key, tensor in tensors.items():
        if isinstance(tensor, Layout):
            blob.tensors.append(BlobTensor(name=key, dtype=tensor.dtype, shape=tensor.shape))
        else:
            blob.unsupported[str(key)] = tensor.element_type
    return blob
