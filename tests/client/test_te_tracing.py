"""The spec text that `te` generates and the errors that it raises, without a service."""

import ast
import operator
import random

import numpy as np
import pytest

import kernelpost
from kernelpost import UnsupportedError, UsageError, te, topi


@pytest.fixture
def A():
    return te.placeholder((te.var("n"),), name="A")


def trace_spec(*arguments):
    return kernelpost.build(te.create_schedule(arguments[-1].op), arguments).spec


def test_scheduled_gather_generates_readable_text():
    n, m = te.var("n"), te.var("m")
    A = te.placeholder((n,), "float16", "A")
    B = te.placeholder((m,), "int32", "B")
    C = te.compute((m,), lambda i: A[B[i]], name="C")
    s = te.create_schedule(C.op)
    outer, inner = s[C].split(s[C].op.axis[0], factor=64)
    s[C].bind(outer, te.thread_axis("blockIdx.x"))
    s[C].vectorize(inner)
    assert kernelpost.build(s, [A, B, C], "opencl").spec.splitlines() == [
        "A: float16[n]",
        "B: int32[m]",
        "C: auto[m]",
        "C[i] = A[B[i]]",
        "i_outer, i_inner = C.split(i, 64)",
        'C.bind(i_outer, "blockIdx.x")',
        "C.vectorize(i_inner)",
        "return C",
    ]


@pytest.mark.parametrize("seed", range(5))
def test_parentheses_preserve_the_expression_tree(seed):
    symbols = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "<<": "lshift"}
    symbols |= {"&": "and_", "|": "or_", "^": "xor", "<": "lt", "==": "eq"}
    choose = random.Random(seed).choice

    def generate_expression(depth):
        """Return a random expression and its fully parenthesized text."""
        if not depth:
            leaf = choose(["x", "y", -2.0, 0.5])
            return te.Expr([leaf]) if isinstance(leaf, str) else te.const(leaf), f"({leaf})"
        (a, left), (b, right), (c, third) = (generate_expression(choose(range(depth))) for _ in range(3))
        symbol = choose(list(symbols))
        return choose(
            [
                (-a, f"(-{left})"),
                (te.logical_not(a), f"(not {left})"),
                (te.all(a, b), f"({left} and {right})"),
                (te.any(a, b), f"({left} or {right})"),
                (te.if_then_else(a, b, c), f"({right} if {left} else {third})"),
                *[(getattr(operator, symbols[symbol])(a, b), f"({left} {symbol} {right})")] * 5,
            ]
        )

    for _ in range(100):
        expression, text = generate_expression(4)
        assert ast.dump(ast.parse(repr(expression))) == ast.dump(ast.parse(text))


def test_names_become_distinct_identifiers():
    i = te.var("i")
    first, second = te.placeholder((i,)), te.placeholder((i,))
    invalid_name = te.compute((i,), lambda i: first[i] + second[i], name="a.b\nreturn")
    last = te.compute((i,), lambda i: invalid_name[i] + float("inf"), name="inf")
    assert trace_spec(first, second, last).splitlines() == [
        "placeholder: float32[i]",
        "placeholder_1: float32[i]",
        "a_b_return: auto[i]",
        "a_b_return[i_1] = placeholder[i_1] + placeholder_1[i_1]",
        "inf_1: auto[i]",
        "inf_1[i_1] = a_b_return[i_1] + inf",
        "return inf_1",
    ]


def test_a_chain_of_a_thousand_stages_is_written(A):
    last = A
    for _ in range(1000):
        last = last + last
    assert len(trace_spec(A, last).splitlines()) == 1002


def test_numpy_scalars_are_literals_on_either_side(A):
    assert repr(np.float32(2) * A[np.int64(0)] - np.int8(-1)) == "2.0 * A[0] - -1"


@pytest.mark.parametrize(
    ("action", "pattern"),
    [
        (lambda s, B: s[B].compute_at(s[B], B.op.axis[0]), "`compute_at`.*\n.*fuses"),
        (lambda s, B: s[B].parallel(B.op.axis[0]), "`parallel`.*\n.*blockIdx.x"),
        (lambda s, B: s[B].vectorise(B.op.axis[0]), "did you mean `vectorize`"),
        (lambda s, B: s.cache_read(B, "shared", [B]), "`cache_read`"),
        (lambda s, B: te.scan, "`scan`"),
        (lambda s, B: topi.sqroot, "did you mean `sqrt`"),
    ],
)
def test_unsupported_feature_is_named(A, action, pattern):
    B = topi.exp(A)
    with pytest.raises(UnsupportedError, match=pattern):
        action(te.create_schedule(B.op), B)


@pytest.mark.parametrize(
    ("action", "pattern"),
    [
        (lambda A, B, s: te.compute(A.shape, lambda i: 1 if A[i] > 0 else 0), "te.if_then_else"),
        (lambda A, B, s: te.compute(A.shape, lambda i, j: A[i]), "1 axes, but its function takes 2"),
        (lambda A, B, s: te.compute(A.shape, lambda i: A), r"such as A\[i\]"),
        (lambda A, B, s: te.compute(A.shape, lambda i: (A[i], A[i])), "several values"),
        (lambda A, B, s: te.placeholder((4,), "flaot16"), "did you mean `float16`"),
        (lambda A, B, s: te.placeholder((4.5,)), "integers"),
        (lambda A, B, s: te.sum(A, axis=0), "topi.sum"),
        (lambda A, B, s: te.sum(A[0], axis=0), "te.reduce_axis"),
        (lambda A, B, s: topi.sum(A, axis=1), "out of range"),
        (lambda A, B, s: topi.broadcast_to(A, (3, 4)), "cannot be broadcast"),
        (lambda A, B, s: s[A], "computed tensor"),
        (lambda A, B, s: s[B].split(B.op.axis[0], nparts=2), "constant extent"),
        (lambda A, B, s: s[B].split(B.op.axis[0], factor=0), "positive"),
        (lambda A, B, s: s[B].unroll(topi.exp(A).op.axis[0]), "not a loop of"),
        (lambda A, B, s: kernelpost.build(s, [B]), "`A` is used, but is not among"),
        (lambda A, B, s: kernelpost.build(s, [A]), "no computed tensor"),
        (lambda A, B, s: kernelpost.build(s, [A, B], "llvm"), "opencl"),
        (lambda A, B, s: kernelpost.build(s, [A, B])(np.ones(2)), "expected 2 arguments"),
        (lambda A, B, s: kernelpost.build(s, [A, B])(np.ones(2), [0, 0]), "writable array"),
    ],
)
def test_invalid_usage_is_explained(A, action, pattern):
    B = topi.exp(A)
    with pytest.raises(UsageError, match=pattern):
        action(A, B, te.create_schedule(B.op))
