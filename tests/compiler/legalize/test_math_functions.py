"""The float functions on a device, against NumPy and SciPy in float64."""

import ml_dtypes
import numpy as np
import pytest

from kernelpost_compiler.ir.ops import OPS
from tests.compiler.legalize.ulp_error import (
    BINARY,
    UNARY,
    compute_ulp_errors,
    make_edge_values,
    make_samples,
    run_functions,
)

EXPANDED_FUNCTIONS = ["exp", "expm1", "log", "log1p", "sin", "tan", "tanh", "erfc", "gelu", "softplus"]


@pytest.fixture
def pocl(cpu):
    if "Portable" not in cpu.target.platform:
        pytest.skip("Only PoCL on a CPU has expansions for all of these functions.")
    return cpu


def make_argument_pairs(dtype, count):
    """Return operand pairs: arbitrary values, integer second operands, and all pairs of special values."""
    x, y, special = make_samples(dtype, count), make_samples(dtype, count, seed=1), make_edge_values(dtype)
    integers = np.random.default_rng(2).integers(-40, 40, len(x)).astype(dtype)
    return np.concatenate([x, x, np.repeat(special, len(special))]), np.concatenate(
        [y, integers, np.tile(special, len(special))]
    )


def assert_within_bounds(harness, names, *args):
    report, failed = [], False
    for name, actual in run_functions(harness, names, *args).items():
        errors = compute_ulp_errors(name, actual, *args)
        worst = errors.argmax()
        bound = OPS[name].ulps or (0 if harness.info.exact_division or name != "sqrt" else 3)
        failed |= errors[worst] > bound
        report.append(
            f"{name}: {errors[worst]:.2f} of {bound} ULP, {actual[worst]} for {[float(x[worst]) for x in args]}"
        )
    print(*report, sep="\n")
    assert not failed, "\n".join(report)


def test_float32_functions_keep_their_bounds(backend):
    assert_within_bounds(backend, UNARY, make_samples(np.float32, 10_000))


def test_float32_functions_of_two_keep_their_bounds(backend):
    assert_within_bounds(backend, BINARY, *make_argument_pairs(np.float32, 3000))


def test_powers_keep_their_bound_up_to_overflow_and_underflow(device):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0.5, 2, 50_000), rng.normal(1, 1e-4, 10_000)]).astype(np.float32)
    y = rng.uniform(-152, 130, len(x)) / np.log2(np.where(x == 1, 2, x))
    assert_within_bounds(device, ["pow"], x, y.astype(np.float32))


@pytest.mark.parametrize("exponent", [-4, -2, -1, -0.5, 0.5, 1, 3])
def test_powers_by_a_literal_keep_the_bound(device, exponent):
    x = make_samples(np.float32, 2000)
    actual = device.run(f"X: f32[n]; Y = X ** {exponent}", {"X": x})["Y"]
    assert compute_ulp_errors("pow", actual, x, np.full_like(x, exponent)).max() <= OPS["pow"].ulps


def test_float64_functions_keep_their_bounds(device):
    run_functions(device, UNARY, make_samples(np.float64, 2000), verify=True)
    run_functions(device, BINARY, *make_argument_pairs(np.float64, 200), verify=True)


def test_every_bfloat16_is_within_one_ulp(device):
    """Its subnormals reach the far tails, which a half's do not."""
    x = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)

    def get_ordinals(values):
        bits = values.view(np.int16).astype(np.int32)
        return np.where(bits < 0, -(bits & 0x7FFF), bits)

    for name, actual in run_functions(
        device, ["exp", "erfc", "sigmoid", "silu", "gelu", "gelu_tanh", "softplus"], x
    ).items():
        with np.errstate(all="ignore"):
            true = OPS[name].numpy(x.astype(np.float64)).astype(x.dtype)
            assert np.array_equal(np.isnan(actual), np.isnan(true)), name
            assert np.abs(get_ordinals(actual) - get_ordinals(true))[~np.isnan(true)].max() <= 1, name


@pytest.mark.parametrize("lanes", [1, 8])
def test_a_result_depends_on_neither_the_lanes_nor_their_neighbours(pocl, lanes):
    x = make_samples(np.float32, 2000)
    order = np.random.default_rng(0).permutation(len(x))
    shuffled = run_functions(pocl.with_target(vector_bytes=4 * lanes), EXPANDED_FUNCTIONS, x[order])
    for name, actual in run_functions(pocl, EXPANDED_FUNCTIONS, x).items():
        np.testing.assert_array_equal(shuffled[name], actual[order], name)


def test_exactly_representable_results_are_exact(device):
    spec = """
        K: f32[n]; Z: f32[n]
        powers = exp2(K); logs = log2(powers); raised = pow(Z + 2, K)
        ones = exp(Z) * cos(Z) * cosh(Z) * erfc(Z) * tanh(Z + 20) * erf(Z + 20) * sigmoid(Z + 20) * 2 * sigmoid(Z)
        same = gelu(K + 200); zeros = log(Z + 1)
        return powers, logs, raised, ones, same, zeros
    """
    k = np.arange(-126, 128)
    actual = device.run(spec, {"K": k, "Z": np.zeros(len(k))})
    expected = {"powers": 2.0**k, "logs": k, "raised": 2.0**k, "ones": 1, "same": k + 200, "zeros": 0}
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, name)


def test_whole_powers_and_their_logarithms_are_exact(pocl):
    base, exponent = np.array(
        [(b, e) for b in range(-100, 101) for e in range(25) if abs(b) ** e < 2**24], np.float32
    ).T
    assert np.array_equal(run_functions(pocl, ["pow"], base, exponent)["pow"], base.astype(np.float64) ** exponent)
    k = np.arange(-37, 39)
    assert np.array_equal(run_functions(pocl, ["log10"], (10.0**k).astype(np.float32))["log10"], k)


def test_maximum_minimum_and_relu_propagate_nan(device):
    x, y = (values[-50_000:] for values in make_argument_pairs(np.float32, 100))
    actual = run_functions(device, ["maximum", "minimum"], x, y) | run_functions(device, ["relu"], x)
    np.testing.assert_array_equal(actual["maximum"], np.maximum(x, y))
    np.testing.assert_array_equal(actual["minimum"], np.minimum(x, y))
    np.testing.assert_array_equal(actual["relu"], np.maximum(x, 0))
