"""Sums of blocks of terms, with the interval of results that a correct kernel may give.

Everything that the interval needs is itself a total over the terms, so reductions, running sums and scatters differ
only in their `Fold`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelpost_compiler.reference.folds import Fold, Totals
from kernelpost_compiler.reference.sampling import SAMPLE_COUNT, TOLERANCE_FACTOR, Sampler, estimate_tolerance
from kernelpost_compiler.reference.sum_error import SumError, SumKind
from kernelpost_compiler.reference.value import (
    TRUE,
    Array,
    Deviations,
    Rules,
    Value,
    logical_and,
    make_exact,
    make_interval,
    select_values,
    unbound_where,
)


class Sum:
    """What integer and float sums share. A term is one factor, or the product of two."""

    def __init__(self, dtype: np.dtype[Any], rules: Rules) -> None:
        self.dtype, self.rules, self.totals = dtype, rules, Totals()

    def add_products(self, factors: Sequence[Value], guards: Sequence[Value], fold: Fold) -> None:
        """Adds the products of `factors` where all `guards` hold."""
        masks = [TRUE] * len(factors)
        for guard in guards:  # Each guard masks the factor that it enlarges least.
            growth = [math.prod(np.broadcast_shapes(f.best.shape, guard.best.shape)) / f.best.size for f in factors]
            side = growth.index(min(growth))
            masks[side] = logical_and(masks[side], guard)
        zero = make_exact(np.zeros(1, self.dtype))
        masked = [f if mask is TRUE else select_values(mask, f, zero) for f, mask in zip(factors, masks, strict=True)]
        self._add_masked(masked, masks, fold)

    def get_result(self) -> Value:
        raise NotImplementedError

    def get_warning_masks(self, result: Array) -> dict[str, Array]:
        """For each warning code, the elements of `result` that it applies to."""
        raise NotImplementedError

    def _add_masked(self, factors: list[Value], masks: list[Value], fold: Fold) -> None:
        """`factors` are already zero where their `masks` are false."""
        raise NotImplementedError

    def _add_total(self, name: str, fold: Fold, *factors: Array) -> Array:
        """Adds the sum of the products of `factors` to the total `name`, and returns that block's share."""
        block_total = fold.sum_products(*factors)
        self.totals.accumulate(name, np.add, block_total if name == "best" else block_total.astype(np.float64))
        return block_total

    def _add_term_intervals(self, factors: list[Value], magnitudes: list[Array], fold: Fold) -> None:
        """Adds how far the intervals of finite `factors` let the exact sum lie `below` and `above` the best one.

        `magnitudes` are the factors' absolute values, in the float type that this computes in.
        """
        dtype, magnitudes = magnitudes[0].dtype, magnitudes.copy()
        if len(factors) == 1:
            best = factors[0].best.astype(dtype)
            self._add_total("below", fold, best - factors[0].low)
            self._add_total("above", fold, factors[0].high - best)
            return
        for side, factor in enumerate(factors):
            if not factor.is_exact:
                best = factor.best.astype(dtype, copy=False)
                radius = np.maximum(factor.high - best, best - factor.low)
                block_total = self._add_total("below", fold, radius, magnitudes[1 - side])
                self.totals.accumulate("above", np.add, block_total.astype(np.float64))
                if not factors[1 - side].is_exact:
                    magnitudes[side] = magnitudes[side] + radius


class IntegerSum(Sum):
    """A sum that wraps, and is exact unless its terms are uncertain."""

    def _add_masked(self, factors: list[Value], masks: list[Value], fold: Fold) -> None:
        self._add_total("best", fold, *[factor.best for factor in factors])
        if self.rules.bounds:
            self._add_total("unwrapped", fold, *[factor.best.astype(np.float64) for factor in factors])
            if any(factor.is_uncertain for factor in factors):
                magnitudes = [np.abs(factor.best.astype(np.float64)) for factor in factors]
                self._add_total("magnitude", fold, *magnitudes)
                self._add_term_intervals(factors, magnitudes, fold)

    def get_result(self) -> Value:
        totals, best = self.totals, self.totals["best"].astype(self.dtype)
        if "below" not in totals:
            return make_exact(best)
        below, above = totals["below"], totals["above"]
        low = best - (np.minimum(below, best) if self.dtype.kind == "u" else below).astype(self.dtype)
        is_inexact_in_float64 = np.maximum(totals["magnitude"], np.abs(totals["unwrapped"])) + below + above >= 2.0**50
        return unbound_where(is_inexact_in_float64, make_interval(best, low, best + above.astype(self.dtype)))

    def get_warning_masks(self, result: Array) -> dict[str, Array]:
        return {"integer-wrap": np.abs(self.totals["unwrapped"] - result) >= 2.0**63}


class FloatSum(Sum):
    """A float sum. Its interval is the narrower of the worst case and the realistic error (`sum_error`)."""

    def __init__(self, dtype: np.dtype[Any], rules: Rules, kind: SumKind, sampler: Sampler | None = None) -> None:
        super().__init__(dtype, rules)
        self._sampler, self._error = sampler, SumError(dtype, rules, kind, self.totals)
        self._has_whole_terms, self._epsilon = not kind.may_regroup, kind.get_epsilon(dtype)

    def _add_masked(self, factors: list[Value], masks: list[Value], fold: Fold) -> None:
        best = [factor.best for factor in factors]
        magnitudes = [np.abs(array) for array in best]
        if not all(np.isfinite(array.max()) for array in magnitudes):
            self._count_non_finite_terms(best, [mask.best for mask in masks], fold)
            best = [np.where(np.isfinite(array), array, 0) for array in best]
            magnitudes = [np.abs(array) for array in best]
        is_matrix_product = fold.is_matrix_product(best)
        precise = np.longdouble if self.dtype == np.float64 and not is_matrix_product else np.float64
        self._add_total("best", fold, *[array.astype(precise, copy=False) for array in best])
        if not self.rules.bounds:
            return
        # The bounds need few digits, and a float32 matrix product takes half the time.
        dtype = self.dtype if is_matrix_product else np.float64
        counts = self._add_total("count", fold, *[mask.high.astype(dtype) for mask in masks])
        magnitudes = [array.astype(dtype, copy=False) for array in magnitudes]
        magnitude = self._add_total("magnitude", fold, *magnitudes)
        self._error.measure_block(best, magnitude, counts, fold)
        if any(factor.is_uncertain for factor in factors):
            self._has_whole_terms = False
            factors = self._drop_unbounded_terms(factors, best, masks, fold)
            self._add_term_intervals(factors, magnitudes, fold)
            self._add_term_deviations(factors, fold)
        else:
            self._has_whole_terms = self._has_whole_terms and all((np.rint(array) == array).all() for array in best)

    def _count_non_finite_terms(self, factors: list[Array], masks: list[Array], fold: Fold) -> None:
        """Counts them apart from the sum, where a masked term would make a NaN with an infinite factor."""
        for side, array in enumerate(factors):
            other_masks = [mask.astype(np.float64) for mask in _get_others(masks, side)]
            self._add_total("non_finite", fold, 1.0 - np.isfinite(array), *other_masks)
            self._add_total("nan", fold, np.isnan(array).astype(np.float64), *other_masks)
            other_signs = [np.sign(np.nan_to_num(other)) for other in _get_others(factors, side)]
            self._add_total("infinite_sign", fold, np.where(np.isinf(array), np.sign(array), 0), *other_signs)

    def _drop_unbounded_terms(
        self, factors: list[Value], best: list[Array], masks: list[Value], fold: Fold
    ) -> list[Value]:
        """Counts the terms that may be NaN or infinite but need not be, and returns factors that are 0 there."""
        bounded = []
        for side, factor in enumerate(factors):
            if factor.maybe_nan is None and (
                best[side] is factor.best if factor.is_exact else np.isfinite(factor.high - factor.low).all()
            ):
                bounded.append(factor)
                continue
            is_finite = np.isfinite(factor.low) & np.isfinite(factor.high)
            is_unbounded = factor.uncertain_mask & (~is_finite | factor.nan_mask)
            other_masks = [mask.high.astype(np.float64) for mask in _get_others(masks, side)]
            self._add_total("unbounded", fold, is_unbounded.astype(np.float64), *other_masks)
            for other in _get_others(factors, side):
                has_either_sign = other.uncertain_mask & (other.low <= 0) & (other.high >= 0)
                self._add_total("unbounded", fold, np.isinf(factor.low).astype(np.float64), 1.0 * has_either_sign)
            bounded.append(select_values(make_exact(is_finite), factor, make_exact(np.zeros(1, self.dtype))))
        return bounded

    def _add_term_deviations(self, factors: list[Value], fold: Fold) -> None:
        if self._sampler is None:
            return
        deviations = [() if factor.is_exact else self._sampler.get_deviations(factor) for factor in factors]
        for side, side_deviations in enumerate(deviations):
            if not side_deviations:
                continue
            if side == 1 and deviations[0]:  # This side takes the second-order term, which is all that 0 * 0 has.
                others = [factors[0].best + TOLERANCE_FACTOR * deviation for deviation in deviations[0]]
                block_totals = [*map(fold.sum_products, side_deviations, others, strict=True)]
            else:
                block_totals = fold.sum_each_product(side_deviations, [f.best for f in _get_others(factors, side)])
            for sample, block_total in enumerate(block_totals):
                self.totals.accumulate(f"deviation {sample}", np.add, block_total)

    def get_warning_masks(self, result: Array) -> dict[str, Array]:
        non_finite_count = self.totals["non_finite"]
        return {
            "overflow": ~np.isfinite(result) & (non_finite_count == 0),
            "nan": np.isnan(result) & (non_finite_count > 0) & (self.totals["nan"] == 0),
        }

    def get_result(self) -> Value:
        totals = self.totals
        total, non_finite_count, infinite_sign = totals["best"], totals["non_finite"], totals["infinite_sign"]
        has_only_finite_terms = non_finite_count == 0
        special = np.where(np.abs(infinite_sign) == non_finite_count, infinite_sign * np.inf, np.nan)
        best = np.where(has_only_finite_terms, total, special).astype(self.dtype)
        if not self.rules.bounds:
            return make_exact(best)

        total = total.astype(np.float64, copy=False)
        below, above = 1.001 * totals["below"], 1.001 * totals["above"]
        magnitude = np.maximum(totals["magnitude"], np.abs(total)) + np.maximum(below, above)
        positive_sum, negative_sum = magnitude / 2 + total / 2 + above / 2, magnitude / 2 - total / 2 + below / 2
        max_partial_sum = np.maximum(positive_sum, negative_sum)
        is_rounded = magnitude > (1 / self._epsilon if self._has_whole_terms else 0)
        worst_error = np.where(is_rounded, self._error.compute_worst_case(max_partial_sum, magnitude), 0)
        error, sigma = self._error.compute_realistic(max_partial_sum, magnitude)
        error = np.fmin(error, worst_error)
        deviations: Deviations = ()
        if "deviation 0" in totals:
            deviations = tuple(totals[f"deviation {sample}"] for sample in range(SAMPLE_COUNT))
            tolerance = estimate_tolerance(deviations, np.maximum(below, above))
            below, above = np.fmin(below, tolerance), np.fmin(above, tolerance)
        low, high = (total - below - error).astype(self.dtype), (total + above + error).astype(self.dtype)
        if self._sampler is not None:
            deviations = self._sampler.add_noise(deviations, np.fmin(sigma, worst_error / 2), best)

        # In some order the terms of one sign overflow, although the others would have cancelled them.
        largest, maybe_nan = float(np.finfo(self.dtype).max), None
        if "non_finite" in totals or not (max_partial_sum + worst_error).max() <= largest:
            may_rise, may_fall = (~(part + worst_error <= largest) for part in (positive_sum, negative_sum))
            maybe_nan = (may_rise | (special > 0)) & (may_fall | (special < 0))
            low = np.where(has_only_finite_terms, np.where(may_fall, -np.inf, low), best)
            high = np.where(has_only_finite_terms, np.where(may_rise, np.inf, high), best)
            deviations = tuple(np.where(has_only_finite_terms & ~may_rise & ~may_fall, d, np.nan) for d in deviations)
        value = make_interval(best, low, high, maybe_nan).with_deviations(deviations)
        return unbound_where(totals["unbounded"] > 0, value)


def _get_others[Item](items: Sequence[Item], index: int) -> list[Item]:
    return [*items[:index], *items[index + 1 :]]
