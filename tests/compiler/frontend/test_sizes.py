"""Size binding, and the inputs and outputs of a spec."""

import pytest

from kernelpost_compiler.frontend import get_declared_inputs, require_bound_sizes, uses_dtype
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from tests.support.specs import check_spec, get_errors


@pytest.mark.parametrize(
    ("declarations", "shapes", "expected"),
    [
        ("A: f32[b + 1]", {"A": (1,)}, {"b": 0}),
        ("A: f32[n - k + 1]; B: f32[2 * k]", {"A": (5,), "B": (6,)}, {"n": 7, "k": 3}),
        ("A: f32[h * d, d]", {"A": (12, 4)}, {"h": 3, "d": 4}),
        ("A: f32[h * d, d]", {"A": (0, 0)}, {"h": None, "d": 0}),
        ("s = 2; t = s * 3; A: f32[t * n]", {"A": (12,)}, {"n": 2}),
        ("B: f32[d]; half = d // 2; A: f32[half, n]", {"A": (2, 9), "B": (5,)}, {"d": 5, "n": 9}),
        ("A: f32[2 ** k]; B: f32[k]", {"A": (8,), "B": (3,)}, {"k": 3}),
        ("A: f32[n // 2]", {"A": (8,)}, {"n": None}),
    ],
)
def test_sizes_are_solved(declarations, shapes, expected):
    assert check_spec(f"{declarations}; Y = A", **shapes).sizes == expected


@pytest.mark.parametrize(
    ("declarations", "sizes", "shapes", "expected_text"),
    [
        ("A: f32[n]; B: f32[n]", {}, {"A": (2,), "B": (3,)}, "shape [3], and n = 2 from `A`"),
        ("A: f32[n]", {"n": 4}, {"A": (2,)}, 'n = 4 from the job\'s "sizes"'),
        ("A: f32[n, n]", {}, {"A": (2, 3)}, "shape [2, 3]"),
        ("A: f32[2 * n]", {}, {"A": (5,)}, "no size makes 2 * n equal 5"),
        ("A: f32[n + 3]", {}, {"A": (2,)}, "no size makes n + 3 equal 2"),
        ("A: f32[3]", {}, {"A": (2,)}, "float32[3]"),
        ("A: f32", {}, {"A": (1,)}, "as float32, but its data has shape [1]"),
        ("A: f32[2 ** k]", {"k": 2}, {"A": (8,)}, "shape [8]"),
        ("A: f32[n]; Z: f32[n - 3] = 0", {}, {"A": (2,)}, "n - 3 = -1"),
        ("A: f32[n // k]", {"n": 4, "k": 0}, {"A": (2,)}, "divides by `k`"),
        ("A: f32[n]", {"n": -1}, {}, "`n`"),
        ("stride = 2; A: f32[stride]", {"stride": 3}, {}, "defines `stride` itself"),
    ],
)
def test_conflicting_sizes_are_reported(declarations, sizes, shapes, expected_text):
    (diagnostic,) = get_errors(f"{declarations}; Y = A", sizes=sizes, **shapes)
    assert diagnostic.code == "shape-mismatch"
    assert expected_text in diagnostic.message


def test_shape_conflict_is_reported_only_at_the_declaration():
    (diagnostic,) = get_errors("A: f32[2 * n]; B: f32[m]\nY = A + B", A=(5,), B=(5,))
    assert diagnostic.line == 1


def test_shapes_stay_symbolic():
    program = check_spec("X: f32[r, c]; Y = concat([X[1:], X[::2]]).T", X=(5, 3))
    assert program.tensors["Y"].shape[1].symbols == {"r"}
    assert program.evaluate_shape(program.tensors["Y"]) == (3, 7)


def test_an_unbound_size_passes_until_it_is_required():
    program = check_spec("A: f32[n]\nB: f32[m]\nY = A + B", A=(3,))
    with pytest.raises(DiagnosedError) as caught:
        require_bound_sizes(program)
    assert [(diagnostic.code, diagnostic.line) for diagnostic in caught.value.diagnostics] == [("shape-mismatch", 2)]


def test_the_job_may_give_a_size_that_is_in_no_dim():
    program = check_spec("K: i32[n]; Y = scatter_add(1, K, bins)", sizes={"bins": 7, "N": 2})
    assert program.evaluate_shape(program.tensors["Y"]) == (7,)
    assert [(diagnostic.code, diagnostic.hint) for diagnostic in program.diagnostics] == [
        ("unused-size", "did you mean `n`?")
    ]


def test_names_are_normalized_as_python_does():
    assert check_spec("\u00b5: f32[\u212b]; Y = \u00b5", µ=(3,)).sizes == {"\u00c5": 3}


def test_declared_inputs_have_symbolic_shapes():
    inputs = get_declared_inputs("k = 3; X: T[n + k]; s: I8; Y: T[n]; Y[i] = X[i] * s", DType.BFLOAT16)
    summaries = [(tensor.name, tensor.dtype, str(list(tensor.shape))) for tensor in inputs]
    assert summaries == [("X", "bfloat16", "[n + 3]"), ("s", "int8", "[]")]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [("A: T[n]", True), ("B = T(A)", True), ("B = bitcast(A, T)", True), ("T: f32[n]; B = T.T", False)],
)
def test_use_of_the_job_dtype_is_detected(spec, expected):
    assert uses_dtype(spec) is expected


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("B = A; C = B; D = A", ("C", "D")),
        ("B = A; C = B; return B, A, B", ("B", "A")),
        ("unused = 2; B = A", ("B",)),
        ("length = n; B = A; return length", ("length",)),
        ('B[i] = A[i]; return B; B.bind(i, "blockIdx.x")', ("B",)),
    ],
)
def test_outputs_are_returned_or_unread_tensors(body, outputs):
    assert check_spec(f"A: f32[n]; {body}").outputs == outputs
