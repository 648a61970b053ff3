"""Receives uploaded tensor files.

A small file stays in memory. A large one streams into the store, and only its header is parsed. A `.npz` archive has
its directory at the end, so it is spooled to a temporary file and unpacked. In every case, each `Layout` addresses
uncompressed data in the stored bytes.
"""

import asyncio
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import Literal

from pydantic import BaseModel

from kernelpost_schemas.task import Layout
from kernelpost_schemas.tensors.files import MAX_HEADER_BYTES, TensorIndex, UnsupportedTensor, parse_header
from kernelpost_schemas.tensors.npz import NpzArchive, is_zip_archive
from kernelpost_service.http_errors import format_byte_count, make_too_large_error
from kernelpost_store import Store, StoredBlob, StoredData, Upload

_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class TensorFile:
    description: str
    """The noun phrase by which messages refer to the file."""
    tensors: TensorIndex
    data: bytes | StoredData


class BlobRecord(BaseModel):
    """The stored description of a blob: the layout of each of its tensors."""

    version: Literal[1] = 1
    tensors: list[tuple[str | None, Layout | UnsupportedTensor]]


def make_blob_file(sha256: str, blob: StoredBlob) -> TensorFile:
    return TensorFile(f"blob {sha256[:12]}", dict(BlobRecord.model_validate_json(blob.description).tensors), blob.data)


class FileReceiver:
    """Receives one file in chunks. If the request then fails, `abort` deletes what was stored."""

    def __init__(self, store: Store, description: str, limit: int) -> None:
        self._store, self._description, self._limit = store, description, limit
        self._buffer = bytearray()
        self._upload: Upload | None = None
        self._archive_file: SpooledTemporaryFile[bytes] | None = None
        self._size = 0
        self.inflated_bytes = 0
        """By how many bytes the unpacked tensors of a `.npz` archive exceed the bytes that were received."""

    async def write(self, chunk: bytes | memoryview) -> None:
        """Append `chunk`. Once the header is complete, check the size that it declares and start the upload."""
        if self._archive_file:
            await asyncio.to_thread(self._archive_file.write, chunk)
            return
        await self._append_chunk(chunk)
        if self._upload:
            return
        if is_zip_archive(self._buffer):
            self._archive_file = SpooledTemporaryFile(MAX_HEADER_BYTES)  # noqa: SIM115, see `read_index`, `abort`
            self._archive_file.write(self._buffer)
            self._buffer, self._size = bytearray(), 0
        elif self._size > MAX_HEADER_BYTES:
            self._check_size(parse_header(self._description, self._buffer, None))
            await self._start_upload()

    async def read_index(self) -> TensorIndex:
        """Return the file's tensors by key. Call it once, after the last `write`."""
        if self._archive_file is None:
            return parse_header(self._description, self._buffer, self._size)
        with self._archive_file:
            received_bytes = self._archive_file.tell()
            tensors = await self._unpack_archive(
                await asyncio.to_thread(NpzArchive, self._description, self._archive_file)
            )
        self.inflated_bytes = max(self._size - received_bytes, 0)
        return tensors

    async def finish_upload(self) -> StoredData:
        """Write the rest of the file to the store, whatever its size."""
        upload = self._upload or await self._start_upload()
        return await upload.finish()

    async def finish_file(self, max_in_memory_bytes: int) -> TensorFile:
        """Return the complete file, in memory if it has at most `max_in_memory_bytes` and in the store otherwise."""
        tensors = await self.read_index()
        stays_in_memory = self._upload is None and self._size <= max_in_memory_bytes
        return TensorFile(
            self._description, tensors, bytes(self._buffer) if stays_in_memory else await self.finish_upload()
        )

    async def abort(self) -> None:
        if self._archive_file:
            self._archive_file.close()
        if self._upload:
            await self._upload.abort()

    async def _append_chunk(self, chunk: bytes | memoryview) -> None:
        """Add `chunk` to the upload if one has started, and otherwise to the buffer."""
        self._size += len(chunk)
        if self._upload:
            await self._upload.write(chunk)
        else:
            self._buffer += chunk

    async def _unpack_archive(self, archive: NpzArchive) -> TensorIndex:
        """Append the data of each supported tensor, and return the tensors with their new offsets."""
        if self._check_size(archive.tensors) > MAX_HEADER_BYTES:
            await self._start_upload()
        tensors = dict(archive.tensors)
        for key, layout in archive.tensors.items():
            if isinstance(layout, Layout):
                await self._append_chunk(bytes(-self._size % _ALIGNMENT))
                tensors[key] = layout.model_copy(update={"offset": self._size})
                chunks = archive.read_chunks(key)
                while chunk := await asyncio.to_thread(next, chunks, b""):
                    await self._append_chunk(chunk)
        return tensors

    def _check_size(self, tensors: TensorIndex) -> int:
        """Return the total bytes of the supported tensors. Raise a 413 error if it exceeds the limit."""
        byte_count = sum(layout.nbytes for layout in tensors.values() if isinstance(layout, Layout))
        if byte_count > self._limit:
            raise make_too_large_error(f"{self._description} holds {format_byte_count(byte_count)}", self._limit)
        return byte_count

    async def _start_upload(self) -> Upload:
        self._upload = self._store.tensors.start_upload()
        await self._upload.write(self._buffer)
        return self._upload
