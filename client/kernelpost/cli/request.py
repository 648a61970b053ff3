"""Builds a job request from a spec or case file and the command line's options. An option overrides the file."""

import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelpost import tensor_files
from kernelpost.encoding import TENSOR_FIELDS
from kernelpost.errors import UsageError, convert_to_usage_error, format_diagnostic
from kernelpost.suite import cases
from kernelpost.tensor_files import TensorReference
from kernelpost_schemas import yaml_text
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.dtypes import DTYPES_BY_NAME
from kernelpost_schemas.request import normalize_name

_INPUT_FORMS = f"{tensor_files.FILE_KINDS}, FILE:KEY, values such as [1,2], normal, uniform, or '{{fill: 1}}'"


class CommandRequest:
    """The request in `fields`, and the source file that its diagnostics refer to."""

    def __init__(self, file: Path, options: Mapping[str, Any], sizes: Sequence[str], inputs: Sequence[str]) -> None:
        self._file = file
        self._case: cases.Case | None = None
        self.notice = ""
        if file.suffix.lower() in cases.CASE_SUFFIXES:
            self.fields = self._read_case_fields(options)
        else:
            with convert_to_usage_error(file):
                data = sys.stdin.buffer.read() if file == Path("-") else file.read_bytes()
                self.fields = {"spec": data.decode("utf-8-sig")}
        self.fields |= options
        self.fields["sizes"] = self.fields.get("sizes", {}) | _make_unique_dict(map(_parse_size, sizes))
        self.input_files = [Path(text).expanduser() for text in inputs if _is_unnamed_file(text)]
        """The files of `--input FILE`. `read_input_files` reads them once the spec's inputs are known."""
        named_inputs = _make_unique_dict(_parse_input(text) for text in inputs if not _is_unnamed_file(text))
        self._explicit_names = set(map(normalize_name, named_inputs))
        if inputs:
            self.fields.pop("expect", None)  # A case's expectations hold only for its own inputs.
        self.fields["inputs"] = self.fields.get("inputs", {}) | named_inputs

    def read_input_files(self, input_names: Collection[str]) -> list[str]:
        """Add each tensor in `input_files` that has a name in `input_names` and no `--input NAME=` option.

        Returns a notice for each file that has other tensors, so that a misspelled key does not go unnoticed.
        """
        tensors, notices = [], []
        for path in self.input_files:
            with tensor_files.open_tensor_file(path) as file:
                if not file.keys:
                    raise UsageError(f"{path} does not name its tensor; write NAME={path}")
                advice = f"select one with --input NAME={path}:KEY"
                keys = [key for key in file.keys if normalize_name(key) in input_names]
                if not keys:
                    contents = f"it holds {reprlib.repr(file.keys)}, and the inputs are {list(input_names)}"
                    raise UsageError(f"{path} holds no input of the spec: {contents}; {advice}")
                if unused_keys := [key for key in file.keys if normalize_name(key) not in input_names]:
                    count = f"{len(unused_keys):,} of its {len(file.keys):,} tensors"
                    notices.append(f"{path}: the spec does not use {count}: {reprlib.repr(unused_keys)}; {advice}")
                for key in keys:
                    if (name := normalize_name(key)) not in self._explicit_names:
                        tensors.append((name, file.read(name, key)))
        self.fields["inputs"] |= _make_unique_dict(tensors)
        return notices

    def _read_case_fields(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of the file's first case that matches `options`, or else of its first case."""
        file_cases = cases.read_cases(self._file)
        matching_cases = (case for case in file_cases if _matches_options(case.fields, options))
        self._case = next(matching_cases, file_cases[0])
        if len(file_cases) > 1:
            self.notice = f"{self._case.name} is one of {len(file_cases)} cases; `kernelpost test` runs them all"
        fields = dict(self._case.fields)
        for field in fields.keys() & TENSOR_FIELDS:
            fields[field] = {
                name: tensor_files.read_tensor(value, name) if isinstance(value, TensorReference) else value
                for name, value in fields[field].items()
            }
        return fields

    def format_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> str:
        """Format each diagnostic with its location in the source file."""
        return "\n".join(map(self._format_diagnostic, diagnostics))

    def _format_diagnostic(self, item: Diagnostic) -> str:
        if item.line is None:
            return format_diagnostic(item)
        if self._case:
            return str(self._case.locate_diagnostic(item))
        return format_diagnostic(item, self.fields["spec"], f"{self._file}:{item.line}:{item.column or 1}")


def _matches_options(fields: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Return whether `fields` and `options` agree on every key that both have. Aliases of a dtype are equal."""

    def normalize_value(value: Any) -> Any:
        return DTYPES_BY_NAME.get(str(value).lower(), value)

    return all(
        normalize_value(fields[key]) == normalize_value(value) for key, value in options.items() if key in fields
    )


def split_name(text: str) -> tuple[str | None, str]:
    """Split `NAME=VALUE` into its two parts. If `text` does not start with `NAME=`, return None and `text`."""
    name, separator, value = text.partition("=")
    return (name.strip(), value.strip()) if separator and name.strip().isidentifier() else (None, text)


def _make_unique_dict(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return `entries` as a dict. Raise if a name occurs twice."""
    values_by_name: dict[str, Any] = {}
    for name, value in entries:
        if name in values_by_name:
            raise UsageError(f"`{name}` is given twice")
        values_by_name[name] = value
    return values_by_name


def _parse_size(text: str) -> tuple[str, int]:
    """Return the name and the value of the option `--size NAME=N`."""
    name, value = split_name(text)
    if name is None or not value.replace("_", "").isdecimal():
        raise UsageError(f"--size takes a name and a whole number, such as n=1024, not `{text}`")
    return name, int(value.replace("_", ""))


def _is_unnamed_file(text: str) -> bool:
    """Return whether the value of an `--input` option has the form `FILE`, with neither `NAME=` nor `:KEY`."""
    return split_name(text)[0] is None and text.lower().endswith(tensor_files.SUFFIXES)


def _parse_input(text: str) -> tuple[str, Any]:
    """Return the name and the tensor of the option `--input NAME=VALUE`."""
    name, value = split_name(text)
    path, key = TensorReference.parse(value)
    if path.name.lower().endswith(tensor_files.SUFFIXES):
        if name is None:
            raise UsageError(f"--input {text} does not say which input it is; write NAME={text}")
        return name, tensor_files.read_tensor(TensorReference(path.expanduser(), key), name)
    if name is not None and value in ("normal", "uniform"):
        return name, {"random": value}
    with convert_to_usage_error(f"--input {text}"):
        values = yaml_text.parse_first_document(value)
    if name is None or values is None or (isinstance(values, str) and not cases.NON_FINITE_PATTERN.fullmatch(values)):
        raise UsageError(f"--input takes NAME= and {_INPUT_FORMS}, not `{text}`")
    return name, values
