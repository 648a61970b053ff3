"""Iterates over a reduction's loops one block at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kernelpost_compiler.ir.tensor import Expr, Index, Loop
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_compiler.reference import scope as blocking
from kernelpost_compiler.reference.operand_rounding import OperandRules
from kernelpost_compiler.reference.sampling import Sampler
from kernelpost_compiler.reference.scope import Scope, TileLimit
from kernelpost_compiler.reference.value import TRUE, Array, Rules, Value, make_exact
from kernelpost_schemas.dtypes import DType

MATRIX_BLOCK_FACTOR = 8
"""The operands of a matrix product come in blocks this many times larger than others, which suits BLAS."""
TERMS_PER_BLOCK = 1024
"""The terms of each result that a block should hold, if there are that many: `sum_error` measures their order."""


class ExpressionEvaluator(Protocol):
    """What loops and reductions need of `evaluator.Evaluator`, which calls them."""

    free: FreeSymbols
    rules: Rules
    operand_rules: OperandRules

    def evaluate(self, expr: Expr, scope: Scope) -> Value: ...

    def evaluate_constant(self, expr: Expr) -> int | None: ...

    def get_sampler(self, expr: Expr) -> Sampler | None: ...

    def report_warnings(
        self, expr: Expr, scope: Scope, subject: str, dtype: DType, get_masks: Callable[[], Mapping[str, Array]]
    ) -> None: ...


@dataclass(frozen=True, slots=True)
class LoopRange:
    """A loop's bounds at each point of a scope."""

    start: Array
    trip_count: Array
    is_uncertain: Array

    @staticmethod
    def evaluate(loop: Loop, scope: Scope, evaluator: ExpressionEvaluator) -> LoopRange:
        start, stop = evaluator.evaluate(loop.start, scope), evaluator.evaluate(loop.stop, scope)
        is_nonempty = start.best < stop.best if loop.step > 0 else start.best > stop.best  # The difference may wrap.
        trip_count = np.where(is_nonempty, np.maximum(-((start.best - stop.best) // loop.step), 0), 0)
        if scope.guards and not (isinstance(loop.start, Index) and isinstance(loop.stop, Index)):
            # A bound read from a tensor may have any value where the guards skip the loop.
            trip_count = np.where(scope.find_reached(trip_count.shape).high, trip_count, 0)
        return LoopRange(start.best, trip_count, start.uncertain_mask | stop.uncertain_mask)

    def partition_points(self, shape: tuple[int, ...]) -> list[Array]:
        """Masks that group the points by trip count; none if padding all to the longest wastes little."""
        trip_count = self.trip_count.astype(np.float64)
        if (trip_count.max() - 3 * trip_count.mean()) * math.prod(shape) <= blocking.BLOCK_SIZE:
            return []
        exponents = np.frexp(trip_count)[1]
        return [np.broadcast_to(exponents == exponent, shape) for exponent in np.unique(exponents)]


class LoopNest:
    """Yields a scope for each block of `loops`. Its guards, past the outer scope's, say which points are terms.

    `operands` are the expressions that the caller evaluates in those scopes. They determine the block size.
    """

    def __init__(self, evaluator: ExpressionEvaluator, loops: Sequence[Loop], operands: Sequence[Expr]) -> None:
        self._evaluator, self._loops = evaluator, loops
        self.has_uncertain_bound = ~TRUE.best
        """A mask of the results for which some loop bound was uncertain."""
        free = evaluator.free
        self._footprints = [set(free[operand]) for operand in operands] or [set()]
        """For each operand, the variables that it and the guards that mask it depend on."""
        for loop in loops:
            guards = [{loop.var} | free[loop.start] | free[loop.stop]]
            for symbols in guards + ([set(free[loop.condition])] if loop.condition else []):
                min(self._footprints, key=lambda footprint: len(symbols - footprint)).update(symbols)
        is_matrix_product = self._footprints[0] != self._footprints[-1]
        self._block_size = blocking.BLOCK_SIZE * (MATRIX_BLOCK_FACTOR if is_matrix_product else 1)

    def get_tile_limits(self, axes: Sequence[str]) -> list[TileLimit]:
        """Limits on a tile of the stage's `axes`, so that a block holds `TERMS_PER_BLOCK` terms of each result."""
        term_count = min(math.prod(map(self.get_trip_count, self._loops)), TERMS_PER_BLOCK)
        return [
            ([index for index, axis in enumerate(axes) if axis in footprint], self._block_size // term_count)
            for footprint in self._footprints
        ]

    def iter_blocks(self, scope: Scope, depth: int = 0) -> Iterator[Scope]:
        """Each block has an axis for every loop, in front of those of `scope`."""
        if depth == len(self._loops):
            yield scope
            return
        bounds = LoopRange.evaluate(self._loops[depth], scope, self._evaluator)
        if bounds.is_uncertain.any():
            is_uncertain = blocking.pad_rank(bounds.is_uncertain, len(scope.shape)).any(tuple(range(depth)))
            self.has_uncertain_bound = self.has_uncertain_bound | is_uncertain
        for inner in self._iter_loop_blocks(scope, depth, bounds):
            yield from self.iter_blocks(inner, depth + 1)

    def iter_certain_points(self, scope: Scope, depth: int = 0) -> Iterator[Scope]:
        """Blocks of any shape, for a caller that reduces nothing. Points with uncertain bounds are left out."""
        if depth == len(self._loops):
            yield scope
            return
        loop, parts = self._loops[depth], [scope]
        bounds = LoopRange.evaluate(loop, scope, self._evaluator)
        if groups := bounds.partition_points(scope.shape):
            parts = [scope.select_points(scope.variables, scope.shape, np.nonzero(group)) for group in groups]
        for part in parts:
            bounds = LoopRange.evaluate(loop, part, self._evaluator) if groups else bounds
            for inner in self._iter_loop_blocks(part.add_guard(make_exact(~bounds.is_uncertain)), depth, bounds):
                yield from self.iter_certain_points(inner, depth + 1)

    def _iter_loop_blocks(self, scope: Scope, depth: int, bounds: LoopRange) -> Iterator[Scope]:
        """The blocks of the loop at `depth` alone."""
        loop, step_count = self._loops[depth], int(bounds.trip_count.max())
        if step_count == 0:
            return
        origin, skipped = bounds.start, 0 * bounds.start
        if origin.size > 1 and loop.step == 1 and int(origin.max()) - int(origin.min()) <= step_count:
            # Ranges that mostly overlap share their index values, which keeps a triangular product a matrix product.
            origin = origin.min().reshape(1)
            skipped = bounds.start - origin
            step_count = int((skipped + bounds.trip_count).max())
        length = self._get_block_length(scope, depth, origin.shape)
        for first in range(0, step_count, length):
            steps = scope.to_loop_axis(np.arange(first, min(first + length, step_count)))
            inner = scope.enter_loop(loop.var, origin + steps * loop.step, is_first_block=first == 0)
            if first < skipped.max() or first + len(steps) > (skipped + bounds.trip_count).min():
                inner = inner.add_guard(make_exact((skipped <= steps) & (steps < skipped + bounds.trip_count)))
            if loop.condition is not None:
                inner = inner.add_guard(self._evaluator.evaluate(loop.condition, inner))
            yield inner

    def _get_block_length(self, scope: Scope, depth: int, origin_shape: tuple[int, ...]) -> int:
        """How many iterations of the loop at `depth` fit a block, together with the whole of the inner loops."""
        max_size = 1
        for footprint in self._footprints:
            if self._loops[depth].var in footprint:
                size = math.prod(np.broadcast_shapes(scope.get_shape(footprint), origin_shape))
                inner_counts = [self.get_trip_count(loop) for loop in self._loops[depth + 1 :] if loop.var in footprint]
                max_size = max(max_size, size * math.prod(inner_counts))
        max_length, trip_count = max(self._block_size // max_size, 1), self.get_trip_count(self._loops[depth])
        return max_length if trip_count == 1 else -(-trip_count // -(-trip_count // max_length))  # Equal blocks.

    def get_trip_count(self, loop: Loop) -> int:
        """The trip count, at least 1. It is 1 for a loop whose trip count varies."""
        start, stop = self._evaluator.evaluate_constant(loop.start), self._evaluator.evaluate_constant(loop.stop)
        return 1 if start is None or stop is None else max(-((start - stop) // loop.step), 1)
