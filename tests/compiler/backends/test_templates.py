"""Every template against the reference evaluation."""

import numpy as np
import pytest

from kernelpost_compiler import frontend
from kernelpost_compiler.options import Options
from kernelpost_compiler.pipeline import lower_program
from kernelpost_schemas.dtypes import DType
from tests.compiler.programs import CASES, CONVOLUTION, SCALED, Case


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(backend, name):
    CASES[name].assert_correct(backend, artifacts=True)


@pytest.mark.parametrize("name", ["map with a tail", "softmax", "transpose", "matmul", "matmul of float32"])
def test_every_tuning_candidate_is_correct(device, name):
    case = CASES[name]
    program = frontend.check(case.spec, dtype=DType(case.dtype), sizes=case.sizes)
    parameters = lower_program(program, device.target, Options()).tuning_parameters
    assert parameters
    for key, parameter in parameters.items():
        for value in set(parameter.candidates) - {parameter.value}:
            case.assert_correct(device, tuning={key: value})


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference_at_another_vector_width(cpu, name):
    other = 64 if cpu.target.vector_bytes == 32 else 32
    CASES[name].assert_correct(cpu.with_target(kind="cpu", vector_bytes=other, compute_units=16))


def test_scaled_matmul_recomputes_sums_that_overflow_before_scaling(backend):
    a, scales = np.full((8, 16), 2.0**63), [2.0**-10, 0, np.inf, -1, 1, 1, 1, 1]
    b = a.copy()
    b[2, 0], b[3] = -1, 0
    result = backend.run(SCALED, {"A": a, "B": b, "S": scales}, dtype="float32")["Y"][0]
    np.testing.assert_array_equal(result[:5], [2.0**120, 0, np.nan, 0, np.inf])
    assert not np.signbit(result[3])


@pytest.mark.parametrize("key", [2**32 + 1, -(2**32) + 1, 2**31, -(2**63)])
def test_int64_index_with_valid_low_word_is_out_of_bounds(backend, key):
    outcome = backend.run_job("E: f32[v]; K: i64[n]; Y = E[K]", {"E": np.ones(4), "K": [0] * 20 + [key]})
    assert [diagnostic.code for diagnostic in outcome.diagnostics if diagnostic.severity == "error"] == [
        "index-out-of-bounds"
    ]


@pytest.mark.parametrize("spec", ["E: f32[v]; K: i64[n]; Y = E[K]", "E: f32[v, 40]; K: i64[n]; Y = E[K] + 1"])
@pytest.mark.parametrize("key", [4, -5])
def test_index_one_past_either_end_is_out_of_bounds(backend, spec, key):
    inputs = {"E": np.ones((4, 40) if "40" in spec else 4), "K": [3, -4, key]}
    assert backend.run_expecting_error(spec, inputs).code == "index-out-of-bounds"


@pytest.mark.parametrize("count", [15, 16, 17, 40, 600, 601])
def test_sum_with_data_dependent_length(backend, count):
    spec, inputs = "X: f32[n]; L: i32[r]; Y[i] = sum(X[k] for k in range(L[i]))", {"X": np.arange(600), "L": [count]}
    if count > 600:
        assert backend.run_expecting_error(spec, inputs).code == "index-out-of-bounds"
    else:
        assert backend.run(spec, inputs)["Y"].tolist() == [sum(range(count))]


def test_range_whose_length_overflows_is_empty(backend):
    spec = "X: f32[n]; P: i64[2]; Y = sum(X[k] for k in range(P[0], P[1]))"
    assert backend.run(spec, {"X": [1, 2], "P": [2**63 - 1, -(2**63)]}, verify=True)["Y"] == 0


def test_chunked_running_maximum_propagates_nan(backend):
    values = np.random.default_rng(0).standard_normal(140_001, np.float32) - 9
    values[100_000] = np.nan
    result = backend.run("X: f32[n]; Y: f32[n]; Y[i] = max(X[k] for k in range(i + 1))", {"X": values})["Y"]
    np.testing.assert_array_equal(result, np.maximum.accumulate(values))


def test_padding_does_not_turn_an_infinite_weight_into_nan(backend):
    weights = np.ones((4, 2, 3, 3))
    weights[0, 0, 0, 0] = np.inf
    result = backend.run(CONVOLUTION, {"X": np.ones((1, 2, 5, 16)), "K": weights}, dtype="float16")["Y"]
    assert result[0, 0, :2, :2].tolist() == [[8, 12], [12, np.inf]]


def test_inputs_beyond_the_argument_limit_are_pooled(backend):
    names = [f"A{number}" for number in range(140)]
    spec = "; ".join(f"{name}: T[n]" for name in names) + f"; Y = concat([{', '.join(names)}]); s = sum(Y); return Y, s"
    Case(spec, {"n": 3}).assert_correct(backend.with_target(parameter_bytes=1024))


def test_indices_past_32_bits(backend):
    spec = "Y: int64[n]; Y[i] = sum(i * 3_000_000_000 + k for k in range(2**31, 2**31 + 20))"
    expected = np.arange(40) * 60_000_000_000 + 20 * 2**31 + 190
    assert backend.run(spec, sizes={"n": 40})["Y"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "spec",
    [
        "X: f32[n]; Y = cumsum(X, axis=0)[-1:]",
        "X: f32[n]; K: i32[n]; K2 = K * 0; Y = scatter_add(X, K2, 1)",
        "X: f32[n]; K: i32[n]; V: f32[n, 16] = 1; Y = scatter_add(V * X[:, None], K, n // 8)[:, 0]",
        "X: f32[n]; Y: f32[1]; Y[i] = sum(X[k] for k in range(n)); Y.unroll(i)",
    ],
    ids=["scan", "scatter", "sorted scatter", "scheduled"],
)
def test_long_sums_do_not_stagnate(opencl, spec):
    terms = np.ones(2**21, np.float32)
    terms[0] = 2**24
    inputs = {"X": terms} | ({"K": np.zeros(2**21)} if "K" in spec else {})
    assert abs(opencl.run(spec, inputs)["Y"][0] - (2**24 + 2**21)) <= 4096


def test_scattered_subnormals_are_kept(backend):
    result = backend.run("V: f32[n]; K: i32[n]; Y = scatter_add(V, K, 2)", {"V": [2**-140] * 3, "K": [1, 0, 1]})
    assert result["Y"].tolist() == [2**-140, 2**-139]
