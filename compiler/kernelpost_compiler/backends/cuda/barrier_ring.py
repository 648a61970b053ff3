"""A ring of shared-memory slots that a TMA producer fills and `wgmma` consumers drain, ordered by mbarriers.

Invariant: the producer and every consumer visit the slots in the same order, each with a cursor of its own.
"""

from dataclasses import dataclass

from kernelpost_compiler.backends.cuda import hopper_ptx
from kernelpost_compiler.backends.cuda.hopper_ptx import MBARRIER_BYTES
from kernelpost_compiler.ir.builder import Builder
from kernelpost_compiler.ir.values import Value, constant, where
from kernelpost_schemas.dtypes import DType


@dataclass(frozen=True, slots=True)
class BarrierRing:
    """Each slot has a `full` barrier that its loads complete, and an `empty` one at which its consumers arrive."""

    builder: Builder
    address: Value
    """Of the `2 * slot_count` barriers."""
    slot_count: int

    def get_full_barrier(self, slot: Value | int) -> Value:
        return self.address + slot * MBARRIER_BYTES

    def get_empty_barrier(self, slot: Value | int) -> Value:
        return self.get_full_barrier(slot + self.slot_count)

    def emit_init(self, consumer_count: int) -> None:
        """Initialize the barriers. One thread does this, before a barrier of the whole block or cluster."""
        with self.builder.emit_for("slot", 0, self.slot_count, unroll=0) as slot:
            self.builder.add(hopper_ptx.make_mbarrier_init(self.get_full_barrier(slot), 1))
            self.builder.add(hopper_ptx.make_mbarrier_init(self.get_empty_barrier(slot), consumer_count))
        self.builder.add(hopper_ptx.FENCE_MBARRIER_INIT)


class RingCursor:
    """One role's position in a ring: the current slot, and the parity of its passes over the ring."""

    def __init__(self, ring: BarrierRing) -> None:
        self.ring, self._builder = ring, ring.builder
        self.slot = ring.builder.declare_variable("slot", constant(0, DType.INT32))
        self._parity = ring.builder.declare_variable("parity", constant(0, DType.INT32))

    def acquire_empty_slot(self, byte_count: int) -> Value:
        """Wait until the slot is drained, and return the barrier that `byte_count` bytes of loads must complete."""
        self._builder.add(hopper_ptx.make_mbarrier_wait(self.ring.get_empty_barrier(self.slot), self._parity ^ 1))
        barrier = self._builder.let("full", self.ring.get_full_barrier(self.slot))
        self._builder.add(hopper_ptx.make_mbarrier_expect(barrier, byte_count))
        return barrier

    def wait_until_full(self) -> None:
        self._builder.add(hopper_ptx.make_mbarrier_wait(self.ring.get_full_barrier(self.slot), self._parity))

    def advance_slot(self) -> None:
        wraps = self._builder.let("wraps", self.slot.eq(self.ring.slot_count - 1))
        self._builder.assign(self._parity, where(wraps, self._parity ^ 1, self._parity))
        self._builder.assign(self.slot, where(wraps, 0, self.slot + 1))


def release_slot(ring: BarrierRing, slot: Value, thread: Value, cluster_size: int = 1) -> None:
    """Tell the producer of each block in the cluster that this warpgroup has drained `slot`.

    `thread` counts within the warpgroup.
    """
    with ring.builder.emit_if(thread < cluster_size):
        block_rank = thread if cluster_size > 1 else None
        ring.builder.add(hopper_ptx.make_mbarrier_arrive(ring.get_empty_barrier(slot), block_rank))
