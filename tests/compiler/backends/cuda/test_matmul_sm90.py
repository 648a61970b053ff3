"""The Hopper matmul: exact results on whole numbers for every layout and tile, and code that ptxas accepts as it is."""

import numpy as np
import pytest

from kernelpost_compiler import frontend
from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_compiler.backends.cuda.wgmma_tiles import WGMMA_TILES
from kernelpost_compiler.options import Options
from kernelpost_compiler.pipeline import lower_program
from kernelpost_schemas.dtypes import DType
from tests.compiler.programs import run_on_whole_numbers
from tests.support.kernels import compile_cuda

HALVES = "A: f16[m, k]; B: f16[n, k]; "
SIZES = {"m": 200, "n": 136, "k": 200}
PROGRAMS = {
    "rows by rows": HALVES + "Y = A @ B.T",
    "rows by columns": "A: bf16[m, k]; B: bf16[k, n]; Y: f32[m, n] = A @ B",
    "columns by rows": "A: f16[k, m]; B: f16[n, k]; Y = A.T @ B.T",
    "columns by columns": "A: f16[k, m]; B: f16[k, n]; Y = A.T @ B",
    "odd sizes": "A: f16[m - 1, k - 1]; B: f16[k - 1, n - 1]; Y = A @ B",
    "slices": HALVES + "Y = A[8:, :72] @ B[3:, 8:80].T",
    "batches with shared heads": (
        "A: f16[m // 4, 4, k]; B: f16[2, n, k]; Y: f16[4, m // 4, n]\n"
        "Y[h, i, j] = sum(A[i, h, p] * B[h // 2, j, p] for p in range(k))"
    ),
    "epilogue": HALVES + "C: f16[n]; R: f16[m, n]; Y = relu(A @ B.T + C) - R",
    "two outputs": HALVES + "P = A @ B.T; Y = P > 0; return P, Y",
    "scaled terms": HALVES + "Y[i, j] = sum(A[i, p] * B[j, p] / 8 for p in range(k))",
    "gated": HALVES + "U: f16[n, k]; Y: f32[m, n] = relu(A @ B.T) * (A @ U.T)",
    "int8": "A: i8[m, k + 8]; B: u8[n, k + 8]; Y = A @ B.T",
    "int8 by columns": "A: i8[m, k]; B: i8[k, n]; Y = int32(A @ B)",
    "fp8": "A: e4m3[m, k]; B: e5m2[n, k]; Y: f32[m, n] = float32(A) @ float32(B).T",
    "int8 weights": "A: bf16[m, k]; B: i8[n, k]; Y: f32[m, n] = A @ B.T",
    "split k": "A: f16[m // 20, k * 11]; B: f16[n // 2, k * 11]; Y: f32[m // 20, n // 2] = A @ B.T",
    "split k with a shifted filter": (
        "A: f16[m // 3, k * 11]; B: f16[n // 2, k * 11]; Y: f32[m // 3, n // 2]\n"
        "Y[i, j] = sum(A[i, p] * B[j, p + 8] for p in range(2048) if p + 8 < 2045)"
    ),
    "padded convolution": (
        "A: f16[m // 20, n // 8, 16]; B: f16[k // 2, 2, 16]; Y: f16[m // 20, n // 8, k // 2]\n"
        "Y[b, x, f] = sum(A[b, x + u - 1, c] * B[f, u, c] "
        "for u in range(2) if 0 <= x + u - 1 < n // 8 for c in range(12))"
    ),
}


@pytest.fixture
def hopper(cuda):
    """Few multiprocessors, so that each block computes several tiles."""
    if not cuda.target.has_wgmma:
        pytest.skip("the CUDA device is not a Hopper GPU")
    return cuda.with_target(compute_units=2)


def assert_exact(harness, spec, **fields):
    assert "wgmma.mma_async" in run_on_whole_numbers(harness, spec, SIZES, **fields).artifacts.source


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_exact(hopper, name):
    assert_exact(hopper, PROGRAMS[name])


@pytest.mark.parametrize("tile", range(len(WGMMA_TILES)))
def test_every_tile_shape_is_exact(hopper, tile):
    spec = PROGRAMS["rows by columns"]
    (name,) = lower_for_h100(spec, **SIZES).tuning_parameters
    assert_exact(hopper, spec, tuning={name: tile})


def make_normal_inputs(spec):
    program, generator = frontend.check(spec, sizes=SIZES), np.random.default_rng(1)
    return {tensor.name: generator.standard_normal(program.evaluate_shape(tensor)) for tensor in program.inputs}


@pytest.mark.parametrize("right_type", ["f32", "f16"])
def test_split_float32_keeps_its_accuracy_and_special_values(hopper, right_type):
    spec = f"A: f32[m // 3, k]; B: {right_type}[k, n // 2]; Y = A @ B"
    inputs = make_normal_inputs(spec)
    inputs["A"][:3] *= [[1e-39], [1e-33], [1e36]]
    inputs["A"][3, 5], inputs["A"][4, 6] = np.inf, np.nan
    outcome = hopper.run_job(spec, inputs, sizes=SIZES, verify=True, artifacts=True, tuning={"Y.split_float32": 1})
    assert not outcome.failed and "wgmma.mma_async" in outcome.artifacts.source, outcome.diagnostics
    a, b = inputs["A"][5:].astype(np.float32), inputs["B"].astype(DType(right_type).numpy).astype(np.float32)
    sequential, exact = (a[:, :, None] * b).cumsum(1)[:, -1], a.astype(np.float64) @ b
    assert np.linalg.norm(outcome.outputs["Y"][5:] - exact) < np.linalg.norm(sequential - exact)


FAST_PROGRAMS = {
    "to float16": HALVES + "Y: f32[m, n] = tanh(A) @ B.T",
    "to TF32": "A: f32[m, k]; B: f32[k, n]; Y = A @ B",
    "short fp8 accumulator": "A: e4m3[m, k + 8]; B: e4m3[n, k + 8]; Y: f32[m, n] = A @ B.T",
}


@pytest.mark.parametrize("action", FAST_PROGRAMS)
def test_fast_precision_is_reported_and_verified(hopper, action):
    spec = FAST_PROGRAMS[action]
    inputs = make_normal_inputs(spec)
    outcome = hopper.run_job(spec, inputs, sizes=SIZES, precision="fast", verify=True)
    (note,) = [diagnostic for diagnostic in outcome.diagnostics if diagnostic.code == "fast-precision"]
    assert not outcome.failed and action in note.message and note.line == 1
    default_plan = lower_for_h100(spec, **SIZES)
    assert "fast-precision" not in [diagnostic.code for diagnostic in default_plan.diagnostics]


def lower_for_h100(spec, **sizes):
    return lower_program(frontend.check(spec, sizes=sizes), make_cuda_target(90), Options())


@pytest.mark.parametrize("name", ["rows by rows", "columns by columns", "epilogue", "gated", "int8"])
def test_large_products_are_one_kernel_without_spills_or_serialization(name):
    artifacts = compile_cuda(PROGRAMS[name].replace("k + 8", "k"), sizes={"m": 4096, "n": 4096, "k": 4096})
    assert [kernel.spill_bytes for kernel in artifacts.kernels] == [0]
    assert "wgmma.mma_async" in artifacts.source and "Performance Loss" not in artifacts.log


def test_large_float32_products_are_split_without_spills():
    artifacts = compile_cuda("A: f32[n, n]; B: f32[n, n]; Y = A @ B", sizes={"n": 2048})
    assert "bf16.bf16" in artifacts.source and "Performance Loss" not in artifacts.log
    assert [kernel.spill_bytes for kernel in artifacts.kernels] == [0, 0]


def test_a_long_thin_product_is_split_over_the_gpu_without_packing():
    product, _ = lower_for_h100(PROGRAMS["rows by rows"], m=768, n=768, k=32768).launches
    assert 120 <= product.grid[0] <= 132
