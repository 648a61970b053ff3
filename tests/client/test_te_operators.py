"""Every Python operation on every kind of traced object either traces the right value or raises `UsageError`."""

import copy
import math
import operator
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelpost
from kernelpost import UnsupportedError, UsageError, te, topi
from tests.support.specs import evaluate_spec

VECTOR = np.array([3, 1, 2, 5])
SCALAR = np.int64(2)


def evaluate(output, inputs):
    """Evaluate the traced `output` with the reference evaluator. `inputs` maps each argument to its data."""
    spec = kernelpost.build(te.create_schedule(output.op), [*inputs, output]).spec
    (result,) = evaluate_spec(spec, {argument.name: data for argument, data in inputs.items()}).values()
    return result


@pytest.fixture
def traced():
    size = te.var("n")
    return SimpleNamespace(
        size=size,
        A=te.placeholder((size,), "int64", "A"),
        scale=te.placeholder((), "int64", "scale"),
        scalar=te.var("scalar", "int64"),
        k=te.reduce_axis((2, 3), "k"),
    )


# For each kind of traced object: how to make one at index `i`, and its value at each index.
OPERANDS = {
    "tensor": (lambda traced, i: traced.A, VECTOR),
    "computed tensor": (lambda traced, i: traced.A + 1, VECTOR + 1),
    "rank-0 tensor": (lambda traced, i: traced.scale, SCALAR),
    "element": (lambda traced, i: traced.A[i], VECTOR),
    "expression": (lambda traced, i: 7 - traced.A[i], 7 - VECTOR),
    "size": (lambda traced, i: traced.size, np.int64(len(VECTOR))),
    "scalar": (lambda traced, i: traced.scalar, SCALAR),
    "constant": (lambda traced, i: te.const(2, "int64"), SCALAR),
    "axis": (lambda traced, i: i, np.arange(len(VECTOR))),
    "reduction axis": (lambda traced, i: traced.k, SCALAR),
}
NUMBERS = {"int": 2, "NumPy scalar": np.int64(2), "rank-0 array": np.array(2)}
BINARY_OPERATORS = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow),
    *(operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
]
DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def assert_traces(traced, trace, expected):
    """Check that `trace(i)`, a tensor or an expression of the index `i`, has the values `expected`."""

    def compute_element(i):
        result = trace(i)
        assert isinstance(result, te.Tensor | te.Expr), f"expected a traced value, got {result!r}"
        if isinstance(result, te.Tensor):
            result = result[i] if result.shape else result()
        return te.sum(result, axis=traced.k)

    output = te.compute(traced.A.shape, compute_element)
    actual = evaluate(output, {traced.A: VECTOR, traced.scale: SCALAR, traced.scalar: SCALAR})
    assert_allclose(actual, np.broadcast_to(expected, VECTOR.shape), rtol=1e-6)


@pytest.mark.parametrize("kind", OPERANDS)
@pytest.mark.parametrize("operation", BINARY_OPERATORS, ids=lambda operation: operation.__name__)
def test_binary_operators_trace_on_either_side(traced, kind, operation):
    make_operand, value = OPERANDS[kind]
    for other in (*NUMBERS.values(), traced.scalar, traced.scale):
        assert_traces(traced, lambda i, other=other: operation(make_operand(traced, i), other), operation(value, 2))
        if operation not in DIVISIONS or np.all(value):
            assert_traces(traced, lambda i, other=other: operation(other, make_operand(traced, i)), operation(2, value))


UNARY_OPERATIONS = {
    "pos": (operator.pos, np.positive),
    "neg": (operator.neg, np.negative),
    "invert": (operator.invert, np.invert),
    "abs": (lambda x: abs(2 - x), lambda x: abs(2 - x)),
    "round": (lambda x: round(x * -0.75), lambda x: np.round(x * -0.75)),
    "floor": (lambda x: math.floor(x * -0.75), lambda x: np.floor(x * -0.75)),
    "ceil": (lambda x: math.ceil(x * 0.75), lambda x: np.ceil(x * 0.75)),
    "trunc": (lambda x: math.trunc(x * -0.75), lambda x: np.trunc(x * -0.75)),
    "divmod": (lambda x: operator.sub(*divmod(x, -3)),) * 2,
    "reflected divmod": (lambda x: operator.sub(*divmod(np.int64(7), x + 1)),) * 2,
    "augmented assignment": (lambda x: operator.iadd(x, 1) * x, lambda x: (x + 1) * x),
    "builtin sum": (lambda x: sum([x, x, 1]),) * 2,
    "combined conditions": (lambda x: (1 < x) & ~(x >= 3) | (x == 5),) * 2,  # noqa: SIM300
    "equal": (lambda x: x.equal(2), lambda x: x == 2),
    "astype": (lambda x: x.astype(np.float32) / 4,) * 2,
}


@pytest.mark.parametrize("kind", OPERANDS)
@pytest.mark.parametrize("name", UNARY_OPERATIONS)
def test_other_operations_trace(traced, kind, name):
    (make_operand, value), (trace, compute_expected) = OPERANDS[kind], UNARY_OPERATIONS[name]
    assert_traces(traced, lambda i: trace(make_operand(traced, i)), compute_expected(value))


REJECTED_OPERATIONS = """
    bool(x); not x; x and 1; x or 1; 1 if x else 0; 0 < x < 1; 0 == x == 1; 1 if x == 0 else 0; 1 if x != 0 else 0
    max(x, 0); min(0, x); any([x]); all([x]); sorted([x, 0]); x in (0, 1); 0 in x
    float(x); complex(x); math.exp(x); math.isnan(x); len(x); list(x); reversed(x); [*x]; sum(x)
    x @ x; 2 @ x; pow(x, 2, 3); round(x, 1); x + "1"; x * [1]; [1] + x; x + None; x == None; x + 1j
    x[0:1]; x[None]; x[...]; x[0, 0, 0]; x(0, 0, 0); x[[0]]; operator.setitem(x, 0, 1); operator.delitem(x, 0)
    np.exp(x); np.maximum(x, 0); np.where(x, 1, 0); np.sum(x); np.ones(4) * x; x * np.ones(4)
    x.T; x.sum(); x.reshape(2); x.astype(); x.astype(None); x.astype(x); x.astype(object())
"""
INTEGER_CONVERSIONS = "int(x); range(x); [1, 2, 3][x]; hex(x)"


def split_expressions(text):
    return [expression.strip() for expression in text.strip().replace("\n", ";").split(";")]


@pytest.mark.parametrize("kind", [*OPERANDS, "thread axis"])
def test_operations_that_cannot_be_traced_raise_usage_error(traced, kind):
    index = te.compute(traced.A.shape, lambda i: i).op.axis[0]
    x = te.thread_axis("threadIdx.x") if kind == "thread axis" else OPERANDS[kind][0](traced, index)
    expressions = split_expressions(REJECTED_OPERATIONS)
    if kind != "constant":
        expressions += split_expressions(INTEGER_CONVERSIONS)
    failures = {}
    for expression in expressions:
        try:
            failures[expression] = eval(expression, {"x": x, "math": math, "np": np, "operator": operator})
        except UsageError:
            pass
        except Exception as error:
            failures[expression] = error
    assert not list(failures), failures


def test_chained_comparison_of_tensors_is_rejected_and_its_replacement_works():
    X, data = te.placeholder((3,), name="X"), np.float32([-1, 0.5, 2])
    with pytest.raises(UsageError, match=r"\(0 < x\) & \(x < 1\)"):
        topi.where(0 < X < 1, X, 0)
    assert evaluate(topi.where((X > 0) & (X < 1), X, 0), {X: data}).tolist() == [0, 0.5, 0]
    assert evaluate(topi.where(X == 2, 7, X), {X: data}).tolist() == [-1, 0.5, 7]


def test_traced_objects_can_be_compared_by_identity(traced):
    B = traced.A * traced.scale
    assert B.shape == traced.A.shape
    assert B.shape[0] == traced.size
    assert not B.shape[0] != traced.size  # noqa: SIM202
    assert traced.scale in B.op.input_tensors
    assert B not in B.op.input_tensors
    assert B.op not in te.create_schedule(traced.A.op).outputs
    assert B.same_as(B.op)
    assert not copy.copy(B).same_as(B)
    assert repr(np.prod([traced.size, traced.scalar])) == "n * scalar"
    with pytest.raises(UsageError, match="cannot be broadcast"):
        topi.broadcast_to(traced.A, (2, te.var("n")))


SEGMENT_REDUCTIONS = [
    (lambda x, k: te.max(x, axis=k, init=0.0), [0, 0, 5]),
    (lambda x, k: te.min(x, axis=k, init=4.0), [-2, 4, 3]),
    (lambda x, k: te.max(x, axis=k, where=x < 4, init=-9.0), [-1, -9, 3]),
    (lambda x, k: te.max(x, k, x < 4, -9.0), [-1, -9, 3]),
    (lambda x, k: te.sum(x, k, x > 3), [0, 0, 5]),
    (lambda x, k: te.sum(expr=x, axis=[k], init=1.0), [-2, 1, 9]),
    (lambda x, k: te.prod(x, axis=k, init=2.0), [4, 2, 30]),
    (lambda x, k: te.sum(te.min(1, k.var), axis=k), [1, 0, 2]),
    (lambda x, k: te.sum(te.max(x, 0, 4), axis=k), [8, 0, 9]),
    (lambda x, k: te.sum(te.sum(x, axis=[], where=x > 0), axis=k), [0, 0, 8]),
]


@pytest.mark.parametrize(("reduce", "expected"), SEGMENT_REDUCTIONS)
def test_reductions_over_segments_use_every_argument(reduce, expected):
    X, offsets = te.placeholder((4,), name="X"), te.placeholder((4,), "int32", "offsets")

    def compute_element(i):
        k = te.reduce_axis((offsets[i], offsets[i + 1]), "k")
        return reduce(X[k], k)

    actual = evaluate(te.compute((3,), compute_element), {X: [-1, -2, 3, 5], offsets: [0, 2, 2, 4]})
    assert actual.tolist() == expected


MATRIX, KEYS = np.float32([[1, 4, 4], [9, 0, 9]]), np.int32([[2, 0], [1, 7]])
TVM_FORMS = {
    "te.compute((2, 3), lambda i, j: [X[i, j]], 'Y', 'tag', {'key': 1})": MATRIX,
    "te.compute((2, 3), lambda *index: X(*index), varargs_names=['row', 'column'])": MATRIX,
    "te.compute((4 / 2, te.const(3)), X.__call__)": MATRIX,
    "te.compute(np.array([2, 3]), lambda i, j: X[i][j] / X.shape[1].astype('float32'))": MATRIX / 3,
    "te.compute((X.shape[0].value, te.floordiv(7, 2)), lambda i, j: te.power(x=X[i, j], y=2, span=None))": MATRIX**2,
    "te.compute(X.shape, lambda i, j: X[i, j] * topi.max(X) + te.sqrt(topi.max(X)))": MATRIX * 9 + 3,
    "te.compute(X.shape, lambda i, j: te.if_then_else(cond=te.all(j > 0, span=None), t=X[i, j], f=0))": MATRIX
    * [0, 1, 1],
    "topi.subtract(rhs=X, lhs=1)": 1 - MATRIX,
    "topi.where(y=X, x=0, condition=topi.logical_not(data=X < 5))": MATRIX * (MATRIX < 5),
    "topi.clip(X, a_min=1, a_max=4)": MATRIX.clip(1, 4),
    "topi.cast(x=X, dtype='int8', span=None)": MATRIX,
    "topi.sum(data=X, axis=[np.int64(-1)], keepdims=True)": MATRIX.sum(-1, keepdims=True),
    "topi.argmax(X, axis=1, select_last_index=True)": [2, 2],
    "topi.argmax(X, None, False, True)": 5,
    "topi.take(X, K, 1, 0, 'wrap')": MATRIX.take(KEYS, 1, mode="wrap"),
    "topi.take(X, K, axis=1, batch_dims=1)": np.take_along_axis(MATRIX, KEYS.clip(0, 2), 1),
    "topi.take(X, 1, axis=0)": MATRIX[1],
    "topi.transpose(X, range(2))": MATRIX,
}


@pytest.mark.parametrize("form", TVM_FORMS)
def test_forms_that_tvm_accepts(form):
    X, K = te.placeholder((2, 3), name="X"), te.placeholder((2, 2), "int32", "K")
    output = eval(form, {"te": te, "topi": topi, "np": np, "X": X, "K": K})
    assert_allclose(evaluate(output, {X: MATRIX, K: KEYS}), np.float64(TVM_FORMS[form]), rtol=1e-6)


def get_namespace():
    """Return the names that the invalid calls below use."""
    A = te.placeholder((te.var("n"),), name="A")
    B = topi.exp(A)
    schedule = te.create_schedule(B.op)
    names = {"A": A, "B": B, "s": schedule, "i": B.op.axis[0], "k": te.reduce_axis((0, 2), "k")}
    return names | {"te": te, "topi": topi, "kernelpost": kernelpost}


UNSUPPORTED_CALLS = """
    te.compute(A.shape, lambda i: (A[i], A[i])); te.sum((A[k], A[k]), axis=k)
    te.reduce_axis((0, 2), "k", "threadIdx.x")
    te.thread_axis("vthread"); te.thread_axis("threadIdx.x").var; te.thread_axis("threadIdx.x") + 1
    s[B].fuse(); s[B].split(i, nparts=2); s[B].split(i, te.var("factor")); s[B].split(i, 2, disable_predication=True)
    B.op.output(0); (A[i] + 1).dtype; A[1:]; A @ A; topi.nn; topi.take(A, A, mode="nan"); topi.exp(A, name="E")
    kernelpost.build(s, [A, B]).time_evaluator; kernelpost.build(s, [A, B]).imported_modules
"""


@pytest.mark.parametrize("call", split_expressions(UNSUPPORTED_CALLS))
def test_unsupported_features_raise_unsupported_error(call):
    with pytest.raises(UnsupportedError):
        eval(call, get_namespace())


@pytest.mark.parametrize(
    "call", ["te.max(A[i], 0, where=i > 0)", "te.sum(A[i], 1, init=2)", "te.min(i, k)", "te.sum(A[k], axis=[k, k])"]
)
def test_ambiguous_reducer_calls_are_rejected(call):
    with pytest.raises(UsageError):
        eval(call, get_namespace())


def test_invalid_arguments_never_raise_a_builtin_error():
    names = get_namespace()
    stage = names["s"][names["B"]]
    functions = [getattr(module, name) for module in (te, topi) for name in dir(module) if name.islower()]
    functions += [getattr(stage, name) for name in ("split", "tile", "fuse", "reorder", "bind", "unroll", "vectorize")]
    values = [names["A"], names["A"][0], names["i"], names["k"], None, "text", 1.5, 1, (), [None]]
    calls = [(), *((value,) * count for value in values for count in range(1, 7))]
    calls += [(first, second) for first in values for second in values]
    rejected_count = 0
    for function in [*functions, kernelpost.build]:
        for arguments in calls:
            try:
                function(*arguments)
            except UsageError:
                rejected_count += 1
        with pytest.raises(UsageError):
            function(no_such_parameter=1)
    assert rejected_count > len(functions) * len(calls) / 2


@pytest.mark.parametrize("name", ["topi.sort", "topi.cumsum", "topi.argsort", "topi.mod", "te.scan", "te.truncdiv"])
def test_a_real_function_is_not_taken_for_a_misspelling(name):
    with pytest.raises(UnsupportedError) as caught:
        eval(name, get_namespace())
    assert "did you mean" not in str(caught.value)
