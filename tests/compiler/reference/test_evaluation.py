"""The reference against plain NumPy and Python, since it shares its front end with the kernels."""

import math
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.lib.stride_tricks import sliding_window_view

from kernelpost_compiler.reference import stages
from kernelpost_schemas.dtypes import DType
from tests.compiler.reference.helpers import (
    evaluate,
    f16,
    f32,
    f64,
    i8,
    i32,
    i64,
    inf,
    make_normal,
    make_whole_numbers,
    nan,
    softmax,
)
from tests.support.tensors import assert_bitwise_equal, make_random_tensor

X, W, V = make_whole_numbers(13, 7), make_whole_numbers(7, 11), make_whole_numbers(7)
KEYS = i32([3, -1, 0, 3, 12, -13, 3])
EXACT = {
    "Y = X @ W": X @ W,
    "Y = X @ V": X @ V,
    "Y = V @ V": V @ V,
    "Y = X.T * V[:, None]": X.T * V[:, None],
    "Y = sum(X, axis=0)": X.sum(0),
    "Y = sum(X)": X.sum(),
    "Y = prod(X, axis=1)": f32(f64(X).prod(1)),
    "Y = max(X, axis=-1, keepdims=True)": X.max(-1, keepdims=True),
    "Y = min(X)": X.min(),
    "Y = argmax(X, axis=0)": X.argmax(0),
    "Y = argmin(X)": X.argmin(),
    "Y = any(X > 7, axis=1)": (X > 7).any(1),
    "Y = all(X > -8, axis=0)": (X > -8).all(0),
    "Y = cumsum(X, axis=0)": X.cumsum(0),
    "Y = cumsum(int8(X), axis=1)": i8(X).cumsum(1),
    "Y = X[K]": X[KEYS],
    "Y = scatter_add(W, K, 13)": np.array([W[row == KEYS % 13].sum(0) for row in range(13)]),
    "Y = concat([X[::2, 1:], -X[:3, :-1]], axis=0)": np.concatenate([X[::2, 1:], -X[:3, :-1]]),
    "Y = reshape(X.T, (13, 7))": X.T.reshape(13, 7),
    "Y: f32[7, 11]; Y[i, j] = sum(X[i, k] * W[k, j] for k in range(i + 1))": np.tril(X[:7]) @ W,
    "Y: f32[7, 11]; Y[i, j] = sum(X[i, k] * W[k, j] for k in range(7) if k >= j)": X[:7] @ np.tril(W),
    "Y: f32[14, 7]; Y[i, j] = sum(X[k, j] * V[j] for k in range(i))": np.pad(X * V, [(1, 0), (0, 0)]).cumsum(0),
    "Y[i] = sum(int8(X[k, 0]) for k in range(12, K[i] % 13, -2))": i64([X[12:k:-2, 0].sum() for k in KEYS % 13]),
    "Y: f32[13]; Y[i] = sum(X[i, k] for k in range(6, -1, -2))": X[:, ::2].sum(1),
    "Y: f32[9]; Y[i] = max((V[k] for k in range(i, 7)), default=-99)": f32([max(V[i:], default=-99) for i in range(9)]),
    "Y: f32[9]; Y[i] = V[i - 1] if 1 <= i < 8 else 0": np.pad(V, 1),
    "Y: i64[13]; Y[i] = argmax(X[i, k] for k in range(6, 1, -1) if k != 4)": i64([6, 5, 3, 2])[
        X[:, [6, 5, 3, 2]].argmax(1)
    ],
    "Y = sum(max(X[i, k] for k in range(7)) * (i % 3) for i in range(13))": f32(X.max(1) @ (np.arange(13) % 3)),
}


@pytest.mark.parametrize("body", EXACT)
def test_structure(block_size, body):
    actual, expected = evaluate(body, X=X, W=W, V=V, K=KEYS), np.asarray(EXACT[body])
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_padded_convolution(block_size):
    x, k = make_whole_numbers(2, 3, 5, 6), make_whole_numbers(4, 3, 3, 3)
    k[0, 0, 0, 0] = inf  # meets the padding, where it is no term and so makes no NaN
    body = """Y: f32[2, 4, 5, 6]
Y[n, f, y, x] = sum(X[n, c, y + u - 1, x + v - 1] * K[f, c, u, v] for c in range(3) for u in range(3) for v in range(3)
                    if 0 <= y + u - 1 < 5 and 0 <= x + v - 1 < 6)"""

    def make_windows(array):
        return sliding_window_view(np.pad(array, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))[:, None]

    terms = np.where(make_windows(x == x), make_windows(x) * k[:, :, None, None], 0)
    np.testing.assert_array_equal(evaluate(body, X=x, K=k), terms.sum((2, 5, 6)))


def test_rows_of_very_different_lengths(block_size):
    ends = np.cumsum([0, *[1] * 300, 2000, 0, *[3] * 50]).astype(i32)
    values = make_whole_numbers(int(ends[-1]))
    actual = evaluate("Y: f32[352]; Y[i] = sum(A[k] for k in range(P[i], P[i + 1]))", A=values, P=ends)
    np.testing.assert_array_equal(actual, [row.sum() for row in np.split(values, ends[1:-1])])


def test_a_range_that_is_not_taken_is_not_run():
    actual = evaluate("Y[i] = sum(k for k in range(N[i])) if N[i] < 9 else 0", N=i64([4, 2**60]))
    assert actual.tolist() == [6, 0]


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT32, DType.INT64, DType.UINT64])
def test_integer_matmul_wraps_at_64_bits(block_size, dtype):
    a, b = make_random_tensor(dtype, (5, 9)), make_random_tensor(dtype, (9, 6), seed=1)
    wide = np.uint64 if dtype.kind == "uint" else i64
    assert_bitwise_equal(evaluate("Y = A @ B", A=a, B=b), a.astype(wide) @ b.astype(wide))


def test_non_finite_terms_of_a_matmul(block_size):
    a, b = f32([[1, inf], [nan, 1], [2, 3], [-inf, inf]]), f32([[1, 1, -1], [0, -2, 5]])
    np.testing.assert_array_equal(evaluate("Y = A @ B", A=a, B=b), (a[:, :, None] * b).sum(1))


def test_a_stage_too_large_to_keep_is_recomputed(monkeypatch):
    monkeypatch.setattr(stages, "MAX_STORED_SIZE", 0)
    monkeypatch.setattr(stages, "StoredTensor", None)
    actual = evaluate("D = X[:, None, :] - W.T[None, :, :]; Y = sum(D * D, axis=2)", X=X, W=W)
    np.testing.assert_array_equal(actual, ((X[:, None] - W.T) ** 2).sum(2))


def test_row_programs(block_size):
    x, gain = make_normal(5, 37, dtype=f64), make_normal(37, dtype=f64)
    centred = x - x.mean(1, keepdims=True)
    for body, expected in {
        "Y = softmax(X, axis=-1)": softmax(x),
        "Y = log_softmax(X, axis=-1)": np.log(softmax(x)),
        "Y = var(X, axis=0)": x.var(0),
        "Y = layer_norm(X, G, G)": centred / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + gain,
        "Y = rms_norm(X, G)": x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain,
    }.items():
        np.testing.assert_allclose(evaluate(body, X=x, G=gain), expected, rtol=1e-12)


MATH = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc"
FORMULAS = {name: getattr(math, name) for name in MATH.split()} | {
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "softplus": lambda x: math.log1p(math.exp(x)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_functions(name):
    x = np.linspace(0.01, 0.99, 23)
    np.testing.assert_allclose(evaluate(f"Y = {name}(X)", X=x), [FORMULAS[name](item) for item in x], rtol=1e-13)


@pytest.mark.parametrize("dtype", [f32, f64])
def test_fma_rounds_once(dtype):
    a, b = make_normal(300, dtype=dtype), make_normal(300, dtype=dtype, seed=1)
    c = -(a * b) * dtype(np.resize([1, 1 + 2.0**-20, 0.3, -1e9], 300))
    half = 2.0 ** -(np.finfo(dtype).nmant + 1)
    tie = dtype([1 + 2 * half]), dtype([half * (1 - 2 * half)]), dtype([1 + 2 * half])  # a hair short of a midpoint
    a, b, c = (np.append(*pair) for pair in zip((a, b, c), tie, strict=True))
    for actual, *operands in zip(evaluate("Y = fma(A, B, C)", A=a, B=b, C=c), a, b, c, strict=True):
        x, y, z = (Fraction(float(operand)) for operand in operands)
        neighbours = (np.nextafter(actual, dtype(-inf)), actual, np.nextafter(actual, dtype(inf)))
        below, here, above = (abs(Fraction(float(near)) - (x * y + z)) for near in neighbours)
        assert here <= min(below, above)


@pytest.mark.parametrize("precision", ["wide", "strict"])
def test_where_each_precision_rounds(precision):
    a, b, c = (make_random_tensor(DType.FLOAT16, 4000, seed) for seed in range(3))
    actual = evaluate("P = A * B; Y = (P + C) / A * 0.1", precision, A=a, B=b, C=c)
    if precision == "wide":
        a, b, c = f32(a), f32(b), f32(c)
    assert_bitwise_equal(actual, f16((a * b + c) / a * 0.1))


VALUES = [
    ("Q: f16[1] = A * A; Y = Q / A", f16([300]), f16([inf])),
    ("P = A * A; Y = P / A; return P, Y", f16([300]), f16([300])),
    ("Y = float32(A * A)", f16([300]), f32([90000])),
    ("Y = float32(bfloat16(A))", f64([257 + 2**-30]), f32([258])),
    ("Y = float32(bfloat16(A))", i64([2**60 + 2**52 + 1]), f32([2.0**60 + 2.0**53])),
    ("Y = float8_e4m3fn(A)", f32([464, 465, inf]), np.array([448, nan, nan], float8_e4m3fn)),
    ("Y = bitcast(A * 3, uint16)", np.array([1.01], bfloat16), (np.array([1.01], bfloat16) * bfloat16(3)).view("u2")),
    ("Y = bitcast(A, uint16)", np.uint16([0x7FC1]).view(bfloat16), np.uint16([0x7FC1])),
    ("Y = uint8(A)", f32([7.9, -0.9, -3, 300, nan, inf]), np.uint8([7, 0, 0, 255, 0, 255])),
    ("Y = int64(A)", f32([2.0**63, -(2.0**63), -inf]), i64([2**63 - 1, -(2**63), -(2**63)])),
    ("Y = A // -1", i32([-(2**31), 7]), i32([-(2**31), -7])),
    ("Y = A ** 0.5", f32([-inf, -0.0, -1, 4]), f32([inf, 0, nan, 2])),
    ("Y = A ** -3", i32([-1, 1, 2]), i32([-1, 1, 0])),
    ("Y = int8(1) << A", i8([7, 8, -1]), i8([-128, 0, 0])),
    ("Y = popcount(A)", i8([-1, 5]), i8([8, 2])),
    ("Y = argmax(A)", f32([1, nan, inf, nan]), i64(1)),
    ("Y = argmax(A)", f32([-inf] * 50), i64(0)),
    ("Y = sum(A)", np.ones(5000, f16), f16(5000)),
    ("Y = sum(A)", f32([]), f32(0)),
]


@pytest.mark.parametrize(("body", "values", "expected"), VALUES)
def test_values(block_size, body, values, expected):
    assert_bitwise_equal(evaluate(body, A=values), np.asarray(expected))
