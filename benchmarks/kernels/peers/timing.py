"""Measures the median time of a peer's program."""

import statistics
import time
from collections.abc import Callable

# The warm-up and the minimum sampling time of the `benchmark` option, so that both sides see the same clock rates.
_WARM_UP_S = 0.03
_SAMPLING_S = 0.1
_MIN_SAMPLE_COUNT = 5
_SINGLE_SAMPLE_THRESHOLD_MS = 100


def measure_wall_ms(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return 1e3 * (time.perf_counter() - start_time)


def measure_median_ms(measure_ms: Callable[[], float]) -> float:
    """Return the median of `measure_ms` after a warm-up. A program that takes over 100 ms is timed once."""
    warm_up_end = time.perf_counter() + _WARM_UP_S
    # The first call may include compilation, as it does for tinygrad's JIT.
    measure_ms()
    if (time_ms := measure_ms()) > _SINGLE_SAMPLE_THRESHOLD_MS:
        return time_ms
    while time.perf_counter() < warm_up_end:
        measure_ms()
    samples: list[float] = []
    sampling_end = time.perf_counter() + _SAMPLING_S
    while len(samples) < _MIN_SAMPLE_COUNT or time.perf_counter() < sampling_end:
        samples.append(measure_ms())
    return statistics.median(samples)
