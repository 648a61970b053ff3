"""Implements `kernelpost test`. A failed case takes precedence over an unavailable device in the exit status."""

import time
from collections.abc import Sequence
from pathlib import Path

from kernelpost.cli.terminal import EXIT_FAILED, EXIT_UNAVAILABLE, Terminal
from kernelpost.errors import UsageError
from kernelpost.suite import regression_check, reports
from kernelpost.suite.baseline import Baseline
from kernelpost.suite.cases import Case, InvalidCaseFileError, read_suite
from kernelpost.suite.runner import CaseRunner, Outcome
from kernelpost_schemas.verification_text import count_unchecked, describe_incomplete_outputs, format_unchecked_count


def run_suite(
    runner: CaseRunner,
    terminal: Terminal,
    paths: Sequence[Path],
    junit_file: Path | None,
    baseline_file: Path | None,
    *,
    update: bool,
) -> int:
    """Run the cases under `paths`, write the reports, and return the exit status."""
    if update and baseline_file is None:
        raise UsageError("--update-baseline needs --baseline FILE")
    start = time.perf_counter()
    cases = _read_suite_or_report(paths, junit_file)
    baseline = Baseline(baseline_file, must_exist=not update) if baseline_file else None

    printer = _OutcomePrinter(terminal)
    outcomes = []
    for outcome in (
        _run_with_baseline(runner, terminal, cases, baseline, update) if baseline else runner.run_cases(cases)
    ):
        printer.print_outcome(outcome)
        outcomes.append(outcome)

    terminal.print_text(f"\n{reports.format_totals(outcomes)} in {time.perf_counter() - start:.1f} s")
    if junit_file:
        reports.write_junit(junit_file, outcomes)
    if reports.is_github_actions():
        reports.append_step_summary(outcomes)
    verdicts = {outcome.verdict for outcome in outcomes}
    return EXIT_FAILED if "failed" in verdicts else EXIT_UNAVAILABLE if "unavailable" in verdicts else 0


def _run_with_baseline(
    runner: CaseRunner, terminal: Terminal, cases: list[Case], baseline: Baseline, update: bool
) -> list[Outcome]:
    """Run the cases, and then record their timings in `baseline` if `update`, or else check them against it."""
    with terminal.show_progress("running the cases") as report_progress:
        outcomes = list(runner.run_cases(cases))
        (regression_check.record_baseline if update else regression_check.check_regressions)(
            runner, outcomes, baseline, report_progress
        )
    return outcomes


def _read_suite_or_report(paths: Sequence[Path], junit_file: Path | None) -> list[Case]:
    """Return the cases. If a file is invalid, write its errors to the CI reports and re-raise."""
    try:
        return read_suite(paths)
    except InvalidCaseFileError as file_error:
        if junit_file:
            reports.write_junit(junit_file, file_errors=file_error.findings)
        for finding in file_error.findings if reports.is_github_actions() else []:
            print(reports.format_annotation("kernelpost", finding))
        raise


class _OutcomePrinter:
    """Prints each outcome with its findings and, under GitHub Actions, their annotations."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._printed_outages: set[str] = set()

    def print_outcome(self, outcome: Outcome) -> None:
        note = f"  {outcome.note}" if outcome.note and outcome.verdict == "passed" else ""
        unchecked_count = count_unchecked(outcome.verification)
        unchecked = f"  {format_unchecked_count(unchecked_count)}" if unchecked_count else ""
        self._terminal.print_text(f"{outcome.verdict.upper()}  {outcome.case.name}{note}{unchecked}")
        details = describe_incomplete_outputs(outcome.verification)
        for finding in outcome.findings:
            if outcome.verdict == "unavailable":
                # Print each outage once, not once per case.
                if finding.diagnostic.message in self._printed_outages:
                    continue
                self._printed_outages.add(finding.diagnostic.message)
            self._terminal.print_text(str(finding))
            if reports.is_github_actions():
                print(reports.format_annotation(outcome.case.name, finding, details))
        for line in details:
            self._terminal.print_text(f"  {line}")
        if unchecked_count and outcome.verdict == "passed" and reports.is_github_actions():
            print(reports.format_unchecked_annotation(outcome))
