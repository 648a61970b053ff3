"""Runs TVM-style scripts on the service, and compares their results with NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelpost
from kernelpost import te, topi

pytestmark = pytest.mark.usefixtures("client")
rng = np.random.default_rng(0)


def test_a_float16_gather_bound_to_blocks():
    n, m = te.var("n"), te.var("m")
    A = te.placeholder((n,), dtype="float16", name="A")
    B = te.placeholder((m,), dtype="int32", name="B")
    C = te.compute((m,), lambda i: A[B[i]], name="C")
    s = te.create_schedule(C.op)
    s[C].bind(s[C].op.axis[0], te.thread_axis("blockIdx.x"))
    f = kernelpost.build(s, [A, B, C], "opencl")

    for length, count in [(5, 3), (1000, 4099)]:
        a = rng.standard_normal(length).astype(A.dtype)
        b = rng.integers(0, length, count).astype(B.dtype)
        c = np.zeros(count, C.dtype)
        f(a, b, c)
        assert_array_equal(c, a[b], strict=True)


def build_integer_sqrt():
    A = te.placeholder((te.var("n"),), dtype="int32", name="A")
    B = topi.sqrt(A)
    s = te.create_schedule(B.op)
    bx, tx = s[B].split(B.op.axis[0], factor=4)
    s[B].bind(bx, te.thread_axis("blockIdx.x"))
    s[B].bind(tx, te.thread_axis("threadIdx.x"))
    return kernelpost.build(s, [A, B], "opencl", name="sqrt")


def test_sqrt_of_int32_split_by_four():
    a, b = np.arange(1, 12, dtype=np.int32), np.zeros(11, np.float32)
    result = build_integer_sqrt()(a, b)
    assert_array_equal(b, np.sqrt(a.astype(np.float32)))
    assert "int-promoted" in [diagnostic.code for diagnostic in result.diagnostics]


def test_compile_only_returns_the_source_and_writes_no_output():
    b = np.zeros(2, np.float32)
    assert "sqrt" in build_integer_sqrt()(np.int32([4, 9]), b, run=False, artifacts=True).artifacts.source
    assert not b.any()


@pytest.mark.parametrize(
    ("output_array", "pattern"),
    [(np.zeros(11, np.int32), "is float32, but the array given for it is int32"), (np.zeros(12, "f4"), r"\(11,\)")],
)
def test_mismatched_output_array_is_rejected_and_unmodified(output_array, pattern):
    with pytest.raises(kernelpost.UsageError, match=pattern):
        build_integer_sqrt()(np.arange(1, 12, dtype=np.int32), output_array)
    assert not output_array.any()


def test_a_tiled_matmul_fills_a_strided_view():
    A, B = te.placeholder((9, 5), name="A"), te.placeholder((5, 7), name="B")
    k = te.reduce_axis((0, 5), "k")
    C = te.compute((9, 7), lambda x, y: te.sum(A[x, k] * B[k][y], axis=k), name="C")
    s = te.create_schedule(C.op)
    xo, yo, xi, yi = s[C].tile(*C.op.axis, 4, 2)
    blocks, _ = s[C].split(s[C].fuse(xo, yo), nparts=3)
    s[C].bind(blocks, te.thread_axis("blockIdx.x"))
    s[C].unroll(xi)
    s[C].vectorize(yi)
    a, b, c = rng.integers(-9, 9, (9, 5)).astype("f4"), rng.integers(-9, 9, (5, 7)).astype("f4"), np.zeros((7, 9), "f4")
    kernelpost.build(s, [A, B, C])(a, b, c.T)
    assert_array_equal(c.T, a @ b)


def test_padding_scalar_inputs_constants_and_output_only_sizes():
    n, m, scale = te.var("n"), te.var("m"), te.var("scale", "float64")
    A = te.placeholder((n,), "float64", "A")
    padded = te.compute((m,), lambda i: te.if_then_else(te.all(i >= 1, i <= n), A[i - 1], te.const(0.1, A.dtype)))
    k = te.reduce_axis((1, 3))
    B = te.compute(
        (m - 2,), lambda i: te.max(padded[i + k], axis=k, where=k != 1, init=te.min_value("float64")) * scale
    )
    f = kernelpost.build(te.create_schedule(B.op), [A, scale, padded, B])
    padded_array, b = np.zeros(5), np.zeros(3)
    f(np.array([1.0, 2.0, 3.0]), 3.0, padded_array, b)
    assert_array_equal(padded_array, [0.1, 1, 2, 3, 0.1])
    assert_array_equal(b, padded_array[2:] * 3)


def assert_cases_match(inputs, cases):
    """Run all `cases`, each a traced tensor and its expected value, as one job."""
    tensors = [tensor for tensor, _ in cases]
    arrays = [np.zeros(np.shape(expected), expected.dtype) for _, expected in cases]
    kernelpost.build(te.create_schedule(tensors), [*inputs, *tensors])(*inputs.values(), *arrays)
    for actual, (tensor, expected) in zip(arrays, cases, strict=True):
        assert_allclose(actual, expected, rtol=1e-5, err_msg=tensor.name)


def test_topi_broadcasts_as_numpy_does():
    rows, columns = te.var("rows"), te.var("columns")
    X, R, K = te.placeholder((rows, columns)), te.placeholder((columns,)), te.placeholder((rows, 1), "int32")
    x, r, k = rng.random((3, 4), "f4") + 1, rng.random(4, "f4") + 1, np.array([[-7], [0], [9]], "i4")
    cases = [
        (topi.add(X, R), x + r),
        (2 / X - R, 2 / x - r),
        (topi.multiply(K, R), k.astype("f4") * r),
        (topi.power(X, R), x**r),
        (topi.maximum(X, 1.5), np.maximum(x, 1.5)),
        (topi.floor_mod(K, 4), k % 4),
        (topi.where(topi.greater(X, R), X, topi.negative(R)), np.where(x > r, x, -r)),
        (topi.logical_xor(K, X > R), np.logical_xor(k, x > r)),
        (topi.clip(topi.log(X), 0.2, 0.5), np.log(x).clip(0.2, 0.5)),
        (topi.cast(X, "float16"), x.astype("f2")),
        (topi.reinterpret(K, "uint32"), k.view("u4")),
        (topi.take(X, K), x.take(k, mode="clip")),
        (topi.take(X, K, axis=1, mode="wrap"), x.take(k, 1, mode="wrap")),
        (topi.broadcast_to(K, (2, rows, 5)), np.broadcast_to(k, (2, 3, 5))),
        (topi.transpose(topi.expand_dims(X, 0), (2, 0, 1)), x[None].transpose(2, 0, 1)),
    ]
    assert_cases_match({X: x, R: r, K: k}, cases)


def test_topi_reduces_as_numpy_does():
    X, x = te.placeholder((2, te.var("n"), 4)), rng.random((2, 3, 4), "f4")
    cases = [
        (topi.sum(X), x.sum()),
        (topi.sum(X, axis=(0, -1), keepdims=True), x.sum((0, -1), keepdims=True)),
        (topi.prod(X, 1), x.prod(1)),
        (X - topi.max(X, axis=-1, keepdims=True), x - x.max(-1, keepdims=True)),
        (topi.min(X, 0), x.min(0)),
        (topi.any(X > 0.9, 2), (x > 0.9).any(2)),
        (topi.argmax(X, 1), x.argmax(1).astype("i4")),
        (topi.argmin(X), x.argmin().astype("i4")),
    ]
    assert_cases_match({X: x}, cases)


def test_every_topi_operator_passes_the_type_check(client):
    X, K = te.placeholder((3,)), te.placeholder((3,), "int32")
    binary_names = "add subtract multiply divide pow power atan2 hypot fmod copysign maximum minimum equal not_equal"
    binary_names += " less less_equal greater greater_equal"

    def trace_operator(name):
        operand = K if name.startswith("bitwise") or name.endswith(("shift", "popcount")) else X
        is_binary = name in binary_names.split() or (
            name.endswith(("div", "divide", "mod", "shift", "_and", "or")) and name != "floor"
        )
        operand_count = 3 if name == "clip" else 2 if is_binary else 1
        return getattr(topi, name)(*[operand] * operand_count)

    needs_other_arguments = {"broadcast_to", "cast", "expand_dims", "reinterpret", "take", "where"}
    tensors = [trace_operator(name) for name in dir(topi) if name not in needs_other_arguments]
    spec = kernelpost.build(te.create_schedule(tensors), [X, K, *tensors]).spec
    assert len(client.check(spec).outputs) == len(tensors) > 70


def test_incompatible_shapes_are_reported_by_the_compiler():
    A, B = te.placeholder((te.var("n"),), name="A"), te.placeholder((te.var("m"),), name="B")
    C = A + B
    with pytest.raises(kernelpost.KernelpostError) as caught:
        kernelpost.build(te.create_schedule(C.op), [A, B, C])(np.ones(2), np.ones(3), np.zeros(2, "f4"))
    assert caught.value.code == "shape-mismatch"
