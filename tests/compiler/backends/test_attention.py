"""The attention templates, against the reference evaluator and against NumPy."""

import numpy as np
import pytest

from kernelpost_compiler.backends.cpu import attention as cpu_attention
from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_schemas.dtypes import DType
from kernelpost_testing.targets import CPU, GPU
from tests.compiler.attention_programs import (
    CAUSAL,
    FORMS,
    SCORES,
    lower_attention,
    make_masked_spec,
    select_sizes,
)
from tests.compiler.programs import Case, get_template_names, lower_spec
from tests.support.kernels import compile_cuda

PADDED = make_masked_spec("(j <= i) & (j >= L[a])", "L: i32[h]")
"""Causal with left padding, so the first `L[a]` rows are fully masked."""
DECODING = """Q: T[18 * h, d]; K: T[h, n, d]; V: T[h, n, e]; L: i32[h]
S[a, j] = where(j < L[a // 18], sum(Q[a, k] * K[a // 18, j, k] for k in range(d)) / 4, -inf)
P = softmax(S)
Y[a, c] = sum(P[a, j] * V[a // 18, j, c] for j in range(n))"""


@pytest.fixture
def harness(backend, monkeypatch):
    """Few compute units, so that a persistent block computes several tiles; and no minimum size on CPUs."""
    for name in ("MIN_QUERIES", "MIN_KEYS", "MIN_SCORES"):
        monkeypatch.setattr(cpu_attention, name, 0)
    return backend.with_target(compute_units=2)


def make_inputs(spec, dtype="float16", **sizes):
    inputs = Case(spec, select_sizes(spec, **sizes), dtype).make_inputs()
    return {name: values.astype(DType(dtype).numpy).astype(np.float64) for name, values in inputs.items()}


def run_attention(harness, spec, inputs, dtype="float16", **fields):
    outcome = harness.run_job(spec, inputs, dtype=dtype, artifacts=True, **fields)
    assert not outcome.failed, outcome.diagnostics
    assert "attention_" in outcome.artifacts.source
    return outcome.outputs["Y"].astype(np.float64)


def compute_attention(inputs, mask=True):
    with np.errstate(all="ignore"):
        scores = np.where(mask, inputs["Q"] @ inputs["K"].swapaxes(1, 2) / np.sqrt(inputs["Q"].shape[-1]), -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) @ inputs["V"]


def assert_padded_attention(harness, inputs, lengths, verify=True):
    queries, keys = np.ogrid[:150, :150]
    expected = compute_attention(inputs, (keys <= queries) & (keys >= np.reshape(lengths, (-1, 1, 1))))
    actual = run_attention(harness, PADDED, inputs | {"L": lengths}, verify=verify)
    np.testing.assert_allclose(actual, expected, rtol=2**-10, atol=2e-6)
    return actual


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("division after the product", "float16"),
        ("ranges and filters", "bfloat16"),
        ("grouped heads with a guarded bias", "float16"),
        ("odd transposed operands and a mask tensor", "float16"),
    ],
)
def test_each_form_matches_the_reference(harness, name, dtype):
    spec = FORMS[name]
    run_attention(harness, spec, make_inputs(spec, dtype), dtype, sizes=select_sizes(spec), verify=True)


def test_a_cast_rounds_the_probabilities(harness):
    spec = SCORES + "Y: f32[h, m, e] = bfloat16(softmax(S)) @ V"
    inputs = make_inputs(spec, "bfloat16", m=70, n=40)
    error = np.abs(run_attention(harness, spec, inputs, "bfloat16", verify=True) - compute_attention(inputs))
    assert (error <= 2**-8 * compute_attention(inputs | {"V": np.abs(inputs["V"])})).all()
    assert error.max() > 2**-13


def test_fully_masked_rows_are_nan(harness):
    actual = assert_padded_attention(harness, make_inputs(PADDED), [3, 140])
    assert np.isnan(actual).any(axis=2).sum(axis=1).tolist() == [3, 140]


def test_non_finite_inputs_give_what_numpy_gives(harness):
    inputs = make_inputs(PADDED)
    inputs["V"][0, 149, 0] = np.nan  # in a tile that the first queries skip
    inputs["V"][0, 140, 1], inputs["V"][1, 5, 2], inputs["V"][1, 70, 2] = np.inf, -np.inf, np.inf
    inputs["K"][0, 1, 0], inputs["K"][1, 145, 0], inputs["Q"][0, 20, 3] = np.nan, np.inf, np.nan
    actual = assert_padded_attention(harness, inputs, [2, 0])
    assert np.isnan(actual[0, :, 0]).all() and np.isposinf(actual[0, 140:, 1]).all() and np.isfinite(actual[0, 9, 2])


def test_large_scores_select_one_value(harness):
    inputs = make_inputs(PADDED)
    inputs["Q"], inputs["K"] = inputs["Q"] * 4096, inputs["K"] * 4096
    assert_padded_attention(harness, inputs, [0, 0], verify=False)  # `verify` has no bound for such scores


def test_small_probabilities_keep_their_bits(harness):
    """Probabilities near 2^-20 are float16 subnormals, and here they alone make up the result."""
    inputs = make_inputs(PADDED)
    inputs["Q"][..., 0], inputs["K"][..., 0], inputs["K"][:, 0, 0] = 8, 0, 7
    inputs["V"] = np.abs(inputs["V"]) * 8192
    inputs["V"][:, 0] = 0
    assert_padded_attention(harness, inputs, [0, 0])


def test_values_whose_unnormalized_sum_overflows(harness):
    spec = SCORES + "Y = softmax(S) @ V"
    inputs = make_inputs(spec, "bfloat16", m=20, n=40)
    inputs["V"][0, :, 3] = 2.0**127
    actual = run_attention(harness, spec, inputs, "bfloat16")
    np.testing.assert_allclose(actual, compute_attention(inputs), rtol=2**-8, atol=1e-5)


def test_keys_are_split_for_decoding(harness):
    spec, harness = DECODING, harness.with_target(compute_units=8)
    sizes = select_sizes(spec, n=800)
    assert get_template_names(lower_attention(spec, harness.target, n=800)) == ["attention", "merge"]
    run_attention(harness, spec, make_inputs(spec, n=800) | {"L": [790, 100]}, sizes=sizes, verify=True)


@pytest.mark.parametrize(("token_count", "block_count"), [(500, 3), (600, 15)])
def test_hopper_pairs_causal_tiles_or_gives_each_a_block(cuda, token_count, block_count):
    if not cuda.target.has_wgmma:
        pytest.skip("the CUDA device is not a Hopper GPU")
    hopper, sizes = cuda.with_target(compute_units=3), {"h": 3, "m": token_count, "n": token_count}
    assert lower_attention(CAUSAL, hopper.target, **sizes).launches[-1].grid[0] == block_count
    run_attention(hopper, CAUSAL, make_inputs(CAUSAL, **sizes), verify=True)


@pytest.mark.parametrize("target", [GPU, make_cuda_target(80), make_cuda_target(75), CPU])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_memory_is_linear_in_the_sequence(target, dtype):
    plan = lower_attention(CAUSAL, target, dtype, h=8, m=32768, n=32768, d=128, e=128)
    tensor_bytes = 4 * 8 * 32768 * 128 * DType(dtype).itemsize
    assert tensor_bytes <= sum(plan.allocations) < 1.01 * tensor_bytes


@pytest.mark.parametrize(
    ("dtype", "result", "product_count"),
    [
        ("float16", "Y = float16(softmax(S)) @ V", 1),
        ("float16", "Y = softmax(S) @ V", 2),
        ("bfloat16", "Y = softmax(S) @ V", 2),
        ("bfloat16", "Y: f32[h, m, e] = softmax(S) @ V", 3),
    ],
)
def test_probabilities_have_enough_terms(dtype, result, product_count):
    source = lower_attention(SCORES + result, make_cuda_target(80), dtype, e=16).source
    assert source.count("mma.sync") == 8 * (1 + product_count)


def test_float16_terms_are_not_used_for_an_output_of_greater_range():
    plan = lower_attention(SCORES + "Y: f32[h, m, e] = softmax(S) @ V", GPU)
    assert get_template_names(plan) == ["attention"] and "mma" not in plan.source
    assert "tensor-cores-unused" in [note.code for note in plan.diagnostics]


def test_fast_precision_uses_one_term():
    spec = SCORES + "Y = softmax(S) @ V"
    plan = lower_spec(spec, make_cuda_target(80), sizes=select_sizes(spec, e=16), precision="fast")
    assert plan.source.count("mma.sync") == 16


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma_async")])
def test_ptxas_neither_spills_nor_serializes(arch, instruction):
    sizes = {"h": 32, "m": 4096, "n": 4096, "d": 128, "e": 128}
    artifacts = compile_cuda(CAUSAL, arch, dtype="float16", sizes=sizes)
    assert not any(kernel.spill_bytes for kernel in artifacts.kernels)
    assert instruction in artifacts.source and "Performance Loss" not in artifacts.log
