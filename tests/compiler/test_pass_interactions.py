"""Interactions of passes and templates that random specs rarely reach."""

import re
from dataclasses import replace

import pytest

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_testing.targets import CPU, GPU
from tests.compiler.programs import Case, get_template_names, lower_spec

INTERACTION_CASES = {
    "a negative dividend in a loop of one turn": Case(
        "A: i64[n]; Y[i] = A[i] + sum((u - 3) // 2 * A[j] for u in range(1) for j in range(n) if j != i)", {"n": 40}
    ),
    "a division inlined on the side not taken": Case(
        "A: T[n]; B: T[n]; B[j] = A[j // 3 + 1]; Y: T[n]; Y[i] = B[i - 1] if i > 0 else 0", {"n": 64}, "float32"
    ),
    "a remainder that never comes round": Case(
        "A: T[2, c]; Y: T[16]; Y[i] = A[i // 8 % 8, 0]", {"c": 2**20}, "float32"
    ),
    "a serial reduction of a kept line": Case(
        "X: f32[r, c]; W: f64[c, r]; E = exp(X); s = sum(E, axis=1, keepdims=True)\n"
        "t[i] = sum(E[i, k] * W[k, i] for k in range(c)); Y = E / s",
        {"r": 40, "c": 20},
    ),
    "a running sum of ragged sums": Case(
        "A: i32[n]; P: i32[n]; Y: i64[n]; Y[i] = sum(sum(A[j] for j in range(P[k])) for k in range(i))", {"n": 64}
    ),
    "a running sum of sums with divided bounds": Case(
        "A: i32[n]; Y: i64[n]; Y[i] = sum(sum(A[j] for j in range(k // 3)) for k in range(i))", {"n": 64}
    ),
    "a running sum of a function of the other axis": Case(
        "G: T[c]; Y: T[300, c]; Y[i, j] = sum(exp(G[j]) for k in range(i + 1))", {"c": 200}, "float32"
    ),
    "column sums of one vector": Case("X: T[r, 4]; s = sum(X, axis=0); at = argmax(X, axis=0)", {"r": 3000}),
    "a strided operand of a matrix product": Case(
        "A: T[k, m]; B: T[k, n]; Y = A[:, ::9].T @ B", {"k": 32, "m": 144, "n": 16}
    ),
    "a small extent of large sizes": Case("Y: i64[n - m]; Y[i] = i", {"n": 2**40, "m": 2**40 - 100}),
    "factors far past the extent": Case(
        "A: T[n]; Y[i] = A[i]; a, b = Y.split(i, 2**31 - 1); c, d = Y.split(a, 2**31 - 1); e, f = Y.split(c, 2**30)",
        {"n": 20},
    ),
}


@pytest.mark.parametrize("name", INTERACTION_CASES)
def test_matches_the_reference(backend, name):
    INTERACTION_CASES[name].assert_correct(backend, artifacts=True)


@pytest.mark.parametrize("name", INTERACTION_CASES)
def test_lowers_for_cuda(name):
    case = INTERACTION_CASES[name]
    assert lower_spec(case.spec, GPU, case.dtype, case.sizes, trace=True).launches


def test_inlining_limits_branch_nesting_depth(opencl):
    choices = " ".join(f"{number} if A[0] == {number} else" for number in range(140))
    spec = f"A: i32[n]; B: i32[n]; B[i] = {choices} A[i]; Y[i] = A[i] + ({choices} B[i])"
    assert opencl.run(spec, {"A": [-1, 5]})["Y"].tolist() == [-2, 10]


def test_strided_tensor_core_operand_is_packed():
    case = INTERACTION_CASES["a strided operand of a matrix product"]
    assert len(get_template_names(lower_spec(case.spec, GPU, sizes=case.sizes | {"n": 128}))) == 2


def test_many_reductions_fit_local_memory():
    target = replace(GPU, language="opencl", arch=0, shared_bytes=32 * 1024)
    spec = "X: f64[r, c]\n" + "\n".join(f"Y{number} = argmax(X * {number + 2}, axis=1)" for number in range(24))
    plan = lower_spec(spec, target, sizes={"r": 200, "c": 8192})
    arrays = re.findall(r"local (\w+) \w+\[(\d+)\]", plan.source)
    assert len(plan.launches) == 1
    assert 0 < sum({"int": 4, "double": 8}[name] * int(length) for name, length in arrays) <= target.shared_bytes


def test_schedule_with_exponential_index_is_rejected():
    rounds = [
        f"a{k}, b{k} = Y.split(f{k}, {2 + k % 3}); Y.reorder(b{k}, a{k}); f{k + 1} = Y.fuse(b{k}, a{k})"
        for k in range(21)
    ]
    with pytest.raises(DiagnosedError) as raised:
        lower_spec("\n".join(["A: T[n]; Y[f0] = A[f0]", *rounds]), CPU)
    assert [diagnostic.code for diagnostic in raised.value.diagnostics] == ["bad-schedule"]
