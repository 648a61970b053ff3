"""Reading YAML cases, with no service."""

import math
from pathlib import Path

import pytest

from kernelpost import UsageError
from kernelpost.suite.cases import InvalidCaseFileError, discover_case_files, read_cases, read_suite
from kernelpost.tensor_files import TensorReference
from kernelpost_schemas import yaml_text
from kernelpost_schemas.diagnostics import Span, make_diagnostic

SPEC = 'spec: "A: f32[n]; B = A"\n'


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E5", 100000.0),
        ("-.5", -0.5),
        ("2.", 2.0),
        ("-.inf", -math.inf),
        ("010", 10),
        ("08", 8),
        ("0x10", 16),
        ("1_000", 1000),
        ("9007199254740993", 2**53 + 1),
        ("True", True),
        ("no", False),
        ("{no: Yes, 1: on}", {"no": True, "1": True}),
        ("12:30", "12:30"),
        ("2024-01-02", "2024-01-02"),
        ("'1e-3'", "1e-3"),
    ],
)
def test_scalar_resolution(text, value):
    parsed = yaml_text.parse_first_document(f"x: {text}")["x"]
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n{text}expect:\n---\n".encode(),
    ],
    ids=["crlf and bom", "utf-16", "markers and an empty key"],
)
def test_encodings_and_line_endings_are_accepted(write_file, encode):
    (case,) = read_cases(write_file("a.yml", encode("spec: |\n  Å: f32[n]\n  B = Å\ninputs:\n  Å: [1e-3, .inf]\n")))
    assert (case.name, case.fields) == ("a.yml", {"spec": "Å: f32[n]\nB = Å\n", "inputs": {"Å": [0.001, math.inf]}})


def test_documents_matrices_anchors_and_paths(write_file):
    write_file("suite/data/a.npy", "")
    first = "inputs: {A: &r {random: normal}, C: {<<: *r, seed: 2}}\nmatrix: {dtype: [f16, f32], sizes.n: [3]}\n"
    second = "name: files\ninputs: {A: data\\a.npy, C: NaN}\n"
    cases = read_cases(write_file("suite/a.yaml", f"{SPEC}{first}---\n{SPEC}{second}"))
    assert [case.label for case in cases] == ["::1[dtype=f16, sizes.n=3]", "::1[dtype=f32, sizes.n=3]", "::files"]
    assert cases[1].fields["inputs"]["C"] == {"random": "normal", "seed": 2}
    assert cases[2].fields["inputs"] == {"A": TensorReference(Path("suite/data/a.npy")), "C": "NaN"}


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (SPEC + "\nverfy: true", 3, "did you mean `verify`"),
        (SPEC + "matirx: {}", 2, "did you mean `matrix`"),
        (SPEC + "expected_error: syntax", 2, "did you mean `expect_error`"),
        (SPEC + "inputs:\n  A:\n    random: normal\n    sead: 1", 5, "did you mean `seed`"),
        (SPEC + "inputs:\n  A:\n    randm: normal", 4, "did you mean `random`"),
        (SPEC + "tolerance:\n  B:\n    rtoll: 1", 4, "did you mean `rtol`"),
        (SPEC + "matrix:\n  target: [opencl]\n  dtyp: [f16]", 4, "did you mean `dtype`"),
        (SPEC + "matrix:\n  target: [opencl]\n  dtype: [f16, flaot32]", 4, "did you mean `float32`"),
        (SPEC + "matrix:\n  dtype: f16", 3, "must be a list"),
        (SPEC + "inputs:\n  A: [1]\n  A: [2]", 4, "`A` is given twice, first on line 3"),
        (SPEC + "inputs:\n  A: 1, 2", 3, "such as [1, 2]"),
        (SPEC + "inputs:\n  A: missing.npy", 3, "no file missing.npy"),
        (SPEC + "inputs:\n\tA: [1]", 3, "not tabs"),
        ("name:\xa0a\n" + SPEC, 2, "line 1 has a no-break space"),
        (SPEC + "inputs: {A: &a [*a]}", 2, "aliases stand for"),
        pytest.param("[" * 150 + "]" * 150, 1, "nested over 100 deep", id="deep"),
        pytest.param(
            "[&a0 1" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(60)) + "]", 1, "aliases", id="wide"
        ),
        (SPEC + "inputs: !!python/object/apply:os.getcwd []", 2, "not valid YAML"),
        (f"{SPEC}name: a\n---\n{SPEC}name: a", 5, "two cases are named `a`"),
        ("spec: A: f32[n]; B = A", 1, "spec: |"),
        ("spec:\n  - B = A\n  - A: f32[n]", 3, "spec: |"),
        ("inputs: {}", 1, "`spec` is required"),
        ("- spec: a", 1, "a case is a mapping"),
        ("# nothing", None, "holds no case"),
        ("spec: é".encode("cp1252"), None, "UTF-8"),
    ],
)
def test_an_invalid_case_reports_file_line_and_hint(write_file, text, line, message):
    with pytest.raises(InvalidCaseFileError) as caught:
        read_cases(write_file("a.yaml", text))
    assert (f"--> a.yaml:{line}" if line else "--> a.yaml") in map(str.strip, str(caught.value).splitlines())
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("spec", "line"),
    [("|\n  A: f32[n]\n  B = C", 4), ('\n  - "A: f32[n]"\n\n  - B = C', 5), ('"A: f32[n]\\nB = C"', 2)],
)
def test_a_spec_line_maps_to_its_file_line(write_file, spec, line):
    (case,) = read_cases(write_file("a.yaml", f"name: a\nspec: {spec}"))
    assert case.locate_diagnostic(make_diagnostic("error", "unknown-name", "C", Span(2, 5, 2, 6))).line == line


def test_discovery_deduplicates_and_skips_hidden_directories(write_file):
    for name in ("s/b.YML", "s/a/c.yaml", "s/.github/ci.yml", "s/notes.txt"):
        write_file(name, SPEC)
    assert discover_case_files([Path("s"), Path("s/a/../b.YML")]) == [Path("s/a/c.yaml"), Path("s/b.YML")]
    for empty in ("nowhere", write_file("e/notes.txt", "").parent):
        with pytest.raises(UsageError, match="there is no"):
            discover_case_files([Path("s"), Path(empty)])


def test_all_invalid_files_are_reported_together(write_file):
    with pytest.raises(InvalidCaseFileError) as caught:
        read_suite([write_file("a.yaml", "spek: 1"), write_file("b.yaml", SPEC), write_file("c.yaml", "[")])
    assert [finding.path.name for finding in caught.value.findings] == ["a.yaml", "c.yaml"]
