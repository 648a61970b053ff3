"""The client's exceptions, and the plain-text form of a diagnostic.

Every exception that the client raises is a `KernelpostError` and can be pickled. `result.py` defines `JobError`.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, make_diagnostic

_EXCERPT_WIDTH = 110
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _get_display_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies."""
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
        if not unicodedata.combining(character)
    )


def _format_excerpt(item: Diagnostic, spec: str) -> list[str]:
    """Return the diagnostic's line of `spec` and a line of carets, or nothing if it has no line there."""
    lines = re.split(r"\r\n?|\n", spec.removeprefix("\ufeff"))
    if item.line is None or not 0 < item.line <= len(lines):
        return []
    text = lines[item.line - 1].replace("\t", " ")
    start = (item.column or 1) - 1
    stop = item.end_column - 1 if item.end_column and item.end_line == item.line else start + 1
    window_start = 0 if len(text) <= _EXCERPT_WIDTH else max(0, start - _EXCERPT_WIDTH // 2)
    window_stop = window_start + _EXCERPT_WIDTH
    prefix = ("..." if window_start else "") + text[window_start:start]
    excerpt = prefix + text[start:window_stop] + ("..." if len(text) > window_stop else "")
    carets = " " * _get_display_width(prefix) + "^" * max(1, _get_display_width(text[start : min(stop, window_stop)]))
    return [f"    | {excerpt}", f"    | {carets}"]


def format_diagnostic(item: Diagnostic, spec: str = "", location: str | None = None) -> str:
    """Format a diagnostic with its line of `spec`. `location` replaces the default "line N, column M".

    Control characters are replaced, so that a spec cannot send escape sequences to the terminal.
    """
    if location is None and item.line is not None:
        location = f"line {item.line}, column {item.column or 1}"
    lines = [f"{item.severity}[{item.code}]: {item.message}"]
    lines += [f"  --> {location}"] if location else []
    lines += _format_excerpt(item, spec) if spec else []
    lines += [f"  hint: {item.hint}"] if item.hint else []
    return _CONTROL_CHARACTERS.sub("?", "\n".join(lines))


class KernelpostError(Exception):
    """The base class of the client's exceptions. Its text shows each error with its line of the spec."""

    default_code = "internal"

    def __init__(self, problem: str | Iterable[Diagnostic], spec: str = "") -> None:
        self.diagnostics = (
            [make_diagnostic("error", self.default_code, problem)] if isinstance(problem, str) else list(problem)
        )
        self.spec = spec
        super().__init__(self.diagnostics)

    @property
    def errors(self) -> list[Diagnostic]:
        """The diagnostics of severity `error`."""
        return [item for item in self.diagnostics if item.severity == "error"]

    @property
    def code(self) -> str:
        """The first error's code, such as `type-mismatch`."""
        return self.errors[0].code if self.errors else self.default_code

    def __str__(self) -> str:
        return "\n".join(format_diagnostic(item, self.spec) for item in self.errors)


class UsageError(KernelpostError, ValueError):
    """An invalid argument or file, detected without a request to the service."""

    default_code = "bad-request"


class UnsupportedError(UsageError, AttributeError):
    """A part of TVM that `te` or `topi` lacks."""

    default_code = "unsupported"


class RequestError(KernelpostError):
    """The service refused the request."""


class AccessError(RequestError):
    """The API key is missing or wrong."""


class UnavailableError(KernelpostError):
    """The service could not be reached, stayed busy, or has no such device."""

    default_code = "unavailable"


class WaitTimeoutError(KernelpostError, TimeoutError):
    """The job has not ended within the timeout. It keeps running, and can be waited for again."""

    default_code = "timeout"


@contextmanager
def convert_to_usage_error(subject: object = None) -> Iterator[None]:
    """Re-raise a codec's or the file system's error as a `UsageError` whose message starts with `subject`."""
    prefix = "" if subject is None else f"{subject}: "
    try:
        yield
    except DiagnosedError as cause:
        raise UsageError(
            item.model_copy(update={"message": prefix + item.message}) for item in cause.diagnostics
        ) from None
    except KernelpostError:
        raise
    except OSError as cause:
        raise UsageError(f"{prefix}{cause.strerror or cause}") from None
    except UnicodeDecodeError as cause:
        raise UsageError(f"{prefix}byte {cause.start} is not UTF-8; save the file as UTF-8") from None
