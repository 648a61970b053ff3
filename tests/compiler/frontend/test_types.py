"""Type promotion, literals, declared types and rounding points."""

import itertools

import numpy as np
import pytest

from kernelpost_compiler.frontend import FUNCTION_NAMES
from kernelpost_compiler.ir.ops import FUNCTIONS, OPS
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from tests.support.specs import check_spec, evaluate_spec, get_errors

HEADER = "; ".join(f"{name}: {name}[n]" for name in "bool i8 i32 i64 u8 u32 u64 f16 bf16 e5m2 f32 f64".split())  # noqa: SIM905
EXPRESSIONS_BY_RESULT_TYPE = {
    "bool": ["bool + bool", "bool * True", "i8 < f16", "f32 and i8", "not f32", "~bool", "isnan(i8)", "any(f16)"],
    "int8": ["i8 + bool", "i8 + -128", "floor(i8)", "max(i8)", "i8 ** -1", "bool // bool", "where(f32, i8, 1)"],
    "int16": ["i8 + u8"],
    "int64": ["u32 + i32", "bool + 1", "i8 + n", "sum(bool)", "cumsum(i8)", "i8 @ u8", "argmax(f16)", "n // 2"],
    "uint64": ["sum(u8)", "prod(u32)", "u64 + (2 ** 64 - 1)", "uint64(2 ** 64 - 1)", "u8 @ bool"],
    "float16": ["i64 + f16", "f16 * (1 - 0.999)", "f16 * rsqrt(n)", "f16 / n ** 2", "sum(f16)", "var(f16)"],
    "bfloat16": ["bf16 * n ** -1", "softmax(bf16)", "bf16 @ i8", "bf16 * (1 / 2 ** n)", "clip(bf16, u64, i8)"],
    "float32": ["f16 + bf16", "e5m2 * f16", "i64 * 0.5", "u8 / 256", "sqrt(i64)", "mean(i8)", "layer_norm(f16, f32)"],
    "float64": ["f64 + f16", "f64 * pi", "mean(f64)", "bitcast(i64, Double)"],
}


def infer_result_type(expression):
    return check_spec(f"{HEADER}; Y = {expression}; return Y").tensors["Y"].dtype


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [(text, dtype) for dtype in EXPRESSIONS_BY_RESULT_TYPE for text in EXPRESSIONS_BY_RESULT_TYPE[dtype]],
)
def test_result_type(expression, dtype):
    assert infer_result_type(expression) == dtype


def test_integers_promote_as_in_numpy():
    for a, b in itertools.product([dtype for dtype in DType if not dtype.is_float], repeat=2):
        spec, expected = f"A: {a}[n]; B: {b}[n]; Y = maximum(A, B)", np.promote_types(a.numpy, b.numpy)
        if expected.kind == "f":
            assert get_errors(spec)[0].code == "type-mismatch"
        else:
            assert check_spec(spec).tensors["Y"].dtype.numpy == expected


@pytest.mark.parametrize("dtype", DType)
def test_every_operation_gives_valid_ir_or_a_type_error(dtype):
    forms = [f"{name}({', '.join('A' * op.arity)})" for name, op in FUNCTIONS.items()]
    forms += [f"A {op.symbol} A" if op.arity == 2 else f"{op.symbol}A" for op in OPS.values() if op.symbol]
    special_arguments = {
        "reshape": "A, -1",
        "concat": "[A, A]",
        "scatter_add": "A, K, 3",
        "bitcast": f"A, {dtype.unsigned}",
    }
    forms += [f"{name}({special_arguments.get(name, 'A')})" for name in FUNCTION_NAMES if name not in FUNCTIONS]
    rejected = set()
    for form in forms:
        try:
            check_spec(f"A: {dtype}[n]; K: i32[n]; Y = {form}")
        except DiagnosedError as failure:
            assert failure.diagnostics[0].code == "type-mismatch"
            rejected.add(form)
    bitwise_forms = {"A & A", "A | A", "A ^ A", "~A", "A << A", "A >> A", "popcount(A)"}
    assert rejected == {"float": bitwise_forms, "bool": {"A - A", "-A"}}.get(dtype.kind, set())


@pytest.mark.parametrize(
    ("declared", "value", "allowed"),
    [
        ("f16", "f64", True),
        ("e5m2", "u64", True),
        ("i16", "u8", True),
        ("u8", "bool", True),
        ("i8", "-128", True),
        ("i8", "128", False),
        ("i8", "1 if f32 > 0 else where(u8, -1, 0)", True),
        ("i8", "where(f32, 128, 0)", False),
        ("i8", "where(f32, 0.5, 0)", False),
        ("i8", "u8", False),
        ("u64", "i8", False),
        ("i32", "i64", False),
        ("i64", "f16", False),
        ("i32", "2.0", False),
        ("bool", "u8", False),
    ],
)
def test_declared_types_allow_only_rounding_or_lossless_conversions(declared, value, allowed):
    spec = f"{HEADER}; Y: {declared}[n] = {value}"
    if allowed:
        assert check_spec(spec).tensors["Y"].dtype == DType(declared)
    else:
        assert get_errors(spec)[0].code == "type-mismatch"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2 ** -1", 0.5),
        ("-7 // 2", -4),
        ("2 ** 100 // 2 ** 98", 4),
        ("float64(0.1)", 0.1),
        ("int64(2 ** 62 + 1)", 2**62 + 1),
        ("float16(2049.0000001)", 2050),
        ("int8(-1e9)", -128),
        ("int8(nan)", 0),
        ("uint8(-1)", 255),
        ("bool(0.25)", True),
        ("max(1, 2.5, -3)", 2.5),
        ("1 if 2 < 3 <= 3 else 0", 1),
        ("log(0)", -np.inf),
        ("1 / (n - 4)", np.inf),
        ("2 ** n + n ** 2", 32),
        ("float64(1 / n ** 0.5 / 5)", 0.1),
    ],
)
def test_constants_are_folded(expression, expected):
    assert evaluate_spec(f"A: f32[n]; Y = {expression}", {"A": [0] * 4})["Y"].item() == expected


def test_conditional_of_literals_takes_the_declared_type():
    spec = "A: i8[n]; Y: f64[n]; Y[i] = 0.1 if A[i] > 0 else 0.2 if A[i] else 3"
    assert evaluate_spec(spec, {"A": [1, -1, 0]})["Y"].tolist() == [0.1, 0.2, 3]


@pytest.mark.parametrize(
    ("statement", "precision", "expected"),
    [
        ("P = A * A", "wide", 300),
        ("P: auto[n] = A * A", "wide", 300),
        ("P = sum(A * A)", "wide", 300),
        ("P: f16[n] = A * A", "wide", np.inf),
        ("P: f16 = sum(A * A)", "wide", np.inf),
        ("P = float16(A * A)", "wide", np.inf),
        ("P = bitcast(bitcast(A * A, i16), f16)", "wide", np.inf),
        ("P = bitcast(A * A, f16)", "wide", np.inf),
        ("P = A * A", "strict", np.inf),
        ("P = mean(A * A * 0.5)", "strict", np.inf),
    ],
)
def test_float16_rounding_points(statement, precision, expected):
    assert evaluate_spec(f"A: f16[n]; {statement}; Y = P / A", {"A": [300]}, precision=precision)["Y"].tolist() == [
        expected
    ]


@pytest.mark.parametrize(
    ("expression", "note_count"), [("sqrt(i32)", 1), ("i8 / 2", 1), ("mean(bool)", 1), ("f16 / i8", 0)]
)
def test_integer_promotion_adds_a_note(expression, note_count):
    notes = check_spec(f"{HEADER}\nY = {expression}").diagnostics
    assert [(note.code, note.line) for note in notes] == [("int-promoted", 2)] * note_count
