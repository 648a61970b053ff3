"""How much rounding error the additions of a float sum cause: at worst, and on the terms that it really has.

Each addition errs by up to half an ULP of its partial sum. The worst case takes the largest partial sums that any
order can give, and lets all errors line up. The realistic bound measures three things in the terms instead:

- The partial sums. For noise they are about the terms' L2 norm. Sorted, smooth or periodic terms give larger ones in
  some contiguous or strided order, and show as a peak in the terms' Fourier transform.
- The shares of repeated and of negligible terms. Errors otherwise add up as a random walk, but such terms round the
  same way each time.
- The terms' mean residual at the partial sums' ULP, which is not zero if they share their low bits, as `x - mean(x)`
  does for a float16 `x`.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from kernelpost_compiler.reference.folds import Fold, Totals
from kernelpost_compiler.reference.value import Array, Rules

MAX_CHAIN_LENGTH = 4096
"""Sums are blocked: a term passes through at most this many additions, or the square root of the term count."""
MAX_EXPECTATION_CHAIN_LENGTH = 1 << 20
"""NumPy adds one term at a time in `cumsum` and along an outer axis, so a user's expectation may have such chains."""
SAMPLE_LENGTH = 64
"""The terms of a block that are searched for repeats. A shorter block is not measured, and counts as repeated."""
RANDOM_WALK_SIGMA = 0.3
"""The standard deviation of a chain's error, in units of sqrt(length) half-ULPs of its largest partial sum."""
RANDOM_WALK_SIGMA_COUNT = 12
BIAS_SIGMA_COUNT = 4
"""How many standard deviations of sampled noise stand for the bound of a random walk, and of a bias."""
FP8_ACCUMULATOR_EPSILON = 2.0**-13
TRUNCATION_TERMS = 8
"""Tensor cores round their total toward zero once for every so many terms. They also truncate each term, which
cancels unless the terms have one sign."""


@dataclass(frozen=True)
class SumKind:
    """What is known of a sum from its expression."""

    product_roundings: int = 0
    """How many multiplications in a term a kernel may round, or leave unrounded."""
    may_truncate: bool = False
    """Whether tensor cores may compute it."""
    is_scalar: bool = False
    """Whether it has one result. NumPy then adds pairwise."""
    may_regroup: bool = False
    """Whether a kernel may multiply a term's factors in another order."""
    has_short_accumulator: bool = False
    """Whether the tensor cores' own fp8 instructions may compute it."""

    def get_epsilon(self, dtype: np.dtype[Any]) -> float:
        """The spacing at 1 of the accumulator of a sum in `dtype`."""
        return FP8_ACCUMULATOR_EPSILON if self.has_short_accumulator else float(np.finfo(dtype).eps)


class SumError:
    """Measures the terms of a float sum block by block, in the sum's `totals`, and then bounds its rounding error."""

    def __init__(self, dtype: np.dtype[Any], rules: Rules, kind: SumKind, totals: Totals) -> None:
        self._dtype, self._rules, self._kind, self._totals = dtype, rules, kind, totals
        self._unit_roundoff = kind.get_epsilon(dtype) / 2

    def measure_block(self, factors: list[Array], magnitude: Array, counts: Array, fold: Fold) -> None:
        """`factors` are finite. `magnitude` and `counts` are the folds of their product's absolute value and of 1."""
        totals, is_matrix_product = self._totals, fold.is_matrix_product(factors)
        totals.accumulate("peak", np.maximum, fold.compute_running_maximum(np.abs(totals["best"])))
        if not is_matrix_product:
            factors = [fold.expand(reduce(np.multiply, factors))]
        squares = fold.sum_products(*[np.square(factor) for factor in factors])
        totals.accumulate("squares", np.add, squares.astype(np.float64))
        if math.prod(fold.shape[axis] for axis in fold.axes) < SAMPLE_LENGTH:
            totals.accumulate("repeated", np.add, counts)
            return
        shares, medians = zip(*[_sample_magnitudes(factor, fold) for factor in factors], strict=True)
        repeated = fold.to_result_rank(reduce(np.maximum, shares) ** 2) * counts
        totals.accumulate("repeated", np.add, repeated)
        totals.accumulate("inverse_size", np.add, counts / fold.to_result_rank(reduce(np.multiply, medians)))
        if is_matrix_product:
            # The terms are never formed, so their residual is unknown. They are noise if either factor is.
            totals.accumulate("possible_residuals", np.add, repeated)
            smaller, larger = sorted(factors, key=np.size)
            if (share := _compute_structure_share(smaller, fold)).any():
                share = np.minimum(share, _compute_structure_share(larger, fold))
                totals.accumulate("structure", np.add, fold.to_result_rank(share) * magnitude)
        else:
            self._measure_terms(factors[0], magnitude, fold)

    def _measure_terms(self, terms: Array, magnitude: Array, fold: Fold) -> None:
        """Adds the structure and the residual of a block of `terms`."""
        has_one_sign = terms.min() >= 0 or terms.max() <= 0  # No order then has a partial sum above the total.
        if not has_one_sign and (share := _compute_structure_share(terms, fold)).any():
            self._totals.accumulate("structure", np.add, fold.to_result_rank(share) * magnitude)
        length = math.prod(fold.shape[axis] for axis in fold.axes)
        chain_share = min(MAX_CHAIN_LENGTH / length, 1)
        noise_peak = 3 * np.sqrt(np.square(terms).sum(fold.axes, keepdims=True) * chain_share)
        chain_peak = np.maximum(noise_peak, np.abs(terms.sum(fold.axes, keepdims=True)) * chain_share)
        # Adding this rounds a term as adding it to the chain's largest partial sum does.
        partial_sum = np.ldexp(terms.dtype.type(0.75), np.frexp(chain_peak)[1])
        residuals = terms + partial_sum - partial_sum - terms
        self._totals.accumulate("residual", np.add, np.nan_to_num(fold.sum_products(residuals), posinf=0, neginf=0))

    def compute_worst_case(self, max_partial_sum: Array, magnitude: Array) -> Array:
        """The error if every addition loses half an ULP of `max_partial_sum`. `magnitude` is the terms' L1 norm."""
        # Inlining may turn any term into a product.
        half_ulps = (self._get_chain_length() - 1) * max_partial_sum + max(self._kind.product_roundings, 1) * magnitude
        # Truncation doubles the error, and so does a reference that is no more precise than the kernel.
        half_ulps *= 1.001 + (self._kind.may_truncate or self._dtype == np.float64)
        error: Array = half_ulps * self._unit_roundoff + self._get_underflow_error()
        return error

    def compute_realistic(self, max_partial_sum: Array, magnitude: Array) -> tuple[Array, Array]:
        """A bound on the error for the measured terms, and the standard deviation of noise that stands for it."""
        totals, kind = self._totals, self._kind
        count, chain_length = totals["count"], self._get_chain_length()
        # The squares may have underflowed; the L2 norm is never less than this. If they overflowed, it is not used.
        norm = np.maximum(np.sqrt(totals["squares"]), magnitude / np.sqrt(np.maximum(count, 1)))
        drift = np.maximum(totals["peak"], totals["structure"])
        half_ulp = self._unit_roundoff * np.fmin(norm + drift, max_partial_sum)
        sigma = RANDOM_WALK_SIGMA * np.sqrt(chain_length + kind.product_roundings) * half_ulp
        coherence = np.fmin(drift / magnitude, 1)
        negligible_share = np.fmin(2 * half_ulp * totals["inverse_size"] / count, 1) ** 2
        # Noise has a coherence of about 1 / sqrt(count), which causes no bias.
        biased_share = coherence * np.minimum(4 * coherence, 1) * np.fmax(totals["repeated"] / count, negligible_share)
        # Terms that cancel have small partial sums, but the biases of all their chains add up.
        cancelling_count = np.fmax(totals["possible_residuals"] * np.sqrt(chain_length / count), 0) * (1 - coherence)
        biased_additions = np.maximum(biased_share * chain_length, cancelling_count) / 2
        if kind.may_truncate:
            biased_additions += np.minimum(count * (1 / TRUNCATION_TERMS + coherence), 2 * MAX_CHAIN_LENGTH)
        bias = biased_additions * half_ulp + np.abs(totals["residual"]) + self._get_underflow_error()
        return RANDOM_WALK_SIGMA_COUNT * sigma + bias, sigma + bias / BIAS_SIGMA_COUNT

    def _get_chain_length(self) -> Array:
        count, is_unblocked = self._totals["count"], self._rules.expectation and not self._kind.is_scalar
        limit = MAX_EXPECTATION_CHAIN_LENGTH if is_unblocked else MAX_CHAIN_LENGTH
        length: Array = np.minimum(count, np.maximum(limit, np.sqrt(count)))
        return length

    def _get_underflow_error(self) -> Array:
        may_underflow = self._kind.product_roundings > 0 or not self._rules.subnormals
        error: Array = self._totals["count"] * may_underflow * self._rules.get_underflow_error(self._dtype)
        return error


def _flatten_terms(terms: Array, fold: Fold) -> Array:
    """`terms` with the fold's axes merged into the first of them, and extents of 1 for the others."""
    terms, first, last = fold.expand(terms), fold.axes[0], fold.axes[-1]
    return terms.reshape(*terms.shape[:first], -1, *[1] * (last - first), *terms.shape[last + 1 :])


def _sample_magnitudes(terms: Array, fold: Fold) -> tuple[Array, Array]:
    """The share of repeats among the nonzero magnitudes of some of `terms`, and the median of those terms' magnitudes.

    Both keep the fold's axes, with extent 1.
    """
    lines, axis = _flatten_terms(terms, fold), fold.axes[0]
    sample = np.sort(np.abs(np.moveaxis(lines, axis, -1)[..., :: lines.shape[axis] // SAMPLE_LENGTH]))
    repeat_count = ((sample[..., 1:] == sample[..., :-1]) & (sample[..., 1:] > 0)).sum(-1)
    share = repeat_count / np.maximum((sample > 0).sum(-1) - 1, 1)
    return np.expand_dims(share, axis), np.expand_dims(sample[..., sample.shape[-1] // 2].astype(np.float64), axis)


def _compute_structure_share(terms: Array, fold: Fold) -> Array:
    """The share of `terms`' L1 norm by which their Fourier peak along the fold's axes exceeds that of noise.

    It is 0 for noise and near 1 for a constant or a sinusoid. The result keeps the fold's axes, with extent 1.
    """
    from scipy import fft  # The import takes 0.2 s, and only verification needs it.

    lines, axis = _flatten_terms(terms, fold), fold.axes[0]
    length = lines.shape[axis]
    l1_norm = np.abs(lines).sum(axis, keepdims=True)
    lines = (lines / l1_norm).astype(np.float32, copy=False)
    peak = np.abs(fft.rfft(lines, fft.next_fast_len(length, real=True), axis)).max(axis, keepdims=True)
    # Noise exceeds this peak in about one line of 16,000.
    noise_peak = np.sqrt((math.log(length) + 9) * np.square(lines).sum(axis, keepdims=True))
    share: Array = np.fmin(np.fmax(peak - noise_peak, 0), 1)
    return share
