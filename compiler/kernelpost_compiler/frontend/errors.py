"""Collects independent errors, and formats the phrases that messages share.

Invariant: at most `MAX_ERRORS` errors are reported, and an error caused by an earlier one is not reported.
"""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, suggest_name

MAX_ERRORS = 20
_MAX_FAILURES = 200
"""Checking stops after this many failed statements, including those with a duplicate or suppressed error."""


def make_suppressed_error() -> DiagnosedError:
    """Return an error without diagnostics, which abandons a statement that depends on an invalid one."""
    return DiagnosedError()


class ErrorCollector:
    """The errors so far. Of several errors with the same message, only the first is kept."""

    def __init__(self) -> None:
        self._diagnostics_by_message: dict[str, Diagnostic] = {}
        self._failure_count = 0

    def add(self, failure: DiagnosedError) -> None:
        """Record `failure`. Raises all recorded errors once a limit is reached."""
        self._failure_count += 1
        for diagnostic in failure.diagnostics:
            self._diagnostics_by_message.setdefault(diagnostic.message, diagnostic)
        if len(self._diagnostics_by_message) >= MAX_ERRORS or self._failure_count >= _MAX_FAILURES:
            self.raise_errors()

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a `DiagnosedError` that the block raises, instead of propagating it."""
        try:
            yield
        except DiagnosedError as failure:
            self.add(failure)

    def raise_errors(self) -> None:
        """Raise the recorded errors in source order, if there are any."""
        if self._failure_count:
            diagnostics = sorted(
                self._diagnostics_by_message.values(),
                key=lambda diagnostic: (diagnostic.line or 0, diagnostic.column or 0),
            )
            raise DiagnosedError(*diagnostics[:MAX_ERRORS])


def map_collecting_errors[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to all `items`, continuing after an error so that the errors are raised together."""
    results = []
    failures: list[DiagnosedError] = []
    for item in items:
        try:
            results.append(function(item))
        except DiagnosedError as failure:
            failures.append(failure)
            if len(failures) == MAX_ERRORS:
                break
    if failures:
        raise DiagnosedError(
            *islice((diagnostic for failure in failures for diagnostic in failure.diagnostics), MAX_ERRORS)
        )
    return results


def suggest_similar_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return a hint if `name` is a probable misspelling. The search is bounded: a spec may have thousands of names."""
    candidates = [candidate for candidate in islice(known_names, 200) if len(candidate) <= 40]
    for candidate in candidates:
        if candidate.lower() == name.lower():
            return f"did you mean `{candidate}`?"
    # One wrong letter in three gives 0.67. For longer names that ratio would pair `dims` with `keepdims`.
    min_similarity = 0.66 if len(name) <= 3 else 0.75
    return suggest_name(name[:40], difflib.get_close_matches(name[:40], candidates, cutoff=min_similarity))


def format_count(number: int, singular: str, plural: str | None = None) -> str:
    """Return `number` with its noun, as in "1 axis" or "2 axes"."""
    return f"{number} {singular if number == 1 else plural or singular + 's'}"


def format_names(names: Iterable[str]) -> str:
    """Return the first 12 `names`, quoted and separated by commas."""
    return ", ".join(f"`{name}`" for name in islice(names, 12))
