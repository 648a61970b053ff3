"""When sampling stops, on a simulated clock."""

import itertools
import random

import pytest

from kernelpost_workers.timing.sampling import SamplingPolicy, collect_samples

POLICY = SamplingPolicy(warm_up_s=0.01, min_duration_s=0.1, max_duration_s=1)


def simulate_sampling(times_ms):
    """Sample the iterator `times_ms` on a clock that each value advances. Return the summary and the seconds spent."""
    now_s = 0

    def measure():
        nonlocal now_s
        now_s += (time_ms := next(times_ms)) / 1e3
        return time_ms

    return collect_samples(measure, POLICY, lambda: now_s), now_s


def test_the_warm_up_is_discarded_and_a_constant_time_stops_early():
    summary, elapsed_s = simulate_sampling(itertools.chain([5, 5], itertools.repeat(1)))
    assert (summary.median, summary.minimum, summary.noise) == (1, 1, 0) and 0.1 < elapsed_s < 0.15


def test_a_noisy_kernel_is_sampled_for_the_maximum_duration():
    generator = random.Random(0)
    summary, elapsed_s = simulate_sampling(iter(lambda: generator.uniform(1, 3), None))
    assert elapsed_s == pytest.approx(1, rel=0.05)
    assert summary.median == pytest.approx(2, rel=0.1) and summary.noise == pytest.approx(0.5, rel=0.2)


def test_a_slow_kernel_still_gets_five_samples():
    summary, _ = simulate_sampling(itertools.repeat(2000))
    assert summary.sample_count == 5
