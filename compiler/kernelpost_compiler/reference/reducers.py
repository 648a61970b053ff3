"""The reductions other than sums. Each takes its terms a block at a time and gives a value with its interval."""

from typing import Any

import numpy as np

from kernelpost_compiler.reference.folds import Fold, Totals
from kernelpost_compiler.reference.sampling import SAMPLE_COUNT, TOLERANCE_FACTOR, Sampler
from kernelpost_compiler.reference.value import (
    Array,
    Rules,
    Value,
    get_limits,
    has_negative_zero,
    make_exact,
    make_interval,
    select_values,
    unbound_where,
)


class Extremum:
    """`max` and `any` if `is_maximum`; otherwise `min` and `all`."""

    def __init__(self, dtype: np.dtype[Any], rules: Rules, *, is_maximum: bool, sampler: Sampler | None = None) -> None:
        self._rules, self._sampler = rules, sampler if dtype.kind == "f" else None
        self._choose = np.maximum if is_maximum else np.minimum
        self.identity = make_exact(np.full(1, get_limits(dtype)[not is_maximum]))
        self.totals = Totals(best=self.identity.best)

    def add_terms(self, terms: Value, fold: Fold) -> None:
        totals = self.totals
        operands = {"best": terms.best}
        if "low" in totals or not terms.is_exact or (self._rules.bounds and has_negative_zero(terms.best)):
            operands |= {"low": terms.low, "high": terms.high}
            if self._sampler is not None:
                deviations = (np.zeros(1),) * SAMPLE_COUNT if terms.is_exact else self._sampler.get_deviations(terms)
                # At the scale of the tolerance, the samples show every term that may be the extreme one.
                best = terms.best.astype(np.float64)
                operands |= {
                    f"sample {index}": best + TOLERANCE_FACTOR * deviation for index, deviation in enumerate(deviations)
                }
            if terms.is_float:
                totals.accumulate("nan", np.logical_or, fold.combine(np.logical_or, terms.nan_mask))
        for name in operands:  # Up to this block the terms were exact, so every total was the best one.
            totals.setdefault(name, totals["best"])
        for name, array in operands.items():
            totals.accumulate(name, self._choose, fold.combine(self._choose, array))

    def get_result(self) -> Value:
        totals, best = self.totals, self.totals["best"]
        if "low" not in totals:
            return make_exact(best)
        value = make_interval(best, totals["low"], totals["high"], totals.get("nan"))
        samples = [totals[f"sample {index}"] for index in range(SAMPLE_COUNT if self._sampler else 0)]
        return value.with_deviations([((sample - best) / TOLERANCE_FACTOR).astype(best.dtype) for sample in samples])


class Product:
    """`prod`. A float product's interval is the worst case of one rounding for each factor."""

    def __init__(self, dtype: np.dtype[Any], rules: Rules) -> None:
        self._dtype, self._rules = dtype, rules
        self.identity = make_exact(np.ones(1, dtype))
        flags = dict.fromkeys(("uncertain", "non_finite", "nan", "zero"), np.zeros(1, bool))
        best = np.ones(1, np.longdouble if dtype.kind == "f" else dtype)
        self.totals = Totals(best=best, max_magnitude=np.ones(1, np.longdouble), **flags)

    def add_terms(self, terms: Value, fold: Fold) -> None:
        def accumulate(name: str, operation: np.ufunc, array: Array) -> None:
            self.totals.accumulate(name, operation, fold.combine(operation, array))

        accumulate("best", np.multiply, terms.best.astype(self.totals["best"].dtype))
        if not self._rules.bounds:
            return
        best = terms.best.astype(np.float64)
        max_magnitude = np.abs(best) + np.where(
            terms.uncertain_mask, np.maximum(terms.high - best, best - terms.low), 0
        )
        exponents = np.nan_to_num(np.log2(max_magnitude), nan=0, posinf=0, neginf=0)
        accumulate("max_magnitude", np.multiply, max_magnitude.astype(np.longdouble))
        accumulate("count", np.add, 1.0 * (max_magnitude != 1))
        accumulate("max_exponent", np.add, np.maximum(exponents, 0))
        accumulate("min_exponent", np.add, np.minimum(exponents, 0))
        accumulate("uncertain", np.logical_or, terms.uncertain_mask)
        accumulate("non_finite", np.logical_or, ~np.isfinite(max_magnitude) | terms.nan_mask)
        accumulate("nan", np.logical_or, np.isnan(best))
        accumulate("zero", np.logical_or, max_magnitude == 0)

    def get_result(self) -> Value:
        totals, dtype = self.totals, self._dtype
        exact, best = totals["best"], totals["best"].astype(dtype)
        if not self._rules.bounds:
            return make_exact(best)
        if dtype.kind != "f":
            return unbound_where(totals["uncertain"], make_exact(best))
        info, count, has_non_finite = np.finfo(dtype), totals["count"], totals["non_finite"]
        may_overflow, may_underflow = totals["max_exponent"] > info.maxexp - 1, totals["min_exponent"] < info.minexp + 1
        error = totals["max_magnitude"] * (1 + np.expm1(count * float(info.eps))) - np.abs(exact)
        underflow_error = count * np.exp2(totals["max_exponent"]) * self._rules.get_underflow_error(dtype)
        error = np.where(np.isfinite(exact), error + np.where(may_underflow, underflow_error, 0), 0)
        value = make_interval(best, (exact - error).astype(dtype), (exact + error).astype(dtype))
        # With both huge and tiny factors, the order decides between a number, zero, infinity and NaN.
        depends_on_order = (may_overflow | has_non_finite) & (totals["uncertain"] | may_underflow)
        depends_on_order = depends_on_order | (may_overflow & ~has_non_finite & (totals["zero"] | np.isfinite(best)))
        return unbound_where(depends_on_order, value)

    def get_warning_masks(self, result: Array) -> dict[str, Array]:
        """For each warning code, the elements of `result` that it applies to."""
        totals = self.totals
        if self._dtype.kind != "f":
            return {"integer-wrap": np.abs(totals["max_magnitude"] - np.abs(result.astype(np.longdouble))) >= 2.0**62}
        return {
            "overflow": np.isinf(result) & ~totals["non_finite"],
            "underflow": (result == 0) & ~totals["zero"],
            "nan": np.isnan(result) & ~totals["nan"],
        }


class ArgExtremum:
    """`argmax` or `argmin`. Its interval runs from the first position that may be chosen to the last."""

    def __init__(self, dtype: np.dtype[Any], rules: Rules, *, is_maximum: bool) -> None:
        self._rules, self._is_maximum = rules, is_maximum
        self._lowest = np.full(1, get_limits(dtype)[0])
        self._has_terms = self._is_unbounded = np.zeros(1, bool)
        self._max_best = self._max_low = self._max_high = self._lowest
        self._position = self._first_position = self._last_position = np.zeros(1, np.int64)

    def add_terms(self, terms: Value, mask: Value, positions: Array) -> None:
        """Adds the `terms` where `mask` holds. The three arguments have one shape, with the loop's axis first."""
        terms = select_values(mask, terms if self._is_maximum else _reverse_order(terms), make_exact(self._lowest))
        has_terms, maximum = np.asarray(mask.best.any(0)), terms.best.max(0)
        is_greater = (maximum > self._max_best) | (np.isnan(maximum) & ~np.isnan(self._max_best))
        is_new_maximum = has_terms & (~self._has_terms | is_greater)
        attains_maximum = mask.best & ((terms.best == maximum) | np.isnan(terms.best))
        self._position = np.where(is_new_maximum, _find_first(attains_maximum, positions), self._position)
        self._max_best = np.where(is_new_maximum, maximum, self._max_best)
        if self._rules.bounds:
            self._update_interval(terms, mask, positions, has_terms)
        self._has_terms = self._has_terms | has_terms

    def _update_interval(self, terms: Value, mask: Value, positions: Array, has_terms: Array) -> None:
        self._is_unbounded = self._is_unbounded | mask.uncertain_mask.any(0)
        if terms.maybe_nan is not None:
            self._is_unbounded = self._is_unbounded | terms.maybe_nan.any(0)
        block_low = terms.low.max(0)
        max_low = np.maximum(self._max_low, block_low)  # The chosen term is at least this.
        excludes_earlier = has_terms & (~self._has_terms | (block_low > self._max_high))
        first_candidate = _find_first(mask.best & (terms.high >= max_low), positions)
        self._first_position = np.where(excludes_earlier, first_candidate, self._first_position)
        raises_low = has_terms & (~self._has_terms | (block_low > self._max_low))
        last = np.where(raises_low, _find_first(mask.best & (terms.low == block_low), positions), self._last_position)
        candidates = (mask.best & (terms.high > max_low)) | (raises_low & (positions == last))
        self._last_position = np.where(candidates.any(0), _find_first(candidates[::-1], positions[::-1]), last)
        self._max_low, self._max_high = max_low, np.maximum(self._max_high, terms.high.max(0))

    def get_result(self) -> Value:
        if not self._rules.bounds:
            return make_exact(self._position)
        is_nan = np.isnan(self._max_best)
        first, last = (np.where(is_nan, self._position, end) for end in (self._first_position, self._last_position))
        interval = make_interval(self._position, np.minimum(first, last), np.maximum(first, last))
        return unbound_where(self._is_unbounded, interval)


def _reverse_order(value: Value) -> Value:
    """Maps values so that the least becomes the greatest."""
    negate = np.negative if value.is_float else np.invert
    if value.is_exact:
        return make_exact(negate(value.best))
    return Value(negate(value.best), negate(value.high), negate(value.low), value.maybe_nan)


def _find_first(mask: Array, positions: Array) -> Array:
    """The entry of `positions` at the first true element of `mask` along the first axis."""
    first: Array = np.take_along_axis(positions, mask.argmax(0, keepdims=True), 0)[0]
    return first
