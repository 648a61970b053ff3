"""The text form of diagnostics, and the exception hierarchy."""

import pickle

import pytest

import kernelpost
from kernelpost.errors import format_diagnostic
from kernelpost_schemas.diagnostics import Span, make_diagnostic


def make_error_at(line, column, length):
    return make_diagnostic("error", "syntax", "wrong", Span(line, column, line, column + length))


@pytest.mark.parametrize(
    ("spec", "error", "excerpt", "carets"),
    [
        ("\ufeffA\r\nB = bad(A)", make_error_at(2, 5, 3), "B = bad(A)", "    ^^^"),
        ("A\x0c\n\tB = bad", make_error_at(2, 6, 3), " B = bad", "     ^^^"),
        ("值 = bad", make_error_at(1, 5, 3), "值 = bad", "     ^^^"),
        ("B = bad # \x1b[2J", make_error_at(1, 5, 3), "B = bad # ?[2J", "    ^^^"),
        ("B = (", make_error_at(1, 6, 1), "B = (", "     ^"),
        ("a" * 900 + "bad" + "z" * 900, make_error_at(1, 901, 3), f"...{'a' * 55}bad{'z' * 52}...", " " * 58 + "^^^"),
    ],
    ids=["crlf", "tab", "wide", "escape", "end", "long"],
)
def test_carets_align_with_the_error_span(spec, error, excerpt, carets):
    assert format_diagnostic(error, spec).split("\n")[2:] == [f"    | {excerpt}", f"    | {carets}"]


@pytest.mark.parametrize("class_name", [name for name in dir(kernelpost) if name.endswith("Error")])
def test_every_error_is_a_picklable_kernelpost_error(class_name):
    error = getattr(kernelpost, class_name)([make_error_at(1, 1, 1)], "A")
    assert isinstance(error, kernelpost.KernelpostError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error) == format_diagnostic(make_error_at(1, 1, 1), "A")
