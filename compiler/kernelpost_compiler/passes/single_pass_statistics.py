"""Computes a centred sum in the same pass over the data as the maximum or mean that it subtracts.

The first reduction gains more parts, for each of its chunks, and the centred sum combines those instead of the data:

    sum(exp(x - m))   = sum(exponentials * exp(maximum - m) for chunk)
    sum((x - m) ** 2) = sum(squares + d * (2 * deviations + count * d) for chunk), with d = centre - m

Invariant: infinities and NaN give what two passes give, and a rounding of `m` is kept.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelpost_compiler.analysis.centred_sum import CentredSum, match_centred_sum
from kernelpost_compiler.analysis.classification import classify_stage
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.ir.exprs import (
    apply,
    can_fault,
    cast,
    get_trip_count,
    has_loops,
    has_slow_function,
    index,
    make_counted_loop,
    make_unique_name,
    read,
    substitute_variables,
    zero,
)
from kernelpost_compiler.ir.poly import ZERO, Poly, multiply_polys
from kernelpost_compiler.ir.tensor import STATISTICS_PARTS, Const, Expr, Reduce, Scan, Scatter, Stage
from kernelpost_compiler.ir.walk import find_reads
from kernelpost_compiler.passes.inline import inline_into
from kernelpost_compiler.schedule.context import LoweringContext

MAX_CACHED_TERMS = 2**12
"""A reduction of several loops and at most this many terms is repeated from the L1 cache."""

type Reshape = Callable[[Stage], list[Stage]]
"""Returns the stages that compute a stage. For a reduction, the first reads the terms and the others combine them."""


def reshape_with_statistics(
    stages: Sequence[Stage], outputs: Sequence[str], lowering: LoweringContext, reshape: Reshape
) -> list[Stage]:
    """Apply `reshape` to `stages`, and merge each centred sum that would read its operand from memory again."""
    if lowering.heuristics.max_register_row_length is None:
        return [part for stage in stages for part in reshape(stage)]
    reshaped: dict[str, list[Stage]] = {}
    candidates = {stage.name: stage for stage in stages if _is_rewritable(stage, lowering)}
    operands: set[str] = set()
    for stage in stages:
        match = match_centred_sum(stage, candidates, lowering.sizes) if stage.name in candidates else None
        if not match or not _needs_second_read(reshaped[match.first.name], lowering):
            reshaped[stage.name] = reshape(stage)
            continue
        chunk_stage, *combining_stages = reshaped[match.first.name]
        parts = _make_part_stages(chunk_stage, match, lowering)
        reshaped[match.first.name] = [*parts, *combining_stages]
        reshaped[stage.name] = reshape(replace(stage, body=_combine_chunks(stage, match, parts, lowering)))
        operands.update(source.tensor for source in find_reads(stage.body, match.first.body))
        del candidates[match.first.name], candidates[stage.name]
    result = [part for parts in reshaped.values() for part in parts]
    for name in reversed(candidates):
        if name in operands and name not in outputs:
            result = _try_recomputing(candidates[name], result, lowering)
    return result


def _is_rewritable(stage: Stage, lowering: LoweringContext) -> bool:
    is_plain = not stage.schedule and not lowering.is_in_pattern(stage) and not isinstance(stage.body, Scan | Scatter)
    return is_plain and not can_fault(stage.body) and lowering.sizes.count_elements(stage.shape) > 0


def _needs_second_read(stages: list[Stage], lowering: LoweringContext) -> bool:
    """Return whether the reduction that `stages` compute is too long, or too strided, for a block to keep its terms."""
    stage, sizes = stages[0], lowering.sizes
    kind = classify_stage(stage, lowering)
    if kind is not StageKind.ROWS:
        return kind is StageKind.COLUMNS
    assert isinstance(stage.body, Reduce) and lowering.heuristics.max_register_row_length
    limit = lowering.heuristics.max_register_row_length if len(stage.body.loops) == 1 else MAX_CACHED_TERMS
    return len(stages) > 1 or sizes.count_terms(stage) > limit * sizes.count_elements(stage.shape)


def _make_part_stages(stage: Stage, match: CentredSum, lowering: LoweringContext) -> list[Stage]:
    """Return a stage for each part of the statistics of the terms of `stage`. The first replaces `stage`."""
    assert isinstance(stage.body, Reduce)
    reduction, parts = replace(stage.body, kind=match.kind), list(enumerate(STATISTICS_PARTS[match.kind]))
    return [
        replace(stage, body=reduction),
        *(
            lowering.add_stage(f"{stage.name}.{name}", stage.shape, stage.axes, replace(reduction, part=part))
            for part, name in parts[1:]
        ),
    ]


def _combine_chunks(stage: Stage, match: CentredSum, parts: list[Stage], lowering: LoweringContext) -> Expr:
    """Return the body of the centred sum `stage`, in terms of `parts`."""
    position: dict[str, Expr | Poly] = dict(match.position)
    loops, used_names = [], lowering.sizes.get_used_names(stage)
    for axis, extent in zip(parts[0].axes, parts[0].shape, strict=True):
        if axis not in position:
            loops.append(make_counted_loop(make_unique_name(axis, used_names), extent))
            used_names.add(loops[-1].var)
            position[axis] = Poly.of(loops[-1].var)
    values = [read(part, [position[axis] for axis in part.axes]) for part in parts]
    if match.kind == "moments":
        assert isinstance(parts[0].body, Reduce)
        count = index(multiply_polys(get_trip_count(loop) or ZERO for loop in parts[0].body.loops))
        term = _shift_squares(values, cast(substitute_variables(count, position), stage.dtype), match.centre)
    else:
        maximum, exponentials = values
        term = apply("mul", exponentials, apply("exp", apply("sub", maximum, match.centre)))
    return Reduce(stage.dtype, "sum", tuple(loops), term) if loops else term


def _shift_squares(moments: Sequence[Expr], count: Expr, mean: Expr) -> Expr:
    """Return the sum of squared deviations from `mean` of the `count` terms that have these `moments`."""
    _, centre, deviations, squares = moments
    distance = apply("sub", centre, mean)
    shift = apply("fma", count, distance, apply("add", deviations, deviations))
    total = apply("maximum", apply("fma", distance, shift, squares), zero(mean.dtype))
    has_overflowed = apply("and", apply("isnan", total), apply("eq", distance, distance))
    return apply("where", has_overflowed, Const(mean.dtype, math.inf), total)


def _try_recomputing(operand: Stage, stages: list[Stage], lowering: LoweringContext) -> list[Stage]:
    """Inline the elementwise `operand` into its readers, if that costs less than storing it."""
    sizes = lowering.sizes
    if has_loops(operand.body):
        return stages
    operand = next(stage for stage in stages if stage.name == operand.name)
    readers = [stage for stage in stages if any(source.tensor == operand.name for source in find_reads(stage.body))]
    distinct_bodies = {_get_term(reader): reader for reader in readers}
    element_count = sizes.count_elements(operand.shape)
    source_bytes = sum(sizes.count_bytes(lowering.tensors[source.tensor]) for source in find_reads(operand.body))
    is_profitable = (
        len(distinct_bodies) <= (1 if has_slow_function(operand.body) else 2)
        and source_bytes <= 2 * sizes.count_bytes(operand)
        and all(_is_rewritable(reader, lowering) for reader in readers)
        and all(_reads_once(reader, operand.name, element_count, lowering) for reader in readers)
    )
    if readers and not is_profitable:
        return stages
    terms = {term: inline_into(term, {operand.name: operand}) for term in distinct_bodies}
    return [_replace_term(stage, terms) if stage in readers else stage for stage in stages if stage is not operand]


def _reads_once(reader: Stage, name: str, element_count: int, lowering: LoweringContext) -> bool:
    """Return whether `reader` evaluates about one element of the tensor `name` for each of its `element_count`."""
    accesses = {
        (item.offset, item.indirect)
        for item in lowering.get_accesses(reader)
        if item.tensor and item.tensor.name == name
    }
    is_simple = not has_loops(_get_term(reader)) and len(accesses) == 1
    return is_simple and lowering.sizes.count_terms(reader) <= 2 * element_count


def _get_term(stage: Stage) -> Expr:
    """Return the term that the parts of a statistics reduction share, or else the body of `stage`."""
    body = stage.body
    return body.body if isinstance(body, Reduce) and body.kind in STATISTICS_PARTS else body


def _replace_term(stage: Stage, terms: dict[Expr, Expr]) -> Stage:
    term = _get_term(stage)
    if isinstance(stage.body, Reduce) and term is not stage.body:
        return replace(stage, body=replace(stage.body, body=terms[term]))
    return replace(stage, body=terms[term])
