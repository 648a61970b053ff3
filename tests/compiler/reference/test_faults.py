"""The reference names the first run-time fault, and evaluates no more than it must to find it."""

import numpy as np
import pytest

from kernelpost_compiler.reference import faults, locate_fault, stages
from kernelpost_schemas.diagnostics import DiagnosedError
from tests.compiler.reference.helpers import evaluate, f32, i32, is_accepted, make_program, make_whole_numbers, verify

INPUTS = {
    "A": f32([1, 2, 3]),
    "M": make_whole_numbers(40, 30),
    "K": i32([0, -3, 977, -4, 0]),
    "U": np.uint64([2**64 - 1]),
}
FAULTS = {
    "Y[i] = A[K[i]]": "index 977 is out of range for `A`, whose extent is 3, at `Y[2]`",
    "Y = A[K[3:]]": "index -4 is out of range for `A`, whose extent is 3, at `Y[0]`",
    "Y = A[U]": "index 18446744073709551615 is out of range for `A`, whose extent is 3, at `Y[0]`",
    "Y: f32[3]; Y[i] = A[i - 1]": "index -1 is out of range for `A`, whose extent is 3, at `Y[0]`",
    "Y: f32[40, 30]; Y[i, j] = M[0, 2 * i + j]": (
        "index 30 is out of range for axis 1 of `M`, whose extent is 30, at `Y[1, 28]`"
    ),
    "Y: f32[4]; Y[i] = sum(A[i + k] for k in range(2))": (
        "index 3 is out of range for `A`, whose extent is 3, at `Y[2]` with k = 1"
    ),
    "Y: f32[3]; Y[i] = sum(A[k] for k in range(i, i + 2))": (
        "index 3 is out of range for `A`, whose extent is 3, at `Y[2]` with k = 3"
    ),
    "Y = scatter_add(K, K, 5)": (
        "index 977 is out of range for the result of `scatter_add`, whose extent is 5, at position 2 of the keys"
    ),
    "Y: i32[5]; Y[i] = 7 % K[i] if i > 0 else 0": "the divisor of `%` is 0, at `Y[4]`",
    "Y: f32[4]; Y[i] = max(A[k] for k in range(i, 3))": "`max` has no values to choose from, at `Y[3]`",
    "Y = argmin(A[k] for k in range(3) if A[k] > 5)": "`argmin` has no values to choose from, in `Y`",
}
FAULTLESS = [
    "Y[i] = A[K[i]] if -3 <= K[i] < 3 else 0",
    "Y[i] = K[i] != 0 and 7 // K[i] > 1",
    "Y = sum(A[K[k]] for k in range(5) if abs(K[k]) < 4)",
    "Y: f32[3]; Y[i] = sum(A[K[2]] for k in range(i, 0))",
    "Y: f32[3]; Y[i] = max((A[k] for k in range(i + 1)), default=A[K[2]])",
    "Y: f32[0]; Y[i] = A[K[2]]",
    "Unused = A[K]; Y = A + 1; return Y",
]


@pytest.mark.parametrize("body", FAULTS)
def test_the_first_fault_is_named(block_size, body):
    fault = locate_fault(make_program(body, INPUTS), INPUTS)
    assert (fault.message, fault.line) == (FAULTS[body], 2)
    with pytest.raises(DiagnosedError) as raised:
        evaluate(body, **INPUTS)
    assert raised.value.diagnostics == (fault,)


@pytest.mark.parametrize("body", FAULTLESS)
def test_what_is_not_evaluated_raises_nothing(block_size, body):
    assert locate_fault(make_program(body, INPUTS), INPUTS) is None


def test_a_bad_label_is_found_without_the_logits(monkeypatch):
    monkeypatch.setattr(stages, "_evaluate_stage", None)
    body = "Z = log_softmax(M[:5] @ M.T, axis=-1); Y = mean(Z[i, K[i]] for i in range(5))"
    assert "977" in locate_fault(make_program(body, INPUTS), INPUTS).message


def test_triangular_ranges_are_not_walked(monkeypatch):
    monkeypatch.setattr(faults, "_search_site", None)
    assert locate_fault(make_program("Y: f32[3]; Y[i] = sum(A[k] for k in range(i + 1))", INPUTS), INPUTS) is None


def test_verify_reports_a_fault_that_the_kernel_missed():
    with pytest.raises(DiagnosedError, match="977"):
        verify("Y = A[K]", INPUTS, np.zeros(5))


def test_verify_accepts_a_kernel_that_rounded_past_a_fault():
    inputs = {"A": f32([1, 2, 3]), "X": f32([np.log(3)])}
    assert locate_fault(make_program("Y = A[int32(exp(X))]", inputs), inputs)
    assert is_accepted("Y = A[int32(exp(X))]", inputs, [3])
