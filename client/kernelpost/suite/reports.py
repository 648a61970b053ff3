"""Reports a suite's outcomes to CI systems: JUnit XML, and GitHub's annotations and step summary.

Users' text is escaped for each format, and each report includes the count of unchecked elements.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from kernelpost.errors import convert_to_usage_error
from kernelpost.suite.cases import Finding
from kernelpost.suite.runner import Outcome, Verdict
from kernelpost.tensor_files import replace_file
from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_schemas.junit import CaseReport, render_junit_xml
from kernelpost_schemas.verification_text import count_unchecked, describe_incomplete_outputs, format_unchecked_count

_JUNIT_OUTCOMES: dict[Verdict, Literal["passed", "failed", "error"]] = {
    "passed": "passed",
    "failed": "failed",
    "unavailable": "error",
}
_MAX_SUMMARY_ROWS = 500
"""GitHub drops a summary of over 1 MiB."""


def format_totals(outcomes: Sequence[Outcome]) -> str:
    """Return a line such as `3 passed, 1 failed, 20 unchecked elements`."""
    counts = Counter(outcome.verdict for outcome in outcomes)
    parts = [f"{counts[verdict]} {verdict}" for verdict in _JUNIT_OUTCOMES if counts[verdict]]
    if unchecked_count := sum(count_unchecked(outcome.verification) for outcome in outcomes):
        parts.append(format_unchecked_count(unchecked_count))
    return ", ".join(parts)


def _get_headline(outcome: Outcome) -> str:
    """Return the message of the first finding, or else the outcome's note."""
    return outcome.findings[0].diagnostic.message if outcome.findings else outcome.note


def write_junit(path: Path, outcomes: Sequence[Outcome] = (), file_errors: Sequence[Finding] = ()) -> None:
    """Write a test case for each outcome, and an error for each finding in `file_errors`."""
    reports = [
        CaseReport(finding.path.as_posix(), 0, "error", finding.diagnostic.message, str(finding))
        for finding in file_errors
    ]
    for outcome in outcomes:
        text = "\n".join(map(str, outcome.findings)) or outcome.note
        junit_outcome = _JUNIT_OUTCOMES[outcome.verdict]
        reports.append(
            CaseReport(
                outcome.case.name, outcome.duration_s, junit_outcome, _get_headline(outcome), text, outcome.verification
            )
        )
    replace_file(path, [render_junit_xml("kernelpost", reports)])


def is_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _escape_workflow_text(text: str, extra_characters: str) -> str:
    """Percent-encode `%`, line breaks and `extra_characters`, as GitHub's workflow commands require."""
    return re.sub(f"[%\r\n{extra_characters}]", lambda match: f"%{ord(match[0]):02X}", text)


def format_annotation(title: str, finding: Finding, details: Sequence[str] = ()) -> str:
    """Return the workflow command that marks the finding's line in a pull request, with `details` appended."""
    path = os.path.relpath(finding.path, os.environ.get("GITHUB_WORKSPACE"))
    properties = {"file": Path(path).as_posix(), "line": str(finding.line or 1), "title": title}
    property_list = ",".join(f"{name}={_escape_workflow_text(value, ':,')}" for name, value in properties.items())
    text = "\n".join([str(finding), *details])
    return f"::{finding.diagnostic.severity} {property_list}::{_escape_workflow_text(text, '')}"


def format_unchecked_annotation(outcome: Outcome) -> str:
    """Return the workflow command that warns, at the spec of a passed case, of its unchecked elements."""
    message = f"the case passed with {format_unchecked_count(count_unchecked(outcome.verification))}"
    warning = make_diagnostic("warning", "unbounded", message, hint="a `tolerance` for the output checks them")
    return format_annotation(
        outcome.case.name, outcome.case.locate_diagnostic(warning), describe_incomplete_outputs(outcome.verification)
    )


def _format_markdown_row(cells: Iterable[str]) -> str:
    """Return a table row in which each cell is one line of at most 300 characters, with its markup escaped."""
    escaped_cells = (re.sub(r"[\\`*_\[\]<>|&~$!#@]", r"\\\g<0>", " ".join(cell.split())[:300]) for cell in cells)
    return f"| {' | '.join(escaped_cells)} |"


def append_step_summary(outcomes: Sequence[Outcome]) -> None:
    """Append a table of the outcomes, failures first, to the file that `GITHUB_STEP_SUMMARY` names, if any."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    lines = [f"### Kernelpost: {format_totals(outcomes)}", ""]
    lines += ["| Case | Result | Unchecked elements | Device | Detail |", "|---|---|---|---|---|"]
    by_severity = sorted(
        outcomes, key=lambda outcome: (outcome.verdict == "passed", not count_unchecked(outcome.verification))
    )
    for outcome in by_severity[:_MAX_SUMMARY_ROWS]:
        device = outcome.result.device.name if outcome.result and outcome.result.device else ""
        unchecked = f"{count_unchecked(outcome.verification):,}" if outcome.verification else ""
        detail = "; ".join(filter(None, [_get_headline(outcome), *describe_incomplete_outputs(outcome.verification)]))
        lines.append(_format_markdown_row([outcome.case.name, outcome.verdict, unchecked, device, detail]))
    if len(outcomes) > _MAX_SUMMARY_ROWS:
        lines += ["", f"And {len(outcomes) - _MAX_SUMMARY_ROWS} more."]
    with convert_to_usage_error(path), Path(path).open("a", encoding="utf-8") as summary:
        summary.write("\n".join(lines) + "\n\n")
