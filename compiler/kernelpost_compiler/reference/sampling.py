"""Sampled rounding errors, which keep intervals narrow at any depth of program.

An interval assumes that all errors line up, so it grows by about sqrt(k) in each matrix product, and it cannot see
that the errors of `x` and `mean(x)` cancel in `x - mean(x)`. A value therefore also carries the deviations of
`SAMPLE_COUNT` evaluations in which each rounding adds random noise of its own size. They propagate to first order.
After each sum and each stage, the interval is cut to a multiple of the largest deviation.

Invariant: sampling only narrows an interval. It never makes an exact value inexact.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernelpost_compiler.ir.ops import OPS, Op
from kernelpost_compiler.ir.tensor import Apply, Expr, Program, Read, Reduce, Scan, Scatter
from kernelpost_compiler.ir.walk import get_children
from kernelpost_compiler.reference.accuracy import compute_error_bound
from kernelpost_compiler.reference.value import Array, Deviations, Rules, Value, make_exact, select_values

SAMPLE_COUNT = 4
TOLERANCE_FACTOR = 8
"""The tolerance over the largest of an element's deviations: about 12 standard deviations."""
MAX_POOLING_FACTOR = 8
"""How far an element's tolerance may be raised toward the block's mean, in case its few samples were all small."""
ROUNDING_SIGMA = 0.41
"""The standard deviation of the difference between two roundings, in ULPs: sqrt(2 / 12)."""
SHARED_NOISE_WEIGHT = 0.5
"""The part of a node's noise that all its elements share. It models bias, which a later sum does not average out."""
MAX_UNSAMPLED_DEPTH = 4
"""The longest chain of operations on inexact values for which intervals alone are narrow enough."""

_HASH_BITS = 18
_GOLDEN_RATIO = 0x9E3779B1
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_DISCONTINUOUS = ("floor", "ceil", "trunc", "round", "sign", "floordiv", "mod", "fmod", "copysign")


def needs_sampling(program: Program, rules: Rules) -> bool:
    """Whether an inexact value is summed, is compared with another, or passes through a long chain of operations."""
    stage_depths: dict[str, int] = {}
    depths: dict[Expr, int] = {}

    def get_depth(expr: Expr) -> int:
        """The number of operations since the first inexact one, that one included; 0 for an exact value."""
        if expr not in depths:
            depth = max(map(get_depth, get_children(expr)), default=0)
            if isinstance(expr, Read):
                depth = max(depth, stage_depths.get(expr.tensor, 0))
            elif expr.dtype.is_float and isinstance(expr, Reduce | Scan | Scatter):
                if isinstance(expr, Scatter) or expr.kind in ("sum", "prod"):
                    depth += MAX_UNSAMPLED_DEPTH + 1 if depth or rules.fast else 1
            elif isinstance(expr, Apply) and expr.op in _COMPARISONS and all(map(get_depth, expr.args)):
                depth += MAX_UNSAMPLED_DEPTH
            elif expr.dtype.is_float and isinstance(expr, Apply):
                depth += bool(depth or OPS[expr.op].ulps or rules.expectation or not rules.exact_division)
            depths[expr] = depth
        return depths[expr]

    for stage in program.stages:
        stage_depths[stage.name] = get_depth(stage.body)
    return max(stage_depths.values(), default=0) > MAX_UNSAMPLED_DEPTH


class Sampler:
    """Computes the deviations of one expression node's values, with noise that is independent of other nodes'.

    `node_seed` fixes the noise that all of the node's blocks share, and `generator` gives the rest.
    """

    def __init__(self, node_seed: int, generator: random.Random, rules: Rules) -> None:
        self._generator, self._rules = generator, rules
        self._hash_multiplier = np.uint32((2 * node_seed + 1) * _GOLDEN_RATIO % 2**32)
        directions = _get_noise_table(np.dtype(np.float32), _HASH_BITS, 1)
        self._shared_noise: list[float] = (SHARED_NOISE_WEIGHT * directions[:, node_seed % 2**_HASH_BITS]).tolist()

    def get_deviations(self, value: Value) -> Deviations:
        """The deviations of an inexact float `value`. Those that are unknown are drawn from its interval."""
        if value.deviations and np.isfinite(value.deviations[0]).all():
            return value.deviations
        drawn = self.add_noise((), value.radius / 2, value.best)
        if not value.deviations:
            return drawn
        is_known = np.isfinite(value.deviations[0])
        return tuple(np.where(is_known, old, new) for old, new in zip(value.deviations, drawn, strict=True))

    def add_noise(self, deviations: Deviations, sigma: Array, best: Array, key: Array | None = None) -> Deviations:
        """Adds noise of standard deviation `sigma` to the `deviations` (perhaps none) of the values `best`.

        Elements with equal bits in the float64 array `key` get equal noise. Without `key`, all differ.
        """
        # The random sign keeps overlapping windows on the noise table from adding up in a long sum.
        scale = np.copysign(np.asarray(sigma, best.dtype), best)
        sign = 1 if key is not None or self._generator.random() < 0.5 else -1
        table = _get_noise_table(scale.dtype, max(_HASH_BITS, scale.size.bit_length()), sign)
        if key is None:
            offset = self._generator.randint(0, table.shape[1] - scale.size)
            rows = [as_strided(row[offset:], scale.shape, scale.strides) for row in table]
        else:
            bits = key.view(np.uint64)
            hashes = ((bits >> 32 ^ bits >> 13).astype(np.uint32) * self._hash_multiplier) >> (32 - _HASH_BITS)
            indices = hashes.astype(np.intp)
            rows = [row.take(indices) for row in table]
        noise = [(row + shared) * scale for row, shared in zip(rows, self._shared_noise, strict=True)]
        for total, deviation in zip(noise, deviations, strict=False):
            total += deviation
        return tuple(noise)

    def propagate_operation(self, op: Op, args: Sequence[Value], result: Value) -> Value:
        """`result`, the interval of `op` on `args`, with its deviations."""
        if op.name in _COMPARISONS and all(arg.deviations for arg in args):
            return _resolve_self_comparison(args[0], args[1], result)
        if result.is_exact or not result.is_float or op.name == "where" or op.name in _DISCONTINUOUS:
            return result
        dtype, inexact = result.best.dtype, [index for index, arg in enumerate(args) if not arg.is_exact]
        slopes = {index: _compute_slope(op, args, index) for index in inexact}
        terms = [[d * slopes[index] for d in self.get_deviations(args[index])] for index in inexact]
        deviations = tuple(reduce(np.add, parts) for parts in zip(*terms, strict=True))
        key = None
        if op.ulps:  # A function's error depends on its argument alone, so it repeats where the argument does.
            points = [arg.best.astype(np.float64) for arg in args]
            sigma = compute_error_bound(op, points, result.best.astype(np.float64), dtype, self._rules) / 3
            key = reduce(np.add, points)
        else:
            sigma = ROUNDING_SIGMA * self._compute_ulp(result.best, float(np.finfo(dtype).eps))
        if not (op.name in ("add", "sub", "neg") or (op.name == "mul" and len(inexact) < 2)):
            # What the slopes do not explain of the interval is curvature, a kink or a pole.
            explained = sum(np.abs(slopes[index]) * args[index].radius for index in inexact)
            sigma = np.maximum(sigma, (result.radius - explained) / 3)
        return result.with_deviations(self.add_noise(deviations, sigma, result.best, key))

    def propagate_rounding(self, source: Value, result: Value) -> Value:
        """`result`, which is the float `source` converted to another float type, with its deviations."""
        if result.is_exact or not (source.is_float and result.is_float and source.deviations):
            return result
        is_uncertain, dtype = result.uncertain_mask, result.best.dtype
        kept = tuple(np.where(is_uncertain, d, 0).astype(dtype) for d in self.get_deviations(source))
        # How far the rounding moved an end of the interval, or the best value, measures the type's step there.
        moves = [np.abs(getattr(result, end) - getattr(source, end)) for end in ("best", "low", "high")]
        step = np.where(is_uncertain, np.fmax(2 * reduce(np.fmax, moves), 0), 0)
        return result.with_deviations(self.add_noise(kept, ROUNDING_SIGMA * step, result.best))

    def narrow_interval(self, value: Value) -> Value:
        """`value` with its interval cut to the tolerance that its deviations give."""
        if value.is_exact or not value.is_float:
            return value
        deviations = self.get_deviations(value)
        tolerance = estimate_tolerance(deviations, value.radius)
        low, high = np.fmax(value.low, value.best - tolerance), np.fmin(value.high, value.best + tolerance)
        is_finite = np.isfinite(value.best)
        if not is_finite.all():
            low, high = np.where(is_finite, low, value.low), np.where(is_finite, high, value.high)
        return replace(value, low=low, high=high).with_deviations(deviations)

    def _compute_ulp(self, array: Array, epsilon: float) -> Array:
        """An upper bound on the spacing of floats at `array`; 0 where that is not finite."""
        ulp: Array = np.abs(array) * epsilon + 3 * self._rules.get_underflow_error(array.dtype)
        return ulp if np.isfinite(ulp).all() else np.where(np.isfinite(ulp), ulp, 0)


def estimate_tolerance(deviations: Deviations, radius: Array) -> Array:
    """The tolerance that `deviations` give, for elements whose worst-case error is `radius`.

    Among many elements, some have only small samples by chance. Those are raised toward the mean ratio of tolerance
    to `radius`.
    """
    tolerance: Array = TOLERANCE_FACTOR * reduce(np.maximum, map(np.abs, deviations))
    ratios = np.minimum(tolerance / radius, 1)
    is_defined = (radius > 0) & ~np.isnan(ratios)
    mean_ratio = float(ratios.sum(where=is_defined)) / max(int(np.count_nonzero(is_defined)), 1)
    return np.fmax(tolerance, np.minimum(mean_ratio * radius, MAX_POOLING_FACTOR * tolerance))


def _resolve_self_comparison(a: Value, b: Value, result: Value) -> Value:
    """`result`, made certain where `a` and `b` are one number, as `x` and `max(x)` are at the maximum.

    Their intervals only overlap there, but their deviations are equal.
    """
    is_same = (a.best == b.best) & (a.deviations[0] != 0)
    for a_deviation, b_deviation in zip(a.deviations, b.deviations, strict=True):
        is_same = is_same & (np.abs(a_deviation - b_deviation) <= np.abs(a_deviation) / 1024)
    return select_values(make_exact(is_same), make_exact(result.best), result)


def _compute_slope(op: Op, args: Sequence[Value], index: int) -> Array | int:
    """The slope of `op` across the interval of `args[index]`, with the other arguments at their best values."""
    if op.name in ("add", "sub", "neg"):
        return -1 if (op.name, index) in (("sub", 1), ("neg", 0)) else 1
    if op.name in ("mul", "fma"):
        return args[1 - index].best if index < 2 else 1
    arg, dtype = args[index], args[index].best.dtype
    points = [other.best.astype(np.float64) for other in args]
    # A float64 interval may be only an ULP wide, too narrow for a difference quotient.
    margin = np.abs(points[index]) * 2.0**-30 if dtype == np.float64 else 0
    low, high = arg.low.astype(np.float64) - margin, arg.high.astype(np.float64) + margin
    at_low, at_high = (op.numpy(*points[:index], end, *points[index + 1 :]) for end in (low, high))
    slope: Array = np.where(low < high, (at_high - at_low) / (high - low), 0).astype(dtype)
    return slope


@cache
def _get_noise_table(dtype: np.dtype[Any], size_bits: int, sign: int) -> Array:
    """2^`size_bits` random columns of `SAMPLE_COUNT` samples, each with a root mean square of exactly 1.

    Reading a window of this table is much quicker than drawing new numbers.
    """
    normal = np.random.default_rng(size_bits).standard_normal((SAMPLE_COUNT, 1 << size_bits), np.float32)
    table: Array = (sign * normal / np.sqrt(np.mean(normal * normal, 0))).astype(dtype)
    return table
