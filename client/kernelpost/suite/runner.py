"""Runs cases concurrently. Each case is a separate job, so a rejected case does not prevent the others from running."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kernelpost.client import Client
from kernelpost.encoding import MAX_INLINE_BYTES, TENSOR_FIELDS
from kernelpost.errors import AccessError, KernelpostError, UnavailableError, UsageError
from kernelpost.result import JobError, Result
from kernelpost.suite.cases import Case, Finding
from kernelpost.tensor_files import TensorReference, read_tensor
from kernelpost_schemas.diagnostics import Diagnostic, make_diagnostic
from kernelpost_schemas.verification import Verification

type Verdict = Literal["passed", "failed", "unavailable"]


@dataclass
class Outcome:
    """The verdict of one case, and the evidence for it."""

    case: Case
    verdict: Verdict = "passed"
    duration_s: float = 0
    result: Result | None = None
    """The job, if it succeeded."""
    findings: list[Finding] = field(default_factory=list)
    note: str = ""
    verification: Verification | None = None
    """Of the job, whether it succeeded or failed."""

    def record_failure(self, diagnostics: Sequence[Diagnostic], verdict: Verdict = "failed") -> None:
        """Set the verdict, and add each diagnostic as a finding at its line of the case file."""
        self.verdict = verdict
        self.findings += map(self.case.locate_diagnostic, diagnostics)


class CaseRunner:
    """Runs up to `concurrency` cases at a time. `defaults` supplies the request fields that a case omits."""

    def __init__(self, client: Client, concurrency: int, defaults: Mapping[str, Any]) -> None:
        self._client = client
        self._concurrency = concurrency
        self._defaults = {"verify": True, **defaults}
        self._tensor_cache: dict[tuple[TensorReference, str], Any] = {}
        self._tensor_cache_lock = threading.Lock()
        self._stop_requested = threading.Event()
        self._connection_error: UnavailableError | None = None

    def run_cases(self, cases: Sequence[Case]) -> Iterator[Outcome]:
        """Yield the outcomes in the order of `cases`. An early exit, as on Ctrl-C, cancels the jobs in flight."""
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                yield from pool.map(self.run_case, cases)
            except BaseException:
                self._stop_requested.set()
                raise

    def run_case(self, case: Case, overrides: Mapping[str, Any] | None = None) -> Outcome:
        """Run one case with `overrides` applied to its fields, and compare the result with its `expect_error`."""
        outcome = Outcome(case)
        start = time.perf_counter()
        try:
            outcome.result = self._run_job({**self._defaults, **case.fields, **(overrides or {})})
            outcome.verification = outcome.result.verification
        except AccessError:
            raise
        except UnavailableError as case_error:
            if case_error.code == UnavailableError.default_code:
                self._connection_error = case_error  # The remaining cases fail at once, without retries.
            is_expected = case_error.code == case.expect_error == "no-device"
            outcome.record_failure([] if is_expected else case_error.errors, "passed" if is_expected else "unavailable")
        except KernelpostError as case_error:
            if isinstance(case_error, JobError):
                outcome.verification = case_error.verification
            if case_error.code == case.expect_error and not isinstance(case_error, UsageError):
                outcome.note = f"{case_error.code}, as expected"
            else:
                outcome.record_failure(
                    [*case_error.errors, *_diagnose_unmet_expectation(case, f"it failed with `{case_error.code}`")]
                )
        else:
            if case.expect_error:
                outcome.record_failure(_diagnose_unmet_expectation(case, "it succeeded"))
        outcome.duration_s = time.perf_counter() - start
        return outcome

    def _run_job(self, fields: dict[str, Any]) -> Result:
        """Run a job to its end, and raise unless it succeeds. Cancel it if a stop is requested."""
        if self._connection_error:
            raise UnavailableError(self._connection_error.diagnostics)
        for name in fields.keys() & TENSOR_FIELDS:
            fields[name] = {key: self._load_tensor(key, value) for key, value in fields[name].items()}
        job = self._client.submit(wait_s=1, **fields)
        try:
            while not job.ended and not self._stop_requested.is_set():
                job = self._client.job(job, wait_s=1)
        finally:
            if not job.ended:
                with contextlib.suppress(KernelpostError):
                    self._client.cancel(job)
        job.raise_for_status()
        return job

    def _load_tensor(self, name: str, value: Any) -> Any:
        """Resolve a `TensorReference` to its tensor, which is read once and, if large, uploaded once."""
        if not isinstance(value, TensorReference):
            return value
        with self._tensor_cache_lock:
            if (value, name) not in self._tensor_cache:
                tensor = read_tensor(value, name)
                is_large = isinstance(tensor, np.ndarray) and tensor.nbytes > MAX_INLINE_BYTES
                self._tensor_cache[value, name] = self._client.upload(tensor) if is_large else tensor
            return self._tensor_cache[value, name]


def _diagnose_unmet_expectation(case: Case, actual_outcome: str) -> list[Diagnostic]:
    """Return the error for an `expect_error` that did not occur, or nothing if the case has no `expect_error`."""
    message = f"the case should fail with `{case.expect_error}`, but {actual_outcome}"
    return [make_diagnostic("error", "expect-error", message)] if case.expect_error else []
