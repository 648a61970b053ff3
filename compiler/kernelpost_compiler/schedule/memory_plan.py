"""The memory plan: which allocation holds each tensor, and at which offset.

Invariant: two tensors share bytes only if no launch between the first and the last use of one uses the other.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Tensor
from kernelpost_compiler.plan import Placement

POOL_ALIGNMENT = 128


class MemoryPlan:
    """One allocation per tensor; or, if `pooled`, one for all, because some kernel would exceed the argument limit."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.pooled = False
        self.allocations: list[int] = []
        self._placements: dict[str, Placement] = {}
        self._free_allocations: dict[int, list[int]] = defaultdict(list)

    def get_placement(self, tensor: Tensor) -> Placement:
        """Return the placement of `tensor`, allocating it on first use."""
        if tensor.name not in self._placements:
            allocation, offset = self._allocate(max(self.sizes.count_bytes(tensor), tensor.dtype.itemsize))
            self._placements[tensor.name] = Placement(
                allocation, offset, tensor.dtype, tuple(map(self.sizes, tensor.shape))
            )
        return self._placements[tensor.name]

    def _allocate(self, size: int) -> tuple[int, int]:
        if self.pooled:
            offset = -(-sum(self.allocations) // POOL_ALIGNMENT) * POOL_ALIGNMENT
            self.allocations = [offset + size]
            return 0, offset
        if self._free_allocations[size]:
            return self._free_allocations[size].pop(), 0
        self.allocations.append(size)
        return len(self.allocations) - 1, 0

    def allocate_all(self, persistent_tensors: Iterable[Tensor], launches: Sequence[Sequence[Tensor]]) -> None:
        """Allocate the tensors of all `launches`. After its last use, an intermediate's allocation is reused at the
        same size.
        """
        persistent = {tensor.name: self.get_placement(tensor) for tensor in persistent_tensors}
        last_use = {tensor.name: launch_index for launch_index, tensors in enumerate(launches) for tensor in tensors}
        for launch_index, tensors in enumerate(launches):
            placements = {tensor.name: self.get_placement(tensor) for tensor in tensors}
            for name, placement in placements.items():
                if last_use[name] == launch_index and name not in persistent and not self.pooled:
                    self._free_allocations[self.allocations[placement.allocation]].append(placement.allocation)
