"""Loop unswitching for conditions on indices, as in padding or `concat`, which are uniform across most vectors.

  if some comparison differs between the lanes:
      if every masked read is in bounds: the masked vector body
      else: the scalar body, element by element
  else: the vector body with scalar branches

Invariant: the masked variant loads all lanes, so it runs only where all of them are inside their tensors.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.kernel_builder import MAX_INT32_INDEX
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.ir.access import get_out_of_bounds_distance, get_read_offset
from kernelpost_compiler.ir.lanes import LANE_NAME
from kernelpost_compiler.ir.poly import ZERO, Poly, multiply_polys
from kernelpost_compiler.ir.sizes import CONSTANT_EXTENT_LIMIT
from kernelpost_compiler.ir.tensor import Apply, Branch, Expr, Index, Loop, Read, Reduce
from kernelpost_compiler.ir.values import Value, call
from kernelpost_compiler.ir.walk import find_reads, iter_nodes
from kernelpost_schemas.dtypes import DType

MAX_CONDITIONS = 12
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class _Range(NamedTuple):
    """The inclusive range of a polynomial over the lanes of a step and the short loops around it."""

    minimum: Poly
    maximum: Poly


def emit_unswitched_variants(
    emitter: Emitter, points: Sequence[Point], step_width: int, has_many_steps: bool
) -> Iterator[bool]:
    """Yield once inside each variant of the loop body: True for a vector variant, and False for the scalar one.

    `step_width` is the number of lanes evaluated per iteration. Unless `has_many_steps`, no variant for lane-uniform
    conditions is emitted.
    """
    conditions = [(comparison, point) for point in points for comparison in _find_conditions(point.stage.body)]
    if all(emitter.get_lane_count(comparison, point) == 1 for comparison, point in conditions):
        yield True
        return
    differences: dict[Apply, set[_Range | None]] = {}
    for condition, point in conditions if has_many_steps else ():
        for comparison in iter_nodes(condition):
            match comparison:
                case Apply(op=op, args=(Index(poly=left), Index(poly=right))) if op in _COMPARISONS:
                    differences.setdefault(comparison, set()).add(_find_range(emitter, left - right, point, step_width))
    ranges = {
        comparison: value_range
        for comparison, (value_range, *others) in differences.items()
        if value_range and not others
    }
    if not 0 < len(ranges) <= MAX_CONDITIONS:
        yield from _emit_masked_variants(emitter, points, step_width)
        return
    with emitter.emit_if(
        reduce(
            operator.or_,
            [_emit_outcome_varies(emitter, comparison.op, value_range) for comparison, value_range in ranges.items()],
        )
    ):
        yield from _emit_masked_variants(emitter, points, step_width)
    with emitter.emit_else():
        with emitter.assume_uniform(
            {
                comparison: call(comparison.op, emitter.emit_index(difference.minimum), 0, dtype=DType.BOOL)
                for comparison, difference in ranges.items()
            }
        ):
            yield True


def _emit_masked_variants(emitter: Emitter, points: Sequence[Point], step_width: int) -> Iterator[bool]:
    sizes, offsets = emitter.sizes, dict[Read, set[_Range | None]]()
    for point in points:
        for read in find_reads(point.stage.body):
            tensor = emitter.lowering.tensors[read.tensor]
            if distance := get_out_of_bounds_distance(read, tensor, sizes.get_bounds(point.stage), sizes):
                is_rare = 8 * distance <= sizes.count_elements(tensor.shape)
                value_range = (
                    _find_range(emitter, get_read_offset(read, tensor), point, step_width) if is_rare else None
                )
                offsets.setdefault(read, set()).add(value_range)
    ranges = {read: value_range for read, (value_range, *others) in offsets.items() if value_range and not others}
    if not 0 < len(ranges) <= MAX_CONDITIONS:
        yield True
        return
    ends = [
        (value_range, multiply_polys(emitter.lowering.tensors[read.tensor].shape))
        for read, value_range in ranges.items()
    ]
    in_bounds = [
        (emitter.emit_index(minimum) >= 0) & emitter.emit_less_than(maximum, end) for (minimum, maximum), end in ends
    ]
    with emitter.emit_if(reduce(operator.and_, in_bounds)):
        emitter.in_bounds_reads = ranges.keys()
        yield True
        emitter.in_bounds_reads = ()
    with emitter.emit_else():
        yield False


def _find_conditions(body: Expr) -> list[Expr]:
    loops = [loop for node in iter_nodes(body) if isinstance(node, Reduce) for loop in node.loops]
    return [
        condition
        for owner in (*iter_nodes(body), *loops)
        if isinstance(owner, Branch | Loop) and (condition := owner.condition)
    ]


def _emit_outcome_varies(emitter: Emitter, op: str, difference: _Range) -> Value:
    """Return whether `difference op 0` is true for some values of the range and false for others."""
    upper, width = (
        difference.maximum - (op in ("le", "gt")),
        difference.maximum - difference.minimum + (op in ("eq", "ne")),
    )
    return emitter.emit_index(upper).cast(emitter.index_type.unsigned) < emitter.emit_index(width).cast(
        emitter.index_type.unsigned
    )


def _find_range(emitter: Emitter, poly: Poly, point: Point, step_width: int) -> _Range | None:
    """Return the range of `poly`, or None unless it is linear in the lane and in short loops."""
    sizes, poly = emitter.sizes, poly.substitute(point.values)
    loop_vars = sorted(poly.symbols & sizes.get_used_names(point.stage) - sizes.values.keys())
    last_values = {var: sizes.get_bounds(point.stage).get(var, (0, CONSTANT_EXTENT_LIMIT))[1] for var in loop_vars}
    if LANE_NAME not in poly.symbols or any(last >= CONSTANT_EXTENT_LIMIT for last in last_values.values()):
        return None
    last_values[LANE_NAME] = step_width - 1
    minimum = maximum = poly.substitute(dict.fromkeys(last_values, ZERO))
    for var, last in last_values.items():
        slope = poly.get_coefficient(var)
        if slope is None or (step := sizes.try_evaluate(slope)) is None or abs(step) * last >= MAX_INT32_INDEX // 64:
            return None
        minimum, maximum = (minimum + slope * last, maximum) if step < 0 else (minimum, maximum + slope * last)
    return _Range(minimum, maximum)
