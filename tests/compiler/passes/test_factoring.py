"""Sums of three or more factors, which become chains of matrix products."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from kernelpost_compiler.backends.cpu import backend as cpu_backend
from kernelpost_compiler.backends.gpu import backend as gpu_backend
from kernelpost_compiler.passes import factoring
from kernelpost_testing.targets import CPU, GPU
from tests.compiler.programs import Case, lower_spec

TINY, HUGE = 2.0**-100, 2.0**100
WEIGHTED = "A: T[m, k]; B: T[k, n]; D: T[k]; Y[i, j] = sum(A[i, q] * B[q, j] * D[q] for q in range(k))"
BILINEAR = """
X: T[m, k]; W: T[k, n]; Z: T[m, n]
Y[i] = sum(X[i, p] * W[p, q] * Z[i, q] for p in range(k) for q in range(n))
"""
CHAIN = """
A: T[m, k]; B: T[k, k]; C: T[k, n]
Y[i, j] = sum(A[i, p] * B[p, q] * C[q, j] for p in range(k) for q in range(k))
"""


def is_factored(spec, target, sizes=None):
    return "Y.max" in dict(lower_spec(spec, target, "float32", sizes, trace=True).stages)["reshape reductions"]


@pytest.fixture
def factoring_without_thresholds(monkeypatch):
    monkeypatch.setattr(factoring, "MIN_TERMS", 0)
    monkeypatch.setattr(factoring, "MIN_SPEEDUP", 0)
    for module in (cpu_backend, gpu_backend):

        def make_heuristics(target, make_original=module._make_heuristics):
            return replace(make_original(target), min_factoring_results=0)

        monkeypatch.setattr(module, "_make_heuristics", make_heuristics)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_only_profitable_sums_are_factored(target):
    assert all(is_factored(spec, target, {"m": 2**15, "k": 512, "n": 512}) for spec in (WEIGHTED, BILINEAR, CHAIN))
    assert not is_factored(WEIGHTED.replace("B[q, j] * D[q]", "D[q] * B[q, j]"), target)
    assert not is_factored(BILINEAR, target, {"m": 1})


@pytest.mark.parametrize("seed", range(6))
def test_random_products(backend, factoring_without_thresholds, seed):
    random = Random(seed)
    factors = ["ip", "pq", "qj", *random.sample(["i", "p", "q", "ij", "iq", "jp"], random.randint(0, 2))]
    random.shuffle(factors)
    inputs = [f"F{position}: T[{', '.join('n' + axis for axis in axes)}]" for position, axes in enumerate(factors)]
    term = " * ".join(f"F{position}[{', '.join(axes)}]" for position, axes in enumerate(factors))
    spec = "; ".join([*inputs, f"Y[i, j] = sum({term} for p in range(np) for q in range(nq))"])
    sizes = {"n" + axis: random.choice([2, 9, 20]) for axis in "ijpq"}
    assert is_factored(spec, CPU, sizes)
    Case(spec, sizes, random.choice(["float16", "float32"])).assert_correct(backend)


@pytest.mark.parametrize(("a", "b", "d"), [(TINY, HUGE, TINY), (HUGE, TINY, HUGE), (HUGE, HUGE, TINY), (np.inf, 0, 1)])
def test_extreme_factors_are_multiplied_as_written(backend, factoring_without_thresholds, a, b, d):
    inputs = {"A": np.full((8, 16), a), "B": np.full((16, 16), b), "D": np.full(16, d)}
    with np.errstate(all="ignore"):
        expected = np.float32(a) * np.float32(b) * np.float32(d) * 16
    np.testing.assert_array_equal(backend.run(WEIGHTED, inputs, dtype="float32")["Y"], np.full((8, 16), expected))


def test_terms_that_cancel_give_a_positive_zero(opencl, factoring_without_thresholds):
    spec = WEIGHTED.replace("D: T[k]", "D: T[k]; S: T[n]").replace("* D[q]", "* D[q] * S[j]")
    inputs = {"A": np.ones((8, 8)), "B": np.ones((8, 16)), "D": [1, -1] * 4, "S": np.full(16, -1)}
    assert not np.signbit(opencl.run(spec, inputs, dtype="float32")["Y"]).any()


def test_verify_accepts_the_reassociated_order(opencl, factoring_without_thresholds):
    """As written, every term is a whole number."""
    inputs = {"A": np.full((8, 8), 1 / 3), "B": np.full((8, 16), 3), "D": np.full(8, 7)}
    assert opencl.run_job(WEIGHTED, inputs, dtype="float32", verify=True).verification.passed
