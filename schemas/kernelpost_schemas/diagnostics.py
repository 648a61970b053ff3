"""Errors, warnings and notes for the user about a spec, a request or a run.

A diagnostic is immutable, and its `code` is a stable identifier that programs may match.
"""

import difflib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

Severity = Literal["error", "warning", "note"]


class Span(NamedTuple):
    """A range of a spec's text. Lines and columns count from 1, in characters; the end is exclusive."""

    line: int
    column: int
    end_line: int
    end_column: int


class Diagnostic(BaseModel):
    """One message for the user, with its position in the spec if it has one."""

    model_config = ConfigDict(frozen=True)

    severity: Severity
    code: str
    message: str
    line: int | None = None
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    hint: str | None = None


def make_diagnostic(
    severity: Severity, code: str, message: str, span: Span | None = None, hint: str | None = None
) -> Diagnostic:
    """Return a diagnostic located at `span`."""
    return Diagnostic(severity=severity, code=code, message=message, hint=hint, **(span._asdict() if span else {}))


class DiagnosedError(Exception):
    """An error that is reported to the user as one or more diagnostics."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(item.message for item in self.diagnostics)


def make_error(code: str, message: str, span: Span | None = None, hint: str | None = None) -> DiagnosedError:
    """Return an exception that holds one diagnostic of severity `error`."""
    return DiagnosedError(make_diagnostic("error", code, message, span, hint))


def suggest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return a hint that names the candidate most similar to `name`, or None if none is similar."""
    matches = difflib.get_close_matches(name, list(candidates), n=1)
    return f"did you mean `{matches[0]}`?" if matches else None
