"""Rewrites a reduction that gains or loses one term from each result to the next as a scan, which takes linear time.

Invariant: each result combines the same terms as before.
"""

from dataclasses import replace

from kernelpost_compiler.ir.exprs import (
    apply,
    get_trip_count,
    has_loops,
    index,
    make_identity,
    read,
    substitute_variables,
)
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Branch, Expr, Loop, Reduce, Scan, Stage
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_schemas.dtypes import DType


def rewrite_as_scan(stage: Stage, spare_name: str, sizes: Sizes) -> list[Stage]:
    """Return the stages that replace `stage`. If it reads a separate scan, that comes first and is
    named `spare_name`.
    """
    match stage.body:
        case Reduce(kind="sum" | "prod" | "max" | "min" as kind, loops=(Loop(condition=None) as loop,), body=term):
            count = get_trip_count(loop)
        case _:
            return [stage]
    if count is None or term.dtype is DType.BOOL or len(varying := count.symbols - sizes.values.keys()) != 1:
        return [stage]
    (axis,), last, free_symbols = varying, count - 1, FreeSymbols()
    slope = sizes.try_evaluate(count.get_coefficient(axis))
    if axis in free_symbols[term]:  # as in `range(i, n)`, whose terms are the same for all if counted from the end
        term = substitute_variables(term, {loop.var: last - Poly.of(loop.var)})
    if slope not in (1, -1) or axis in free_symbols[term]:
        return [stage]

    def guard_empty_range(value: Expr) -> Expr:
        if sizes.get_interval(last, sizes.get_bounds(stage))[0] >= 0:
            return value
        return Branch(value.dtype, apply("ge", index(last), index(0)), value, make_identity(kind, value.dtype))

    if (last - Poly.of(axis)).constant in (0, -1):
        # A loop in the term may be hoisted out of the branch, and then runs for every position.
        term = substitute_variables(term, {loop.var: last.max(0) if has_loops(term) and not last.name else last})
        return [replace(stage, body=Scan(term.dtype, axis, guard_empty_range(term), kind))]
    extents = dict(zip(stage.axes, stage.shape, strict=True))
    extents[axis] = count.substitute({axis: extents[axis] - 1 if slope == 1 else ZERO})
    if not 1 < sizes(extents[axis]) <= 2 * sizes(stage.shape[stage.axes.index(axis)]):
        return [stage]
    body = Scan(term.dtype, axis, substitute_variables(term, {loop.var: Poly.of(axis)}), kind)
    scan = replace(stage, name=spare_name, shape=tuple(extents.values()), body=body)
    return [
        scan,
        replace(
            stage,
            body=guard_empty_range(
                read(scan, [last if stage_axis == axis else stage_axis for stage_axis in stage.axes])
            ),
        ),
    ]
