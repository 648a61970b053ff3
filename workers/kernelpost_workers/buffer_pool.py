"""Reuses device buffers between jobs. Idle buffers never exceed the pool's capacity."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kernelpost_schemas.diagnostics import DiagnosedError, make_error
from kernelpost_workers.devices.base import Device, OutOfMemoryError

_MAX_IDLE_BYTES = 1 << 30
_MAX_IDLE_BUFFERS = 256
POISON_BYTE = 0xFF
"""Repeated, this byte is a NaN in every float type."""


class BufferPool:
    """Provides buffers of exactly the requested size, so that a memory checker detects every out-of-bounds access."""

    def __init__(self, device: Device, capacity_bytes: int | None = None) -> None:
        self.device = device
        default_capacity_bytes = min(_MAX_IDLE_BYTES, device.info.memory_bytes // 4)
        self._capacity_bytes = default_capacity_bytes if capacity_bytes is None else capacity_bytes
        self._idle_buffers: list[tuple[int, Any]] = []
        """Pairs of size and buffer, least recently used first."""
        self._idle_bytes = 0

    @contextmanager
    def acquire_buffers(self, sizes: Sequence[int]) -> Iterator[list[Any]]:
        """Yield one buffer for each of `sizes`. Raise `limit-exceeded` if the device cannot hold them."""
        required_bytes, memory_bytes = sum(sizes), self.device.info.memory_bytes
        if required_bytes > memory_bytes:
            raise _make_limit_error(
                required_bytes, f" for its tensors and intermediates; the device has {_format_mib(memory_bytes)}"
            )
        if (largest_size := max(sizes, default=0)) > self.device.max_allocation_bytes:
            raise _make_limit_error(
                largest_size, f" for one tensor; the device allows {_format_mib(self.device.max_allocation_bytes)}"
            )
        self._evict_buffers(memory_bytes - required_bytes)
        try:
            buffers = [self._reuse_or_allocate(size) for size in sizes]
            try:
                yield buffers
            finally:
                # Reuse searches from the end, so this order gives a repeated plan each buffer at the same index.
                self._idle_buffers += reversed(list(zip(sizes, buffers, strict=True)))
                self._idle_bytes += required_bytes
                self._evict_buffers(self._capacity_bytes)
        except OutOfMemoryError:
            self._evict_buffers(0)
            raise _make_limit_error(required_bytes, ", which the device does not have free") from None

    def _reuse_or_allocate(self, size: int) -> Any:
        for index in reversed(range(len(self._idle_buffers))):
            if self._idle_buffers[index][0] == size:
                self._idle_bytes -= size
                return self._idle_buffers.pop(index)[1]
        try:
            buffer = self.device.allocate_buffer(size)
        except OutOfMemoryError:
            self._evict_buffers(0)
            buffer = self.device.allocate_buffer(size)
        # Filling also triggers the page faults now, instead of inside a timed kernel.
        self.device.fill_buffer(buffer, size, POISON_BYTE)
        return buffer

    def _evict_buffers(self, max_idle_bytes: int) -> None:
        """Free the least recently used buffers until at most `max_idle_bytes` are idle."""
        while self._idle_bytes > max_idle_bytes or len(self._idle_buffers) > _MAX_IDLE_BUFFERS:
            self._idle_bytes -= self._idle_buffers.pop(0)[0]


def _make_limit_error(required_bytes: int, explanation: str) -> DiagnosedError:
    message = f"the job needs {_format_mib(required_bytes)}{explanation}"
    return make_error("limit-exceeded", message, hint="use smaller sizes")


def _format_mib(byte_count: int) -> str:
    return f"{byte_count / 2**20:,.0f} MiB"
