"""Elementwise operations on intervals.

Rounding is monotonic, so an operation's extremes lie at its operands' ends or at a critical point between them: a
turning point, a pole or the edge of the domain. A correctly rounded operation on exact operands stays exact.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import ml_dtypes
import numpy as np

from kernelpost_compiler.ir.ops import OPS, Op
from kernelpost_compiler.reference.accuracy import compute_error_bound
from kernelpost_compiler.reference.value import (
    Array,
    Rules,
    Value,
    has_negative_zero,
    make_exact,
    make_hull,
    make_interval,
    select_values,
    unbound_where,
)
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.convert import get_dtype

type Corner = tuple[Array, ...]
"""One candidate point of each operand."""

_ZERO, _BOTH_ZEROS, _UNIT = (0,), (-0.0, 0.0), (-1, 1)
_CRITICAL_POINTS: dict[str, tuple[tuple[float, ...], ...]] = {
    **dict.fromkeys(("abs", "cosh", "sqrt", "log", "log2", "log10", "isinf", "isfinite", "sin", "cos"), (_ZERO,)),
    **dict.fromkeys(("asin", "acos", "atanh"), (_UNIT,)),
    **dict.fromkeys(("mul", "hypot", "fma"), (_ZERO, _ZERO)),
    **dict.fromkeys(("div", "floordiv", "mod", "fmod", "copysign"), (_ZERO, _BOTH_ZEROS)),
    "atan2": (_BOTH_ZEROS, _BOTH_ZEROS),
    "pow": ((-1, *_BOTH_ZEROS),),
    "rsqrt": (_BOTH_ZEROS,),
    "log1p": ((-1,),),
    "acosh": ((1,),),
    "silu": ((-1.278464542761074,),),
    "gelu": ((-0.7517915246935645,),),
    "gelu_tanh": ((-0.7524614220710163,),),
}
"""For each operation, the critical points of each operand."""
_CORRECTLY_ROUNDED = ("add", "sub", "mul", "div", "sqrt", "fma")
_INEXACT_DIVISION_ULPS = {"div": 2.5, "sqrt": 3}
_MAY_GIVE_EITHER_ZERO = ("maximum", "minimum", "clip", "relu")
_GATED = ("silu", "gelu", "gelu_tanh")
_NON_MONOTONIC_ON_INTEGERS = ("and", "or", "xor", "mod", "fmod", "pow", "popcount")
_UNWRAPPED: dict[str, Callable[..., Array]] = {
    **{name: OPS[name].numpy for name in ("add", "sub", "mul", "neg", "abs", "floordiv", "pow")},
    "lshift": lambda value, shift: np.where((value == 0) | (shift < 0), 0, value * np.exp2(shift)),
}
"""The integer operations that can wrap, as functions of float64 operands."""


def adjust_accuracy(op: Op, dtype: DType, rules: Rules) -> Op:
    """`op` with the error bound that it has in `dtype` on a device with these `rules`."""
    if not rules.exact_division and op.name in _INEXACT_DIVISION_ULPS and dtype.widened is DType.FLOAT32:
        return replace(op, ulps=_INEXACT_DIVISION_ULPS[op.name])
    return op


def apply_operation(op: Op, args: Sequence[Value], rules: Rules) -> Value:
    """The result of `op`, with an interval that contains its result for every choice of operands from theirs."""
    if op.name == "where":
        return select_values(*args)
    if op.ulps and args[0].is_float:
        return _apply_function(op, args, rules)
    best = op.numpy(*[arg.best for arg in args])
    if not rules.bounds:
        return make_exact(best)
    if op.name == "copysign" and args[1].nan_mask.any():  # The sign of a NaN is unspecified.
        args = args[0], unbound_where(args[1].nan_mask, args[1])
    outward = rules.expectation and op.name in _CORRECTLY_ROUNDED and args[0].is_float
    if all(arg.is_exact for arg in args) and not outward:
        has_either_zero = op.name in _MAY_GIVE_EITHER_ZERO and any(has_negative_zero(arg.best) for arg in args)
        return make_interval(best, best, best) if has_either_zero else make_exact(best)
    if op.name in ("eq", "ne"):
        return _compare_for_equality(op, best, *args)
    corners = _get_corners(op, args)
    results = [op.numpy(*corner) for corner in corners]
    if outward:
        dtype, precise_type = get_dtype(best), np.float64 if best.dtype == np.float32 else np.longdouble
        precise = [op.numpy(*[point.astype(precise_type) for point in corner]) for corner in corners]
        results += [round_other_way(exact, result, dtype) for exact, result in zip(precise, results, strict=True)]
    if best.dtype.kind in "iu":
        return unbound_where(_find_non_monotonic_integers(op, args, corners, results), make_hull(best, results))
    return _cover_discontinuities(op, args, corners, make_hull(best, results))


def get_candidate_points(value: Value, critical_points: Sequence[float] = ()) -> list[Array]:
    """The points of an interval at which a result can be extreme: its ends, the `critical_points` inside, and NaN."""
    if value.is_exact:
        return [value.best]
    points = [value.low, value.high]
    for critical_point in critical_points:
        is_inside = (value.low <= critical_point) & (critical_point <= value.high)
        if is_inside.any():
            points.append(np.where(is_inside, value.low.dtype.type(critical_point), value.low))
    if value.maybe_nan is not None:
        points.append(np.where(value.maybe_nan, np.nan, value.low))
    return points


def round_other_way(exact: Array, nearest: Array, dtype: DType) -> Array:
    """The neighbour of `exact` in `dtype` other than `nearest`; `nearest` itself where they are equal."""
    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    toward = np.where(exact > nearest, largest, np.where(exact < nearest, -largest, nearest)).astype(dtype.numpy)
    other = np.nextafter(nearest.astype(dtype.numpy), toward).astype(nearest.dtype)
    return np.where(np.isfinite(nearest), other, nearest)


def find_wrapped(op_name: str, args: Sequence[Array], result: Array) -> Array | None:
    """A mask of the integer results that wrapped around. None for an operation that cannot wrap."""
    if op_name not in _UNWRAPPED:
        return None
    unwrapped = _UNWRAPPED[op_name](*[arg.astype(np.float64) for arg in args])
    differs: Array = np.abs(unwrapped - result) >= 2.0 ** (8 * result.itemsize - 1)
    return differs & (args[0] != 0) if op_name == "pow" else differs


def _get_corners(op: Op, args: Sequence[Value]) -> list[Corner]:
    critical_points = itertools.chain(_CRITICAL_POINTS.get(op.name, ()), itertools.repeat(()))
    points = [get_candidate_points(*arguments) for arguments in zip(args, critical_points, strict=False)]
    if op.name == "mul" and args[0] is args[1]:
        return [(point, point) for point in points[0]]
    return list(itertools.product(*points))


def _compare_for_equality(op: Op, best: Array, a: Value, b: Value) -> Value:
    may_be_equal = (a.low <= b.high) & (b.low <= a.high)
    must_be_equal = may_be_equal & ~a.uncertain_mask & ~b.uncertain_mask
    if op.name == "eq":
        return make_interval(best, must_be_equal, may_be_equal)
    return make_interval(best, ~may_be_equal, ~must_be_equal)


def _find_non_monotonic_integers(op: Op, args: Sequence[Value], corners: list[Corner], results: list[Array]) -> Array:
    """A mask of the results that may lie beyond those at the corners, at an operand strictly between its ends."""
    has_interior = [(arg.low < arg.high) & (arg.low + arg.low.dtype.type(1) < arg.high) for arg in args]
    is_non_monotonic = np.array([op.name in _NON_MONOTONIC_ON_INTEGERS])
    if op.name in ("floordiv", "lshift", "rshift"):
        is_non_monotonic = has_interior[1]
    for corner, result in zip(corners, results, strict=True):
        if (wrapped := find_wrapped(op.name, corner, result)) is not None:
            is_non_monotonic = is_non_monotonic | wrapped
    mask: Array = is_non_monotonic & reduce(np.logical_or, has_interior)
    return mask


def _cover_discontinuities(op: Op, args: Sequence[Value], corners: list[Corner], value: Value) -> Value:
    """Widens `value` for the operations that have too many critical points to list."""
    if op.name not in ("floordiv", "mod", "fmod", "tan", "pow"):
        return value
    first, last = args[0], args[-1]
    is_uncertain = first.uncertain_mask | last.uncertain_mask
    if op.name == "tan":
        is_increasing = np.tan(first.low.astype(np.float64)) <= np.tan(first.high.astype(np.float64))
        return unbound_where(is_uncertain & ~((first.high - first.low < 1) & is_increasing), value)
    if op.name == "pow":
        return unbound_where(last.uncertain_mask & ((first.low < 0) | ((first.low == 0) & (last.low < 0))), value)
    round_quotient = np.trunc if op.name == "fmod" else np.floor
    quotients = [round_quotient(a.astype(np.longdouble) / b) for a, b in corners]
    min_quotient, max_quotient = reduce(np.minimum, quotients), reduce(np.maximum, quotients)
    is_representable = np.maximum(-min_quotient, max_quotient) < 2**22
    if op.name == "floordiv":
        return unbound_where(is_uncertain & ~is_representable, value)
    may_jump = is_uncertain & ~(is_representable & (min_quotient == max_quotient))
    max_divisor = np.where(may_jump, np.maximum(-last.low, last.high), np.nan)
    return make_interval(value.best, np.fmin(value.low, -max_divisor), np.fmax(value.high, max_divisor), value.nan_mask)


def _apply_function(op: Op, args: Sequence[Value], rules: Rules) -> Value:
    """A float function that is not correctly rounded. It is evaluated in float64, and widened by its error bound."""
    dtype = args[0].best.dtype
    centre = [arg.best.astype(np.float64) for arg in args]
    exact = op.numpy(*centre)
    best = exact.astype(dtype)
    if not rules.bounds:
        return make_exact(best)
    corners = [] if all(arg.is_exact for arg in args) else _get_corners(op, args)
    operands = [[point.astype(np.float64) for point in corner] for corner in corners]
    if op.name in _GATED and np.isneginf(args[0].low).any():  # The formula gives NaN there, but the limit is zero.
        operands.append([np.maximum(args[0].low, -1e4).astype(np.float64)])
    evaluated = [(points, op.numpy(*points)) for points in operands]
    if not corners or op.name in ("sin", "cos"):
        evaluated.append((centre, exact))
    ends: list[Array] = []
    for points, result in evaluated:
        error = compute_error_bound(op, points, result, dtype, rules)
        signed_error = np.copysign(error, result)
        toward_zero = result - signed_error
        if op.name != "logaddexp" and not rules.expectation:  # No other function's error can change its sign.
            toward_zero = np.where(error > np.abs(result), 0, toward_zero)
        ends += [toward_zero.astype(dtype), (result + signed_error).astype(dtype)]
    value = make_hull(best, ends)
    if corners and op.name in ("sin", "cos"):
        width = np.where(args[0].uncertain_mask, args[0].high - args[0].low, 0)
        max_chord_distance = np.fmin(width * width / 8, 2)
        value = make_interval(best, value.low - max_chord_distance, value.high + max_chord_distance, value.nan_mask)
    return _cover_discontinuities(op, args, corners, value) if corners else value
