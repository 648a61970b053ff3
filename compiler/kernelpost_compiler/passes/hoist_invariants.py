"""Computes an expensive function of the column once, instead of in every row: `sigmoid(G[j])` in `X[i, j] *
sigmoid(G[j])`.

The device's compiler already hoists what is constant along a row.

Invariant: nothing moves out of a lazy branch or a filtered loop.
"""

from dataclasses import replace
from functools import cache

from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import get_trip_count, has_slow_function, make_unique_name, read
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Branch, Expr, Program, Reduce, Scan, Scatter, Stage, Tensor
from kernelpost_compiler.ir.walk import FreeSymbols, map_children

MIN_REPEATS = 4
MAX_HOISTED_ELEMENTS = 2**20
"""A larger hoisted stage would not stay in the cache."""
MIN_EVALUATIONS = 2**15
"""Fewer evaluations take less time than the extra launch."""


def hoist_invariants(program: Program) -> Program:
    sizes, tensors = Sizes(program), program.tensors
    stages = [part for stage in program.stages for part in _hoist_from_stage(stage, tensors, sizes)]
    return replace(program, stages=tuple(stages))


def _hoist_from_stage(stage: Stage, tensors: dict[str, Tensor], sizes: Sizes) -> list[Stage]:
    if stage.schedule or isinstance(stage.body, Scatter) or not has_slow_function(stage.body):
        return [stage]
    extents, body = get_non_unit_axes(stage, sizes), stage.body
    for loop in body.loops if isinstance(body, Reduce) else ():
        if (
            loop.condition
            or not isinstance(extent := get_trip_count(loop), Poly)
            or (sizes.try_evaluate(extent) or 0) <= 0
        ):
            return [stage]
        extents[loop.var] = extent
    evaluations, free_symbols, added = sizes.count_elements(extents.values()), FreeSymbols(), list[Stage]()
    if evaluations < MIN_EVALUATIONS:
        return [stage]

    @cache
    def visit(expr: Expr) -> Expr:
        used_extents = {var: extent for var, extent in extents.items() if var in free_symbols[expr]}
        if next(reversed(extents)) not in used_extents or isinstance(expr, Reduce):
            return expr
        if sizes.count_elements(used_extents.values()) > min(evaluations // MIN_REPEATS, MAX_HOISTED_ELEMENTS):
            return expr if isinstance(expr, Branch) else map_children(expr, visit)
        if not has_slow_function(expr) or free_symbols[expr] - used_extents.keys() - sizes.values.keys():
            return expr
        name = make_unique_name(f"{stage.name}.invariant", tensors)
        added.append(Stage(name, expr.dtype, tuple(used_extents.values()), tuple(used_extents), expr, span=stage.span))
        tensors[name] = added[-1]
        return read(added[-1], used_extents)

    body = map_children(body, visit) if isinstance(body, Reduce | Scan) else visit(body)
    return [*added, replace(stage, body=body)]
