"""Reorders and collapses the loops of each reduction, and splits a long one with few results into two stages.

Invariant: only the order in which terms are combined changes, and `argmax` and `argmin` still return the first extreme.
"""

import math
from dataclasses import replace
from functools import partial

from kernelpost_compiler.analysis.classification import SHORT_COLUMN, classify_stage
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.integer_math import ceildiv, round_up
from kernelpost_compiler.ir.access import can_collapse_loops, get_non_unit_axes
from kernelpost_compiler.ir.exprs import (
    FALSE,
    apply,
    get_trip_count,
    index,
    is_index_condition,
    make_counted_loop,
    make_unique_name,
    read,
    substitute_in_poly,
    substitute_variables,
)
from kernelpost_compiler.ir.poly import Poly, multiply_polys, unflatten_index
from kernelpost_compiler.ir.sizes import CONSTANT_EXTENT_LIMIT
from kernelpost_compiler.ir.tensor import Branch, Loop, Program, Reduce, ReduceKind, Stage
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_compiler.passes.factoring import factor_into_products
from kernelpost_compiler.passes.gemv import rewrite_as_dot_products
from kernelpost_compiler.passes.single_pass_statistics import reshape_with_statistics
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_schemas.dtypes import DType

MAX_TERMS = {StageKind.ROWS: 2**20, StageKind.COLUMNS: 2**12, StageKind.CONTRACTION: 2**14}
"""A float sum of more terms is split regardless of parallelism. Contraction templates rely on their limit."""


def reshape_reductions(program: Program, lowering: LoweringContext) -> Program:
    factored = [part for stage in program.stages for part in _factor_stage(stage, lowering)]
    stages = reshape_with_statistics(factored, program.outputs, lowering, partial(_reshape_stage, lowering=lowering))
    return replace(program, stages=tuple(stages), sizes=dict(lowering.sizes.values))


def _factor_stage(stage: Stage, lowering: LoweringContext) -> list[Stage]:
    if not isinstance(stage.body, Reduce) or stage.schedule or lowering.is_in_pattern(stage):
        return [stage]
    loops = [] if any(loop.condition for loop in stage.body.loops) else _get_static_loops(stage.body, lowering)
    return factor_into_products(stage, loops, lowering) if loops else [stage]


def _reshape_stage(stage: Stage, lowering: LoweringContext) -> list[Stage]:
    if not isinstance(stage.body, Reduce) or stage.schedule or lowering.is_in_pattern(stage):
        return [stage]
    if classify_stage(stage, lowering) is StageKind.CONTRACTION:
        return [
            part
            for rewritten in rewrite_as_dot_products(stage, lowering)
            for part in _split_reduction(rewritten, lowering)
        ]
    if parts := _split_off_short_inner_loop(stage, stage.body, lowering):
        return [rewritten for part in parts for rewritten in _reshape_stage(part, lowering)]
    return _split_reduction(_merge_loops(stage, stage.body, lowering), lowering)


def _get_static_loops(reduction: Reduce, lowering: LoweringContext) -> list[tuple[str, Poly]]:
    """Return the variables and extents of the loops if every extent is a positive constant, and otherwise []."""
    loops = [(loop.var, extent) for loop in reduction.loops if (extent := get_trip_count(loop)) is not None]
    static = [(var, extent) for var, extent in loops if (lowering.sizes.try_evaluate(extent) or 0) > 0]
    return static if len(static) == len(reduction.loops) else []


def _merge_loops(stage: Stage, reduction: Reduce, lowering: LoweringContext) -> Stage:
    """Order the loops by decreasing stride in the largest operand, and collapse the innermost ones where that helps."""
    loops = _get_static_loops(reduction, lowering)
    if len(loops) < 2:
        return stage
    if any(loop.condition for loop in reduction.loops):
        return _hoist_lane_filters(stage, reduction, lowering)
    sizes, accesses = lowering.sizes, lowering.get_accesses(stage)
    largest = max(accesses, key=lambda access: lowering.sizes.count_bytes(access.tensor) if access.tensor else 0)
    loops.sort(key=lambda loop: -abs(largest.get_stride(loop[0], sizes) or math.inf))
    start = len(loops) - 1
    while start > 0 and (
        can_collapse_loops(accesses, loops[start - 1 :], sizes)
        or _is_inner_loop_too_short(loops[start:], loops, lowering)
    ):
        start -= 1
    names, extents = zip(*loops[start:], strict=True)
    body = substitute_variables(
        reduction.body, dict(zip(names, unflatten_index(Poly.of(names[-1]), extents), strict=True))
    )
    merged = [make_counted_loop(var, extent) for var, extent in (*loops[:start], (names[-1], multiply_polys(extents)))]
    return replace(stage, body=replace(reduction, loops=tuple(merged), body=body))


def _split_off_short_inner_loop(stage: Stage, reduction: Reduce, lowering: LoweringContext) -> list[Stage]:
    """If each result has a few adjacent terms in each of many rows, reduce over the rows first, as a column
    reduction.
    """
    sizes, loops = lowering.sizes, _get_static_loops(reduction, lowering)
    axis = next(reversed(get_non_unit_axes(stage, sizes)), None)
    if len(loops) < 2 or axis is None or any(loop.condition for loop in reduction.loops):
        return []
    *outer, (var, extent) = loops
    accesses = [access for access in lowering.get_accesses(stage) if access.get_stride(var, sizes) != 0]
    interleaved = all(
        (item.get_stride(var, sizes), item.get_stride(axis, sizes)) == (1, sizes(extent)) for item in accesses
    )
    if not (
        accesses
        and interleaved
        and 1 < sizes(extent) < CONSTANT_EXTENT_LIMIT
        and sizes.count_elements(item for _, item in outer) > SHORT_COLUMN
    ):
        return []
    axes, over_rows = (*stage.axes, var), replace(reduction, loops=reduction.loops[:-1])
    columns = lowering.add_stage(f"{stage.name}.columns", (*stage.shape, extent), axes, over_rows)
    return [columns, replace(stage, body=replace(reduction, loops=reduction.loops[-1:], body=read(columns, axes)))]


def _hoist_lane_filters(stage: Stage, reduction: Reduce, lowering: LoweringContext) -> Stage:
    """Move loops whose filter varies between lanes outermost, where their masks are applied least often."""
    free_symbols, loop_vars = FreeSymbols(), {loop.var for loop in reduction.loops}
    filters = {loop: loop.condition for loop in reduction.loops if loop.condition}
    are_independent = all(
        is_index_condition(condition) and free_symbols[condition] & loop_vars <= {loop.var}
        for loop, condition in filters.items()
    )
    if (
        not lowering.heuristics.hoists_lane_filters
        or not are_independent
        or classify_stage(stage, lowering) is not StageKind.MAP
    ):
        return stage
    lane_axes = list(get_non_unit_axes(stage, lowering.sizes))[-1:]
    loops = sorted(
        reduction.loops, key=lambda loop: loop not in filters or free_symbols[filters[loop]].isdisjoint(lane_axes)
    )
    ordered = replace(stage, body=replace(reduction, loops=tuple(loops)))
    return ordered if classify_stage(ordered, lowering) is StageKind.MAP else stage


def _is_inner_loop_too_short(
    inner: list[tuple[str, Poly]], loops: list[tuple[str, Poly]], lowering: LoweringContext
) -> bool:
    """Return whether the `inner` loops would leave most lanes or threads idle in a long reduction."""
    term_counts = [lowering.sizes.count_elements(extent for _, extent in part) for part in (inner, loops)]
    return term_counts[0] < lowering.heuristics.min_inner_loop_terms and term_counts[1] >= 1024


def _split_reduction(stage: Stage, lowering: LoweringContext, *, is_partial: bool = False) -> list[Stage]:
    """Split a reduction into a stage of per-chunk results and a stage that combines them, if it needs several chunks.

    If `is_partial`, the stage is itself such a first stage, and is split only to limit the terms of a float sum.
    """
    reduction, kind = stage.body, classify_stage(stage, lowering)
    if not isinstance(reduction, Reduce):
        return [stage]
    loops = _get_static_loops(reduction, lowering)
    if not loops or kind not in MAX_TERMS:
        return [stage]
    sizes = lowering.sizes
    var, extent = max(loops, key=lambda loop: sizes(loop[1])) if kind is StageKind.ROWS else loops[0]
    if kind is StageKind.CONTRACTION:
        var, extent = next((loop for loop in loops if sizes(loop[1]) > 1), loops[0])
    term_count = sizes.count_elements(extent for _, extent in loops)
    length = ceildiv(
        sizes(extent),
        ceildiv(term_count, MAX_TERMS[kind]) if is_partial else _choose_chunk_count(stage, kind, term_count, lowering),
    )
    if kind is not StageKind.COLUMNS and var == loops[-1][0]:  # whole, aligned vectors for every thread
        length = round_up(length, lowering.heuristics.row_chunk_multiple if kind is StageKind.ROWS else 64)
    elif kind is StageKind.CONTRACTION and length > 16:  # a template may make this loop the innermost
        length = round_up(length, 16)
    tracks_index = reduction.kind in ("argmax", "argmin")
    if length >= sizes(extent) or (tracks_index and reduction.loops[0].condition):
        return [stage]

    chunk = sizes.define_size(f"{stage.name}.chunk", length)
    chunks = sizes.define_size(f"{stage.name}.chunks", ceildiv(sizes(extent), length))
    chunk_var = make_unique_name("chunk", sizes.get_used_names(stage))
    start = Poly.of(chunk_var) * chunk
    is_ragged = sizes(extent) % length != 0

    def shorten_loop(loop: Loop) -> Loop:
        if is_ragged and kind is StageKind.CONTRACTION:  # tiles need a fixed extent, but can take a filter
            is_in_range = apply("lt", index(var), index(extent))
            condition = Branch(DType.BOOL, is_in_range, loop.condition, FALSE) if loop.condition else is_in_range
            return replace(loop, stop=index(chunk), condition=condition)
        return replace(loop, stop=index(chunk.min(extent - start) if is_ragged else chunk))

    chunk_loops = tuple(shorten_loop(loop) if loop.var == var else loop for loop in reduction.loops)
    in_chunk = substitute_variables(replace(reduction, loops=chunk_loops), {var: start + Poly.of(var)})
    assert isinstance(in_chunk, Reduce)
    is_chunk_axis_last = kind is StageKind.ROWS and sizes.count_elements(stage.shape[-1:]) >= 8
    axes = (*stage.axes, chunk_var) if is_chunk_axis_last else (chunk_var, *stage.axes)

    def add_partial_stage(name: str, body: Reduce) -> Stage:
        shape = (*stage.shape, chunks) if is_chunk_axis_last else (chunks, *stage.shape)
        return lowering.add_stage(f"{stage.name}.{name}", shape, axes, body)

    partials, over_chunks = add_partial_stage("partial", in_chunk), (make_counted_loop(chunk_var, chunks),)
    if not tracks_index:
        lowering.partial_results.add(partials.name)
        # Cutting one loop of a contraction may leave too many terms in its other loops.
        may_be_too_long = stage.dtype.is_float and classify_stage(partials, lowering) is StageKind.CONTRACTION
        partial_stages = _split_reduction(partials, lowering, is_partial=True) if may_be_too_long else [partials]
        lowering.tensors[partials.name] = partial_stages[-1]
        return [*partial_stages, replace(stage, body=replace(reduction, loops=over_chunks, body=read(partials, axes)))]
    # The result is the position within the first chunk that has the best value.
    extreme: ReduceKind = "max" if reduction.kind == "argmax" else "min"
    best = add_partial_stage("best", replace(in_chunk, dtype=in_chunk.body.dtype, kind=extreme))
    among_chunks = replace(reduction, loops=over_chunks, body=read(best, axes))
    best_chunk = lowering.add_stage(f"{stage.name}.winner", stage.shape, stage.axes, among_chunks)
    chosen = {chunk_var: read(best_chunk, stage.axes)}
    position = substitute_in_poly(
        start + Poly.of(var), {**chosen, var: substitute_variables(read(partials, axes), chosen)}
    )
    return [partials, best, best_chunk, replace(stage, body=position)]


def _choose_chunk_count(stage: Stage, kind: StageKind, term_count: int, lowering: LoweringContext) -> int:
    """Return a number of chunks that fills the device and keeps each float sum within `MAX_TERMS`."""
    preferred = lowering.heuristics.choose_chunk_count(kind, lowering.sizes.count_elements(stage.shape), term_count)
    is_float_sum = isinstance(stage.body, Reduce) and stage.body.kind == "sum" and stage.dtype.is_float
    minimum = ceildiv(term_count, MAX_TERMS[kind]) if is_float_sum else 1
    default = max(minimum, preferred)
    candidates = [max(minimum, default * quarters // 4) for quarters in (1, 2, 8, 16) if default > 1]
    return lowering.get_tuning_parameter(stage, "chunks", default, candidates)
