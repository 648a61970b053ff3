"""Rewrites a sum of three or more factors, such as `A[i, p] * B[p, q] * C[q, j]`, as a chain of matrix products.

Invariant: the reassociated form is used only if no partial product can overflow or underflow, so that it differs by
rounding alone. The program measures each factor's magnitudes at run time, and otherwise computes the sum as written.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

from kernelpost_compiler.analysis.classification import classify_stage
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import apply, can_fault, has_loops, make_counted_loop, read, zero
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Apply, Branch, Const, Expr, Reduce, ReduceKind, Stage
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_compiler.passes.hoist_reductions import MAX_NEW_ELEMENTS
from kernelpost_compiler.schedule.context import LoweringContext

MIN_TERMS = 2**20
MIN_SPEEDUP = 2
MAX_FACTORS = 6
MATMUL_SPEEDUP = 8
"""How many times faster a matmul template adds terms than any other reduction, roughly."""
MAX_SAFE_MAGNITUDE = {32: 2.0**110, 64: 2.0**990}


def factor_into_products(stage: Stage, loops: Sequence[tuple[str, Poly]], lowering: LoweringContext) -> list[Stage]:
    """Return the stages that replace the reduction `stage` over the static `loops`, or `[stage]` if that is not
    faster.
    """
    reduction, sizes = stage.body, lowering.sizes
    assert isinstance(reduction, Reduce)
    factoring = _Factoring(stage, loops, lowering)
    factors, term_count = _list_factors(reduction.body), sizes.count_elements(factoring.extents.values())
    if not (reduction.kind == "sum" and stage.dtype.is_float and 3 <= len(factors) <= MAX_FACTORS):
        return [stage]
    has_few_results = sizes.count_elements(stage.shape) < lowering.heuristics.min_factoring_results
    if has_few_results or term_count < MIN_TERMS or can_fault(reduction) or has_loops(reduction.body):
        return [stage]
    if not all(any(var in factoring.free_symbols[factor] for factor in factors) for var, _ in loops):
        return [stage]
    is_safe, factored = factoring.make_range_check(factors, term_count), factoring.make_factored_sum(factors)
    max_elements = max(MAX_NEW_ELEMENTS, sizes.count_elements(stage.shape))
    is_slower = MIN_SPEEDUP * sum(_estimate_cost(added, lowering) for added in factoring.stages) > _estimate_cost(
        stage, lowering
    )
    if is_slower or any(sizes.count_elements(added.shape) > max_elements for added in factoring.stages):
        return [stage]
    return [*factoring.stages, replace(stage, body=Branch(stage.dtype, is_safe, factored, reduction))]


def _estimate_cost(stage: Stage, lowering: LoweringContext) -> float:
    """Return the time of `stage`, in terms of a plain reduction."""
    return lowering.sizes.count_terms(stage) / (
        MATMUL_SPEEDUP if classify_stage(stage, lowering) is StageKind.CONTRACTION else 1
    )


def _list_factors(term: Expr) -> list[Expr]:
    """Return the factors of `term`, stopping at `MAX_FACTORS + 1`: shared squares of squares have exponentially
    many.
    """
    factors = [term]
    while len(factors) <= MAX_FACTORS and (
        products := [factor for factor in factors if isinstance(factor, Apply) and factor.op == "mul"]
    ):
        position = factors.index(products[0])
        factors[position : position + 1] = products[0].args
    return factors


def _multiply_factors(factors: Iterable[Expr]) -> Expr:
    return reduce(partial(apply, "mul"), factors)


class _Factoring:
    """Builds the factored form of one stage, and collects the stages that it adds in `stages`."""

    def __init__(self, stage: Stage, loops: Sequence[tuple[str, Poly]], lowering: LoweringContext) -> None:
        self.stage, self.lowering, self.sizes, self.free_symbols = stage, lowering, lowering.sizes, FreeSymbols()
        self.loop_vars = [var for var, _ in loops]
        self.extents = get_non_unit_axes(stage, self.sizes) | dict(loops)
        self.stages: list[Stage] = []

    def _get_used_variables(self, *factors: Expr) -> list[str]:
        return [var for var in self.extents if any(var in self.free_symbols[factor] for factor in factors)]

    def _count_elements(self, *factors: Expr) -> int:
        """Return the size of the product of `factors`, over the variables that they use."""
        return self.sizes.count_elements(self.extents[var] for var in self._get_used_variables(*factors))

    def _add_reduction_stage(self, kind: ReduceKind, term: Expr, loop_vars: Sequence[str]) -> Expr:
        """Return a read of a new stage that reduces `term` over `loop_vars`; `term` itself if there are none."""
        if not loop_vars:
            return term
        axes = [var for var in self._get_used_variables(term) if var not in loop_vars]
        body = Reduce(term.dtype, kind, tuple(make_counted_loop(var, self.extents[var]) for var in loop_vars), term)
        shape = [self.extents[axis] for axis in axes]
        self.stages.append(self.lowering.add_stage(f"{self.stage.name}.{kind}", shape, axes, body))
        return read(self.stages[-1], axes)

    def make_range_check(self, factors: Sequence[Expr], term_count: int) -> Expr:
        """Return a condition that holds if no product of some `factors` can leave the normal range. It is false for
        NaN.
        """
        dtype = self.stage.dtype
        one, lows, highs = Const(dtype, 1.0), [], []
        for factor in factors:
            magnitude, loop_vars = apply("abs", factor), self._get_used_variables(factor)
            nonzero = apply("where", apply("eq", magnitude, zero(dtype)), one, magnitude)
            lows.append(apply("minimum", self._add_reduction_stage("min", nonzero, loop_vars), one))
            highs.append(apply("maximum", self._add_reduction_stage("max", magnitude, loop_vars), one))
        minimum, maximum = (
            Const(dtype, 1 / MAX_SAFE_MAGNITUDE[dtype.bits]),
            Const(dtype, MAX_SAFE_MAGNITUDE[dtype.bits] / term_count, from_sizes=True),
        )
        return apply(
            "and", apply("gt", _multiply_factors(lows), minimum), apply("lt", _multiply_factors(highs), maximum)
        )

    def make_factored_sum(self, factors: Sequence[Expr]) -> Expr:
        """Sum over one variable at a time, cheapest first, each time over only the factors that depend on it."""
        while remaining := [var for var in self._get_used_variables(*factors) if var in self.loop_vars]:
            choices = [[factor for factor in factors if var in self.free_symbols[factor]] for var in remaining]
            chosen = min(choices, key=lambda choice: self._count_elements(*choice))
            factors = [factor for factor in factors if factor not in chosen]
            summed_vars = [
                var
                for var in self._get_used_variables(*chosen)
                if var in remaining and var not in self._get_used_variables(*factors)
            ]
            factors.append(self._add_reduction_stage("sum", self._group_operands(chosen), summed_vars))
        return apply("add", _multiply_factors(factors), zero(self.stage.dtype))  # a sum is never -0.0

    def _group_operands(self, factors: Sequence[Expr]) -> Expr:
        """Multiply `factors`, first combining each with a factor that depends on all of its variables."""
        groups: list[list[Expr]] = []
        for factor in sorted(factors, key=lambda item: -len(self._get_used_variables(item))):
            if supersets := [
                group
                for group in groups
                if self._get_used_variables(group[0], factor) == self._get_used_variables(group[0])
            ]:
                supersets[0].append(factor)
            else:
                groups.append([factor])
        return _multiply_factors(map(_multiply_factors, groups))
