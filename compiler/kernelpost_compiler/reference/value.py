"""A block of reference values, each with the interval of results that a correct kernel may have instead.

Invariant: `low <= best <= high`, except where all three are NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Deviations = tuple[Array, ...]


@dataclass(frozen=True, slots=True)
class Rules:
    """The numerical rules of one evaluation."""

    strict: bool = False
    """Round every narrow operation to its type, as `precision: "strict"` does."""
    fast: bool = False
    """Allow for the roundings of `precision: "fast"`."""
    bounds: bool = False
    """Carry intervals. If false, every value is treated as exact."""
    expectation: bool = False
    """Also cover a user's own evaluation: one without the intermediate roundings, or with NumPy's formulas."""
    subnormals: bool = True
    """False for a device that may flush float32 subnormals to zero."""
    exact_division: bool = True
    """False for a device whose float32 division and square root are not correctly rounded."""

    def get_underflow_error(self, dtype: np.dtype[Any]) -> float:
        """The largest absolute error of a result near zero."""
        info = np.finfo(dtype)
        return float(info.smallest_subnormal if self.subnormals or dtype == np.float64 else info.smallest_normal)


@dataclass(frozen=True, slots=True)
class Value:
    """Arrays of one shape, never of rank 0. A narrow float is held in float32.

    In an exact value, `best`, `low` and `high` are the same array. In any other, a zero may have either sign.
    """

    best: Array
    """The result when every function and sum is computed in float64 and rounded once."""
    low: Array
    high: Array
    maybe_nan: Array | None = None
    """Where NaN is permitted as well as the interval. Where the value must be NaN, both ends are NaN."""
    deviations: Deviations = ()
    """Each sampled evaluation's difference from `best` (see `sampling`). Empty, or not finite, where unknown."""

    @property
    def is_exact(self) -> bool:
        return self.low is self.best

    @property
    def is_float(self) -> bool:
        return self.best.dtype.kind == "f"

    @property
    def nan_mask(self) -> Array:
        """Where the value may or must be NaN."""
        must_be_nan: Array = np.isnan(self.low)
        return must_be_nan if self.maybe_nan is None else must_be_nan | self.maybe_nan

    @property
    def uncertain_mask(self) -> Array:
        """Where more than one result is permitted."""
        ends_differ: Array = self.low < self.high
        return ends_differ if self.maybe_nan is None else ends_differ | self.maybe_nan

    @property
    def is_uncertain(self) -> bool:
        return not self.is_exact and bool(self.uncertain_mask.any())

    @property
    def radius(self) -> Array:
        """A float's distance from `best` to the farther end; 0 where the only permitted result is not finite."""
        radius: Array = np.fmax(np.fmax(self.high - self.best, self.best - self.low), 0)
        return radius

    def map(self, rearrange: Callable[[Array], Array]) -> Value:
        """Applies a function that only moves elements, such as a gather or a broadcast, to every array."""
        if self.is_exact:
            return make_exact(rearrange(self.best))
        maybe_nan = None if self.maybe_nan is None else rearrange(self.maybe_nan)
        deviations = tuple(map(rearrange, self.deviations))
        return Value(rearrange(self.best), rearrange(self.low), rearrange(self.high), maybe_nan, deviations)

    def with_deviations(self, deviations: Sequence[Array]) -> Value:
        """This value with `deviations`, which are broadcast to its shape."""
        shape = self.best.shape
        return replace(self, deviations=tuple(d if d.shape == shape else np.broadcast_to(d, shape) for d in deviations))


def make_exact(array: Array) -> Value:
    return Value(array, array, array)


TRUE = make_exact(np.ones(1, bool))


def make_interval(best: Array, low: Array, high: Array, maybe_nan: Array | None = None) -> Value:
    """An inexact value, from arrays that broadcast against each other."""
    if maybe_nan is not None and maybe_nan.any():
        maybe_nan = maybe_nan & ~np.isnan(low)
    if maybe_nan is None or not maybe_nan.any():
        best, low, high = np.broadcast_arrays(best, low, high)
        return Value(best, low.view(), high)
    best, low, high, maybe_nan = np.broadcast_arrays(best, low, high, maybe_nan)
    return Value(best, low.view(), high, maybe_nan)


def make_hull(best: Array, others: Sequence[Array]) -> Value:
    """The smallest interval that contains `best` and `others`."""
    low, high = reduce(np.minimum, others, best), reduce(np.maximum, others, best)
    if best.dtype.kind != "f" or not (any_nan := np.isnan(low)).any():
        return make_interval(best, low, high)
    return make_interval(best, reduce(np.fmin, others, best), reduce(np.fmax, others, best), any_nan)


def get_limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest value of `dtype`, which for floats are infinite."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    return (dtype.type(-np.inf), dtype.type(np.inf)) if dtype.kind == "f" else (np.False_, np.True_)


def unbound_where(mask: Array, value: Value) -> Value:
    """`value`, with every result permitted where `mask` is true."""
    if not mask.any():
        return value
    minimum, maximum = get_limits(value.best.dtype)
    maybe_nan = mask | value.nan_mask if value.is_float else None
    result = make_interval(
        value.best, np.where(mask, minimum, value.low), np.where(mask, maximum, value.high), maybe_nan
    )
    return result.with_deviations([np.where(mask, np.nan, deviation) for deviation in value.deviations])


def select_values(condition: Value, then: Value, otherwise: Value) -> Value:
    """`where(condition, then, otherwise)`. Where the condition is uncertain, the interval covers both sides."""
    best = np.where(condition.best, then.best, otherwise.best)
    is_uncertain = condition.is_uncertain
    if then.is_exact and otherwise.is_exact and not is_uncertain:
        return make_exact(best)

    def select_end(a: Array, b: Array, outermost: np.ufunc) -> Array:
        return np.where(condition.low, a, np.where(condition.high, outermost(a, b), b) if is_uncertain else b)

    low, high = select_end(then.low, otherwise.low, np.fmin), select_end(then.high, otherwise.high, np.fmax)
    if not then.is_float:
        return make_interval(best, low, high)
    maybe_nan = (condition.high & then.nan_mask) | (~condition.low & otherwise.nan_mask)
    sample_count = max(len(then.deviations), len(otherwise.deviations))
    sides = [
        side.deviations or (best.dtype.type(0 if side.is_exact else np.nan),) * sample_count
        for side in (then, otherwise)
    ]
    deviations = [np.where(condition.best, a, b) for a, b in zip(*sides, strict=True)]
    if is_uncertain:
        deviations = [np.where(condition.uncertain_mask, np.nan, deviation) for deviation in deviations]
    return make_interval(best, low, high, maybe_nan).with_deviations(deviations)


def logical_and(a: Value, b: Value) -> Value:
    if a.is_exact and b.is_exact:
        return make_exact(a.best & b.best)
    return make_interval(a.best & b.best, a.low & b.low, a.high & b.high)


def logical_not(condition: Value) -> Value:
    if condition.is_exact:
        return make_exact(~condition.best)
    return Value(~condition.best, ~condition.high, ~condition.low)


def find_permitted(value: Value, array: Array) -> Array:
    """A mask of the elements of `array` that are permitted results for `value`."""
    is_inside: Array = (value.low <= array) & (array <= value.high)
    return is_inside | (np.isnan(array) & value.nan_mask) if value.is_float else is_inside


def has_negative_zero(array: Array) -> bool:
    return array.dtype.kind == "f" and bool((np.signbit(array) & (array == 0)).any())
