"""Reads YAML cases, and maps a diagnostic to a line of its case file.

Each `Case` is a valid request whose tensor files exist, and its label is unique within its file.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from kernelpost.client import get_spec_text
from kernelpost.encoding import TENSOR_FIELDS
from kernelpost.errors import UsageError, format_diagnostic
from kernelpost.tensor_files import TensorReference
from kernelpost_schemas import matrix, validation, yaml_text
from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, make_diagnostic
from kernelpost_schemas.request import JobRequest

CASE_SUFFIXES = (".yaml", ".yml")
NON_FINITE_PATTERN = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)


class _CaseFields(JobRequest):
    """The keys that a case may have: a job request's, and those of a suite."""

    name: str | int | None = None
    description: str | None = None
    expect_error: str | None = None
    matrix: None = None
    """Always removed by expansion. It is declared so that a misspelled key can suggest `matrix`."""


class Finding(NamedTuple):
    """A diagnostic with the file and the line that it refers to."""

    diagnostic: Diagnostic
    path: Path
    line: int | None = None
    spec: str = ""

    def __str__(self) -> str:
        return format_diagnostic(
            self.diagnostic, self.spec, f"{self.path}:{self.line}" if self.line else str(self.path)
        )


class InvalidCaseFileError(UsageError):
    """One or more case files are invalid."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(finding.diagnostic for finding in self.findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


@dataclass(frozen=True)
class Case:
    """One job of a case file: a YAML document with one combination of its matrix values."""

    path: Path
    label: str
    """The suffix that distinguishes it from the file's other cases, such as `::name[dtype=float16]`."""
    fields: dict[str, Any]
    """The request, with a `TensorReference` for each tensor that is in a file."""
    expect_error: str | None
    document: yaml_text.Document

    @property
    def name(self) -> str:
        """The file's path followed by the label."""
        return self.path.as_posix() + self.label

    def locate_diagnostic(self, item: Diagnostic) -> Finding:
        """Map a diagnostic about this case's spec to its line in the case file."""
        line, node = self.document.find_entry(["spec"])
        if item.line is not None and isinstance(node, yaml.SequenceNode):
            line, _ = self.document.find_entry(["spec", item.line - 1])
        elif item.line is not None and isinstance(node, yaml.ScalarNode) and node.style == "|":
            line = node.start_mark.line + 1 + item.line
        return Finding(item, self.path, line, get_spec_text(self.fields["spec"]))


def discover_case_files(paths: Iterable[Path]) -> list[Path]:
    """Return the given files, and the non-hidden case files under the given directories, without duplicates."""
    files_by_real_path: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"there is no file or directory {path}")
        files = sorted(_find_case_files(path)) if path.is_dir() else [path]
        if not files:
            raise UsageError(f"there is no *.yaml or *.yml case under {path}")
        for file in files:
            files_by_real_path.setdefault(file.resolve(), file)
    return list(files_by_real_path.values())


def _find_case_files(directory: Path) -> Iterator[Path]:
    """Yield the YAML files under `directory`, skipping hidden files and directories."""
    for path in directory.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if path.suffix.lower() in CASE_SUFFIXES and not path.is_dir() and not is_hidden:
            yield path


def read_suite(paths: Iterable[Path]) -> list[Case]:
    """Return every case under `paths`, or raise one `InvalidCaseFileError` with the errors of all files."""
    cases, findings = [], []
    for path in discover_case_files(paths):
        try:
            cases += read_cases(path)
        except InvalidCaseFileError as file_error:
            findings += file_error.findings
    if findings:
        raise InvalidCaseFileError(findings)
    return cases


def read_cases(path: Path) -> list[Case]:
    """Return the cases of one file, with each matrix expanded."""
    try:
        data = path.read_bytes()
        documents = yaml_text.parse_documents(data)
    except OSError as cause:
        raise _make_file_error(path, None, str(cause.strerror)) from None
    except DiagnosedError as cause:
        raise _make_yaml_error(path, data.decode(errors="replace"), cause.diagnostics[0]) from None
    if not documents:
        raise _make_file_error(path, None, "this file holds no case")
    cases: dict[str, Case] = {}
    for number, document in enumerate(documents, 1):
        for case in _expand_document(path, document, f"::{number}" if len(documents) > 1 else ""):
            if cases.setdefault(case.label, case) is not case:
                raise _make_file_error(
                    path, document.find_entry(["name"])[0], f"two cases are named `{case.label.removeprefix('::')}`"
                )
    return list(cases.values())


def _make_file_error(path: Path, line: int | None, message: str, hint: str | None = None) -> InvalidCaseFileError:
    return InvalidCaseFileError([Finding(make_diagnostic("error", "bad-request", message, hint=hint), path, line)])


def _make_yaml_error(path: Path, text: str, item: Diagnostic) -> InvalidCaseFileError:
    """Return the error for a file that does not parse, with a hint if a no-break space is the likely cause."""
    if no_break_space := re.search("(?m)(^ *|:)\xa0", text):
        line = text.count("\n", 0, no_break_space.start()) + 1
        item = item.model_copy(update={"hint": f"line {line} has a no-break space; type a plain one"})
    return InvalidCaseFileError([Finding(item, path, item.line, text)])


def _expand_document(path: Path, document: yaml_text.Document, default_label: str) -> Iterator[Case]:
    """Yield a validated case for each matrix combination. `default_label` is used if the case has no `name`."""
    if not isinstance(document.value, dict):
        raise _make_file_error(
            path, document.find_entry([])[0], "a case is a mapping of fields, such as `spec:` and `inputs:`"
        )
    known_fields = _CaseFields.model_fields
    given_fields = {key: value for key, value in document.value.items() if value is not None or key not in known_fields}
    _check_spec_lines(path, document, given_fields.get("spec"))
    try:
        variants = matrix.expand_matrix(given_fields)
    except DiagnosedError as cause:
        axis = re.search(r"`(?:matrix\.)?(.+?)`", str(cause))
        line, _ = document.find_entry(["matrix", axis[1] if axis else ""])
        raise InvalidCaseFileError(Finding(item, path, line) for item in cause.diagnostics) from None
    for label, fields in variants:
        _validate_fields(path, document, fields)
        name, expect_error = fields.pop("name", None), fields.pop("expect_error", None)
        fields.pop("description", None)
        for field in fields.keys() & TENSOR_FIELDS:
            fields[field] = {
                key: _resolve_tensor_path(path, document, field, key, value) for key, value in fields[field].items()
            }
        yield Case(
            path,
            (default_label if name is None else "::" + " ".join(str(name).split())) + label,
            fields,
            expect_error,
            document,
        )


def _check_spec_lines(path: Path, document: yaml_text.Document, spec: Any) -> None:
    """Raise if `spec` is a list in which YAML parsed a line as a mapping or another non-string."""
    for index, line in enumerate(spec if isinstance(spec, list) else []):
        if not isinstance(line, str):
            hint = "quote it, or write the spec as an indented block under `spec: |`"
            raise _make_file_error(
                path, document.find_entry(["spec", index])[0], "YAML does not read this line as text", hint
            )


def _validate_fields(path: Path, document: yaml_text.Document, fields: Mapping[str, Any]) -> None:
    """Raise, with the line of each invalid field, unless `fields` is a valid case."""
    try:
        _CaseFields.model_validate(fields)
    except ValidationError as validation_error:
        findings: dict[object, Finding] = {}
        for details in validation_error.errors(include_url=False):
            unknown_key = [details["ctx"]["name"]] if details["type"] == "unknown_field" else []
            location = [*details["loc"], *unknown_key]
            if location and location[0] in TENSOR_FIELDS:
                del location[2:3]  # This is the tag of the tensor's form, not a key in the file.
            line = _get_field_line(document, location)
            findings.setdefault(
                details["loc"][:2], Finding(validation.diagnose_error_details([details])[0], path, line)
            )
        raise InvalidCaseFileError(findings.values()) from None


def _get_field_line(document: yaml_text.Document, location: Sequence[str | int]) -> int:
    """Return the line that defines the field at `location`: its matrix axis if it has one, else its own key."""
    for axis in (".".join(map(str, location[:2])), *location[:1]):
        if axis in (document.value.get("matrix") or {}):
            return document.find_entry(["matrix", axis])[0]
    return document.find_entry(location)[0]


def _resolve_tensor_path(path: Path, document: yaml_text.Document, field: str, name: str, value: Any) -> Any:
    """Convert a `FILE[:KEY]` string, relative to the case file, to a `TensorReference`. Return other values as is."""
    if not isinstance(value, str) or NON_FINITE_PATTERN.fullmatch(value):
        return value
    relative_path, key = TensorReference.parse(value)
    file = path.parent / str(relative_path).replace("\\", "/")
    if not file.is_file():
        hint = "text here is a path from the case's directory; write values as a list, such as [1, 2]"
        raise _make_file_error(
            path, _get_field_line(document, [field, name]), f"`{field}.{name}`: there is no file {file}", hint
        )
    return TensorReference(file, key)
