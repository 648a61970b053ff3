"""An invalid spec gets one error at the right span, and applying the hint's replacement fixes it."""

import re

import pytest

from kernelpost_compiler.ir.tensor_text import format_program
from tests.support.specs import check_spec, get_errors

HEADER = "A: f32[n]; X: f16[r, c]; K: i32[n]; U: u64[n]; Q: u8[n]\n"
SCHEDULED = "Y[i, j] = X[i, j] + sum(A[k] for k in range(n)); "


def split_at_span(spec, diagnostic):
    """Return the text of `spec` before, inside and after the span of `diagnostic`."""
    lines = spec.splitlines(keepends=True)
    start = len("".join(lines[: diagnostic.line - 1])) + diagnostic.column - 1
    end = len("".join(lines[: diagnostic.end_line - 1])) + diagnostic.end_column - 1
    return spec[:start], spec[start:end], spec[end:]


@pytest.mark.parametrize(
    ("invalid_text", "fixed_text"),
    [
        ("Y = np.exp(A)", "Y = exp(A)"),
        ("Y = torch.nn.functional.softmax(X, dim=-1)", "Y = softmax(X, axis=-1)"),
        ("Y = np.concatenate([A, A])", "Y = concat([A, A])"),
        ("Y = np.dot(A + 1, A)", "Y = (A + 1) @ A"),
        ("Y = A * np.pi", "Y = A * pi"),
        ("Y = A[:, np.newaxis]", "Y = A[:, None]"),
        ("Y = A.sum()", "Y = sum(A)"),
        ("Y = X.max(1)", "Y = max(X, axis=1)"),
        ("Y = X.mean(dim=1, keepdim=True)", "Y = mean(X, axis=1, keepdims=True)"),
        ("Y = X.view(c, r)", "Y = reshape(X, (c, r))"),
        ("Y = np.std(X, axis=0)", "Y = sqrt(var(X, axis=0))"),
        ("Y = X.astype(np.float32)", "Y = float32(X)"),
        ("Y = X.astype('float32')", "Y = float32(X)"),
        ("Y = X.float()", "Y = float32(X)"),
        ("Y = X.exp().sum()", "Y = sum(exp(X))"),
        ("Y = softmax(X, dim=0)", "Y = softmax(X, axis=0)"),
        ("Y = matmul(X, X.T)", "Y = X @ X.T"),
        ("Y = arctan(A)", "Y = atan(A)"),
        ("Y = sqroot(A)", "Y = sqrt(A)"),
        ("Y = Exp(a)", "Y = exp(A)"),
        ("Y = sum(X, axsi=0)", "Y = sum(X, axis=0)"),
        ("Y = sum(X, axis=0, keepdims=true)", "Y = sum(X, axis=0, keepdims=True)"),
        ("Y[i] = A(i)", "Y[i] = A[i]"),
        ("Y[i] = A[A[i]]", "Y[i] = A[int64(A[i])]"),
        ("Y = A[1.0:]", "Y = A[1:]"),
        ("Y = sum(A[k] for k in range(A[0]))", "Y = sum(A[k] for k in range(int64(A[0])))"),
        ("Y: i32[n]; Y[i] = sqrt(A[i])", "Y: i32[n]; Y[i] = int32(sqrt(A[i]))"),
        ("Y: i32[n]; Y[i] = i", "Y: i32[n]; Y[i] = int32(i)"),
        ("Y: i32[n] = (A +  # why\n  1)", "Y: i32[n] = (int32(A + 1))"),
        ("Y = Q + 300", "Y = Q + int64(300)"),
        ("Y = Q * -1", "Y = Q * int64(-1)"),
        ("Y = A << 1", "Y = int64(A) << 1"),
        ("Y = (A > 0) - (A < 0)", "Y = (int32(A > 0)) - (A < 0)"),
        ("Y = bitcast(Q, bool)", "Y = bool(Q)"),
        ("Y = scatter_add(A, A, 3)", "Y = scatter_add(A, int64(A), 3)"),
        ("Z: flaot16[n]; Y = Z", "Z: float16[n]; Y = Z"),
        ("Z: np.float32[n]; Y = Z", "Z: float32[n]; Y = Z"),
        ("Z: f32(n, 2); Y = Z", "Z: f32[n, 2]; Y = Z"),
        ("Z: T[n]; Y = Z", "Z: float32[n]; Y = Z"),
        ("Z: auto[n]; Y = Z", "Z: float32[n]; Y = Z"),
        ("A * 2", "result = A * 2"),
        ("Y = A; Y", "Y = A; return Y"),
        ("é = A \u00d7 2 \u2212 1", "é = A * 2 - 1"),
        ("Y[i] = A[i]; Y.bind(i, \u201cblockIdx.x\u201d)", 'Y[i] = A[i]; Y.bind(i, "blockIdx.x")'),
        ("Y[i] = A[i]; Y.bind(i, blockIdx.x)", 'Y[i] = A[i]; Y.bind(i, "blockIdx.x")'),
        ("Y[i] = A[i]; Y.bind(i, 'threadidx.x')", 'Y[i] = A[i]; Y.bind(i, "threadIdx.x")'),
        ("Y[i] = A[i]; Y.unrol(i)", "Y[i] = A[i]; Y.unroll(i)"),
    ],
)
def test_applying_the_hints_fixes_the_spec(invalid_text, fixed_text):
    spec = HEADER + invalid_text
    for _ in range(2):
        diagnostic = get_errors(spec)[0]
        before, _, after = split_at_span(spec, diagnostic)
        spec = before + re.search(r"(?:write|did you mean) `(.*?)`", diagnostic.hint)[1] + after
        if spec == HEADER + fixed_text:
            break
    assert spec == HEADER + fixed_text
    check_spec(spec)


INVALID_STATEMENTS = [
    ("Y = sqrt(A", "syntax", "(", "never closed"),
    ("import numpy as np", "syntax", "import numpy as np", "built in"),
    ("for i in range(n): Y[i] = A[i]", "syntax", "for i in range(n): Y[i] = A[i]", "no loops"),
    ("Y = A; Y += 1", "syntax", "Y += 1", "new name"),
    ("Y = A; Y = A", "syntax", "Y", "already defined on line 2"),
    ("A: f32[n]; Y = A", "syntax", "A", "already declared on line 1"),
    ("Y = A; Y: f32[n]", "syntax", "Y", "above"),
    ("Y[i + 1] = A[i]", "syntax", "i + 1", "index variables"),
    ("Y[i, i] = A[i]", "syntax", "i", "twice"),
    ("Y[n] = A[n]", "syntax", "n", "is a size"),
    ("Y = sum(A[n] for n in range(3))", "syntax", "n", "is a size"),
    ("Y = sum(x for x in A)", "syntax", "A", "range"),
    ("Y = argmax(X[p, q] for p in range(r) for q in range(c))", "syntax", None, "one `for`"),
    ("Y = [A[k] for k in range(n)]", "syntax", None, "B[i] = "),
    ("Y = A * [1, 2]", "syntax", "[1, 2]", "input"),
    ("Y = A / A.shape[0]", "syntax", "A.shape", "size's name"),
    ("Y = (A > 0) && (A < 1)", "syntax", None, "`and`"),
    ("Y = f'{A}'", "syntax", "{", "braces"),
    ("Y = max(A[k] for k in range(n), default=0)", "syntax", None, "max((A[k]"),
    ("Y, Z: f32[n]", "syntax", None, "of its own"),
    ("Y = float32[n]", "unknown-name", "float32", "colon"),
    ("Y = A\0", "syntax", "\0", "U+0000"),
    ("Y = A + \ud800", "syntax", "\ud800", "U+D800"),
    ("\tY = A", "syntax", None, "indented"),
    ("Y = A; return Y + 1", "syntax", "Y + 1", "names"),
    ("return A; Y = A", "syntax", "Y", "after the `return`"),
    ("Y = __import__('os').system('true')", "syntax", None, "no methods"),
    ("Y = Z; Z = A", "unknown-name", "Z", "before line 2"),
    ("Y = Y + A", "unknown-name", "Y", "name of its own"),
    ("Y[i] = X[i, q]", "unknown-name", "q", ""),
    ("Y[i] = X[i, j]", "unknown-name", "j", "for j in range"),
    ("Y = A / len(A)", "unknown-name", "len", "size's name"),
    ("Y = U + K", "type-mismatch", "K", "if it is not negative"),
    ("Y[i] = A[i / 2] + A[i]", "type-mismatch", "i / 2", "`//`"),
    ("Y = A ^ 2", "type-mismatch", "A", "`**`"),
    ("Y = A[A > 0]", "type-mismatch", "A > 0", "where"),
    ("Y = exp(A, A)", "type-mismatch", "exp(A, A)", "1 argument"),
    ("Y = clip(A, 0)", "type-mismatch", "clip(A, 0)", "`hi`"),
    ("Y = bitcast(X, i32)", "type-mismatch", None, "uint16"),
    ("Y = K + 2 ** 31", "type-mismatch", "2 ** 31", "2147483648"),
    ("Y[i] = A[i, i]", "shape-mismatch", "A[i, i]", "1 axis, but 2 indices"),
    ("Y[i] = 2 * exp(X[i])", "shape-mismatch", "X[i]", "has shape [c]"),
    ("Y[i] = A[i + 1]", "shape-mismatch", "i", "Y: auto["),
    ("Y[i] = A[i] + A[1:][i]", "shape-mismatch", "A[1:][i]", "n - 1"),
    ("Y: f32 = A", "shape-mismatch", "A", "`Y: float32[n]`"),
    ("Y: f32[n] = sum(A)", "shape-mismatch", "sum(A)", "scalar"),
    ("Y = A[1:] - A", "shape-mismatch", "A[1:] - A", "[n - 1]"),
    ("Y = sum(X, axis=2)", "shape-mismatch", "2", "0 to 1"),
    ("Y = sum(X, axis=(1, -1))", "shape-mismatch", "-1", "twice"),
    ("Y = transpose(X, (0,))", "shape-mismatch", None, "every axis"),
    ("Y = A[::0]", "shape-mismatch", "0", "step"),
    ("Y[i] = A[i] + sum(A[:i])", "shape-mismatch", "i", "generator"),
    ("Y[i] = softmax(X[i])[0]", "shape-mismatch", "X[i]", "statement of its own"),
    ("Y = concat([A, X])", "shape-mismatch", "X", "joined"),
    ("Y = A * (1 // 0)", "division-by-zero", "1 // 0", "zero"),
    ("Y = A[None, None, None, None, None, None, None, None]", "limit-exceeded", None, "8 axes"),
    ("Y = A; Y.unroll(i)", "bad-schedule", "Y", "no loops"),
    (SCHEDULED + "Y.unroll(z)", "bad-schedule", "z", "`i`, `j`"),
    (SCHEDULED + "Y.unroll(k)", "bad-schedule", "k", "reduction"),
    (SCHEDULED + "Y.split(i, 4)", "bad-schedule", None, "2 loops"),
    (SCHEDULED + "p, q = Y.split(i, 0)", "bad-schedule", "0", "factor"),
    (SCHEDULED + "p, j = Y.split(i, 2)", "bad-schedule", "j", "already has"),
    (SCHEDULED + "p, q = Y.split(i, 2); Y.unroll(i)", "bad-schedule", "i", "split"),
    (SCHEDULED + "f = Y.fuse(j, i); Y.unroll(f)", "bad-schedule", None, "directly inside"),
    (SCHEDULED + "Y.reorder(i, i)", "bad-schedule", None, "twice"),
    (SCHEDULED + "Y.bind(i, 'blockIdx.x'); Y.bind(j, 'blockIdx.x')", "bad-schedule", None, "`i` is already bound"),
    (SCHEDULED + "Y.unroll(i); Y.vectorize(i)", "bad-schedule", "i", "already unrolled"),
]


@pytest.mark.parametrize(
    ("invalid_text", "code", "marked_text", "expected_text"),
    INVALID_STATEMENTS,
    ids=[ascii(case[0]) for case in INVALID_STATEMENTS],
)
def test_one_defect_gives_one_error_at_its_span(invalid_text, code, marked_text, expected_text):
    (diagnostic,) = get_errors(HEADER + invalid_text)
    assert (diagnostic.code, diagnostic.line) == (code, 2)
    assert marked_text is None or split_at_span(HEADER + invalid_text, diagnostic)[1] == marked_text
    assert expected_text in f"{diagnostic.message} {diagnostic.hint}"


def test_a_suggested_declaration_works():
    invalid_text = "A: f32[n]; B: f16[m]\nY[i] = A[i] * B[i]"
    declaration = re.search("`(.*)`", get_errors(invalid_text, A=(2,), B=(3,))[0].hint)[1]
    assert check_spec(f"{declaration}; {invalid_text}", A=(2,), B=(3,)).outputs == ("Y",)


def test_missing_keepdims_gets_a_hint():
    (diagnostic,) = get_errors("X: f32[r, c]; s = sum(X, axis=1); Y = X / s", X=(2, 3))
    assert "`s[..., None]`" in diagnostic.hint


def test_independent_errors_are_reported_and_dependent_errors_are_suppressed():
    spec = "A: f32[n]\nB = foo + exp(bar)\nC = B * 2\nD: i8[n] = A\nE = D + 300\nfor k in A: F = k\nG = F + foo"
    assert [(diagnostic.line, diagnostic.code) for diagnostic in get_errors(spec)] == [
        (2, "unknown-name"),
        (2, "unknown-name"),
        (4, "type-mismatch"),
        (5, "type-mismatch"),
        (6, "syntax"),
    ]


@pytest.mark.parametrize("spec", ["", "# nothing", "A: f32[n]"])
def test_a_spec_must_compute_something(spec):
    assert "computes nothing" in get_errors(spec)[0].message


@pytest.mark.parametrize("invalid_token", ["nope", "$"])
def test_columns_count_characters_and_include_indentation(invalid_token):
    (diagnostic,) = get_errors(f"\ufeff\r\n    größe: f32[n]\r\n    Y = größe + {invalid_token}\r\n")
    assert (diagnostic.line, diagnostic.column) == (3, 17)


@pytest.mark.parametrize(
    "spec",
    [
        "\ufeffA: float16[n]\r\nB = A * 2\r\n",
        "\n\tA: Half[n]  # input\n\n# a {comment} at the edge\n\tB = A * 2\n\treturn B\n  ",
        "A: FP16[n]; B = A * 2;",
        " A: f16[n]\rB = (A *\n  2)",
    ],
)
def test_bom_line_endings_indentation_and_comments_are_ignored(spec):
    assert format_program(check_spec(spec)) == format_program(check_spec("A: f16[n]\nB = A * 2"))
