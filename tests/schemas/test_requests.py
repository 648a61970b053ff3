"""The request's fields, matrices and JUnit."""

from xml.etree import ElementTree

import pytest

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.junit import CaseReport, render_junit_xml
from kernelpost_schemas.matrix import expand_matrix
from kernelpost_schemas.request import JobRequest
from kernelpost_schemas.validation import validate_model


def test_fields_are_normalized():
    request = validate_model(
        JobRequest, {"spec": ["a\n", "b"], "dtype": "BF16", "inputs": {"µ": 1}, "sizes": {"n": 1e3}}
    )
    assert (request.spec, request.dtype, request.sizes) == ("a\nb", "bfloat16", {"n": 1000})
    assert request.inputs == {"\N{GREEK SMALL LETTER MU}": 1}


@pytest.mark.parametrize(
    ("fields", "message", "hint"),
    [
        ({"verfy": True}, "unknown field `verfy`", "`verify`"),
        ({"target": "CUDA"}, "`target` must be 'auto', 'cuda' or 'opencl', not 'CUDA'", "`cuda`"),
        ({"dtype": "flaot16"}, "unknown dtype `flaot16`", "`float16`"),
        ({"inputs": {"A": {"random": "normal", "sed": 1}}}, "unknown field `sed` in `inputs.A`", "`seed`"),
        ({"inputs": {"A": {"fil": 1}}}, "unknown field `fil` in `inputs.A`", "`fill`"),
        ({"inputs": {"A": {"random": "norml"}}}, "`inputs.A.random` must be", "`normal`"),
        ({"inputs": {"A": {"fill": [1]}}}, "`inputs.A.fill` cannot be [1]", None),
        ({"inputs": {"A": {"dtype": "f16", "shape": [1]}}}, "`inputs.A.base64` is required", None),
        ({"inputs": [1]}, "`inputs` must be an object", None),
        ({"sizes": {"n": -1}}, "`sizes.n` cannot be -1", None),
        ({"sizes": {"n": True}}, "`sizes.n`: a number is needed", None),
        ({"timeout_s": float("nan")}, "`timeout_s` cannot be nan", None),
        ({"tolerance": {"C": {"rtl": 1}}}, "unknown field `rtl` in `tolerance.C`", "`rtol`"),
    ],
)
def test_an_invalid_field_is_named(fields, message, hint):
    with pytest.raises(DiagnosedError) as caught:
        validate_model(JobRequest, {"spec": "", **fields})
    (error,) = caught.value.diagnostics
    assert message in error.message
    assert hint is None or hint in error.hint


def test_a_matrix_expands_in_order_and_merges_named_fields():
    case = {"spec": "s", "sizes": {"m": 2}, "matrix": {"dtype": ["f16", "f32"], "sizes.n": [1, 5]}}
    variants = expand_matrix(case)
    assert [label for label, _ in variants] == [f"[dtype={d}, sizes.n={n}]" for d in ("f16", "f32") for n in (1, 5)]
    assert variants[1].fields == {"spec": "s", "dtype": "f16", "sizes": {"m": 2, "n": 5}}
    assert case["sizes"] == {"m": 2}
    assert expand_matrix({"spec": "s"}) == [("", {"spec": "s"})]


def test_long_or_equal_values_are_labelled_by_position():
    assert [label for label, _ in expand_matrix({"matrix": {"spec": ["a\nb", "c"]}})] == ["[spec#1]", "[spec#2]"]
    assert [label for label, _ in expand_matrix({"matrix": {"f16": ["auto", "auto"]}})] == ["[f16#1]", "[f16#2]"]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ({"dtpye": ["f16"]}, "unknown field `dtpye`"),
        ({"dtype": "f16"}, "must be a list"),
        ({"dtype": []}, "must be a list"),
        (["dtype"], "must map"),
        ({f"sizes.n{axis}": list(range(10)) for axis in range(30)}, "10,000 combinations"),
    ],
)
def test_an_invalid_matrix_is_rejected(matrix, message):
    with pytest.raises(DiagnosedError, match=message):
        expand_matrix({"matrix": matrix})


def test_junit_escapes_markup_and_control_characters():
    cases = [CaseReport("a", 1, "passed"), CaseReport('<"&\0', 0.5, "failed", "</failure>", "]]>\x1b")]
    suite = ElementTree.fromstring(render_junit_xml("s", cases)).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), float(suite.get("time"))) == ("2", "1", 1.5)
    assert suite[1].get("name") == '<"&\ufffd'
    assert (suite[1][0].tag, suite[1][0].get("message"), suite[1][0].text) == ("failure", "</failure>", "]]>\ufffd")
