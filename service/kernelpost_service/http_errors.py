"""Exceptions with an explicit HTTP status. A `DiagnosedError` from neither here nor the store becomes a 422."""

from typing import Any

from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, make_diagnostic


class HttpError(DiagnosedError):
    """A `DiagnosedError` with an HTTP status. It is picklable, so a pool process can raise it."""

    def __init__(self, status: int, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return HttpError, (self.status, *self.diagnostics)


class NoContent(Exception):
    """Ends a request with the status 204 from code that cannot return a response, such as a dependency."""


def make_http_error(status: int, code: str, message: str, hint: str | None = None) -> HttpError:
    return HttpError(status, make_diagnostic("error", code, message, hint=hint))


def make_not_found_error(kind: str, name: str) -> HttpError:
    return make_http_error(
        404, "not-found", f"there is no {kind} `{name[:100]}`", "it may have expired or been deleted"
    )


def make_too_large_error(description: str, limit: int, hint: str | None = None) -> HttpError:
    """Return a 413 error saying that `description` exceeds `limit` bytes."""
    return make_http_error(413, "limit-exceeded", f"{description}: over the limit of {format_byte_count(limit)}", hint)


def format_byte_count(size: int) -> str:
    """Format `size` exactly, in the largest unit that divides it."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift:,} {unit}"
    return f"{size:,} bytes"
