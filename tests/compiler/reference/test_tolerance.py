"""The derived tolerance holds every permitted order of summation, and stays near the error that those really cause."""

import numpy as np
import pytest
from scipy.special import erf

from kernelpost_compiler.reference import hoisting
from kernelpost_compiler.reference.evaluator import Evaluator
from tests.compiler.reference.helpers import (
    evaluate,
    f16,
    f32,
    f64,
    is_accepted,
    make_normal,
    make_program,
    softmax,
    verify,
)

SEQUENCES = {
    "normal": lambda n: make_normal(n),
    "uniform": lambda n: np.random.default_rng(n).random(n, f32),
    "constant": lambda n: np.full(n, 0.1, f32),
    "sorted": lambda n: np.sort(make_normal(n)),
    "ramp": lambda n: np.linspace(-1.1, 1.1, n, dtype=f32),
    "sinusoid": lambda n: f32(np.sin(np.arange(n) * 0.013)),
    "periodic": lambda n: np.resize(f32([0.1, 0.2, -0.7, 0.4]), n),
    "alternating": lambda n: abs(make_normal(n)) * np.resize(f32([1, -1]), n),
    "centred halves": lambda n: f32(make_normal(n, dtype=f16)) - f32(make_normal(n, dtype=f16)).mean(),
    "three values": lambda n: np.random.default_rng(n).choice(f32([0.1, 0.3, -0.4]), n),
    "one dominant": lambda n: np.r_[f32(1), np.full(n - 1, 5e-8, f32)],
    "heavy tails": lambda n: f32(np.exp(6 * make_normal(n))),
}


def iter_blocked_sums(terms):
    """Sums of float32 terms in contiguous and strided chains that together have at most 4,096 additions."""
    for chain_length in (3, 32, 500, 1024, 3000, 4096):
        chain_count = -(-len(terms) // chain_length)
        if chain_length + chain_count <= 4097:
            padded = np.pad(terms, (0, chain_length * chain_count - len(terms)))
            yield padded.reshape(chain_count, -1).cumsum(1)[:, -1].cumsum()[-1]
            yield padded.reshape(-1, chain_count).cumsum(0)[-1].cumsum()[-1]


@pytest.mark.parametrize("length", [50, 300, 4096, 1 << 20])
@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sum_passes_in_every_blocked_order(name, length):
    terms = SEQUENCES[name](length)
    low, high = verify("Y = sum(A)", {"A": terms}, np.inf)[0].worst.allowed
    assert all(low <= total <= high for total in iter_blocked_sums(terms))


@pytest.mark.parametrize("depth", [64, 768, 4096])
def test_a_product_of_structured_operands_passes(depth):
    rows = np.stack([make_sequence(depth) for make_sequence in SEQUENCES.values()])
    sequential = (rows[:, None] * rows).cumsum(2)[..., -1]
    assert is_accepted("Y = A @ B.T", {"A": rows, "B": rows}, sequential)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred * centred, -1, keepdims=True) + x.dtype.type(1e-5))


@pytest.mark.parametrize("depth", [1, 3, 4, 12])
def test_the_tolerance_of_a_stack_stays_near_its_real_error(depth):
    inputs = {"x0": make_normal(8, 768)} | {
        f"W{n}": make_normal(768, 768, seed=n) / f32(768**0.5) for n in range(depth)
    }
    body = "\n".join(f"{'Y' if n == depth - 1 else f'x{n + 1}'} = layer_norm(x{n}) @ W{n}" for n in range(depth))
    single, double = inputs["x0"], f64(inputs["x0"])
    for n in range(depth):
        single, double = layer_norm(single) @ inputs[f"W{n}"], layer_norm(double) @ inputs[f"W{n}"]
    report, _ = verify(body, inputs, single)
    assert report.mismatches == report.unbounded == 0
    assert report.max_abs_error < report.max_tolerance < 5e-4
    assert is_accepted(body, inputs, single, against_reference=False, expect={"Y": double})
    assert not is_accepted(body, inputs, single, against_reference=False, expect={"Y": np.zeros_like(single)})


def test_a_long_elementwise_chain_stays_bounded():
    lines = ["x0 = exp(A)", *(f"x{n + 1} = 3 * x{n} - 2 * x{n} * 1.0001" for n in range(40)), "Y = x40 + 0"]
    report, _ = verify("\n".join(lines), {"A": make_normal(500)}, evaluate("\n".join(lines), A=make_normal(500)))
    assert report.unbounded == 0 and report.max_tolerance < 1e-2


EXPECTATIONS = {
    "Y = cumsum(A, axis=0)": lambda a: a.cumsum(0),
    "Y = sum(A, axis=0)": lambda a: a.sum(0),
    "Y = gelu(A * 3)": lambda a: a * 3 / 2 * (1 + erf(a * 3 / a.dtype.type(2**0.5))),
    "Y = log(abs(A) + 0.5)": lambda a: np.log(abs(a) + 0.5),
    "Y = softplus(A * 4)": lambda a: np.log(1 + np.exp(a * 4)),
    "Y = softmax(A * 4, axis=1)": lambda a: softmax(a * 4),
    "Y = var(A + 100, axis=0)": lambda a: (a + 100).T.copy().var(1),
}


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("body", EXPECTATIONS)
def test_an_expectation_computed_by_numpy_passes(body, dtype):
    data = make_normal(100_000, 4)
    expect = {"Y": EXPECTATIONS[body](dtype(data))}
    assert is_accepted(body, {"A": data}, evaluate(body, A=data), against_reference=False, expect=expect)


def test_an_output_that_is_mostly_unchecked_is_unverifiable():
    body, inputs = "Y = 1 / (exp(A) - 1)", {"A": f32([1e-9, 1e-9, 1])}
    actual = [5, 6, 1 / np.expm1(1)]
    for options in ({}, {"against_reference": False, "expect": {"Y": f32([7, 8, actual[2]])}}):
        report, (error,) = verify(body, inputs, actual, **options)
        assert (report.mismatches, report.unbounded, error.code, error.line) == (0, 2, "unverifiable", 2)
        assert "tolerance" in error.hint and 0 < report.max_tolerance < 1e-5


def test_exact_work_has_no_tolerance():
    assert verify("Y = A * 3", {"A": make_normal(9)}, make_normal(9) * 3)[0].max_tolerance == 0


LENGTH = 1 << 17
RUNNING = {
    "max(A[k] for k in range(i + 1))": np.maximum.accumulate,
    "min((A[k] for k in range(i)), default=9)": lambda a: np.r_[f32(9), np.minimum.accumulate(a)[:-1]],
    f"sum(A[k] for k in range(i, {LENGTH}))": lambda a: f64(a)[::-1].cumsum()[::-1],
    f"max(A[k] for k in range({LENGTH - 1}, i - 1, -1))": lambda a: np.maximum.accumulate(a[::-1])[::-1],
    "sum(A[i - k] for k in range(i + 1))": lambda a: f64(a).cumsum(),
    "prod(sign(A[k]) for k in range(i + 1))": lambda a: np.sign(a).cumprod(),
    "max(A[int32(A[k])] for k in range(i)) if i > 0 else 0": lambda a: np.r_[
        0, np.maximum.accumulate(a[a.astype(int)])[:-1]
    ],
    f"A[i] / sum(A[k] for k in range({LENGTH}))": lambda a: a / f64(a).sum(),
}


@pytest.mark.parametrize("expression", RUNNING)
def test_a_running_reduction_is_verified_in_linear_work(expression, monkeypatch):
    element_counts, evaluate_node = [], Evaluator._evaluate_node

    def count_elements(self, expr, scope):
        element_counts.append(np.prod(scope.shape))
        assert sum(element_counts) < 200 * LENGTH
        return evaluate_node(self, expr, scope)

    monkeypatch.setattr(Evaluator, "_evaluate_node", count_elements)
    data = make_normal(LENGTH)
    assert is_accepted(f"Y: f32[{LENGTH}]; Y[i] = {expression}", {"A": data}, RUNNING[expression](data))


def test_a_small_program_is_not_rewritten():
    checked = make_program("Y: f32[9]; Y[i] = sum(A[k] for k in range(i + 1))", {"A": make_normal(9)})
    assert hoisting.hoist_reductions(checked) is checked


def test_attention_may_round_a_probability_before_the_division():
    scores, values = make_normal(16, 300) * 3, make_normal(300, 16, dtype=f16)
    body, inputs = "Y: f32[16, 16] = float16(softmax(S)) @ V", {"S": scores, "V": values}
    powers = np.exp(scores - scores.max(1, keepdims=True))
    actual = f32(f16(powers)) @ f32(values) / powers.sum(1, keepdims=True)
    assert is_accepted(body, inputs, actual)
    assert not is_accepted("Y: f32[16, 16] = softmax(S) @ V", inputs, actual)
    assert not is_accepted(body, inputs, actual + 0.02)


def test_only_fast_precision_may_round_an_operand():
    a, b = make_normal(16, 300), make_normal(300, 16, dtype=f16)
    inputs, rounded = {"A": a, "B": b}, f32(f16(a)) @ f32(b)
    assert is_accepted("Y = A @ B", inputs, rounded, precision="fast")
    assert not is_accepted("Y = A @ B", inputs, rounded)
    assert not is_accepted("Y = A @ B", inputs, rounded + 0.3, precision="fast")
    assert not is_accepted("Y = sum(A * A)", inputs, (f64(a) ** 2).sum() * 1.0005, precision="fast")


@pytest.mark.parametrize("row_count", [1000, 4096])
def test_a_product_whose_terms_repeat_and_cancel_passes(row_count):
    indicators = f32(np.random.default_rng(0).random((row_count, 16)) < 0.1)
    halves = f32(make_normal(row_count, 16, dtype=f16))
    centred, centred_halves = indicators - indicators.mean(0), halves - halves.mean(0)
    for a, b in [(centred, centred), (np.ones_like(halves), centred_halves), (indicators, f32(0.1) - indicators[::-1])]:
        assert is_accepted("Y = A.T @ B", {"A": a, "B": b}, (a[:, :, None] * b[:, None]).cumsum(0)[-1])


@pytest.mark.parametrize("comparison", ["==", ">="])
def test_an_element_is_known_to_equal_its_own_maximum(comparison):
    inputs = {"A": make_normal(64, 128), "W": make_normal(128, 100)}
    body, scores = (
        f"S = A @ W; Y = where(S {comparison} max(S, axis=1, keepdims=True), S, 0)",
        inputs["A"] @ inputs["W"],
    )
    assert is_accepted(body, inputs, np.where(scores == scores.max(1, keepdims=True), scores, 0))
    assert verify(body, inputs, np.zeros_like(scores))[0].mismatches == 64


def test_a_tie_between_distant_positions_is_counted_and_bounds_a_scatter():
    weights = make_normal(32, 10)
    weights[:, 9] = weights[:, 0]
    inputs = {"A": make_normal(200, 32), "W": weights}
    positions = evaluate("Y = argmax(A @ W, axis=1)", **inputs)
    assert verify("Y = argmax(A @ W, axis=1)", inputs, positions)[0].unbounded == np.isin(positions, (0, 9)).sum() > 0
    body = "Y = scatter_add(1.0, argmax(A @ W, axis=1), 10)"
    counts = np.bincount(positions, minlength=10)
    assert verify(body, inputs, counts)[0].unbounded == 0 and is_accepted(body, inputs, counts)
    assert not is_accepted(body, inputs, np.zeros(10))


def test_an_unblocked_expectation_of_constant_terms_passes():
    body, data = "Y = cumsum(A, axis=0)", np.full(20_000, 0.1, f32)
    assert is_accepted(body, {"A": data}, evaluate(body, A=data), against_reference=False, expect={"Y": data.cumsum()})


def test_distinct_terms_of_one_sign_get_no_allowance_for_bias():
    data = make_normal(8, 4096) + 100
    assert verify("Y = layer_norm(A)", {"A": data}, layer_norm(data))[0].max_tolerance < 3e-3
