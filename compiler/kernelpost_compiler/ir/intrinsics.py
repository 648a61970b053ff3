"""The operations whose spelling depends on the target language or runtime. Each backend provides an implementation.

Invariant: an optional intrinsic changes speed only, and shared code has a portable path without it.
"""

import operator
from abc import ABC, abstractmethod

from kernelpost_compiler.ir.kernel import InlineCode
from kernelpost_compiler.ir.values import Value, Var, reduce_lanes


class Intrinsics(ABC):
    shuffle_width = 1
    """The number of consecutive threads that can exchange registers with `shuffle_xor`; 1 if there is no shuffle."""
    has_prefetch = False
    can_wait_for_blocks = False
    """Whether a block that has started keeps running, so that another block may wait for it."""
    speculation_barrier: InlineCode | None = None
    """A statement that stops the device's compiler from turning the enclosing branch into a select."""

    @abstractmethod
    def make_atomic_add(self, address: Value, addend: Value, previous: Var) -> InlineCode:
        """Return a statement that atomically adds the integer `addend` at `address`.

        A uint32 may be in global or shared memory, and its value before the addition is assigned to `previous`. A
        64-bit integer must be in global memory, and leaves `previous` unchanged.
        """

    def make_publish(self, address: Value, word: Value) -> InlineCode:
        """Return an atomic store of the uint64 `word`, for other blocks to read. Requires `can_wait_for_blocks`."""
        raise NotImplementedError(f"the blocks of {type(self).__name__} cannot wait for each other")

    def make_wait_until_published(self, address: Value, word: Var) -> InlineCode:
        """Return a statement that waits until the uint64 at `address` is not zero, and assigns it to `word`."""
        raise NotImplementedError(f"the blocks of {type(self).__name__} cannot wait for each other")

    def make_prefetch(self, address: Value, *, to_l1: bool) -> InlineCode:
        """Return a statement that prefetches `address` into the L2 cache, or L1. Requires `has_prefetch`."""
        raise NotImplementedError(f"{type(self).__name__} has no prefetch")

    def reduce_any(self, mask: Value) -> Value:
        """Return whether any lane of `mask` is true."""
        return reduce_lanes(mask, operator.or_)
