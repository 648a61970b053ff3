"""Stores data that is too large to be inline in a job's record, and blobs.

Data moves in chunks, so the API never holds a whole tensor in memory and no command blocks Redis for long. Bytes are
reserved in the storage budget before they are written.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator

import numpy as np

from kernelpost_store import keys
from kernelpost_store.connection import Argument, RedisConnectionPool, make_command, to_microseconds
from kernelpost_store.errors import ExpiredError, FullError, StoreError, make_expired_error, make_storage_full_error
from kernelpost_store.formats import check_format
from kernelpost_store.records import Limits, StoredBlob, StoredData
from kernelpost_store.registry import Registry

# Part of format 1, which does not record it. A chunk and Redis's string header fill a 1 MiB allocation, and the size is
# a multiple of every element size.
CHUNK_BYTES = (1 << 20) - 64
# Redis may fsync after each command. To send fewer, a write holds several chunks and a reservation several writes.
_BLOCK_BYTES = 4 * CHUNK_BYTES
_RESERVE_AHEAD_BYTES = 8 * _BLOCK_BYTES
# A reservation also extends the upload's expiry, so a slow upload repeats it at this interval.
_RESERVATION_REFRESH_S = 60


def make_retention_args(limits: Limits) -> dict[str, int]:
    """Return the retention periods as script arguments."""
    return {
        "retention": to_microseconds(limits.job_retention_s),
        "large_tensor_retention": to_microseconds(limits.large_tensor_retention_s),
    }


class Upload:
    """A streaming write of one tensor. It expires after ten minutes unless a job or a blob references it."""

    def __init__(self, redis: RedisConnectionPool, registry: Registry, *, reserved: bool) -> None:
        self._redis = redis
        self._registry = registry
        self._is_exempt_from_budget = reserved
        self._id = uuid.uuid4().hex
        self._buffer = bytearray()
        self._written_bytes = 0
        self._reserved_bytes = 0
        self._reservation_time = 0.0
        self._pending_write: asyncio.Task[None] | None = None

    async def write(self, data: bytes | bytearray | memoryview) -> None:
        """Append `data`.

        Writes are double-buffered in blocks of `_BLOCK_BYTES`, so a `FullError` for one block may be raised by a later
        `write` or by `finish`.
        """
        remaining = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while len(self._buffer) + len(remaining) >= _BLOCK_BYTES:
            free_bytes = _BLOCK_BYTES - len(self._buffer)
            self._buffer += remaining[:free_bytes]
            block, self._buffer, remaining = self._buffer, bytearray(), remaining[free_bytes:]
            await self._wait_for_pending_write()
            self._pending_write = asyncio.create_task(self._write_block(block, is_last=False))
        self._buffer += remaining

    async def finish(self) -> StoredData:
        """Write the buffered data, shrink the reservation to the final size, and return a reference to the data."""
        await self._wait_for_pending_write()
        block, self._buffer = self._buffer, bytearray()
        await self._write_block(block, is_last=True)
        return StoredData(self._id, self._written_bytes)

    async def abort(self) -> None:
        """Delete what was written. This never raises a `StoreError`."""
        with contextlib.suppress(StoreError):
            await self._wait_for_pending_write()
        await self._discard_data()

    async def _wait_for_pending_write(self) -> None:
        if self._pending_write:
            await asyncio.shield(self._pending_write)

    async def _discard_data(self) -> None:
        with contextlib.suppress(StoreError):
            await self._redis.run_script("discard_tensors", {"ids": [self._id]})

    async def _write_block(self, block: bytearray, *, is_last: bool) -> None:
        """Reserve storage if necessary, and write `block` as numbered chunks. Discard the upload if it is rejected."""
        new_size = self._written_bytes + len(block)
        indices_and_chunks: list[Argument] = []
        for offset in range(0, len(block), CHUNK_BYTES):
            chunk_index = (self._written_bytes + offset) // CHUNK_BYTES
            indices_and_chunks += chunk_index, memoryview(block)[offset : offset + CHUNK_BYTES]
        is_reservation_stale = time.monotonic() > self._reservation_time + _RESERVATION_REFRESH_S
        try:
            if is_last or new_size > self._reserved_bytes or is_reservation_stale:
                await self._reserve_bytes(new_size, new_size if is_last else new_size + _RESERVE_AHEAD_BYTES)
            if indices_and_chunks:
                await self._redis.send_commands(
                    make_command("HSET", keys.TENSOR_PREFIX + self._id, *indices_and_chunks)
                )
        except FullError, ExpiredError:
            await self._discard_data()
            raise
        self._written_bytes = new_size

    async def _reserve_bytes(self, required_bytes: int, preferred_bytes: int) -> None:
        """Set the reservation to `preferred_bytes` if the budget allows it, else to `required_bytes`."""
        budget_bytes = None if self._is_exempt_from_budget else (await self._registry.get_cached_metrics()).budget_bytes
        args = {
            "id": self._id,
            "required_bytes": required_bytes,
            "preferred_bytes": preferred_bytes,
            "create": not self._written_bytes,
            "budget": budget_bytes,
        }
        reply = await self._redis.run_script("reserve_tensor_bytes", args)
        if reply == b"full":
            raise make_storage_full_error(required_bytes, budget_bytes or 0)
        if reply == b"expired":
            raise make_expired_error()
        self._reserved_bytes, self._reservation_time = reply, time.monotonic()


class Tensors:
    def __init__(self, redis: RedisConnectionPool, registry: Registry, limits: Limits) -> None:
        self._redis = redis
        self._registry = registry
        self._limits = limits

    def start_upload(self, *, reserved: bool = False) -> Upload:
        """Start a streaming write. `reserved` skips the budget check, for outputs that were reserved on admission."""
        return Upload(self._redis, self._registry, reserved=reserved)

    async def put(self, data: bytes | bytearray | memoryview, *, reserved: bool = False) -> StoredData:
        """Upload `data` in one call."""
        upload = self.start_upload(reserved=reserved)
        await upload.write(data)
        return await upload.finish()

    async def discard(self, *tensor_ids: str) -> None:
        """Delete uploads before they expire, if Redis is reachable. Blobs and unfinished jobs' inputs are kept."""
        if tensor_ids:
            with contextlib.suppress(StoreError):
                await self._redis.run_script("discard_tensors", {"ids": tensor_ids})

    async def stream(self, data: bytes | StoredData, start: int = 0, stop: int | None = None) -> AsyncIterator[bytes]:
        """Yield the bytes `start:stop` of `data`, one stored chunk at a time. Raise `ExpiredError` if one is gone."""
        if isinstance(data, bytes):
            yield data[start:stop]
            return
        start, stop, _ = slice(start, stop).indices(data.size)
        while start < stop:
            chunk_index, offset = divmod(start, CHUNK_BYTES)
            command = make_command("HMGET", keys.TENSOR_PREFIX + data.id, "format", chunk_index)
            ((version, chunk),) = await self._redis.send_commands(command)
            if chunk is None or len(chunk) <= offset:
                raise make_expired_error()
            check_format(version)
            chunk = chunk[offset : offset + stop - start]
            yield chunk
            start += len(chunk)

    async def read(self, data: bytes | StoredData, start: int = 0, stop: int | None = None) -> memoryview:
        """Return the bytes `start:stop` of `data` in one buffer."""
        if isinstance(data, bytes):
            return memoryview(data)[start:stop]
        # Unlike `bytearray`, `np.empty` does not zero the memory, and it requests huge pages.
        buffer, offset = np.empty(len(range(data.size)[start:stop]), np.uint8).data, 0
        async for chunk in self.stream(data, start, stop):
            buffer[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        return buffer

    async def register_blob(self, owner: str, sha256: str, data: StoredData, description: bytes) -> bool:
        """Make an upload the blob `sha256`, which the caller has verified. Return False if the owner already had it."""
        args = {"owner": owner, "sha256": sha256, "id": data.id, **make_retention_args(self._limits)}
        outcome: bytes = await self._redis.run_script("register_blob", args, description)
        if outcome == b"expired":
            raise make_expired_error()
        return outcome == b"created"

    async def find_blob(self, owner: str, sha256: str) -> StoredBlob | None:
        reply = await self._redis.run_script("find_blob", {"owner": owner, "sha256": sha256})
        if not reply:
            return None
        version, tensor_id, size, description = reply
        check_format(version)
        return StoredBlob(StoredData(tensor_id.decode(), size), description)
