"""Compares an output with its permitted values, one box at a time, and reports the result."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kernelpost_compiler.ir.tensor import Cast, Expr, Reduce, Stage, Tensor
from kernelpost_compiler.reference.conversions import convert_value, widen_array
from kernelpost_compiler.reference.scope import Box, get_box_shape
from kernelpost_compiler.reference.value import Array, Value, find_permitted, get_limits, make_exact, make_interval
from kernelpost_schemas.diagnostics import Diagnostic, make_diagnostic
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.verification import Against, Number, OutputVerification, Tolerance, UlpBin, WorstElement

GROSS_ERROR_FACTOR = 64
"""An error of this many tolerances cannot come from a tolerance that sampling underestimated."""

_NON_FINITE_DISTANCE = np.uint64(2**64 - 1)
"""The distance in ULPs between a number and a NaN or an infinity."""
_BINS = {"0": 0, "1": 1, "2": 2, "3-4": 4, "5-16": 16, "17-256": 256, ">256": 2**64 - 2, "non-finite": 2**64 - 1}
"""Each histogram bin's label and its greatest distance in ULPs."""


class _WorstCandidate(NamedTuple):
    is_mismatch: bool
    ulps: int
    element: WorstElement


class Comparison:
    """The comparison of one output. A `tolerance` replaces the derived intervals.

    Given the `previous` comparison of the same output, an element fails only if it failed there too.
    """

    def __init__(
        self,
        tensor: Tensor,
        actual: Array,
        against: Against,
        tolerance: Tolerance | None,
        previous: Comparison | None = None,
    ) -> None:
        self.tensor, self.against, self.tolerance = tensor, against, tolerance
        self.mismatch_count = self.gross_mismatch_count = self.unchecked_count = 0
        self._is_position = _is_position(tensor.body) if isinstance(tensor, Stage) else False
        self._actual = np.atleast_1d(actual)
        self._is_mismatch = np.zeros(self._actual.shape, bool)
        self._may_mismatch: Array | None = previous._is_mismatch if previous else None
        self._max_tolerance: float = previous._max_tolerance if previous else 0.0
        self._max_ulp, self._max_abs_error = 0, 0.0
        self._histogram = np.zeros(len(_BINS), np.int64)
        self._worst: _WorstCandidate | None = None

    @property
    def is_unverifiable(self) -> bool:
        return 2 * self.unchecked_count > self._actual.size

    def get_actual(self, box: Box) -> Array:
        return widen_array(self._actual[box], self.tensor.dtype)

    def add_box(self, box: Box, permitted: Value) -> None:
        """Compares the elements in `box` with `permitted.best`, within its interval or the tolerance."""
        actual, expected = self.get_actual(box), permitted.best
        differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        if self.tolerance is not None:
            self._record_tolerance(self._get_tolerated_interval(expected[np.isfinite(expected)]))
        elif not permitted.is_exact:
            is_unchecked = find_unbounded(permitted, self.tensor.dtype)
            if self._is_position:  # The interval also holds the positions between two candidates, which are wrong.
                is_unchecked = is_unchecked | (permitted.high - 1 > permitted.low)
            self.unchecked_count += int(np.count_nonzero(is_unchecked))
            self._record_tolerance(permitted, ~is_unchecked)
        elif self.against == "reference" and permitted.is_float:
            differs |= (np.signbit(actual) != np.signbit(expected)) & (actual == 0)
        offsets = np.flatnonzero(differs)
        self._histogram[0] += actual.size - offsets.size
        if offsets.size:
            self._add_differences(box, offsets, actual.take(offsets), permitted.map(lambda array: array.take(offsets)))

    def _record_tolerance(self, permitted: Value, is_checked: Array | bool = True) -> None:
        """Updates the largest difference that any checked, finite element was allowed."""
        ends = (permitted.best, permitted.low, permitted.high)
        radius = Value(*ends if permitted.is_float else [end.astype(np.float64) for end in ends]).radius
        self._max_tolerance = float(radius.max(where=is_checked & np.isfinite(radius), initial=self._max_tolerance))

    def _add_differences(self, box: Box, offsets: Array, actual: Array, permitted: Value) -> None:
        """Records the elements at the flat `offsets` in `box`, which differ from the expected values."""
        dtype, expected, tolerance = self.tensor.dtype, permitted.best, self.tolerance
        is_finite = np.isfinite(actual) & np.isfinite(expected)
        distances = _compute_distance(_to_ordinal(actual, dtype), _to_ordinal(expected, dtype))
        ulps = np.where(is_finite, distances, _NON_FINITE_DISTANCE)
        errors = np.abs(actual.astype(np.float64) - expected) if dtype.is_float else ulps.astype(np.float64)
        self._max_ulp = max(self._max_ulp, int(ulps.max(where=is_finite, initial=0)))
        self._max_abs_error = max(self._max_abs_error, float(np.nan_to_num(errors.max(where=is_finite, initial=0))))
        bins = np.searchsorted(np.array([*_BINS.values()], np.uint64), ulps)
        self._histogram += np.bincount(bins, minlength=len(_BINS))
        if tolerance is None:
            is_wrong = ~find_permitted(permitted, actual) | permitted.is_exact
        elif tolerance.ulp is not None:
            is_wrong = ~is_finite | (ulps > tolerance.ulp)
        else:
            is_wrong = ~is_finite | (errors > _get_absolute_tolerance(tolerance, expected))
        if is_wrong.any():
            self._record_mismatches(box, offsets, is_wrong)
            radius = permitted.radius.astype(np.float64) if permitted.is_float else 0
            is_gross = is_wrong & (ulps > 1) & ~(errors <= GROSS_ERROR_FACTOR * radius)
            self.gross_mismatch_count += int(np.count_nonzero(is_gross))
        index = int(np.flatnonzero(is_wrong)[ulps[is_wrong].argmax()] if is_wrong.any() else ulps.argmax())
        if self._worst is None or (is_wrong[index], int(ulps[index])) > self._worst[:2]:
            interval = permitted.map(lambda array: array[index : index + 1])
            if tolerance is not None and np.isfinite(expected[index]):
                interval = self._get_tolerated_interval(interval.best)
            elif tolerance is not None:
                interval = make_exact(interval.best)
            position = np.unravel_index(offsets[index], get_box_shape(box))
            element = WorstElement(
                position=tuple(int(part.start + offset) for part, offset in zip(box, position, strict=True)),
                got=_to_json_number(actual[index]),
                expected=_to_json_number(expected[index]),
                allowed=(_to_json_number(interval.low[0]), _to_json_number(interval.high[0])),
            )
            self._worst = _WorstCandidate(bool(is_wrong[index]), int(ulps[index]), element)

    def _record_mismatches(self, box: Box, offsets: Array, is_wrong: Array) -> None:
        """Clears `is_wrong` where the previous comparison passed, and records the rest."""
        if self._may_mismatch is not None:
            is_wrong &= self._may_mismatch[box].take(offsets)
        self._is_mismatch[box].flat[offsets] = is_wrong
        self.mismatch_count += int(np.count_nonzero(is_wrong))

    def _get_tolerated_interval(self, expected: Array) -> Value:
        """The interval that the user's tolerance stands for, around finite `expected` values."""
        tolerance, dtype = self.tolerance, self.tensor.dtype
        assert tolerance is not None
        if tolerance.ulp is not None and dtype.is_float:
            max_ordinal = _to_ordinal(np.array([ml_dtypes.finfo(dtype.numpy).max], np.float64), dtype)
            ordinal, ulps = _to_ordinal(expected, dtype), min(int(tolerance.ulp), 2**62)
            steps = [side * np.minimum(ulps, (max_ordinal - side * ordinal).view(np.uint64)) for side in (-1.0, 1.0)]
            return make_interval(expected, *[_from_ordinal(ordinal + step.astype(np.int64), dtype) for step in steps])
        amount = _get_absolute_tolerance(tolerance, expected) if tolerance.ulp is None else tolerance.ulp
        if dtype.is_float:
            return make_interval(expected, expected - amount, expected + amount)
        ends = [make_exact(expected + side * np.floor(np.float64(1) * amount)) for side in (-1, 1)]
        return make_interval(expected, *[convert_value(end, dtype).best for end in ends])

    def make_report(self) -> OutputVerification:
        return OutputVerification(
            against=self.against,
            elements=self._actual.size,
            mismatches=self.mismatch_count,
            max_ulp=self._max_ulp,
            max_abs_error=self._max_abs_error,
            max_tolerance=self._max_tolerance,
            unbounded=self.unchecked_count,
            worst=self._worst and self._worst.element,
            histogram=[UlpBin(label=label, count=int(n)) for label, n in zip(_BINS, self._histogram, strict=True)],
        )

    def make_mismatch_error(self) -> Diagnostic:
        assert self._worst is not None
        name, worst = self.tensor.name, self._worst.element
        source = "the reference" if self.against == "reference" else "`expect`"
        element = f"{name}[{', '.join(map(str, worst.position))}]" if worst.position else name
        actual, expected, low, high = map(self._format_number, (worst.got, worst.expected, *worst.allowed))
        message = (
            f"`{name}` differs from {source} in {self.mismatch_count:,} of {self._actual.size:,} elements: "
            f"`{element}` is {actual}, not {expected}"
        )
        hint = f"values from {low} to {high} pass there" if low != high else "that element must be exact"
        if low == high and self.against == "expect" and self.tensor.dtype.is_float and self.tolerance is None:
            hint = "no permitted rounding of the spec gives both values"
        if self.tolerance is None:
            hint += f"; {self._format_tolerance_field()} sets another bound"
        return make_diagnostic("error", "mismatch", message, self.tensor.span, hint)

    def make_unchecked_diagnostic(self) -> Diagnostic:
        """An `unverifiable` error if over half of the elements are unchecked, and otherwise a note."""
        message = (
            f"{self.unchecked_count:,} of the {self._actual.size:,} elements of `{self.tensor.name}` were not checked: "
            "within the accuracy rules, they could have any value"
        )
        hint = f"{self._format_tolerance_field()} checks them against a bound of your own"
        if self.is_unverifiable:
            return make_diagnostic("error", "unverifiable", message, self.tensor.span, hint)
        return make_diagnostic("note", "unbounded", message, self.tensor.span, hint)

    def _format_tolerance_field(self) -> str:
        return f'`"tolerance": {{"{self.tensor.name}": {{"rtol": ..., "atol": ...}}}}`'

    def _format_number(self, number: Number) -> str:
        if isinstance(number, float) and self.tensor.dtype is not DType.FLOAT64:
            return str(np.float32(number))
        return str(number)


def _is_position(expr: Expr) -> bool:
    """Whether `expr` is the result of `argmax` or `argmin`."""
    return _is_position(expr.value) if isinstance(expr, Cast) else isinstance(expr, Reduce) and "arg" in expr.kind


def find_unbounded(value: Value, dtype: DType) -> Array:
    """A mask of the elements whose interval spans much of the range of `dtype`, so that it checks nothing."""
    if not dtype.is_float:
        minimum, maximum = get_limits(value.best.dtype)
        spans_type: Array = (value.low == minimum) & (value.high == maximum)
        return spans_type
    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    low, high = value.low.clip(-largest, largest), value.high.clip(-largest, largest)
    # An interval from near the largest value up to infinity is still a check.
    is_wide: Array = high / 2 - low / 2 > largest / 4
    return is_wide


def _get_absolute_tolerance(tolerance: Tolerance, expected: Array) -> Array:
    amount: Array = (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(expected.astype(np.float64))
    return amount


def _to_ordinal(values: Array, dtype: DType) -> Array:
    """Each value's signed position among the values of `dtype`, counted from zero."""
    if not dtype.is_float:
        return values.astype(np.uint64 if dtype is DType.UINT64 else np.int64)
    steps = np.abs(values).astype(dtype.numpy).view(dtype.unsigned.numpy).astype(np.int64)
    return np.where(values < 0, -steps, steps)


def _from_ordinal(ordinals: Array, dtype: DType) -> Array:
    magnitudes = widen_array(np.abs(ordinals).astype(dtype.unsigned.numpy).view(dtype.numpy), dtype)
    return np.where(ordinals < 0, -magnitudes, magnitudes)


def _compute_distance(a: Array, b: Array) -> Array:
    distance: Array = (np.maximum(a, b) - np.minimum(a, b)).astype(np.uint64)
    return np.minimum(distance, _NON_FINITE_DISTANCE - np.uint64(1))


def _to_json_number(scalar: Any) -> Number:
    number: float = scalar.item()
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
