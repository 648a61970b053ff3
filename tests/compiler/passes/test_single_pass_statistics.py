"""A variance or a softmax's sum that a GPU computes in the same pass as the mean or the maximum."""

import numpy as np
import pytest

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from tests.compiler.programs import INDEXED_SOFTMAX, LAYER_NORM, SOFTMAX, Case, lower_spec

H100 = make_cuda_target(90)
VARIANCE = "X: f32[r, c]; Y = var(X, axis={axis})"
BATCH_NORM = (
    "X: T[b, c, s]; m = mean(X, axis=(0, 2), keepdims=True); D = X - m; Y = mean(D**2, axis=(0, 2)); return m, Y"
)
LAYOUTS = {"columns": (1, 40), "split columns": (1, 9001), "rows": (0, 33_001), "split rows": (0, 300_001)}
"""The axis along which the test's lines are stacked, and their length."""


def get_reshaped_program(spec, sizes):
    return dict(lower_spec(spec, H100, "float32", sizes, trace=True).stages)["reshape reductions"]


def replace_term(line, index, value):
    result = line.copy()
    result[index] = value
    return result


def run_on_lines(backend, spec, lines, layout):
    """Return the output of `spec` for each of `lines`, after `verify` has passed it."""
    axis = LAYOUTS[layout][0]
    device = backend.as_gpu().with_target(compute_units=64 if "split" in layout else 1)
    return device.run(spec.format(axis=1 - axis), {"X": np.stack(lines, axis)}, verify=True)["Y"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_variance_is_as_accurate_as_two_passes(backend, layout):
    length = LAYOUTS[layout][1]
    noise = np.random.default_rng(length).standard_normal(length, np.float32)
    lines = [
        noise + 1e4,
        np.sort(noise) + 1e4,
        replace_term(noise, 0, 1e5),
        np.resize(np.float32([3, 4, 5, 4]), length // 4 * 4).tolist() + [4] * (length % 4),
        np.full(length, 3),
        noise * 1e30,
        replace_term(noise, -1, np.inf),
        replace_term(noise, 7, np.nan),
    ]
    lines = np.float32(lines)
    actual = run_on_lines(backend, VARIANCE, lines, layout)
    np.testing.assert_allclose(actual[:5], lines[:5].var(axis=1, dtype=np.float64), rtol=2e-5)
    np.testing.assert_array_equal(actual[5:], [np.inf, np.nan, np.nan])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_online_softmax_keeps_masks_and_special_values(backend, layout):
    axis, length = LAYOUTS[layout]
    noise = np.random.default_rng(length).standard_normal(length, np.float32)
    lines = [
        noise * 20,
        np.linspace(-10, 10, length),
        replace_term(noise, slice(0, length - 3), -np.inf),
        np.full(length, -np.inf),
        replace_term(noise, 5, np.inf),
        replace_term(noise, -1, np.nan),
    ]
    lines = np.float32(lines)
    actual = np.moveaxis(run_on_lines(backend, "X: f32[r, c]; Y = softmax(X, axis={axis})", lines, layout), axis, 0)
    exponentials = np.exp(lines[:3].astype(np.float64) - lines[:3].max(axis=1, keepdims=True))
    np.testing.assert_allclose(actual[:3], exponentials / exponentials.sum(1, keepdims=True), rtol=2e-5, atol=1e-37)
    assert np.isnan(actual[3:]).all()


@pytest.mark.parametrize(
    "case",
    [
        Case(LAYER_NORM, {"r": 2, "c": 40_008}),
        Case(BATCH_NORM, {"b": 20, "c": 3, "s": 300}, "float64"),
        Case(BATCH_NORM, {"b": 700, "c": 11, "s": 3}),
        Case(
            "X: T[r, c]; m: T[c] = mean(X + 9, axis=0); Y: f32[c] = sum((X + 9 - m) ** 2, axis=0)", {"r": 500, "c": 24}
        ),
    ],
    ids=["layer norm", "two loops", "short inner loop", "rounded mean"],
)
def test_other_forms_of_variance(backend, case):
    case.assert_correct(backend.as_gpu())


@pytest.mark.parametrize(
    ("spec", "sizes", "read_count"),
    [
        (VARIANCE.format(axis=0), {"r": 2**14, "c": 2**12}, 1),
        (VARIANCE.format(axis=None), {"r": 2**14, "c": 2**12}, 1),
        (BATCH_NORM, {"b": 2**10, "c": 32, "s": 2**10}, 1),
        (SOFTMAX, {"r": 2, "c": 2**24}, 2),
        (INDEXED_SOFTMAX, {"r": 2, "c": 2**24}, 2),
        ("X: T[r, c]; Y = log_softmax(X * 2, axis=0)", {"r": 2**14, "c": 2**12}, 2),
    ],
)
def test_data_is_read_by_the_fewest_kernels_and_never_copied(spec, sizes, read_count):
    plan = lower_spec(spec, H100, "float32", sizes)
    allocations = [getattr(arg, "allocation", None) for launch in plan.launches for arg in launch.args]
    assert allocations.count(plan.inputs["X"].allocation) == read_count
    assert sum(plan.allocations) < 1.02 * plan.traffic_bytes


@pytest.mark.parametrize(
    "spec",
    [
        "X: T[r, c]; Y = sum((X - mean(X * X, axis=0)) ** 2, axis=0)",
        "X: T[r, c]; Y = sum((X[::-1] - mean(X, axis=0)[::-1]) ** 2, axis=0)",
        "X: T[r, c]; Y = sum((X[1:] - mean(X, axis=0)) ** 2, axis=0)",
        "X: T[r, c]; Y = sum(exp(X - min(X, axis=0)), axis=0)",
        "X: T[r, c]; Y = softmax(X)",
    ],
    ids=["another operand", "another column", "other terms", "a minimum", "a row that fits in registers"],
)
def test_other_sums_are_not_merged(spec):
    program = get_reshaped_program(spec, {"r": 1000, "c": 1000})
    assert "moments" not in program
    assert "softmax_statistics" not in program
