"""Mutated and oversized specs get diagnostics, and the program's size is linear in the spec's size."""

from collections import Counter

import pytest

from kernelpost_compiler.ir.tensor_text import format_program
from tests.compiler.frontend.mutation_fuzzer import check_mutated_spec
from tests.support.specs import check_spec, get_errors


def test_mutated_specs_give_a_program_or_diagnostics():
    outcomes = Counter(check_mutated_spec(seed) for seed in range(600))
    assert set(outcomes) >= {"valid", "syntax", "unknown-name", "type-mismatch", "shape-mismatch"}


OVERSIZED_EXPRESSIONS = {
    "signs": "-" * 5000 + "A",
    "parentheses": "(" * 300 + "A" + ")" * 300,
    "just too deep": "A" + " + A" * 201,
    "long sum": "A" + "+A" * 100_000,
    "subscripts": "A" + "[:]" * 50_000,
    "tower": "9 ** 9 ** 9",
    "shift": "1 << 10 ** 12",
    "float power": "10.0 ** 400",
    "hexadecimal": "0x" + "f" * 100_000,
    "decimal": "9" * 5000,
    "loops": "sum(1" + " for k in range(2)" * 17 + ")",
    "extent": "reshape(A, 2 ** 70)",
}


@pytest.mark.parametrize("name", OVERSIZED_EXPRESSIONS)
def test_oversized_expressions_are_rejected(name):
    assert [diagnostic.code for diagnostic in get_errors(f"A: f32[n]; Y = {OVERSIZED_EXPRESSIONS[name]}")] == [
        "limit-exceeded"
    ]


def test_error_count_is_limited():
    assert len(get_errors("\n".join(f"Y{k} = nope{k}" for k in range(1000)))) == 20


CHAINS = [
    "{0} * {0} + 1",
    "softmax({0})",
    "concat([{0}[::2], {0}[1::2]])",
    "reshape(reshape({0}, (2, -1)).T, -1)",
    "{0}[1:]",
]


@pytest.mark.parametrize("shapes", [{}, {"Y0": (4096,)}], ids=["unbound", "bound"])
@pytest.mark.parametrize("step", CHAINS)
def test_a_chain_of_statements_grows_linearly(step, shapes):
    def measure_program_size(length):
        steps = [f"Y{k + 1} = {step.format(f'Y{k}')}" for k in range(length)]
        return len(format_program(check_spec("\n".join(["Y0: f32[n]", *steps]), **shapes)))

    assert measure_program_size(200) < 6 * measure_program_size(50)


NESTINGS = [
    "softmax({})",
    "layer_norm({})",
    "(0 < {} < 1)",
    "reshape(reshape({}, (m, n)).T, (n, m))",
    "({} @ X.T @ X)",
    "X[int32({}[:, 0])]",
]


@pytest.mark.parametrize("wrapper", NESTINGS)
def test_a_nested_expression_grows_linearly(wrapper):
    def measure_program_size(depth):
        expression = "X"
        for _ in range(depth):
            expression = wrapper.format(expression)
        return len(format_program(check_spec(f"X: f32[n, m]; Y = {expression}")))

    assert measure_program_size(40) < 6 * measure_program_size(10)


@pytest.mark.parametrize(
    "expression",
    [" and ".join(["A[i]"] * 3000), " < ".join(["A[i]"] * 3000), "concat([" + "A, " * 3000 + "])[i]"],
    ids=["and", "comparison", "concat"],
)
def test_long_flat_expressions_stay_shallow(expression):
    assert check_spec(f"A: f32[n]; Y[i] = {expression}").outputs == ("Y",)
