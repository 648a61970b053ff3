"""`verify` passes what a right kernel may give, and fails planted errors."""

import json
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from pydantic import ValidationError

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_schemas.verification import Tolerance
from tests.compiler.reference.helpers import (
    evaluate,
    f16,
    f32,
    f64,
    i8,
    i32,
    inf,
    is_accepted,
    make_normal,
    make_whole_numbers,
    nan,
    softmax,
    verify,
)


def add_ulps(array, count):
    """`count` ULPs further from zero."""
    return (array.view(f"i{array.itemsize}") + count).view(array.dtype)


@pytest.mark.parametrize("dtype", [f16, bfloat16, f32, f64])
def test_exact_work_must_be_exact(block_size, dtype):
    body, inputs = (
        "Y = sqrt(abs(A * B + A)) / B",
        {"A": make_normal(9, 9, dtype=dtype), "B": make_normal(9, dtype=dtype)},
    )
    correct = evaluate(body, **inputs)
    assert is_accepted(body, inputs, correct)
    wrong = correct.copy()
    wrong[7, 2] = add_ulps(correct, 1)[7, 2]
    report, (error,) = verify(body, inputs, wrong)
    assert (report.mismatches, report.max_ulp, report.worst.position) == (1, 1, (7, 2))
    assert report.max_abs_error == abs(float(wrong[7, 2]) - float(correct[7, 2]))
    assert [(bin.label, bin.count) for bin in report.histogram if bin.count] == [("0", 80), ("1", 1)]
    assert (error.code, error.line) == ("mismatch", 2) and "`Y[7, 2]`" in error.message


def test_a_contraction_into_fma_is_caught():
    a, b = make_normal(500), make_normal(500, seed=1)
    assert not is_accepted("Y = A * B + A", {"A": a, "B": b}, f64(a) * b + a)


def test_the_other_precision_is_caught():
    body, inputs = "Y = A * A + A", {"A": make_normal(500, dtype=f16)}
    assert not is_accepted(body, inputs, evaluate(body, "wide", **inputs), precision="strict")
    assert not is_accepted(body, inputs, evaluate(body, "strict", **inputs), precision="wide")


def test_the_sign_of_zero_counts_unless_it_is_unspecified():
    inputs = {"A": f32([-0.0])}
    assert not is_accepted("Y = A * 2", inputs, [0.0])
    assert all(is_accepted("Y = 1 / maximum(A, 0)", inputs, [end]) for end in (-inf, inf))


@pytest.mark.parametrize(("dtype", "allowed"), [(f16, 1), (bfloat16, 1), (f32, 2)])
def test_a_function_has_its_bound_and_no_more(dtype, allowed):
    inputs = {"A": make_normal(300, dtype=dtype)}
    correct = evaluate("Y = exp(A)", **inputs)
    assert is_accepted("Y = exp(A)", inputs, add_ulps(correct, allowed))
    assert verify("Y = exp(A)", inputs, add_ulps(correct, allowed + 3))[0].mismatches == 300


@pytest.mark.parametrize(
    "body", ["floor(exp(A))", "float32(int32(exp(A)))", "where(exp(A) < 8, 7.0, 8.0)", "R[int8(exp(A))]"]
)
def test_a_step_on_an_uncertain_value_may_go_either_way(body):
    inputs = {"A": f32(np.log([8, 8.5])), "R": np.arange(10, dtype=f32)}
    assert [is_accepted(f"Y = {body}", inputs, [near, 8]) for near in (6, 7, 8, 9)] == [False, True, True, False]
    assert not is_accepted(f"Y = {body}", inputs, [8, 7])


def test_a_cast_beside_a_midpoint_may_go_either_way():
    body, inputs = "Y = float32(float16(exp2(A) * 2049)) - 2048", {"A": f32([0])}
    assert [is_accepted(body, inputs, [actual]) for actual in (-1, 0, 2, 4)] == [False, True, True, False]


def test_argmax_may_take_a_near_tie_but_not_a_later_true_one(block_size):
    x = np.zeros(60, f32)
    x[[30, 31]] = 1, add_ulps(f32([1]), 1)[0]
    assert [index for index in range(60) if is_accepted("Y = argmax(exp(A))", {"A": x}, index)] == [30, 31]
    assert [index for index in range(60) if is_accepted("Y = argmax(round(A))", {"A": x}, index)] == [30]


def test_a_histogram_of_uncertain_keys(block_size):
    body, inputs = "Y = scatter_add(1, int32(exp(A)), 4)", {"A": f32(np.log([0.5, 2, 3.5]))}
    assert is_accepted(body, inputs, [1, 0, 1, 1]) and is_accepted(body, inputs, [1, 1, 0, 1])
    assert not is_accepted(body, inputs, [2, 0, 1, 1])


@pytest.mark.parametrize("data", [make_normal(4096 * 32), np.full(4096 * 32, 0.1, f32)], ids=["random", "constant"])
def test_a_sum_in_any_blocked_order(data):
    for lanes in (32, 512):
        assert is_accepted("Y = sum(A)", {"A": data}, data.reshape(-1, lanes).cumsum(0)[-1].cumsum()[-1])
    assert not is_accepted("Y = sum(A)", {"A": data}, f16(data).cumsum()[-1])


def test_a_sum_of_whole_numbers_misses_no_term(block_size):
    assert not is_accepted("Y = sum(A)", {"A": np.ones(5000, f32)}, 4999)


def test_a_long_sum_must_be_blocked():
    data = np.full(1 << 22, 0.1, f32)
    assert not is_accepted("Y = sum(A)", {"A": data}, data.cumsum()[-1])


def test_a_sum_may_overflow_in_a_partial_sum():
    inputs = {"A": f32([3e38, 3e38, -3e38])}
    assert [is_accepted("Y = sum(A)", inputs, actual) for actual in (3e38, inf, nan, 0)] == [True, True, False, False]


def test_matmul():
    a, b = abs(make_normal(8, 512, dtype=f16)), abs(make_normal(512, 8, dtype=f16))
    body, inputs, truncated = "Y: f32[8, 8] = A @ B", {"A": a, "B": b}, np.zeros((8, 8))
    for k in range(512):  # as a tensor core may: toward zero
        truncated = ((truncated + f64(a[:, k, None]) * b[k]).view(np.int64) >> 29 << 29).view(f64)
    assert is_accepted(body, inputs, truncated)
    assert not is_accepted(body, inputs, f32(a[:, 1:]) @ f32(b[1:]))
    assert not is_accepted(body, inputs, (a[:, :, None] * b).cumsum(1)[:, -1])


@pytest.mark.parametrize("size", [1, 1e25], ids=["regrouped", "overflows as written"])
def test_a_product_of_three_factors(block_size, size):
    a, b, c = make_normal(9, 20) * f32(size), make_normal(20, 11) * f32(size), make_normal(11) / f32(size)
    body, inputs = "Y[i, j] = sum(A[i, k] * B[k, j] * C[j] for k in range(20))", {"A": a, "B": b, "C": c}
    terms = a[:, :, None] * b * c
    assert is_accepted(body, inputs, terms.sum(1))
    assert not is_accepted(body, inputs, (a @ (b * c)) * 1.0001)


def test_tf32_is_caught():
    a, b = make_normal(16, 64), make_normal(64, 16)
    assert is_accepted("Y = A @ B", {"A": a, "B": b}, a @ b)
    assert not is_accepted("Y = A @ B", {"A": a, "B": b}, f32(f16(a)) @ f32(f16(b)))


@pytest.mark.parametrize(("dtype", "length"), [(f16, 4096), (bfloat16, 50_000), (f32, 1 << 20)])
def test_zeros_never_pass_for_a_softmax(dtype, length):
    body, x = "Y = softmax(A, axis=0)", make_normal(length, dtype=dtype)
    assert is_accepted(body, {"A": x}, softmax(f32(x)))
    assert verify(body, {"A": x}, np.zeros(length))[0].mismatches == length
    assert not is_accepted(body, {"A": x}, softmax(f32(x)), expect={"Y": np.zeros(length)}, against_reference=False)
    assert not is_accepted(body, {"A": x}, softmax(f32(x)) * 1.02)


def test_causal_attention_is_bounded_tightly():
    q, k, v = (make_normal(33, 16, seed=seed) for seed in range(3))
    body = "S = Q @ K.T / 4; M[i, j] = where(j <= i, S[i, j], -inf); Y = softmax(M, axis=-1) @ V"
    correct = softmax(np.where(np.tri(33, dtype=bool), q @ k.T / 4, f32(-inf))) @ v
    assert is_accepted(body, {"Q": q, "K": k, "V": v}, correct)
    assert verify(body, {"Q": q, "K": k, "V": v}, correct + 1e-4)[0].mismatches == correct.size


def test_elements_without_a_bound_are_counted():
    report, (note,) = verify("Y = 1 / (exp(A) - 1)", {"A": f32([1e-9, 1])}, [123, 1 / np.expm1(1)])
    assert (report.mismatches, report.unbounded, note.code) == (0, 1, "unbounded")


def test_a_device_that_flushes_subnormals_gets_wider_bounds():
    inputs, inexact_target = (
        {"A": f32([1e-39, 1])},
        replace(make_cuda_target(90), subnormals=False, exact_division=False),
    )
    actual = np.array([0, add_ulps(f32([1 / 3]), 2)[0]])
    assert verify("Y = A / 3", inputs, actual)[0].mismatches == 2
    assert is_accepted("Y = A / 3", inputs, actual, target=inexact_target)


def is_expectation_accepted(body, inputs, expected, **options):
    expect = {"Y": np.asarray(expected)}
    return is_accepted(body, inputs, evaluate(body, **inputs), expect=expect, against_reference=False, **options)


def test_expect_is_rounded_and_may_come_from_float64():
    a, b = make_normal(999), make_normal(999, seed=1)
    assert is_expectation_accepted("Y = A * B + A * 0.1", {"A": a, "B": b}, f64(a) * b + f64(a) * 0.1)
    assert is_expectation_accepted("Y = A / 3", {"A": f16([1, 65504])}, [1 / 3, 65504 / 3])
    assert is_expectation_accepted("Y = A * A", {"A": f16([300])}, [90000.0])
    assert not is_expectation_accepted("Y = A + B", {"A": a, "B": b}, add_ulps(a + b, 1))
    assert not is_expectation_accepted("Y = A * 2 * 4", {"A": a}, add_ulps(a * 8, 1))


def test_expected_integers_must_be_equal():
    assert not is_expectation_accepted("Y = int32(exp(A))", {"A": f32([np.log(8)])}, [7])


def test_a_right_expectation_does_not_excuse_a_wrong_kernel():
    report, _ = verify("Y = exp(A)", {"A": f32([0])}, [2], expect={"Y": f32([1])}, against_reference=False)
    assert (report.against, report.mismatches) == ("expect", 1)
    report, _ = verify("Y = exp(A)", {"A": f32([0])}, [2], expect={"Y": f32([2])})
    assert (report.against, report.mismatches) == ("reference", 1)


@pytest.mark.parametrize(
    ("tolerance", "allowed"),
    [({"ulp": 2}, (1023, 1026)), ({"atol": 3}, (1021, 1027)), ({"rtol": 2**-8, "atol": 1}, (1019, 1029))],
)
def test_a_tolerance_replaces_the_bound(tolerance, allowed):
    actual, options = (
        f16([*allowed, allowed[0] - 0.5, allowed[1] + 1, nan]),
        {"tolerance": {"Y": Tolerance(**tolerance)}},
    )
    report, _ = verify("Y = A * 2", {"A": f16([512] * 5)}, actual, **options)
    assert (report.mismatches, report.worst.allowed) == (3, allowed)


@pytest.mark.parametrize("fields", [{}, {"ulp": 1, "rtol": 1}, {"atol": -1}, {"rtol": nan}])
def test_a_tolerance_must_make_sense(fields):
    with pytest.raises(ValidationError):
        Tolerance(**fields)


def test_non_finite_values_are_valid_json():
    report, _ = verify("Y = A * 1", {"A": f64([inf, 1.7e308, nan])}, [nan, -1.7e308, nan])
    read = json.loads(report.model_dump_json(), parse_constant=pytest.fail)
    assert (read["mismatches"], read["worst"]["got"], read["worst"]["expected"]) == (2, "NaN", "Infinity")


WARNINGS = [
    ("Y = exp(A)", f16([1, 12, 13]), "overflow", "the output `Y` overflowed float16 for 2 values"),
    ("Y = exp(A)", f32([1, 100, inf]), "overflow", "`exp` overflowed float32 for 1 value"),
    ("Y = float16(A)", f32([1e-9, 0]), "underflow", "a conversion underflowed to zero in float16 for 1 value"),
    ("Y = A * A", f32([1e-30, 0]), "underflow", "`*` underflowed to zero in float32 for 1 value"),
    ("Y = sqrt(A) + 1", f32([-1, nan, -4]), "nan", "`sqrt` gave NaN for 2 values"),
    ("Y = sum(A)", f32([inf, -inf]), "nan", "`sum` gave NaN for 1 value"),
    ("Y = sum(A)", f32([3e38, 3e38]), "overflow", "`sum` overflowed float32 for 1 value"),
    ("Y = A + A", i8([100, 1, -100]), "integer-wrap", "`+` wrapped around in int8 for 2 values"),
    ("Y = int8(A)", i32([128, -128]), "integer-wrap", "a conversion wrapped around in int8 for 1 value"),
    ("Y = sum(A)", np.int64([2**62] * 2), "integer-wrap", "`sum` wrapped around in int64 for 1 value"),
    ("Y = A[A]", i32([-1, 0]), "negative-index", "an index of `A` was negative, and counted from the end, for 1 value"),
    ("Y: f32[3, 99]; Y[i, j] = log(A[i]) * j", f32([-1, -1, 1]), "nan", "`log` gave NaN for 2 values"),
]


@pytest.mark.parametrize(("body", "values", "code", "message"), WARNINGS)
def test_warnings(block_size, body, values, code, message):
    _, diagnostics = verify(body, {"A": values}, evaluate(body, A=values))
    assert [(each.code, each.message, each.line) for each in diagnostics] == [(code, message, 2)]


@pytest.mark.parametrize("body", ["Y[i] = log(A[i]) if A[i] >= 0 else A[-1]", "Y = 1 / A", "Y = softmax(A, axis=0)"])
def test_no_false_warnings(body):
    inputs = {"A": make_whole_numbers(50)}
    assert verify(body, inputs, evaluate(body, **inputs))[1] == []


def test_underflows_of_inputs_are_reported_at_their_declaration():
    _, (warning,) = verify("Y = A + 1", {"A": f16([0])}, [1], input_underflows={"A": 1})
    assert (warning.code, warning.line) == ("underflow", 1)
