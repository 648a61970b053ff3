"""Chooses the vector width and the vectorized axes of CPU kernels.

Invariant: the lane count is a power of two that does not exceed the vectorized extent.
"""

import math
from collections.abc import Sequence

from kernelpost_compiler.analysis.classification import classify_stage
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.integer_math import floor_power_of_two, round_up
from kernelpost_compiler.ir.access import can_collapse_loops
from kernelpost_compiler.ir.exprs import strip_names
from kernelpost_compiler.ir.poly import Poly, unflatten_index
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Branch, Read, Reduce, Stage
from kernelpost_compiler.ir.values import MAX_LANES
from kernelpost_compiler.ir.walk import iter_nodes
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.target import Target
from kernelpost_compiler.templates.domain import Domain, GroupAccesses

SHORT_AXIS = 8
"""An axis below this extent is too short to be vectorized on its own."""
TERMS_PER_WORK_GROUP = 2**15
"""The terms per work-group: enough to amortize its start-up, and few enough to balance the load."""
ACCUMULATOR_REGISTERS = 8


def count_accumulators_in_registers(reductions: Sequence[Reduce], lanes: int, target: Target) -> int:
    """Return how many vectors of reduction state fit in registers, beside the operands of their terms."""
    state_bytes = [reduction.body.dtype.itemsize + 4 * reduction.kind.startswith("arg") for reduction in reductions]
    return floor_power_of_two(ACCUMULATOR_REGISTERS * target.vector_bytes // (lanes * max([4, *state_bytes])))


def get_register_lanes(target: Target, extent: int) -> int:
    """Return the 32-bit lanes of a vector register, or fewer if `extent` is smaller."""
    return min(MAX_LANES, floor_power_of_two(target.vector_bytes // 4), floor_power_of_two(extent))


def choose_cpu_lanes(target: Target, extent: int, stages: Sequence[Stage] = ()) -> int:
    """Return the lanes of two registers if `extent` wastes few of them: they hide latency, and fill one with halves."""
    single = get_register_lanes(target, extent)
    if any(isinstance(stage.body, Reduce) and stage.body.kind.startswith("arg") for stage in stages):
        return single  # LLVM is slow to combine masks of two registers
    double = min(MAX_LANES, 2 * single, floor_power_of_two(extent))
    return double if 7 * round_up(extent, double) <= 8 * round_up(extent, single) else single


def choose_cpu_domain(group: Group, lowering: LoweringContext, rows: RowSpace | None = None) -> Domain:
    """Return the domain of `group`, collapsing its last axes while that keeps the accesses regular."""
    sizes = lowering.sizes
    rows = rows or RowSpace.of(group.stages, sizes)
    layout = GroupAccesses.of(group, rows, lowering)
    if not layout.can_vectorize(-1):
        return Domain(rows.shape[:-1], rows.shape[-1:], rows, 1)
    if domain := _choose_gather_domain(group, rows, layout) or _choose_short_axis_domain(group, rows, layout, lowering):
        return domain
    start = len(layout.axes) - 1
    while start > 0 and layout.can_vectorize(start - 1):
        width = sizes.count_elements(rows.shape[start:])
        is_long = width >= 4 * MAX_LANES
        if width >= SHORT_AXIS and not can_collapse_loops(layout.accesses, layout.axes[start - 1 :], sizes, is_long):
            break
        start -= 1
    lanes = choose_cpu_lanes(lowering.target, sizes.count_elements(rows.shape[start:]), group.stages)
    shares_cache_lines = start > 0 and _has_transposed_access(layout, start - 1, sizes)
    return Domain(rows.shape[:start], rows.shape[start:], rows, lanes, shares_cache_lines)


def _choose_gather_domain(group: Group, rows: RowSpace, layout: GroupAccesses) -> Domain | None:
    """A pure gather copies each element or short row on its own, which is faster than filling vectors lane by lane."""
    only_copies = all(isinstance(strip_names(stage.body), Read) for stage in group.stages)
    if not only_copies or not any(access.gathered for access in layout.accesses):
        return None
    if any(layout.axes[-1][0] in access.gathered for access in layout.accesses):
        return Domain(rows.shape[:-1], rows.shape[-1:], rows, 1)
    width = rows.sizes(rows.shape[-1])
    return Domain(rows.shape[:-1], rows.shape[-1:], rows, floor_power_of_two(width)) if width < SHORT_AXIS else None


def _choose_short_axis_domain(
    group: Group, rows: RowSpace, layout: GroupAccesses, lowering: LoweringContext
) -> Domain | None:
    """Handle a short last axis that cannot be collapsed without scalar loads, as when colour planes become pixels.

    The lanes then run through it with periodic shuffles if possible. Otherwise it is unrolled.
    """
    sizes = lowering.sizes
    if rows.length or not layout.can_vectorize(-2) or not sizes(rows.shape[-1]) < SHORT_AXIS <= sizes(rows.shape[-2]):
        return None
    if any(classify_stage(stage, lowering) is not StageKind.MAP for stage in group.stages):
        return None
    names = [name for name, _ in layout.axes[-2:]]
    merged = dict(zip(names, unflatten_index(Poly.of("%merged"), rows.shape[-2:]), strict=True))
    irregular_bytes = sum(
        sizes.count_bytes(access.tensor)
        for access in layout.accesses
        if access.tensor and access.substitute(merged, sizes).get_stride("%merged", sizes) is None
    )
    if 8 * irregular_bytes < sizes.count_bytes(group.stages[-1]):
        return None
    if _has_periodic_shuffles(group, layout, sizes) and sizes(rows.shape[-2]) >= 4 * MAX_LANES:
        extent, lanes = sizes(rows.shape[-1]), choose_cpu_lanes(lowering.target, MAX_LANES)
        return Domain(rows.shape[:-2], rows.shape[-2:], rows, lanes, period=extent // math.gcd(extent, lanes))
    return choose_cpu_domain(group, lowering, RowSpace(rows.shape[:-1], rows.shape[-1], sizes))


def _has_periodic_shuffles(group: Group, layout: GroupAccesses, sizes: Sizes) -> bool:
    """Return whether lanes that run through the last axis read nearby elements, in a pattern that repeats."""
    if any(isinstance(node, Branch | Reduce) for node in iter_nodes(*(stage.body for stage in group.stages))):
        return False
    last_axis = layout.axes[-1][0]
    return not any(
        access.gathered or abs(access.get_stride(last_axis, sizes) or 0) > SHORT_AXIS for access in layout.accesses
    )


def _has_transposed_access(layout: GroupAccesses, axis: int, sizes: Sizes) -> bool:
    """Return whether a large tensor is contiguous along `axis` and strided along the last axis."""
    counts = {access: sizes.count_elements(access.tensor.shape) for access in layout.accesses if access.tensor}
    return any(
        access.get_stride(layout.axes[axis][0], sizes) == 1 and (access.get_stride(layout.axes[-1][0], sizes) or 0) > 1
        for access, count in counts.items()
        if 4 * count >= max(counts.values())
    )
