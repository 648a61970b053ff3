"""The GPU stencil template: exact depthwise convolutions in both layouts, in one kernel without spills."""

import numpy as np
import pytest

from kernelpost_testing.targets import GPU
from tests.compiler.programs import get_template_names, lower_spec, run_on_whole_numbers
from tests.support.kernels import compile_cuda

NCHW = """
X: f16[c, h, w]; W: f16[c, 3, 3]; P: f16[c, h + 2, w + 2]; S: f32[c, h, w]
P[i, y, x] = X[i, y - 1, x - 1] if 1 <= y <= h and 1 <= x <= w else 0
S[i, y, x] = sum(P[i, y + p, x + q] * W[i, p, q] for p in range(3) for q in range(3))
Y = relu(S)
"""
NHWC = """
X: bf16[h, w, c]; W: bf16[5, 5, c]; S: f32[h, w, c]
S[y, x, i] = sum(X[y + p - 2, x + q - 2, i] * W[p, q, i]
    for p in range(5) for q in range(5) if 0 <= y + p - 2 < h and 0 <= x + q - 2 < w)
"""
STRIDED = """
X: f32[c, h, w]; W: f32[c, 3, 3]; S: f32[c, h // 2, w // 2]
S[i, y, x] = sum(X[i, 2 * y + p - 1, 2 * x + 2 * q - 2] * W[i, p, q]
    for p in range(3) for q in range(3) if 2 * y + p > 0 and 0 <= 2 * x + 2 * q - 2 < w)
"""
POOLING = """
X: i8[c, h, w]; S: i8[c, h - 2, w - 2]
S[i, y, x] = max(X[i, y + p, x + q] for p in range(3) for q in range(3))
"""
CAUSAL = """
X: f16[c, w]; W: f16[c, 4]; S: f32[c, w]
S[i, x] = sum(X[i, x - q] * W[i, q] for q in range(4) if x >= q)
"""
CASES = {
    "NCHW": (NCHW, {"c": 3, "h": 18, "w": 24}),
    "NCHW of odd width": (NCHW, {"c": 3, "h": 7, "w": 7}),
    "NHWC": (NHWC, {"c": 12, "h": 3, "w": 17}),
    "stride and dilation": (STRIDED, {"c": 2, "h": 18, "w": 24}),
    "pooling": (POOLING, {"c": 2, "h": 9, "w": 18}),
    "causal": (CAUSAL, {"c": 3, "w": 40}),
}


@pytest.fixture
def gpu(backend):
    if backend.target.kind != "gpu":
        pytest.skip("the stencil template is for GPUs")
    return backend


@pytest.mark.parametrize("name", CASES)
def test_results_are_exact(gpu, name):
    spec, sizes = CASES[name]
    plan = lower_spec(spec, gpu.target, sizes=sizes)
    assert get_template_names(plan) == ["stencil"]
    tuning = {key: max(parameter.candidates) for key, parameter in plan.tuning_parameters.items()}
    run_on_whole_numbers(gpu, spec, sizes, tuning=tuning)


def test_a_window_along_a_diagonal_is_exact(gpu):
    spec = "X: f32[n, n]; Y: f32[n - 2]; D[i] = X[i, i]; Y[i] = sum(D[i + p] for p in range(3))"
    run_on_whole_numbers(gpu, spec, {"n": 34})


def test_a_filtered_tap_does_not_use_its_infinite_weight(gpu):
    result = gpu.run(CAUSAL, {"X": np.ones((2, 8)), "W": [[1, 1, np.inf, 1]] * 2})["S"]
    assert result[0, :3].tolist() == [1, 2, np.inf]


@pytest.mark.parametrize("spec", [NCHW, NHWC, NHWC.replace("5", "7")], ids=["NCHW", "NHWC", "7 by 7"])
def test_large_stencils_do_not_spill(spec):
    sizes = {"c": 256, "h": 224, "w": 224}
    assert get_template_names(lower_spec(spec, GPU, sizes=sizes)) == ["stencil"]
    assert [kernel.spill_bytes for kernel in compile_cuda(spec, sizes=sizes).kernels] == [0]
