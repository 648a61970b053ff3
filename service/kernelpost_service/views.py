"""Converts stored jobs and batches to the API's response models. Nothing here does I/O."""

from collections import Counter
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from kernelpost_schemas.batches import Batch, BatchEntry
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.jobs import Job, JobSummary, QueuePlace
from kernelpost_schemas.junit import CaseReport, render_junit_xml
from kernelpost_schemas.tensors.outputs import describe_output
from kernelpost_store import StoredBatch, StoredJob

# Failures of the service, not of the kernel under test. JUnit reports them as errors instead of failures.
_SERVICE_FAULTS = frozenset({"internal", "worker-lost", "no-device"})


class BatchRecord(BaseModel):
    """The stored description of a batch: the name of each of its jobs."""

    version: Literal[1] = 1
    names: list[str]


def make_job_view(stored: StoredJob, *, omit_large_fields: bool = False) -> Job:
    """Return the API's form of a job. `omit_large_fields` omits inline output data and artifacts."""
    outputs = {
        name: describe_output(
            stored.id, name, dtype, shape, data if isinstance(data, bytes) and not omit_large_fields else None
        )
        for name, (dtype, shape, data) in stored.outputs.items()
    }
    report = stored.report
    return Job(
        id=stored.id,
        status=stored.status,
        phase=stored.phase,
        queue=QueuePlace(position=stored.queue_position, waiting_for=stored.waiting_for or "")
        if stored.queue_position
        else None,
        created_at=datetime.fromtimestamp(stored.created_at, UTC),
        attempts=stored.attempts,
        cached=report.cached,
        device=report.device,
        outputs=outputs,
        diagnostics=report.diagnostics,
        timings=report.timings,
        verification=report.verification,
        benchmark=report.benchmark,
        tuning=report.tuning,
        artifacts=None if omit_large_fields else report.artifacts,
    )


def make_job_summary(stored: StoredJob) -> JobSummary:
    return JobSummary(id=stored.id, status=stored.status, created_at=datetime.fromtimestamp(stored.created_at, UTC))


def make_batch_view(stored: StoredBatch) -> Batch:
    """Return the API's form of a batch. It has succeeded only if every job still exists and succeeded."""
    names = BatchRecord.model_validate_json(stored.description).names
    entries = [
        BatchEntry(name=name, job=make_job_view(job, omit_large_fields=True) if job else None)
        for name, job in zip(names, stored.jobs, strict=True)
    ]
    counts = Counter(job.status for job in stored.jobs if job)
    if counts["queued"] or counts["running"]:
        return Batch(id=stored.id, status="running", counts=counts, jobs=entries)
    passed = counts["succeeded"] == len(entries)
    return Batch(id=stored.id, status="succeeded" if passed else "failed", counts=counts, jobs=entries)


def make_batch_junit(batch: Batch) -> bytes:
    return render_junit_xml("kernelpost", [_make_case_report(entry.name, entry.job) for entry in batch.jobs])


def _make_case_report(name: str, job: Job | None) -> CaseReport:
    """Return a job's JUnit case. A job that has not succeeded is never reported as passed or skipped."""
    if job is None:
        return CaseReport(name, 0, "error", "the job has expired or was deleted")
    seconds = job.timings.total_ms / 1e3
    text = "\n".join(map(_format_diagnostic, job.diagnostics))
    if job.status == "succeeded":
        return CaseReport(name, seconds, "passed", text=text, verification=job.verification)
    first_error = next((diagnostic for diagnostic in job.diagnostics if diagnostic.severity == "error"), None)
    if first_error is None:
        return CaseReport(name, seconds, "error", f"the job is {job.status}", text)
    is_service_fault = first_error.code in _SERVICE_FAULTS
    return CaseReport(
        name, seconds, "error" if is_service_fault else "failed", first_error.message, text, job.verification
    )


def _format_diagnostic(diagnostic: Diagnostic) -> str:
    location = f"line {diagnostic.line}: " if diagnostic.line else ""
    return f"{location}{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}" + (
        f" ({diagnostic.hint})" if diagnostic.hint else ""
    )
