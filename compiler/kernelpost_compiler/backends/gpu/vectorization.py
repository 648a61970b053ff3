"""Chooses how many consecutive elements each GPU thread takes, so that its accesses are wide and aligned.

Invariant: the lane count divides the row width, unless there is a single row, which gets a scalar tail.
"""

import math
from collections.abc import Sequence

from kernelpost_compiler.integer_math import floor_power_of_two
from kernelpost_compiler.ir.access import Access, CollapsedAxes, can_collapse_loops
from kernelpost_compiler.ir.lanes import LANE, LANE_NAME, substitute_lane
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.values import MAX_LANES
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.domain import Domain, GroupAccesses


def choose_gpu_lanes(lowering: LoweringContext, accesses: Sequence[Access]) -> int:
    """Return the lanes of the widest access for which most of the transferred bytes are contiguous and aligned.

    The offsets of `accesses` are in terms of `LANE`, with vectors starting at multiples of `MAX_LANES`.
    """
    sizes = lowering.sizes
    strides = [(access, access.get_stride(LANE_NAME, sizes)) for access in accesses]
    contiguous = [
        (access, sizes.count_bytes(access.tensor)) for access, stride in strides if access.tensor and stride == 1
    ]
    if not contiguous:
        return 1
    irregular = [
        access.tensor for access, stride in strides if access.tensor and stride is None and not access.indirect
    ]
    total_bytes = sum(size for _, size in contiguous) + sum(map(sizes.count_bytes, irregular))
    max_bytes = max(size for _, size in contiguous)
    max_itemsize = max(access.dtype.itemsize for access, size in contiguous if 4 * size >= max_bytes)
    lanes = min(8, lowering.target.vector_bytes // max_itemsize)
    alignments = [(sizes.get_known_divisor(substitute_lane(access.offset, 0)), size) for access, size in contiguous]
    while lanes > 1 and 2 * sum(size for alignment, size in alignments if alignment % lanes == 0) < total_bytes:
        lanes //= 2
    return lanes


def choose_gpu_domain(group: Group, lowering: LoweringContext) -> Domain:
    """Return the domain of `group`, collapsing its last axes while that keeps accesses regular or widens them."""
    sizes = lowering.sizes
    rows = RowSpace.of(group.stages, sizes)
    layout = GroupAccesses.of(group, rows, lowering)
    if not layout.can_vectorize(-1):
        return Domain((), rows.shape, rows, 1)

    def make_domain(start: int) -> Domain:
        axes = CollapsedAxes(rows.shape[:start], rows.shape[start:])
        width = sizes(axes.width)
        position = axes.get_position(Poly.of("%row"), Poly.of("%vector") * MAX_LANES + LANE)
        values = {name: index for (name, _), index in zip(layout.axes, position, strict=True)}
        lanes = choose_gpu_lanes(lowering, [access.substitute(values, sizes) for access in layout.accesses])
        lanes = min(lanes, floor_power_of_two(width))
        return Domain(axes.outer, axes.inner, rows, math.gcd(lanes, width) if start else lanes)

    start = len(layout.axes) - 1
    while start > 0 and layout.can_vectorize(start - 1):
        is_misaligned = sizes.count_elements(rows.shape[start:]) % 4 != 0 and make_domain(0).lanes > 2
        if not is_misaligned and not can_collapse_loops(layout.accesses, layout.axes[start - 1 :], sizes):
            break
        start -= 1
    return make_domain(start)
