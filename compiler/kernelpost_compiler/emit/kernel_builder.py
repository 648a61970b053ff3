"""A kernel under construction: its buffer and scalar parameters, its index type and its launch.

Invariant: indices are int32 only if every tensor size and index of the kernel is below `MAX_INT32_INDEX`.
"""

from collections.abc import Sequence

from kernelpost_compiler.emit.vector_memory import VectorMemoryBuilder
from kernelpost_compiler.ir.builder import sanitize_identifier
from kernelpost_compiler.ir.exprs import has_data_bounds
from kernelpost_compiler.ir.kernel import Kernel
from kernelpost_compiler.ir.tensor import Reduce, Stage, Tensor
from kernelpost_compiler.ir.values import Buffer, Var
from kernelpost_compiler.ir.walk import iter_nodes
from kernelpost_compiler.plan import BoxLayout
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Dispatch
from kernelpost_schemas.dtypes import DType

LAUNCH_BOUND_TERMS = 2**17
MAX_INT32_INDEX = 2**30
"""Below 2^31 by enough for the tile sizes and strides that templates add to an index."""


class KernelBuilder(VectorMemoryBuilder):
    """Builds one kernel for `stages`, and registers it with the lowering context when it is finished."""

    def __init__(self, lowering: LoweringContext, template_name: str, stages: Sequence[Stage]) -> None:
        uses_int32 = not lowering.memory.pooled and all(_fits_int32(stage, lowering) for stage in stages)
        super().__init__(
            lowering.sizes, DType.INT32 if uses_int32 else DType.INT64, lowering.target, lowering.heuristics
        )
        self.lowering, self.intrinsics = lowering, lowering.intrinsics
        self.kernel_name = f"{template_name}_{sanitize_identifier(stages[-1].name)}_{len(lowering.dispatches)}"
        self.resident_blocks, self.cluster_size = 0, 1
        self._tensor_maps: dict[tuple[Tensor, BoxLayout], Var] = {}
        self._stages = stages
        self._buffers: dict[str, tuple[Buffer, Tensor]] = {}
        self._written: set[str] = set()

    def get_buffer(self, tensor: Tensor, *, written: bool = False) -> tuple[Buffer, int]:
        """Return the kernel parameter that holds `tensor`, and the offset of its first element there."""
        memory = self.lowering.memory
        key = f"pool.{tensor.dtype}" if memory.pooled else tensor.name
        if key not in self._buffers:
            self._buffers[key] = Buffer(self.make_name(key), tensor.dtype), tensor
        buffer = self._buffers[key][0]
        if written:
            self._written.add(buffer.name)
        return buffer, memory.get_placement(tensor).offset // tensor.dtype.itemsize if memory.pooled else 0

    def get_tensor_map(self, tensor: Tensor, layout: BoxLayout) -> Var:
        """Return the kernel parameter that describes `tensor` with `layout`."""
        if (tensor, layout) not in self._tensor_maps:
            self.get_buffer(tensor)  # the memory plan takes lifetimes from the buffers
            self._tensor_maps[tensor, layout] = Var(DType.UINT64, 1, self.make_name(f"{tensor.name}.map"))
        return self._tensor_maps[tensor, layout]

    def finish_kernel(self, grid: int | Sequence[int], block: int | Sequence[int] = 1, shared_bytes: int = 0) -> None:
        """Finish the kernel, and append its dispatch with this `grid` and `block` to the lowering context."""
        buffers, scalars = self._buffers.values(), self._scalars.values()
        kernel = Kernel(
            self.kernel_name,
            tuple(buffer for buffer, _ in buffers),
            frozenset(self._written),
            tuple(var for var, _ in scalars),
            _pad_to_3d(block),
            self.build_block(),
            self.resident_blocks,
            tuple(self._tensor_maps.values()),
            self.cluster_size,
        )
        tensors, values = tuple(tensor for _, tensor in buffers), tuple(value for _, value in scalars)
        work_sizes = [
            *map(self.sizes.count_terms, self._stages),
            *(self.sizes.count_elements(tensor.shape) for tensor in tensors),
        ]
        is_launch_bound = max(work_sizes) <= LAUNCH_BOUND_TERMS and not has_data_bounds(
            *(stage.body for stage in self._stages)
        )
        self.lowering.dispatches.append(
            Dispatch(kernel, _pad_to_3d(grid), tensors, values, shared_bytes, is_launch_bound, tuple(self._tensor_maps))
        )


def _fits_int32(stage: Stage, lowering: LoweringContext) -> bool:
    sizes = lowering.sizes
    bounds, accesses = sizes.get_bounds(stage), lowering.get_accesses(stage)
    loops = [loop for node in iter_nodes(stage.body) if isinstance(node, Reduce) for loop in node.loops]
    shapes = [stage.shape, *(access.tensor.shape for access in accesses if access.tensor)]
    polys = [*stage.shape, *(access.offset for access in accesses)]
    largest = max([*map(sizes.count_elements, shapes), *(sizes.get_max_magnitude(poly, bounds) for poly in polys)])
    return largest < MAX_INT32_INDEX and all(loop.var in bounds for loop in loops)


def _pad_to_3d(extents: int | Sequence[int]) -> tuple[int, int, int]:
    x, y, z = (*([extents] if isinstance(extents, int) else extents), 1, 1, 1)[:3]
    return x, y, z
