"""Repeats a measurement until its median is precise or the time limit is reached."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_MAX_SAMPLES = 5000
_MIN_SAMPLES_FOR_ERROR_ESTIMATE = 10
_MAX_RELATIVE_STANDARD_ERROR = 0.005


class SampleSummary(NamedTuple):
    median: float
    minimum: float
    noise: float
    """The interquartile range divided by the median."""
    sample_count: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingPolicy:
    """Sample for `min_duration_s`, then until the median's standard error is 0.5% or `max_duration_s` has passed."""

    warm_up_s: float
    min_duration_s: float
    max_duration_s: float
    min_samples: int = 5


def collect_samples(
    measure: Callable[[], float], policy: SamplingPolicy, clock: Callable[[], float] = time.perf_counter
) -> SampleSummary:
    """Call `measure` as often as `policy` requires, and summarize the values that it returns after the warm-up."""
    warm_up_end = clock() + policy.warm_up_s
    while clock() < warm_up_end:
        measure()
    start_time = clock()
    samples: list[float] = []
    next_check_count = _MIN_SAMPLES_FOR_ERROR_ESTIMATE
    while len(samples) < _MAX_SAMPLES:
        samples.append(measure())
        elapsed_s = clock() - start_time
        if len(samples) >= policy.min_samples and elapsed_s >= policy.max_duration_s:
            break
        if len(samples) >= next_check_count and elapsed_s >= policy.min_duration_s:
            # For a normal distribution, the standard error of the median is 0.93 * IQR / sqrt(n).
            if 0.93 * _summarize_samples(samples).noise / math.sqrt(len(samples)) <= _MAX_RELATIVE_STANDARD_ERROR:
                break
            # Each check sorts the samples, so the checks are spaced geometrically.
            next_check_count = len(samples) * 5 // 4
    return _summarize_samples(samples)


def _summarize_samples(samples: list[float]) -> SampleSummary:
    lower_quartile, median, upper_quartile = statistics.quantiles(samples, n=4, method="inclusive")
    noise = (upper_quartile - lower_quartile) / median if median else 0
    return SampleSummary(median, min(samples), noise, len(samples))
