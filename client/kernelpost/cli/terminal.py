"""The command line's output, and the mapping from errors to exit statuses.

Color and the spinner appear only on a terminal. Diagnostics and progress go to standard error, so that standard output
can be piped.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import typer
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text
lazy from rich.syntax import Syntax

from kernelpost.errors import AccessError, KernelpostError, UnavailableError, UsageError
from kernelpost.result import JobError

EXIT_FAILED, EXIT_USAGE, EXIT_UNAVAILABLE = 1, 2, 3
_STYLE_BY_PATTERN = {
    r"(?m)^error\[.*?\]|^    \| +\^+$|^(FAILED|UNAVAILABLE)\b": "bold red",
    r"(?m)^warning\[.*?\]": "bold yellow",
    r"(?m)^note\[.*?\]|^  hint:": "bold cyan",
    r"(?m)^  -->|^    \|": "blue",
    r"(?m)^PASSED\b": "green",
}


class Terminal:
    """Prints a command's output. As a context manager, it reports a `KernelpostError` and exits with its status."""

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self.stdout = Console(soft_wrap=True)
        self.stderr = Console(soft_wrap=True, stderr=True)
        self.format_error: Callable[[KernelpostError], str] = str

    def print_text(self, text: str) -> None:
        self.stdout.print(_highlight_text(text))

    def print_stderr(self, text: str) -> None:
        self.stderr.print(_highlight_text(text))

    def print_json(self, value: Any) -> None:
        print(json.dumps(value, indent=2 if self.stdout.is_terminal else None))

    def print_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Print aligned columns. No cell is wrapped or truncated, so scripts can parse them."""
        lines = [header, *rows]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            text = "  ".join(map(set_cell_size, line, widths, strict=True)).rstrip()
            self.stdout.print(Text(text, style="bold" if line is header else ""))

    def print_code(self, text: str, language: str) -> None:
        """Print source text, with syntax highlighting on a terminal."""
        if self.stdout.is_terminal:
            self.stdout.print(Syntax("", language, theme="ansi_dark").highlight(text.rstrip("\n")), end="")
        else:
            print(text.rstrip("\n"))

    @contextmanager
    def show_progress(self, initial_text: str) -> Iterator[Callable[[str], None]]:
        """Provide a function that reports the current step: with a spinner on a terminal, else as a line per change."""
        if self.stderr.is_terminal:
            with self.stderr.status(Text(initial_text)) as status:
                yield lambda text: status.update(Text(text))
            return
        last_text = initial_text

        def report_progress(text: str) -> None:
            nonlocal last_text
            if text != last_text:
                self.print_stderr(last_text := text)

        yield report_progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _exception_type: object, exception: BaseException | None, _traceback: object) -> None:
        if not isinstance(exception, KernelpostError):
            return
        self.print_stderr(self.format_error(exception))
        if self.as_json:
            job = exception.result.job.model_dump(mode="json") if isinstance(exception, JobError) else None
            self.print_json(
                job or {"status": "failed", "diagnostics": [item.model_dump() for item in exception.diagnostics]}
            )
        if isinstance(exception, UnavailableError):
            raise typer.Exit(EXIT_UNAVAILABLE)
        raise typer.Exit(EXIT_USAGE if isinstance(exception, UsageError | AccessError) else EXIT_FAILED)


def _highlight_text(plain: str) -> Text:
    text = Text(plain)
    for pattern, style in _STYLE_BY_PATTERN.items():
        text.highlight_regex(pattern, style)
    return text
