"""Evaluates a `Reduce` node: runs its loops, and feeds each block of terms to a sum or another reducer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from kernelpost_compiler.ir.tensor import Expr, Reduce, ReduceKind
from kernelpost_compiler.reference import factors
from kernelpost_compiler.reference import scope as blocking
from kernelpost_compiler.reference.folds import Fold
from kernelpost_compiler.reference.loops import ExpressionEvaluator, LoopNest, LoopRange
from kernelpost_compiler.reference.reducers import ArgExtremum, Extremum, Product
from kernelpost_compiler.reference.scope import Scope, TileLimit
from kernelpost_compiler.reference.sum_error import SumKind
from kernelpost_compiler.reference.sums import FloatSum, IntegerSum, Sum
from kernelpost_compiler.reference.tensors import StoredTensor
from kernelpost_compiler.reference.value import TRUE, Value, logical_and, logical_not, select_values, unbound_where

MIN_REGROUPED_BLOCKS = 32
"""Regrouping a product widens its interval a little, so only a sum with this many blocks of terms is regrouped."""


def evaluate_reduction(evaluator: ExpressionEvaluator, expr: Reduce, scope: Scope) -> Value:
    """The value of `expr`. Results with very different trip counts are evaluated in separate groups."""
    run_loops = _evaluate_sum if expr.kind == "sum" else _evaluate_other
    symbols = evaluator.free[expr]
    shape = scope.get_shape(symbols)
    groups = LoopRange.evaluate(expr.loops[0], replace(scope, quiet=True, cache={}), evaluator).partition_points(shape)
    if not groups:
        return run_loops(evaluator, expr, scope)
    result = StoredTensor(shape, expr.dtype)
    for group in groups:
        positions = np.nonzero(group)
        result.write(positions, run_loops(evaluator, expr, scope.select_points(symbols, shape, positions)))
    return result.value


def get_tile_limits(evaluator: ExpressionEvaluator, expr: Reduce, axes: Sequence[str]) -> list[TileLimit]:
    """The limits that `expr` puts on a tile of the `axes` of its stage."""
    operands = [expr.body]
    if expr.kind == "sum":
        groups = factors.regroup_factors(expr.body, evaluator.free, strict=evaluator.rules.strict)
        operands = [*map(factors.make_product, groups or ())]
        operands = operands or factors.split_product(expr.body, strict=evaluator.rules.strict)
    return LoopNest(evaluator, expr.loops, operands).get_tile_limits(axes)


def make_sum(evaluator: ExpressionEvaluator, expr: Expr, kind: SumKind) -> Sum:
    """An empty sum for the reduction, scan or scatter `expr`."""
    if expr.dtype.is_float:
        return FloatSum(expr.dtype.numpy, evaluator.rules, kind, evaluator.get_sampler(expr))
    return IntegerSum(expr.dtype.numpy, evaluator.rules)


def make_reducer(evaluator: ExpressionEvaluator, expr: Expr, kind: ReduceKind) -> Product | Extremum:
    """An empty `prod`, `max`, `min`, `any` or `all` for the reduction or scan `expr`."""
    dtype = expr.dtype.widened.numpy
    if kind == "prod":
        return Product(dtype, evaluator.rules)
    return Extremum(dtype, evaluator.rules, is_maximum=kind in ("max", "any"), sampler=evaluator.get_sampler(expr))


def finish_reduction(
    evaluator: ExpressionEvaluator, expr: Expr, scope: Scope, name: str, reducer: Sum | Product | Extremum | ArgExtremum
) -> Value:
    """The result of `reducer`, whose warnings are reported under the function's `name`."""
    result = reducer.get_result()
    if isinstance(reducer, Sum | Product):
        evaluator.report_warnings(expr, scope, f"`{name}`", expr.dtype, partial(reducer.get_warning_masks, result.best))
    return result


def _evaluate_sum(evaluator: ExpressionEvaluator, expr: Reduce, scope: Scope, *, may_regroup: bool = True) -> Value:
    strict, free = evaluator.rules.strict, evaluator.free
    operands = factors.split_product(expr.body, strict=strict)
    reorderable_count = factors.count_reorderable_factors(expr.body, free, strict=strict)
    # A kernel inlines a stage of products, and moves a loop-invariant factor out of the sum.
    inlined_factors = factors.flatten_product(evaluator.operand_rules.resolve_reads(expr.body), strict=strict)
    kind = SumKind(
        product_roundings=2 * reorderable_count or len(operands) - 1,  # Regrouped, both orders' roundings count.
        may_truncate=evaluator.rules.fast or sum(map(factors.is_narrow, inlined_factors)) >= 2,
        is_scalar=free[expr].isdisjoint(scope.variables),
        may_regroup=reorderable_count > 0,
        has_short_accumulator=evaluator.rules.fast and sum(map(factors.is_fp8, inlined_factors)) >= 2,
    )
    total, loop_nest, leaves = make_sum(evaluator, expr, kind), LoopNest(evaluator, expr.loops, operands), []
    term_count = math.prod(scope.get_shape(free[expr])) * math.prod(map(loop_nest.get_trip_count, expr.loops))
    is_large = may_regroup and term_count > MIN_REGROUPED_BLOCKS * blocking.BLOCK_SIZE
    if is_large and (groups := factors.regroup_factors(expr.body, free, strict=strict)):
        operands, leaves = [factors.make_product(group) for group in groups], [*groups[0], *groups[1]]
        loop_nest = LoopNest(evaluator, expr.loops, operands)
    roundings = evaluator.operand_rules.get_roundings(expr.body, operands)
    for inner in loop_nest.iter_blocks(scope):
        if leaves:
            inner.cache.update({leaf: evaluator.evaluate(leaf, inner) for leaf in leaves})
            if not factors.is_safe_to_regroup([inner.cache[leaf] for leaf in leaves]):
                return _evaluate_sum(evaluator, expr, scope, may_regroup=False)
        values = [evaluator.evaluate(operand, inner) for operand in operands]
        for side, rounding in enumerate(roundings):
            if rounding is not None:
                values[side] = rounding.widen_interval(values[side], evaluator.get_sampler(operands[side]))
        total.add_products(values, inner.guards[len(scope.guards) :], _make_fold(expr, inner))
    return unbound_where(loop_nest.has_uncertain_bound, finish_reduction(evaluator, expr, scope, "sum", total))


def _evaluate_other(evaluator: ExpressionEvaluator, expr: Reduce, scope: Scope) -> Value:
    reducer: Product | Extremum | ArgExtremum
    if expr.kind in ("argmax", "argmin"):
        reducer = ArgExtremum(expr.body.dtype.widened.numpy, evaluator.rules, is_maximum=expr.kind == "argmax")
    else:
        reducer = make_reducer(evaluator, expr, expr.kind)
    loop_nest = LoopNest(evaluator, expr.loops, [expr.body])
    has_terms = Extremum(np.dtype(bool), evaluator.rules, is_maximum=True)
    for inner in loop_nest.iter_blocks(scope):
        terms, guards = evaluator.evaluate(expr.body, inner), inner.guards[len(scope.guards) :]
        mask, fold = reduce(logical_and, guards, TRUE), _make_fold(expr, inner)
        if expr.default is not None:
            has_terms.add_terms(mask, fold)
        if isinstance(reducer, ArgExtremum):
            positions = inner.variables[expr.loops[0].var]
            shape = np.broadcast_shapes(terms.best.shape, mask.best.shape, positions.shape)
            broadcast = partial(np.broadcast_to, shape=shape)
            reducer.add_terms(terms.map(broadcast), mask.map(broadcast), broadcast(positions))
        else:
            reducer.add_terms(select_values(mask, terms, reducer.identity) if guards else terms, fold)
    result = finish_reduction(evaluator, expr, scope, expr.kind, reducer)
    if expr.default is not None:
        default = evaluator.evaluate(expr.default, scope.add_guard(logical_not(has_terms.get_result())))
        result = select_values(has_terms.get_result(), result, default)
    return unbound_where(loop_nest.has_uncertain_bound, result)


def _make_fold(expr: Reduce, block: Scope) -> Fold:
    return Fold(block.shape, tuple(range(len(expr.loops))))
