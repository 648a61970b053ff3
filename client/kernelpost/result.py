"""Jobs and batches as the Python client returns them, and the errors of a failed job.

A result is a snapshot: it does not change when the job does. Each output is downloaded at most once.
"""

from collections.abc import Iterator, Mapping
from urllib.parse import quote

import numpy as np

from kernelpost.errors import KernelpostError, UnavailableError
from kernelpost.transport import Transport
from kernelpost_schemas.batches import Batch
from kernelpost_schemas.diagnostics import suggest_name
from kernelpost_schemas.jobs import FINAL_STATUSES, Job
from kernelpost_schemas.tensors.convert import Array, get_raw_bytes
from kernelpost_schemas.verification import Verification
from kernelpost_schemas.verification_text import count_unchecked, describe_incomplete_outputs, format_unchecked_count


def get_job_path(job_id: str) -> str:
    """Return the URL path of a job."""
    return f"/v1/jobs/{quote(job_id, safe='')}"


class Outputs(Mapping[str, Array]):
    """A job's output arrays by name. Each is downloaded on first access."""

    def __init__(self, job: Job, transport: Transport) -> None:
        self._job = job
        self._transport = transport
        self._arrays: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._job.outputs:
            hint = suggest_name(str(name), self) or f"its outputs are {list(self)}"
            raise KeyError(f"the {self._job.status} job has no output `{name}`; {hint}")
        if name not in self._arrays:
            self._arrays[name] = self._fetch_output(name)
        return self._arrays[name]

    def _fetch_output(self, name: str) -> Array:
        """Build the output from its inline values, or download its raw bytes."""
        output = self._job.outputs[name]
        if output.data is not None:
            # The values are exact in the output's type, so they need no range checks.
            values = np.array(output.data, output.dtype.widened.numpy)
            return values.astype(output.dtype.numpy, copy=False).reshape(output.shape)
        array = np.empty(output.shape, output.dtype.numpy)
        if array.size:
            path = f"{get_job_path(self._job.id)}/outputs/{quote(name, safe='')}?format=raw"
            self._transport.download(path, get_raw_bytes(array))
        return array

    def download(self) -> None:
        """Download every output now, so that they stay available after the service deletes the job."""
        for name in self:
            self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._job.outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._job.outputs)

    def __len__(self) -> int:
        return len(self._job.outputs)

    def __repr__(self) -> str:
        return (
            "{"
            + ", ".join(f"{name}: {output.dtype}{list(output.shape)}" for name, output in self._job.outputs.items())
            + "}"
        )


class Result:
    """A snapshot of a job, with its outputs as arrays. `job` is the service's complete response."""

    def __init__(self, job: Job, transport: Transport, spec: str = "") -> None:
        self.job = job
        self.spec = spec
        self.outputs = Outputs(job, transport)
        self.id = job.id
        self.status = job.status
        self.cached = job.cached
        self.device = job.device
        self.diagnostics = job.diagnostics
        self.timings = job.timings
        self.verification = job.verification
        self.unchecked_elements = count_unchecked(job.verification)
        """The number of output elements that the verification could not check."""
        self.benchmark = job.benchmark
        self.tuning = job.tuning
        self.artifacts = job.artifacts

    @property
    def ended(self) -> bool:
        """Whether the job has a final status."""
        return self.status in FINAL_STATUSES

    def raise_for_status(self) -> None:
        """Raise `JobError` if the job failed or was cancelled, or `UnavailableError` if no device started it."""
        if self.status == "cancelled":
            job_error: JobError = JobCancelledError(f"job {self.id} was cancelled")
        elif self.status == "failed":
            job_error = JobError(self.diagnostics, self.spec)
        else:
            return
        if job_error.code == "no-device" or (job_error.code == "timeout" and not self.job.attempts):
            raise UnavailableError(self.diagnostics, self.spec)
        job_error.result, job_error.verification = self, self.verification
        raise job_error

    def __repr__(self) -> str:
        device = f" on {self.device.name}" if self.device else ""
        unchecked = _format_unchecked_suffix(self.unchecked_elements)
        return f"<job {self.id} {self.status}{device}{unchecked}: {self.outputs!r}>"


class JobError(KernelpostError):
    """The job ran and failed. After `mismatch` or `unverifiable`, `result.outputs` holds what it computed."""

    result: Result
    verification: Verification | None = None

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *describe_incomplete_outputs(self.verification)])

    def __reduce__(self) -> tuple[object, ...]:
        """Omit `result`, which holds connections, so that a process pool can return the error to its caller."""
        return type(self), (self.diagnostics, self.spec), {"verification": self.verification}


class JobCancelledError(JobError):
    """The job was cancelled before it ended."""

    default_code = "cancelled"


class BatchResult:
    """A snapshot of a batch. `names` and `results` are in submission order, and a name includes its matrix values."""

    def __init__(self, batch: Batch, transport: Transport) -> None:
        self.id = batch.id
        self.status = batch.status
        self.counts = batch.counts
        self.unchecked_elements = batch.unchecked_elements
        self.names = [entry.name for entry in batch.jobs]
        self.results = [Result(entry.job, transport) if entry.job else None for entry in batch.jobs]
        """None for a job that has expired or was deleted."""

    def __repr__(self) -> str:
        return f"<batch {self.id} {self.status}{_format_unchecked_suffix(self.unchecked_elements)}: {self.counts}>"


def _format_unchecked_suffix(count: int) -> str:
    return f", {format_unchecked_count(count)}" if count else ""
