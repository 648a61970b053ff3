"""The stages that a spec becomes, their printed form, and the verifier."""

from dataclasses import replace

import pytest

from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.schedule import Unroll
from kernelpost_compiler.ir.tensor import Apply, Branch, Const, Index, Loop, Named, Read, Reduce, Require, Scan
from kernelpost_compiler.ir.tensor_text import format_expr, format_program
from kernelpost_compiler.ir.tensor_verify import verify_program
from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_schemas.dtypes import DType
from tests.support.specs import check_spec

SOFTMAX = """\
# r = 2, c = 3
X: float16[r, c]

Y.max: float32[r]
Y.max[i0] = max(X[i0, k0].to(float32) for k0 in range(c))

Y.exp: float32[r, c]
Y.exp[i0, i1] = exp(X[i0, i1].to(float32) - Y.max[i0])

Y.sum: float32[r]
Y.sum[i0] = sum(Y.exp[i0, k1] for k1 in range(c))

Y.scale: float32[r, 1]
Y.scale[i0, i1] = float32(1.0) / Y.sum[i0]

Y: float16[r, c]
Y[i0, i1] = (Y.exp[i0, i1] * Y.scale[i0, 0]).to(float16)

return Y
"""


def test_softmax_expands_in_float32():
    assert format_program(check_spec("X: f16[r, c]; Y = softmax(X)", X=(2, 3))) == SOFTMAX


@pytest.mark.parametrize(
    ("definition", "printed"),
    [
        ("Y: f16[n] = A - (A - 1) * 2", "float16(A[i0] - (A[i0] - float16(1.0)) * float16(2.0))"),
        ("Y[i] = A[K[i]] + A[-1] + A[i + 1]", "A[K[i]?] + A[-1?] + A[i + 1]"),
        ("Y[i] = 0 < K[i] < 9", "(_1 := K[i]) < int32(9) if int32(0) < _1 else False"),
        ("Y = A @ A", "sum(A[k0].to(float32) * A[k0].to(float32) for k0 in range(n)).to(float16)"),
        ("Y = max((K[k] for k in range(1, n, 2)), default=0)", "max((K[k] for k in range(1, n, 2)), default=int32(0))"),
        ("Y = cumsum(K)", "cumsum(K[i0].to(int64), along=i0)"),
        ("Y = scatter_add(1, K, 3)", "scatter_add((1, K[k0]) for k0 in range(n))"),
        ("Y = bitcast(-A, i16)[::-1]", "bitcast(float16(-A[n - i0 - 1]), int16)"),
    ],
)
def test_stage_prints_as_expected(definition, printed):
    (stage,) = check_spec(f"A: f16[n]; K: i32[n]; {definition}").stages
    assert format_expr(stage.body) == printed


def test_loops_are_renamed_only_where_a_name_is_taken():
    schedule = 'Y.reorder(j, i); f = Y.fuse(j, i); i, n = Y.split(f, factor=4); Y.bind(i, "blockIdx.y"); Y.vectorize(n)'
    printed = format_program(check_spec(f"X: f32[n, n]; Y[i, j] = X[j, i]; {schedule}")).splitlines()[-7:-2]
    assert printed == [
        "Y.reorder(j, i)",
        "f = Y.fuse(j, i)",
        "i_, n_ = Y.split(f, 4)",
        'Y.bind(i_, "blockIdx.y")',
        "Y.vectorize(n_)",
    ]


F32, I64 = DType.FLOAT32, DType.INT64
ONE, TRUE = Const(F32, 1.0), Const(DType.BOOL, True)
AT_I = Index(I64, Poly.of("i"))


def make_program_with_body(body, **changes):
    program = check_spec("A: f32[n]; Y[i] = A[i]")
    return replace(program, stages=(replace(program.stages[0], body=body, **changes),))


def test_lowered_and_shared_nodes():
    body = Require(F32, TRUE, Named(F32, "P", ONE), make_diagnostic("error", "empty-reduction", ""))
    assert format_expr(body) == 'require(True, "empty-reduction", (P := float32(1.0)))'
    for _ in range(100):
        body = Apply(F32, "add", (body, body))
    verify_program(make_program_with_body(body))
    assert len(format_program(make_program_with_body(body))) < 2500


@pytest.mark.parametrize(
    "program",
    [
        make_program_with_body(Const(I64, 1)),
        make_program_with_body(Const(DType.INT8, 128), dtype=DType.INT8),
        make_program_with_body(Apply(F32, "add", (ONE, AT_I))),
        make_program_with_body(Apply(F32, "xor", (ONE, ONE))),
        make_program_with_body(Branch(F32, ONE, ONE, ONE)),
        make_program_with_body(Read(F32, "Y", (AT_I,), (False,))),
        make_program_with_body(Read(F32, "A", (), ())),
        make_program_with_body(Read(F32, "A", (Index(I64, Poly.of("j")),), (False,))),
        make_program_with_body(Reduce(F32, "sum", (Loop("i", Index(I64, ZERO), AT_I),), ONE)),
        make_program_with_body(Reduce(F32, "sum", (Loop("k", Index(I64, Poly.of("k")), AT_I),), ONE)),
        make_program_with_body(Apply(F32, "neg", (Scan(F32, "i", ONE),))),
        make_program_with_body(ONE, axes=("n",)),
        make_program_with_body(ONE, name="A"),
        make_program_with_body(ONE, schedule=(Unroll("j"),)),
    ],
)
def test_verifier_rejects_ill_formed_program(program):
    with pytest.raises(AssertionError):
        verify_program(program)
