"""Compares the times of cases with a baseline, without mistaking a busy device for a slower kernel.

Other work on a device can only add time: it changes a kernel's median severalfold, and its minimum very little. So each
case is timed in rounds, where a round is one benchmark job and counts with its fastest sample. One round within the
limit passes the case; it fails only if all `MAX_ROUNDS` rounds exceed the limit.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kernelpost.suite.baseline import Baseline, Timing
from kernelpost.suite.runner import CaseRunner, Outcome
from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_schemas.jobs import DeviceUsed

type ProgressReporter = Callable[[str], None]

SLOWDOWN_TOLERANCE = 0.10
FASTEST_ROUND_COUNT = 5
MAX_ROUNDS = 20
_ROUND_INTERVAL_S = 0.5
"""The minimum time between the starts of two rounds, so that one burst of other work cannot slow every round."""


def summarize_rounds(rounds_ms: Sequence[float]) -> Timing:
    """Return the timing to record: the median of the fastest rounds, which is more reproducible than the minimum."""
    fastest_ms = sorted(rounds_ms)[:FASTEST_ROUND_COUNT]
    median_ms = fastest_ms[len(fastest_ms) // 2]
    return Timing(min_ms=median_ms, noise=fastest_ms[-1] / median_ms - 1 if median_ms else 0)


def get_allowed_slowdown(recorded: Timing) -> float:
    """Return the fraction of the recorded time by which a case may be slower."""
    return max(SLOWDOWN_TOLERANCE, recorded.noise)


@dataclass(eq=False)
class _TimedCase:
    """A case under measurement, with the minimum time of each round so far."""

    outcome: Outcome
    device: DeviceUsed
    rounds_ms: list[float] = field(default_factory=list)


def _select_timed_cases(outcomes: Sequence[Outcome]) -> list[_TimedCase]:
    """Return the cases that passed and ran a kernel, except those with `benchmark: false`."""
    return [
        _TimedCase(outcome, outcome.result.device)
        for outcome in outcomes
        if outcome.verdict == "passed" and outcome.result and outcome.result.device
        if outcome.case.fields.get("benchmark", True) and outcome.case.fields.get("run", True)
    ]


def _filter_passed(timed_cases: list[_TimedCase]) -> list[_TimedCase]:
    return [timed_case for timed_case in timed_cases if timed_case.outcome.verdict == "passed"]


def _run_rounds(
    runner: CaseRunner,
    timed_cases: list[_TimedCase],
    is_done: Callable[[_TimedCase], bool],
    report_progress: ProgressReporter,
) -> None:
    """Time each passing case once per round until `is_done` holds for it, or for `MAX_ROUNDS` rounds.

    Jobs run one at a time, because concurrent jobs would slow each other on a CPU device.
    """
    next_round_time = time.monotonic()
    for round_number in range(1, MAX_ROUNDS + 1):
        pending = [timed_case for timed_case in _filter_passed(timed_cases) if not is_done(timed_case)]
        if not pending:
            return
        report_progress(f"timing {len(pending)} of the cases, round {round_number} of at most {MAX_ROUNDS}")
        time.sleep(max(next_round_time - time.monotonic(), 0))
        next_round_time = time.monotonic() + _ROUND_INTERVAL_S
        for timed_case in pending:
            _time_one_round(runner, timed_case)


def _time_one_round(runner: CaseRunner, timed_case: _TimedCase) -> None:
    """Run one benchmark job on the case's device, and append its minimum time or record its failure."""
    benchmark_only = {
        "benchmark": True,
        "verify": False,
        "tune": False,
        "artifacts": False,
        "expect": {},
        "tolerance": {},
    }
    same_device = {"target": timed_case.device.target, "device": timed_case.device.name}
    measured = runner.run_case(timed_case.outcome.case, benchmark_only | same_device)
    timed_case.outcome.duration_s += measured.duration_s
    timed_case.outcome.verdict = measured.verdict
    timed_case.outcome.findings += measured.findings
    if measured.result and measured.result.benchmark:
        timed_case.rounds_ms.append(measured.result.benchmark.min_ms)


def _has_stable_timing(timed_case: _TimedCase) -> bool:
    """Return whether the `FASTEST_ROUND_COUNT` fastest rounds lie within `SLOWDOWN_TOLERANCE` of each other."""
    fastest_ms = sorted(timed_case.rounds_ms)[:FASTEST_ROUND_COUNT]
    return len(fastest_ms) == FASTEST_ROUND_COUNT and fastest_ms[-1] <= fastest_ms[0] * (1 + SLOWDOWN_TOLERANCE)


def record_baseline(
    runner: CaseRunner, outcomes: Sequence[Outcome], baseline: Baseline, report_progress: ProgressReporter
) -> None:
    """Time the cases that passed and save their timings in `baseline`, keeping all other entries."""
    timed_cases = _select_timed_cases(outcomes)
    _run_rounds(runner, timed_cases, _has_stable_timing, report_progress)
    entries = []
    for timed_case in _filter_passed(timed_cases):
        timing = summarize_rounds(timed_case.rounds_ms)
        entries.append((timed_case.outcome.case, timed_case.device, timing))
        timed_case.outcome.note = f"recorded {timing.min_ms:.4g} ms, noise {timing.noise:.0%}"
    baseline.save_timings(entries)


def check_regressions(
    runner: CaseRunner, outcomes: Sequence[Outcome], baseline: Baseline, report_progress: ProgressReporter
) -> None:
    """Mark as failed each passed case that is slower than its entry in `baseline`, or has no entry."""
    timed_cases = _select_timed_cases(outcomes)
    recorded: dict[_TimedCase, Timing] = {}
    for timed_case in timed_cases:
        if entry := baseline.get_timing(timed_case.outcome.case, timed_case.device):
            recorded[timed_case] = entry
        else:
            message = f"{baseline.path} has no entry for this case on {timed_case.device.name}"
            timed_case.outcome.record_failure(
                [make_diagnostic("error", "no-baseline", message, hint="add it with --update-baseline")]
            )

    def is_within_limit(timed_case: _TimedCase) -> bool:
        limit_ms = recorded[timed_case].min_ms * (1 + get_allowed_slowdown(recorded[timed_case]))
        return any(round_ms <= limit_ms for round_ms in timed_case.rounds_ms)

    _run_rounds(runner, timed_cases, is_within_limit, report_progress)
    for timed_case in _filter_passed(timed_cases):
        current_ms, baseline_ms = min(timed_case.rounds_ms), recorded[timed_case].min_ms
        change = f" ({current_ms / baseline_ms - 1:+.0%})" if baseline_ms else ""
        timed_case.outcome.note = f"{current_ms:.4g} ms against {baseline_ms:.4g} ms{change}"
        if not is_within_limit(timed_case):
            message = (
                f"slower than the baseline on {timed_case.device.name}: {timed_case.outcome.note} "
                f"in the best of {len(timed_case.rounds_ms)} rounds, "
                f"where {get_allowed_slowdown(recorded[timed_case]):.0%} is allowed"
            )
            timed_case.outcome.record_failure(
                [make_diagnostic("error", "slower", message, hint="if that is meant, use --update-baseline")]
            )
