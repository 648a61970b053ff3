"""The `benchmark` option."""

import numpy as np
import pytest


def test_a_benchmark_relates_its_time_to_the_traffic_and_the_roofline(device):
    outcome = device.run_job("A: f32[n]; B = A + 1", {"A": np.ones(4096)}, benchmark=True)
    benchmark = outcome.benchmark
    assert outcome.outputs["B"].tolist() == [2] * 4096
    assert benchmark.samples >= 5 and 0 < benchmark.min_ms <= benchmark.median_ms and benchmark.cold_median_ms > 0
    assert benchmark.gb_per_s == pytest.approx(2 * 4 * 4096 / benchmark.median_ms / 1e6)
    assert benchmark.bandwidth_share == pytest.approx(benchmark.gb_per_s / benchmark.ceilings.gb_per_s)
    assert benchmark.compute_share == pytest.approx(benchmark.gflop_per_s / benchmark.ceilings.gflop_per_s)


def test_an_empty_tensor_has_a_rate_of_zero(opencl):
    assert opencl.run_job("A: f32[n]; B = A + 1", {"A": []}, benchmark=True).benchmark.gb_per_s == 0
