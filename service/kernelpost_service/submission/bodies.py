"""Reads a request's body as JSON or as a multipart form. It stops reading as soon as a size limit is exceeded."""

import asyncio
import hashlib
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.tensors.files import MAX_HEADER_BYTES
from kernelpost_service.http_errors import make_http_error, make_too_large_error
from kernelpost_service.request_context import RequestContext
from kernelpost_service.submission.files import FileReceiver, TensorFile
from kernelpost_service.submission.multipart import PartEnd, PartStart, parse_multipart
from kernelpost_store import Store, StoredData

MAX_PARTS = 4096
_MAX_IN_MEMORY_BYTES = 1 << 20
"""The total size of a request's files that stay in memory, where their values are validated at once."""
_LARGE_JSON_HINT = "send large tensors as `.npy` files, in `multipart/form-data` or to /v1/blobs"


@dataclass(slots=True)
class Body:
    json: bytes | None = None
    files: dict[str, TensorFile] = field(default_factory=dict)
    checksums: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each file's size and CRC-32. They only distinguish one owner's requests, and SHA-256 would slow the upload."""

    def compute_digest(self) -> str:
        """Return the digest for idempotency checks. It does not depend on a form's boundary or part order."""
        digest = hashlib.sha256(self.json or b"")
        digest.update(repr(sorted(self.checksums.items())).encode())
        return digest.hexdigest()

    async def discard_files(self, store: Store) -> None:
        """Delete the files that were uploaded to the store."""
        await store.tensors.discard(
            *(file.data.id for file in self.files.values() if isinstance(file.data, StoredData))
        )


async def stream_body(
    context: RequestContext, description: str, limit: int, hint: str | None, overhead_bytes: int = 0
) -> AsyncIterator[bytes]:
    """Yield the body's chunks. Raise a 413 error past `limit` plus `overhead_bytes`, the allowance for framing.

    `description` and `hint` are for the error message.
    """
    request, timeout_s = context.request, context.settings.body_timeout_s
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise make_http_error(415, "bad-request", "the body has a `Content-Encoding`", "send it uncompressed")
    if int(request.headers.get("content-length", 0)) > limit + overhead_bytes:
        raise make_too_large_error(description, limit, hint)
    size, chunks = 0, request.stream()
    while chunk := await _read_chunk(chunks, timeout_s):
        size += len(chunk)
        if size > limit + overhead_bytes:
            raise make_too_large_error(description, limit, hint)
        yield chunk


async def _read_chunk(chunks: AsyncIterator[bytes], timeout_s: float) -> bytes:
    """Return the next chunk, or b"" at the end. Raise a 408 error if the client is idle for `timeout_s`."""
    try:
        async with asyncio.timeout(timeout_s):
            return await anext(chunks, b"")
    except TimeoutError:
        raise make_http_error(
            408, "timeout", f"nothing more of the body came for {timeout_s:g} s", "send it again"
        ) from None


async def read_json_body(context: RequestContext) -> Body:
    """Read the body as JSON regardless of its content type, because `curl -d` labels JSON as a form."""
    chunks = stream_body(context, "the JSON body", context.settings.max_json_bytes, _LARGE_JSON_HINT)
    return Body(b"".join([chunk async for chunk in chunks]))


async def read_job_body(context: RequestContext, *, compute_checksums: bool) -> Body:
    """Read a form or JSON, by the content type. `compute_checksums` is required for `Body.compute_digest`."""
    content_type = context.request.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        return await read_json_body(context)
    reader = _FormReader(context, compute_checksums)
    try:
        return await reader.read_form(content_type)
    except BaseException:
        await reader.abort()
        raise


class _FormReader:
    """Reads a form's `job` part into memory, and passes each other part to a `FileReceiver`."""

    def __init__(self, context: RequestContext, compute_checksums: bool) -> None:
        self._context, self._compute_checksums = context, compute_checksums
        self._body = Body()
        self._part_name = ""
        self._json = bytearray()
        self._receiver: FileReceiver | None = None
        self._remaining_memory_bytes = _MAX_IN_MEMORY_BYTES
        self._file_bytes = 0

    async def read_form(self, content_type: str) -> Body:
        settings = self._context.settings
        overhead_bytes = settings.max_json_bytes + MAX_HEADER_BYTES
        chunks = stream_body(self._context, "the request's files", settings.max_job_bytes, None, overhead_bytes)
        async for event in parse_multipart(content_type, chunks):
            if isinstance(event, PartStart):
                self._start_part(event.name)
            elif isinstance(event, PartEnd):
                await self._end_part()
            elif self._receiver:
                self._file_bytes += len(event)
                if self._file_bytes > settings.max_job_bytes + MAX_HEADER_BYTES:
                    raise make_too_large_error("the request's files", settings.max_job_bytes)
                if self._compute_checksums:
                    size, crc = self._body.checksums.get(self._part_name, (0, 0))
                    self._body.checksums[self._part_name] = size + len(event), zlib.crc32(event, crc)
                await self._receiver.write(event)
            else:
                self._json += event
                if len(self._json) > settings.max_json_bytes:
                    raise make_too_large_error("the `job` part", settings.max_json_bytes, _LARGE_JSON_HINT)
        if self._body.json is None:
            raise make_error(
                "bad-request", "the form has no `job` part", hint="send the request's JSON as the part `job`"
            )
        return self._body

    async def abort(self) -> None:
        """Delete all files that were uploaded so far."""
        if self._receiver:
            await self._receiver.abort()
        await self._body.discard_files(self._context.store)

    def _start_part(self, name: str) -> None:
        if name in self._body.files or (name == "job" and self._body.json is not None):
            hint = "the file of an input called `job` is the part `inputs.job`" if name == "job" else None
            raise make_error("bad-request", f"the form has two parts named `{name}`", hint=hint)
        if len(self._body.files) >= MAX_PARTS:
            raise make_http_error(413, "limit-exceeded", f"the form has more than {MAX_PARTS:,} parts")
        self._part_name = name
        if name != "job":
            limit = self._context.settings.max_job_bytes
            self._receiver = FileReceiver(self._context.store, f"the file for `{name}`", limit)

    async def _end_part(self) -> None:
        if self._receiver is None:
            self._body.json = bytes(self._json)
            return
        file = await self._receiver.finish_file(max_in_memory_bytes=self._remaining_memory_bytes)
        self._body.files[self._part_name] = file
        self._file_bytes += self._receiver.inflated_bytes
        if isinstance(file.data, bytes):
            self._remaining_memory_bytes -= len(file.data)
        self._receiver = None
