"""Compares specs' values with NumPy and plain Python.

The reference evaluator shares the front end with the compiler, so `verify` cannot detect an error in it.
"""

import itertools
import random

import numpy as np
import pytest
import scipy.special

from kernelpost_schemas.diagnostics import DiagnosedError
from tests.support.specs import evaluate_spec, get_errors

RNG = np.random.default_rng(0)
ARRAYS = {
    "X": RNG.standard_normal((3, 4, 5)),
    "M": RNG.standard_normal((4, 5)),
    "S": RNG.standard_normal((5, 5)),
    "v": RNG.standard_normal(5),
    "C": RNG.standard_normal((4, 1)),
    "E": np.zeros((0, 5)),
    "s": np.float64(1.5),
    "K": np.array([2, -1, 0, 2]),
    "J": np.array([[0], [-3]]),
}
SIZES = {"a": 3, "b": 4, "c": 5}
HEADER = """
X: f64[a, b, c]; M: f64[b, c]; S: f64[c, other]; v: f64[c]; C: f64[b, one]; E: f64[none, c]; s: f64
K: i64[b]; J: i64[2, 1]
"""
NUMPY_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("sum", "prod", "max", "min", "mean", "var", "any", "all", "argmax")},
    **{name: getattr(np, name) for name in ("argmin", "cumsum", "transpose", "reshape", "concat", "where", "exp")},
    "softmax": lambda x, axis=-1: scipy.special.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: scipy.special.log_softmax(x, axis),
    "layer_norm": lambda x, gain=1, bias=0, eps=1e-5: (
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gain + bias
    ),
    "rms_norm": lambda x, gain=1, eps=1e-5: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain,
}
WHOLE_TENSOR_EXPRESSIONS = """
X + M * v - s; M * C; C * v; C + C; E * v; M[:, :1] * v; where(C > 0, v, s); X.T; v.T; s.T; transpose(X, (1, -1, 0))
M @ S; X @ S; M @ v; v @ S; v @ v; X @ v; v @ transpose(X, (0, 2, 1)); X[:, None] @ transpose(X, (0, 2, 1)); E.T @ E
exp(M) @ (S + 1); M[:, :1] @ v[None]; (X @ S) @ M.T
X[1]; X[-1, 2]; X[0, 1, 2]; X[..., 0]; X[:, None, 1]; X[None]; X[...]; X[1][2][3]; X[1:][0]; X[:, 1][::-1]; M[b - 1]
X[K]; X[J]; X[:, K]; X[K, K]; X[J, K]; X[K, :, K]; X[1, :, K]; X[:, 1, K]; X[J, None, K]; X[K, ..., K]; X[:, K, ..., K]
(X + 1)[K]; M.T[K]; M[K][1:]; v[K[K]]; v[K] * M.T
v[K[0]]; v[1 : c - 1]; v[-c:]; v[c // 2 :]; v[: -(c - 5)]; v[None:None]
reshape(X, -1); reshape(X, (a * b, c)); reshape(X, (c, -1, 2)); reshape(X.T, (a, 2, 2, c)); reshape(s, (1, 1))
reshape(reshape(X, (6, 10)).T, (4, 15)); reshape(E, (c, 0))
reshape(E, (-1, 5, 1)); reshape(v[:1], ()); reshape(X, [a, -1])
concat([M, S, E, v[None]]); concat((M, C, M), axis=-1); concat([v]); concat([M, v], axis=None); concat([v, K])
sum(X, 1); sum(X, axis=(0, -1), keepdims=True); sum(X, axis=()); sum(s); sum(E, axis=0); sum(M * v); prod(M, axis=0)
max(X, axis=1); min(X, axis=None, keepdims=True); mean(X, axis=(1, 2)); mean(s); any(M > 1, axis=0); all(K); sum(M > 0)
var(X); var(M + 1, axis=0, keepdims=True); argmax(X)
argmin(X, axis=1, keepdims=True); argmax(M.T, keepdims=True); argmax(s)
cumsum(X, axis=1); cumsum(M.T); cumsum(K, -1); cumsum(s); cumsum(M * 2, axis=0)[::2]; X - max(X, axis=-1, keepdims=True)
softmax(X); softmax(X * 2, axis=0); softmax(X, axis=(0, 2))
softmax(M, axis=None); log_softmax(M, 0); softmax(softmax(v))
layer_norm(X, v, -v); layer_norm(M + 1); layer_norm(M, 2, eps=0.5)
rms_norm(X, v); rms_norm(v, eps=s); sum(rms_norm(M, v))
"""


def assert_spec_value(spec, expected):
    """Check the shape, dtype and values of the output `Y` of `spec`."""
    actual = evaluate_spec(HEADER + spec, ARRAYS)["Y"]
    assert actual.shape == np.shape(expected)
    assert actual.dtype == np.asarray(expected).dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("expression", WHOLE_TENSOR_EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_whole_tensor_expressions_match_numpy(expression):
    assert_spec_value(f"Y = {expression}", eval(expression, NUMPY_FUNCTIONS | ARRAYS | SIZES))


@pytest.mark.parametrize(
    "expression",
    [
        "sum(M[i, k] * S[k, j] for k in range(c))",
        "sum([M[i, k] for k in range(j, c, 2)])",
        "sum(v[k] for k in range(c - 1, j - 1, -1) if k != i if v[k] < 1) + s",
        "max((X[p, i, q] for p in range(a) if p < j for q in range(p)), default=s)",
        "sum(max(X[p, i, q] for q in range(c)) * p for p in range(a))",
        "sum(v[i] for i in range(i + 1)) + M[i][j]",
        "sum(v[k] for k in range(K[i], j)) + s",
        "v[j - 1] if j > 0 and v[j - 1] < 0 or i == 2 == j else M[-1, K[i]]",
        "s * (0 < j < c - 1 < 9 * v[j + 1] + 9)",
        "s * (not i) + max(i, j, 2) // 2 - (i - j) % 3",
        "M[i] @ S[:, j] + sum(X[:, i, j]) / sum(v)",
        "X.T[j, i, 0] + (M * 2)[i, j]",
    ],
)
def test_indexed_definitions_match_python(expression):
    expected = [[eval(expression, ARRAYS | SIZES | {"i": i, "j": j}) for j in range(5)] for i in range(4)]
    assert_spec_value(f"Y: auto[b, c]; Y[i, j] = {expression}", expected)


def test_slices_match_numpy():
    bounds = ["", "-7", "-5", "-2", "0", "1", "4", "5", "9"]
    slices = [":".join(parts) for parts in itertools.product(bounds, bounds, ["", "2", "-1", "-3"])]
    spec = ["v: i64[n]", *(f"Y{k} = v[{text}]" for k, text in enumerate(slices))]
    for v in (np.arange(5), np.arange(1), np.arange(0)):
        actual = evaluate_spec("\n".join(spec), {"v": v})
        assert [array.tolist() for array in actual.values()] == [
            eval(f"v[{text}]", {"v": v}).tolist() for text in slices
        ]


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_views_match_numpy(seed):
    rng, expression = random.Random(seed), "X"
    for _ in range(6):
        shape = eval(expression, NUMPY_FUNCTIONS | ARRAYS).shape
        axis = rng.randrange(len(shape))
        slice_text = f"{rng.choice(['', 1, -3])}:{rng.choice(['', '', -1, 7])}:{rng.choice([1, 1, 2])}"
        expression = rng.choice(
            [
                f"{expression}[{':, ' * axis}{rng.choice([slice_text, '::-1'])}]",
                f"transpose({expression}, {rng.sample(range(len(shape)), len(shape))})",
                f"reshape({expression}, {rng.sample(shape, len(shape))})",
                f"reshape({expression}, {(shape[0] * shape[-1], *shape[1:-1], 1)})",
                f"concat([{expression}, -{expression}], axis={axis})",
            ]
        )
    assert_spec_value(f"Y = {expression}", eval(expression, NUMPY_FUNCTIONS | ARRAYS))


def test_mean_divides_by_the_filtered_term_count():
    spec = "Y: f64[c]; Y[j] = mean(v[k] for k in range(j + 1) if k != 1)"
    assert_spec_value(spec, [np.mean([ARRAYS["v"][k] for k in range(j + 1) if k != 1]) for j in range(5)])


def test_scatter_add_matches_numpy():
    expected = np.zeros((6, 5))
    np.add.at(expected, ARRAYS["K"], ARRAYS["M"] * 2)
    assert_spec_value("Y = scatter_add(M * 2, K, c + 1)", expected)


def test_softmax_over_an_empty_axis_is_empty():
    assert evaluate_spec("X: f32[r, c]; Y = softmax(X)", {"X": np.zeros((2, 0))})["Y"].shape == (2, 0)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("sum(A * A)", 20_000),
        ("sum(A[k] * A[k] * B[k] for k in range(n))", 2_000_000),
        ("sum(A * A * int16(B))", 2_000_000),
        ("mean(A * B)", 10_000),
        ("A @ B", 20_000),
        ("sum(A * A + 0)", 32),
        ("sum(int8(A * A))", 32),
        ("sum((A * A)[::-1])", 32),
        ("(A * A) @ B", 3200),
    ],
)
def test_only_a_product_directly_under_a_sum_is_widened(expression, expected):
    assert evaluate_spec(f"A: i8[n]; B: i8[n]; Y = {expression}", {"A": [100, 100], "B": [100, 100]})["Y"] == expected


@pytest.mark.parametrize(
    ("expression", "code"),
    [
        ("A[K][:1]", "index-out-of-bounds"),
        ("A[K][0]", "index-out-of-bounds"),
        ("A[K][:, None] * A[:0]", "index-out-of-bounds"),
        ("(7 // A)[1:]", "division-by-zero"),
        ("where(A != 0, 7 // A, 0)", "division-by-zero"),
        ("A[n - 3]", "index-out-of-bounds"),
        ("A + 1 // (n - 2)", "division-by-zero"),
    ],
)
def test_errors_in_unread_elements_are_reported(expression, code):
    with pytest.raises(DiagnosedError) as caught:
        evaluate_spec(f"A: i32[n]; K: i32[n]; Y = {expression}", {"A": [0, 1], "K": [0, 9]})
    assert caught.value.diagnostics[0].code == code


@pytest.mark.parametrize("unselected", ["max(A[:0])", "sum(A[K])", "A[9]", "1 // (n - 2)", "sum(7 // A * A[K[1]])"])
def test_unselected_branch_raises_no_error(unselected):
    spec = f"A: i32[n]; K: i32[n]; Y: i64[n]; Y[i] = A[i] if i < n else {unselected}"
    assert evaluate_spec(spec, {"A": [0, 1], "K": [0, 9]})["Y"].tolist() == [0, 1]


def test_generated_names_do_not_collide_with_spec_names():
    spec = "X: i64[i0, k0]; i1 = 2; Y = sum(X * i1, axis=1) + sum(X[0, k1] * sum(X[:, k1]) for k1 in range(k0))"
    assert evaluate_spec(spec, {"X": [[1, 2], [3, 4]]})["Y"].tolist() == [22, 30]


def test_shapes_are_compared_by_value_once_bound():
    spec = "A: f32[n]; B: f32[m]; Y = A + B"
    assert evaluate_spec(spec, {"A": [1, 2], "B": [10]})["Y"].tolist() == [11, 12]
    assert evaluate_spec(spec, {"A": [1], "B": []})["Y"].tolist() == []
    assert get_errors(spec, A=(2,), B=(3,))[0].code == "shape-mismatch"
