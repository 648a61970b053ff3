"""The tile shapes of the Hopper matmul, and the model that chooses among them.

Invariant: a shape's ring, staging buffers and barriers fit `HOPPER_SHARED_BYTES`.
"""

from typing import NamedTuple

from kernelpost_compiler.backends.cuda.architectures import HOPPER_SHARED_BYTES
from kernelpost_compiler.backends.cuda.hopper_ptx import MBARRIER_BYTES, SWIZZLE_BYTES, WARPGROUP_SIZE, WGMMA_ROWS
from kernelpost_compiler.integer_math import ceildiv

MAX_SLOTS = 8
MIN_CHUNK_TERMS = 1024
MMA_ELEMENTS_PER_CYCLE = 32
"""The results that a multiprocessor advances by one 128-byte step of k in each cycle."""
L2_BYTES_PER_CYCLE = 42
"""What one multiprocessor receives from the L2 cache while all of them load."""


class WgmmaTile(NamedTuple):
    """A block's tile: 64 rows for each consumer warpgroup, by `width` columns of the right operands."""

    consumer_count: int
    width: int
    cluster_size: int = 1
    """The blocks that lie one below the other and share their loads of the right operands."""

    @property
    def height(self) -> int:
        return self.consumer_count * WGMMA_ROWS

    @property
    def threads(self) -> int:
        return (1 + self.consumer_count) * WARPGROUP_SIZE

    @property
    def slot_bytes(self) -> int:
        return (self.height + self.width) * SWIZZLE_BYTES

    @property
    def staging_bytes(self) -> int:
        """Two boxes of results for each consumer."""
        return 2 * self.height * SWIZZLE_BYTES

    @property
    def slot_count(self) -> int:
        return min(MAX_SLOTS, (HOPPER_SHARED_BYTES - self.staging_bytes) // (self.slot_bytes + 2 * MBARRIER_BYTES))

    @property
    def shared_bytes(self) -> int:
        return self.slot_count * (self.slot_bytes + 2 * MBARRIER_BYTES) + self.staging_bytes

    def estimate_cycles(self, batch: int, m: int, n: int, step_count: int, multiprocessors: int) -> float:
        """Return the time of `batch` products of `m` by `n` results, at `step_count` steps of k each."""
        block_count = batch * ceildiv(m, self.height * self.cluster_size) * self.cluster_size * ceildiv(n, self.width)
        loaded_bytes = (min(self.height, m) + self.width // self.cluster_size) * SWIZZLE_BYTES
        step_cycles = max(self.height * self.width / MMA_ELEMENTS_PER_CYCLE, loaded_bytes / L2_BYTES_PER_CYCLE)
        epilogue_cycles, cluster_sync_cycles = 8 * self.width + 500, 2000 * (self.cluster_size - 1)
        return (
            ceildiv(block_count, multiprocessors) * (step_count * step_cycles + epilogue_cycles) + cluster_sync_cycles
        )


WGMMA_TILES = (
    WgmmaTile(2, 256),
    WgmmaTile(2, 256, cluster_size=2),
    WgmmaTile(2, 192),
    WgmmaTile(2, 128),
    WgmmaTile(2, 128, cluster_size=2),
    WgmmaTile(1, 256),
    WgmmaTile(1, 128),
    WgmmaTile(1, 64),
)
"""Stored tunings index this table, so new shapes go at its end."""


def choose_split_count(multiprocessors: int, result_count: int, term_count: int) -> int:
    """Return how many chunks of k give every multiprocessor a largest tile, with enough terms to pay for a chunk."""
    tile_count = ceildiv(result_count, WGMMA_TILES[0].height * WGMMA_TILES[0].width)
    return min(multiprocessors // tile_count, term_count // MIN_CHUNK_TERMS)
