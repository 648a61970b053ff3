"""Casts, bit casts and roundings of values and their intervals."""

import ml_dtypes
import numpy as np

from kernelpost_compiler.reference.intervals import get_candidate_points, round_other_way
from kernelpost_compiler.reference.value import Array, Value, make_exact, make_hull, make_interval, unbound_where
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.convert import round_to_dtype


def widen_array(array: Array, dtype: DType) -> Array:
    """An array of `dtype`, in the type in which values of `dtype` are computed."""
    return array.astype(dtype.widened.numpy, copy=False)


def convert_value(value: Value, dtype: DType, *, outward: bool = False) -> Value:
    """Casts `value` to `dtype`. With `outward`, a float's interval also contains the unrounded value."""
    if value.best.dtype == dtype.numpy:
        return value
    best = _convert_array(value.best, dtype)
    outward = outward and dtype.is_float
    if value.is_exact and not outward:
        return make_exact(best)
    points = get_candidate_points(value, _get_critical_points(value, dtype))
    results = [_convert_array(point, dtype) for point in points]
    if outward:
        results += [round_other_way(point, result, dtype) for point, result in zip(points, results, strict=True)]
    converted = make_hull(best, results)
    if dtype.is_integer and not value.is_float:
        minimum, maximum = dtype.limits
        may_wrap = (value.low.astype(np.float64) < minimum) | (value.high.astype(np.float64) > maximum)
        return unbound_where(may_wrap & value.uncertain_mask, converted)
    return converted


def _get_critical_points(value: Value, dtype: DType) -> tuple[float, ...]:
    """The points at which the cast to `dtype` is not monotonic."""
    if dtype is DType.FLOAT8_E4M3FN:  # Past its largest value it gives NaN.
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        return (-largest, largest) if value.best.itemsize > 1 else ()
    return (0,) if dtype is DType.BOOL else ()


def _convert_array(array: Array, dtype: DType) -> Array:
    """A float becomes an integer by truncation and saturation, and NaN gives 0."""
    if dtype.is_float:
        return widen_array(round_to_dtype(array, dtype), dtype)
    if dtype is DType.BOOL or array.dtype.kind != "f":
        return array.astype(dtype.numpy)
    minimum, maximum = dtype.limits
    is_below, is_above = array <= float(minimum), array >= float(maximum + 1)
    result = np.where(is_below | is_above | np.isnan(array), 0, array).astype(dtype.numpy)
    result[is_below], result[is_above] = minimum, maximum
    return result


def widen_by_one_ulp(value: Value, dtype: DType) -> Value:
    """Also permits the neighbours of `value` in the narrow `dtype`, except across zero or infinity."""

    def step_outward(end: Array, direction: float) -> Array:
        toward = np.array(direction * float(ml_dtypes.finfo(dtype.numpy).max), dtype.numpy)
        neighbour = widen_array(np.nextafter(end.astype(dtype.numpy), toward), dtype)
        return np.where(np.isfinite(end) & (np.signbit(neighbour) == np.signbit(end)), neighbour, end)

    return make_interval(value.best, step_outward(value.low, -1), step_outward(value.high, 1), value.maybe_nan)


def permit_flush_to_zero(value: Value) -> Value:
    """Also permits zero where `value` may be a float32 subnormal."""
    if value.best.dtype != np.float32:
        return value
    smallest_normal = np.finfo(np.float32).smallest_normal
    low = np.where((value.low > 0) & (value.low < smallest_normal), 0, value.low)
    high = np.where((value.high < 0) & (value.high > -smallest_normal), 0, value.high)
    is_flushed = (low != value.low) | (high != value.high)
    deviations = [np.where(is_flushed, np.nan, deviation) for deviation in value.deviations]
    return make_interval(value.best, low, high, value.maybe_nan).with_deviations(deviations)


def bitcast_value(value: Value, source: DType, dtype: DType, *, bounds: bool) -> Value:
    """Reinterprets `value`, which is already rounded to `source`, as `dtype`."""
    result = make_exact(widen_array(value.best.astype(source.numpy).view(dtype.numpy), dtype))
    if not bounds:
        return result
    has_unknown_bits = value.uncertain_mask
    if source.is_float:  # A NaN's payload is unspecified, and so is the sign of an inexact zero.
        has_unknown_bits = has_unknown_bits | np.isnan(value.best) | ((value.best == 0) & (not value.is_exact))
    return unbound_where(has_unknown_bits, result)
