"""`scatter_add` on GPUs: in shared memory, after a sort, and with integer atomics."""

import re

import numpy as np
import pytest

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from tests.compiler.programs import SCATTER, get_template_names, lower_spec
from tests.support.kernels import compile_cuda

H100 = make_cuda_target(90)


def make_keys(random, term_count, row_count):
    """Return keys of both signs, half of which select row 1."""
    return np.where(random.random(term_count) < 0.5, 1, random.integers(-row_count, row_count, term_count))


def scatter_with_numpy(values, keys, row_count):
    expected = np.zeros((row_count, *values.shape[1:]), np.float64 if values.dtype.kind == "f" else values.dtype)
    np.add.at(expected, keys, values)
    return expected


@pytest.mark.parametrize(
    ("term_count", "width", "row_count"),
    [(9001, 1, 200), (3000, 37, 7), (9001, 1, 900), (9001, 3, 1000), (70_001, 1, 9000), (2000, 8, 1000)],
)
def test_float_scatter_is_accurate_and_repeatable(backend, term_count, width, row_count):
    random = np.random.default_rng(term_count)
    values = random.standard_normal((term_count, width), np.float32)
    keys = make_keys(random, term_count, row_count)
    for row, special_terms in {2: [np.inf], 3: [np.inf, -np.inf], 4: [np.nan]}.items():
        values[np.flatnonzero(keys == row)[: len(special_terms)], 0] = special_terms[: np.sum(keys == row)]
    values[keys % row_count == 5] = 2**-140
    fields = {"dtype": "float32", "sizes": {"r": row_count}}
    first, second = (backend.run(SCATTER, {"V": values, "K": keys}, verify=True, **fields)["Y"] for _ in range(2))
    assert first.tobytes() == second.tobytes()
    with np.errstate(invalid="ignore"):
        expected = scatter_with_numpy(values, keys, row_count)
    np.testing.assert_allclose(first, expected, rtol=1e-5, atol=1e-3)
    np.testing.assert_array_equal(first[5], expected[5])


@pytest.mark.parametrize(("width", "row_count"), [(1, 100), (3, 100), (1, 20_000)])
def test_integer_scatter_carries_between_words(backend, width, row_count):
    random = np.random.default_rng(width)
    values, keys = random.integers(-(2**63), 2**63, (9001, width)), make_keys(random, 9001, row_count)
    actual = backend.run(SCATTER, {"V": values, "K": keys}, dtype="int64", sizes={"r": row_count})["Y"]
    np.testing.assert_array_equal(actual, scatter_with_numpy(values, keys, row_count))


def test_histogram_counts_every_key(backend):
    keys = np.random.default_rng(0).integers(0, 256, 20_003)
    actual = backend.run("K: uint8[n]; Y = scatter_add(1, K, 256)", {"K": keys}, verify=True)["Y"]
    np.testing.assert_array_equal(actual, np.bincount(keys, minlength=256))


@pytest.mark.parametrize("row_count", [10, 900, 9000])
def test_key_out_of_range_is_reported(backend, row_count):
    inputs = {"V": np.ones((5000, 1)), "K": np.where(np.arange(5000) == 77, row_count, 0)}
    outcome = backend.run_job(SCATTER, inputs, dtype="float32", sizes={"r": row_count})
    assert "index-out-of-bounds" in [diagnostic.code for diagnostic in outcome.diagnostics]


def test_histogram_takes_two_launches_and_little_memory():
    plan = lower_spec("K: int32[n]; Y = scatter_add(1, K, 256)", H100, sizes={"n": 2**26})
    assert get_template_names(plan) == ["scatter", "columns"]
    assert sum(plan.allocations) < 1.01 * plan.traffic_bytes


@pytest.mark.parametrize(("width", "row_count"), [(1, 256), (1, 1000), (256, 8192)])
def test_floats_are_never_added_atomically(width, row_count):
    ptx = compile_cuda(SCATTER, dtype="float32", sizes={"n": 2**18, "d": width, "r": row_count}).ptx
    assert all(name.endswith(".add.u32") for name in re.findall(r"\b(?:atom|red)\.\S+", ptx))
