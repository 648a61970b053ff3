"""Emits a reduction that one thread computes alone, for one or several vectors of results.

Invariant: a float sum is blocked as `emit.blocked_sum` requires, whatever its loops and their bounds.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from kernelpost_compiler.emit.accumulators import Accumulator, Combiner, apply_operation
from kernelpost_compiler.emit.blocked_sum import UNKNOWN_TRIP_COUNT, emit_block_loops, is_float_sum, plan_block_lengths
from kernelpost_compiler.emit.expressions import ExpressionEmitter, Point
from kernelpost_compiler.emit.statistics import make_combiner
from kernelpost_compiler.ir.exprs import TRUE, get_trip_count, has_data_bounds, has_loops
from kernelpost_compiler.ir.lanes import LANE
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Loop, Reduce, Stage
from kernelpost_compiler.ir.values import Value, ramp, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_schemas.dtypes import DType

MAX_UNROLLED = 16
INTERLEAVED_ACCUMULATORS = 4


def emit_serial_reduction(emitter: ExpressionEmitter, expr: Reduce, points: Sequence[Point]) -> list[Value]:
    """Emit `expr` at `points`, which differ only in their lanes and share the loops. Return one value per point."""
    combiner = make_combiner(emitter, expr, expr.kind)
    accumulators = [Accumulator(combiner, emitter.get_lane_count(expr, point)) for point in points]
    _LoopNest(emitter, combiner, expr).add_terms(accumulators, expr.loops, points)
    return [combiner.get_result(accumulator.state) for accumulator in accumulators]


def add_inner_loops(
    emitter: ExpressionEmitter, combiner: Combiner, expr: Reduce, accumulator: Accumulator, point: Point
) -> None:
    """Add the terms of all loops of `expr` but the outermost to `accumulator`."""
    _LoopNest(emitter, combiner, expr).add_terms([accumulator], expr.loops[1:], [point])


class _LoopNest:
    def __init__(self, emitter: ExpressionEmitter, combiner: Combiner, expr: Reduce) -> None:
        self.emitter, self.combiner, self.expr = emitter, combiner, expr

    def add_terms(self, accumulators: Sequence[Accumulator], loops: Sequence[Loop], points: Sequence[Point]) -> None:
        """Add the terms of `loops`, the innermost loops of the reduction, to `accumulators`."""
        emitter, expr, point = self.emitter, self.expr, points[0]
        if not loops:
            for accumulator, item in zip(accumulators, points, strict=True):
                accumulator.assign(emitter.accumulate_term(self.combiner, accumulator.state, expr, item))
            return
        loop, bounds = loops[0], emitter.sizes.get_bounds(point.stage)
        trip_counts = [bounds[item.var][1] + 1 if item.var in bounds else UNKNOWN_TRIP_COUNT for item in loops]
        extent, term_count = get_trip_count(loop), math.prod(trip_counts)
        is_innermost = not has_loops(expr.body)
        if extent is not None and extent.constant is not None and term_count <= MAX_UNROLLED and is_innermost:
            for position in range(extent.constant):
                self._emit_trip(accumulators, loops, points, Poly.of(position))
            return
        block_lengths = plan_block_lengths(trip_counts[0], math.prod(trip_counts[1:])) if is_float_sum(expr) else []
        scopes = [accumulators]

        @contextmanager
        def open_scope() -> Iterator[None]:
            scopes.append(self._make_accumulators(accumulators))
            yield
            partials = scopes.pop()
            for accumulator, partial in zip(scopes[-1], partials, strict=True):
                accumulator.assign(self.combiner.combine(accumulator.state, partial.state))

        with emit_block_loops(emitter, *emitter.emit_loop_bounds(loop, point), block_lengths, open_scope) as (
            start,
            stop,
        ):
            self._emit_outer_loop(scopes[-1], loops, points, start, stop)

    def _emit_outer_loop(
        self,
        accumulators: Sequence[Accumulator],
        loops: Sequence[Loop],
        points: Sequence[Point],
        start: Value,
        stop: Value,
    ) -> None:
        """Emit `loops[0]` from `start` to `stop`, with the other loops inside it."""
        emitter, loop, point = self.emitter, loops[0], points[0]

        def emit_scalar_loop(first: Value) -> None:
            with emitter.emit_for(loop.var, first, stop) as var:
                self._emit_trip(accumulators, loops, points, emitter.bind_symbol(loop.var, var))

        # No template vectorizes a loop with data-dependent bounds, so it is vectorized here.
        lanes = emitter.lowering.heuristics.simd_lanes
        has_idle_lanes = lanes > 0 and point.lanes == 1 and get_trip_count(loop) is None
        if not has_idle_lanes or len(loops) > 1 or has_loops(self.expr.body, loop.condition or TRUE):
            emit_scalar_loop(start)
            return
        if any(loop.var in access.gathered for access in emitter.lowering.get_accesses(point.stage)):
            emit_scalar_loop(
                self._emit_interleaved(accumulators[0], loop, point, start, stop)
            )  # a vector would be filled lane by lane
            return
        with emitter.emit_if((start < stop) & (apply_operation("sub", stop, start) >= lanes)):
            self._emit_vectorized(accumulators[0], loop, replace(point, lanes=lanes), start, stop)
        with emitter.emit_else():
            emit_scalar_loop(start)

    def _emit_interleaved(self, accumulator: Accumulator, loop: Loop, point: Point, start: Value, stop: Value) -> Value:
        """Distribute the terms over several accumulators to hide latency. Return the start of the remaining terms."""
        emitter, partials = self.emitter, self._make_accumulators([accumulator] * INTERLEAVED_ACCUMULATORS)
        end = emitter.let(
            "end",
            where(start < stop, stop - (apply_operation("sub", stop, start) & (INTERLEAVED_ACCUMULATORS - 1)), start),
        )
        with emitter.emit_for(loop.var, start, end, INTERLEAVED_ACCUMULATORS) as var:
            for offset, partial in enumerate(partials):
                self._emit_trip([partial], [loop], [point], emitter.bind_symbol(loop.var, var) + offset)
        accumulator.assign(self.combiner.merge_states([accumulator.state, *(partial.state for partial in partials)]))
        return end

    def _emit_vectorized(self, accumulator: Accumulator, loop: Loop, point: Point, start: Value, stop: Value) -> None:
        """Emit a range of at least one vector of terms. The last vector overlaps the one before, with repeated lanes
        masked.
        """
        emitter, lanes, partial = self.emitter, point.lanes, Accumulator(self.combiner, point.lanes)
        last = emitter.let("last", stop - lanes)
        with emitter.emit_for(loop.var, start, last, lanes) as var:
            self._emit_trip([partial], [loop], [point], emitter.bind_symbol(loop.var, var) + LANE)
        repeated = emitter.let("repeated", ((start - stop) & (lanes - 1)).cast(DType.INT32))
        for (inner,) in emitter.emit_filter(
            loop, point.with_variable(loop.var, emitter.bind_symbol("last", last) + LANE)
        ):
            is_active = ramp(DType.INT32, lanes) >= repeated
            partial.assign(emitter.accumulate_term(self.combiner, partial.state, self.expr, inner, is_active))
        accumulator.assign(self.combiner.combine(accumulator.state, self.combiner.merge_states([partial.state])))

    def _emit_trip(
        self, accumulators: Sequence[Accumulator], loops: Sequence[Loop], points: Sequence[Point], index: Poly
    ) -> None:
        loop, *rest = loops
        for inner in self.emitter.emit_filter(loop, *[point.with_variable(loop.var, index) for point in points]):
            if inner[0].mask is points[0].mask or not rest:
                self.add_terms(accumulators, rest, inner)
                continue
            # Mask the result of the inner loops once, instead of each of their terms.
            partials = self._make_accumulators(accumulators)
            _LoopNest(self.emitter, self.combiner, replace(self.expr, loops=tuple(rest))).add_terms(
                partials, rest, inner
            )
            for accumulator, partial, point in zip(accumulators, partials, inner, strict=True):
                accumulator.assign(self.combiner.combine(accumulator.state, partial.state), point.mask)

    def _make_accumulators(self, accumulators: Sequence[Accumulator]) -> list[Accumulator]:
        return [Accumulator(self.combiner, accumulator.state[0].lanes) for accumulator in accumulators]


def estimate_term_count(stage: Stage, lowering: LoweringContext) -> int:
    """Estimate the terms per result. For a data-dependent loop, assume that it reads the largest operand once
    in all.
    """
    sizes, term_count = lowering.sizes, lowering.sizes.count_terms(stage)
    if has_data_bounds(stage.body):
        term_count = max(
            [
                term_count,
                *(
                    sizes.count_elements(access.tensor.shape)
                    for access in lowering.get_accesses(stage)
                    if access.tensor
                ),
            ]
        )
    return term_count // max(sizes.count_elements(stage.shape), 1)
