"""The single-pass scan of long lines."""

import numpy as np
import pytest

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from tests.compiler.programs import Case, get_template_names, lower_spec
from tests.support.kernels import compile_cuda

CUMSUM = "X: T[r, c]; Y = cumsum(X, axis=1)"
COLUMN_CUMSUM = "X: T[r, c]; Y = cumsum(X, axis=0)"


@pytest.mark.parametrize("sizes", [{"r": 1, "c": 2**26 + 1}, {"r": 100, "c": 50_000}, {"r": 2000, "c": 2**17}], ids=str)
def test_long_lines_take_one_scan_kernel(sizes):
    plan = lower_spec(CUMSUM, make_cuda_target(90), "float32", sizes)
    assert get_template_names(plan) == ["map", "scan"]
    assert sum(plan.allocations) < 1.001 * plan.traffic_bytes


def test_long_columns_take_one_scan_kernel():
    plan = lower_spec(COLUMN_CUMSUM, make_cuda_target(90), "float32", {"r": 4096, "c": 4096})
    assert get_template_names(plan) == ["map", "scan"]


@pytest.mark.parametrize(("spec", "sizes"), [(CUMSUM, {"r": 1, "c": 2**20 + 3}), (COLUMN_CUMSUM, {"r": 999, "c": 99})])
def test_running_totals_stay_in_registers(spec, sizes):
    assert ".local" not in compile_cuda(spec, dtype="float32", sizes=sizes).ptx


def test_float_sum_is_accurate_and_repeatable(cuda):
    """It has over 32 tiles, so its tree has two levels."""
    terms = np.random.default_rng(0).standard_normal((1, 300_003), np.float32)
    first, second = (cuda.run(CUMSUM, {"X": terms}, dtype="float32", verify=True)["Y"] for _ in range(2))
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, terms.cumsum(1, np.float64), atol=1e-3)


@pytest.mark.parametrize("shape", [(3, 9001), (1, 4_200_001)], ids=["several lines", "three levels"])
def test_integer_sum_is_exact(cuda, shape):
    terms = np.random.default_rng(0).integers(-(2**63), 2**63, shape)
    np.testing.assert_array_equal(cuda.run(CUMSUM, {"X": terms}, dtype="int64")["Y"], terms.cumsum(1))


@pytest.mark.parametrize(
    "case",
    [
        Case("X: T[r, c]; Y = cumsum(X * X, axis=1) / 100 + X", {"r": 2, "c": 20_000}),
        Case("X: T[n]; Y = cumsum(X[::-1], axis=0)", {"n": 20_001}, "float64"),
        Case("X: T[n]; Y: T[n]; Y[i] = max(X[k] for k in range(i + 1))", {"n": 20_005}, "int16", (-30_000, -1)),
        Case("X: T[r, c]; Y = cumsum(X, axis=0) + X", {"r": 2500, "c": 45}, "float32"),
        Case("X: T[b, r, c]; Y = cumsum(X, axis=1)", {"b": 2, "r": 8300, "c": 17}, "int32"),
        Case(COLUMN_CUMSUM, {"r": 200, "c": 64}),
    ],
    ids=["producer and epilogue", "reversed float64", "running maximum", "columns", "batches of columns", "one tile"],
)
def test_other_scans(cuda, case):
    case.assert_correct(cuda)
