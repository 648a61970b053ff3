"""No template adds small terms one by one to a large running sum."""

import numpy as np
import pytest

LARGE = 2**24
"""Adding 1 to it in float32 changes nothing, so each addition that a template makes directly to it loses 1."""
MAX_ADDITIONS = 4096
N = 2**17


def make_terms(*shape, dtype=np.float32, large=LARGE):
    """Return ones, with `large` at index 0 of the first axis."""
    terms = np.ones(shape, dtype)
    terms[0] = large
    return terms


def assert_few_terms_lost(actual, term_count, large=LARGE):
    assert np.abs(np.asarray(actual, np.float64) - (large + term_count - 1)).max() <= MAX_ADDITIONS


def test_cumsum_of_ones_past_2_to_the_24_is_exact(cpu):
    spec = "X: f32[n, 2]; X[i, j] = 1; Y = cumsum(X, axis=0)[-1]"
    assert cpu.run(spec, sizes={"n": 17_000_000})["Y"].tolist() == [17_000_000] * 2


@pytest.mark.parametrize("shape", [(N,), (N + 5,), (20_000, 2), (9000, 70)], ids=str)
def test_scan_adds_its_chunks_running_total_to_the_carry(backend, shape):
    spec = f"X: f32[{', '.join('nc'[: len(shape)])}]; Y = cumsum(X, axis=0)"
    terms = make_terms(*shape)
    actual = backend.with_target(vector_bytes=16).run(spec, {"X": terms})["Y"]
    errors = np.abs(actual - np.cumsum(terms, axis=0, dtype=np.float64))
    assert errors.max() <= 1024
    assert np.abs(actual[-1] - actual[-9] - 8).max() <= 2, "the last terms are lost beside the carry"


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("X: f32[n]; Y = sum(X)", (N,)),
        ("X: f32[n]; Y: f32[2]; Y[i] = sum(X[k] for k in range(n - i * i))", (N,)),
        ("X: f32[n, c]; Y = sum(X[k, j] for k in range(n) for j in range(c) if j == 0)", (20_000, 16)),
        ("X: f32[n, c]; Y = sum(X, axis=0)", (9000, 160)),
        ("X: f32[n, c]; Y: f32[2, c]; Y[i, j] = sum(X[k, j] for k in range(n - i * i))", (9000, 160)),
        ("X: f32[n]; Y: f32[1]; Y[i] = sum(X[k] for k in range(n)); Y.unroll(i)", (N,)),
    ],
    ids=["row", "row of varying length", "row with an outer loop", "columns", "columns of varying length", "scheduled"],
)
def test_reduction_is_blocked(backend, spec, shape):
    device = backend.with_target(vector_bytes=16, compute_units=1, max_threads=8)
    assert_few_terms_lost(device.run(spec, {"X": make_terms(*shape)})["Y"], shape[0])


@pytest.mark.parametrize("stop", ["n", "L[0]"])
def test_serial_sum_blocks_the_totals_of_its_blocks(cpu, stop):
    """Each 4,096 terms add up to 1."""
    term = f"float32({LARGE}) if k == 0 else 2.0**-12"
    spec = f"L: i64[1]; Y: f32[1]; Y[i] = sum(({term}) for k in range({stop})) + L[i] * 0; Y.unroll(i)"
    sizes = {"n": 2**26} if stop == "n" else {}
    assert_few_terms_lost(cpu.run(spec, {"L": [2**26]}, sizes=sizes)["Y"], 2**14)


@pytest.mark.parametrize(("outer", "inner"), [(1, 16_000), (2, 40_000)])
def test_contraction_is_blocked(backend, outer, inner):
    spec = """
        A: f32[p, m, k]; B: f32[p, n, k]
        Y[i, j] = sum(A[u, i, v] * B[u, j, v] for u in range(p) for v in range(k))
    """
    a, b = np.ones((outer, 8, inner)), np.ones((outer, 8, inner))
    a[0, :, 0] = LARGE
    actual = backend.with_target(compute_units=1).run(spec, {"A": a, "B": b}, tuning={"Y.chunks": 1})["Y"]
    assert_few_terms_lost(actual, outer * inner)


@pytest.mark.parametrize("row_count", [1, 4000])
@pytest.mark.parametrize(("dtype", "has_float64"), [("float32", True), ("float32", False), ("float64", True)])
def test_scatter_into_one_row_is_blocked_or_compensated(backend, dtype, has_float64, row_count):
    large = LARGE if dtype == "float32" else 2**53
    inputs = {"V": make_terms(30_000, dtype=dtype, large=large), "K": np.zeros(30_000)}
    spec = f"V: {dtype}[n]; K: i32[n]; Y = scatter_add(V, K, {row_count})"
    assert_few_terms_lost(backend.with_target(float64=has_float64).run(spec, inputs)["Y"][0], 30_000, large)


def test_compensated_scatter_keeps_an_infinity(backend):
    inputs = {"V": make_terms(9000, dtype=np.float64, large=np.inf), "K": np.zeros(9000)}
    assert backend.run("V: f64[n]; K: i32[n]; Y = scatter_add(V, K, 4000)", inputs)["Y"][:2].tolist() == [np.inf, 0]
