"""The `mma.sync` matmul: exact results for each loader and tile, the temporaries that it avoids, and no spills."""

import numpy as np
import pytest

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_compiler.backends.cuda.tiles import TILE_SHAPES
from tests.compiler.programs import get_template_names, lower_spec, run_on_whole_numbers
from tests.support.kernels import compile_cuda

NHWC = """
X: f16[b, s, s, c]; W: f16[f, 3, 3, c]; P: f16[b, s + 2, s + 2, c]; Y: f16[b, s, s, f]
P[n, y, x, i] = X[n, y - 1, x - 1, i] if 1 <= y <= s and 1 <= x <= s else 0
Y[n, y, x, o] = sum(P[n, y + p, x + q, i] * W[o, p, q, i] for p in range(3) for q in range(3) for i in range(c))
"""
NCHW = """
X: f16[b, c, s, s]; W: f16[f, c, 3, 3]; Y: f32[b, f, s // 2, s // 2]
Y[n, o, y, x] = sum(X[n, i, 2 * y + 2 * p - 2, 2 * x + q - 1] * W[o, i, p, q] for i in range(c)
    for p in range(3) for q in range(3) if 0 <= 2 * y + 2 * p - 2 < s and 0 <= 2 * x + q - 1 < s)
"""
NONZERO_PADDING = """
X: f16[c, s]; W: f16[f, c, 3]; Y: f32[f, s]
Y[o, x] = sum(float16(X[i, x + q - 1] if 0 <= x + q - 1 < s else 1) * W[o, i, q] for i in range(c) for q in range(3))
"""
GROUPED = """
X: bf16[2 * c, s]; W: bf16[2, f, c, 5]; Y: f32[2, f, s - 4]
Y[g, o, x] = sum(X[g * c + i, x + q] * W[g, o, i, q] for i in range(c) for q in range(5))
"""
FILTER_BANK = """
X: f16[s]; W: f16[f, k]; Y: f32[f, s]
Y[o, i] = sum(X[i - p] * W[o, p] for p in range(k) if i >= p)
"""
INT4 = """
X: f16[m, k]; Q: u8[n, k // 2]; S: f16[n, k // 32]; W: f16[n, k]
W[j, l] = (((int32(Q[j, l // 2] * 53) >> int32(4 * (l % 2))) & 15) - 8) * S[j, l // 32]
Y: f32[m, n] = X @ W.T
"""
BLOCK_SCALES = """
X: bf16[m, k]; Q: e4m3[k, n]; S: f32[k // 8, n // 8]; W: bf16[k, n]
W[l, j] = Q[l, j] * S[l // 8, j // 8]
Y: f32[m, n] = X @ W
"""
BATCH_EXPERTS = """
X: f16[b, m, k]; W: f16[5, n, k]; E: i64[b]; Y: f32[b, m, n]
Y[a, i, j] = sum(X[a, i, l] * W[E[a], j, l] for l in range(k))
"""
ROW_EXPERTS = """
X: f16[m, k]; W: f16[7, n, k]; E: i64[m, 2]; Y: f32[m, 2, n]
Y[t, r, j] = sum(X[t, l] * W[E[t, r], j, l] for l in range(k))
"""
INT8 = "A: i8[m, k]; B: u8[n, k]; Y = A @ B.T"
GATED = "A: f16[m, k]; G: f16[n, k]; U: f16[n, k]; Y: f32[m, n] = relu(A @ G.T) * (A @ U.T)"
TRANSPOSED = "A: f16[k, m]; B: f16[k, n]; Y: f32[m, n] = A.T @ B"
THIN = {"m": 5, "n": 136, "k": 160}
IMAGES = {"b": 2, "s": 10, "c": 24, "f": 20}
CASES = {
    # name: (spec, sizes, the number of launches)
    "NHWC with a padding stage": (NHWC, IMAGES, 1),
    "NHWC with three channels": (NHWC, IMAGES | {"c": 3}, 3),
    "NHWC of int8": (NHWC.replace("f16", "i8").replace("Y: i8", "Y: i64"), IMAGES | {"c": 16}, 1),
    "NCHW with stride and dilation": (NCHW, IMAGES, 3),
    "NCHW split along the channels": (NCHW, {"b": 1, "s": 14, "c": 120, "f": 8}, 4),
    "padding with ones": (NONZERO_PADDING, {"c": 8, "s": 40, "f": 8}, None),
    "grouped convolution": (GROUPED, {"c": 8, "s": 50, "f": 9}, 3),
    "filter bank": (FILTER_BANK, {"s": 150, "f": 8, "k": 24}, 1),
    "int4 groups": (INT4, THIN, 1),
    "int4 groups with a partial last chunk": (INT4, THIN | {"k": 1056, "n": 24}, 2),
    "fp8 with block scales": (BLOCK_SCALES, THIN, 1),
    "odd sizes": ("A: f16[m, k]; B: f16[n, k]; Y: f32[m, n] = A @ B.T", {"m": 5, "n": 133, "k": 75}, 2),
    "odd sizes by columns": (TRANSPOSED, {"m": 133, "n": 8, "k": 75}, 1),
    "int8": (INT8, {"m": 70, "n": 72, "k": 144}, 1),
    "int8 by columns": ("A: u8[m, k]; B: i8[k, n]; Y = A @ B", {"m": 20, "n": 30, "k": 48}, 2),
    "gated": (GATED, {"m": 70, "n": 72, "k": 72}, 1),
    "experts by batch": (BATCH_EXPERTS, {"b": 3, "m": 20, "n": 24, "k": 72}, 1),
    "experts with a partial last chunk": (BATCH_EXPERTS, {"b": 2, "m": 4, "n": 16, "k": 1048}, 2),
    "experts by row": (ROW_EXPERTS, {"m": 45, "n": 24, "k": 72}, None),
}


@pytest.fixture
def ampere(cuda):
    """A device that uses `mma.sync` for every product, even if it is a Hopper."""
    if cuda.target.arch < 80:
        pytest.skip("the CUDA device has no `mma.sync`")
    return cuda.with_target(has_wgmma=False)


def assert_exact(harness, spec, sizes, **fields):
    assert "mma.sync" in run_on_whole_numbers(harness, spec, sizes, **fields).artifacts.source


@pytest.mark.parametrize("name", CASES)
def test_results_are_exact(ampere, name):
    assert_exact(ampere, *CASES[name][:2])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2]])
def test_only_the_expected_temporaries_are_computed(name):
    spec, sizes, launch_count = CASES[name]
    assert len(lower_spec(spec, make_cuda_target(80), sizes=sizes).launches) == launch_count


@pytest.mark.parametrize("shape", range(len(TILE_SHAPES)))
def test_every_tile_shape_is_exact(ampere, shape):
    if TILE_SHAPES[shape].shared_bytes > ampere.target.shared_bytes:
        pytest.skip("the CUDA device has too little shared memory for the largest tile")
    sizes, tuning = {"m": 136, "n": 136, "k": 72}, {"Y.matmul.shape": shape}
    plan = lower_spec(TRANSPOSED, ampere.target, sizes=sizes, tuning=tuning)
    assert plan.tuning_parameters["Y.matmul.shape"].value == shape
    assert_exact(ampere, TRANSPOSED, sizes, tuning=tuning)


@pytest.mark.parametrize(
    ("spec", "x_shape", "w_shape", "e_shape"),
    [(BATCH_EXPERTS, (3, 4, 8), (5, 8, 8), (3,)), (ROW_EXPERTS, (20, 8), (7, 8, 8), (20, 2))],
    ids=["by batch", "by row"],
)
def test_an_expert_out_of_range_is_reported(ampere, spec, x_shape, w_shape, e_shape):
    experts = np.zeros(e_shape)
    experts[-1] = w_shape[0]
    inputs = {"X": np.ones(x_shape), "W": np.ones(w_shape), "E": experts}
    assert ampere.run_expecting_error(spec, inputs).code == "index-out-of-bounds"


LARGE_IMAGES = {"b": 32, "s": 56, "c": 128, "f": 128}
DECODING = {"m": 16, "n": 14336, "k": 4096}
LARGE_CASES = {
    # name: (spec, sizes, the architecture, the limit on memory as a multiple of the inputs and outputs)
    "NHWC": (NHWC, LARGE_IMAGES, 90, 1),
    "64-bit offsets": (NHWC, LARGE_IMAGES | {"b": 512, "s": 224}, 90, 1),
    "odd sizes": ("A: f16[m, k]; B: f16[n, k]; Y = A @ B.T", {"m": 16, "n": 14335, "k": 4095}, 90, 1.1),
    "NCHW": (NCHW, LARGE_IMAGES, 90, 1.7),
    "int4": (INT4, DECODING, 90, 1.2),
    "fp8": (BLOCK_SCALES, DECODING, 90, 1.2),
    "experts by batch": (BATCH_EXPERTS, {"b": 32, "m": 256, "n": 2048, "k": 2048}, 90, 1.01),
    "experts by row": (ROW_EXPERTS, {"m": 2048, "n": 2048, "k": 2048}, 90, 1.5),
    "int8": (INT8, dict.fromkeys("mnk", 4096), 80, 1),
    "gated": (GATED, dict.fromkeys("mnk", 4096), 80, 1),
}


@pytest.mark.parametrize("name", LARGE_CASES)
def test_large_products_need_no_dense_operand_and_do_not_spill(name):
    spec, sizes, arch, memory_factor = LARGE_CASES[name]
    plan = lower_spec(spec, make_cuda_target(arch), sizes=sizes)
    assert "mma.sync" in plan.source and get_template_names(plan).count("matmul") == 1
    persistent = {placement.allocation for placement in (*plan.inputs.values(), *plan.outputs.values())}
    assert sum(plan.allocations) <= memory_factor * sum(plan.allocations[index] for index in persistent)
    assert not any(kernel.spill_bytes for kernel in compile_cuda(spec, f"sm_{arch}", sizes=sizes).kernels)
