"""The values that callers pass to the store and receive from it. They contain no Redis keys or connections.

Times are seconds since the Unix epoch, by Redis's clock.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from kernelpost_schemas.benchmark import Benchmark, Tuning
from kernelpost_schemas.devices import DeviceInfo
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.jobs import Artifacts, DeviceUsed, Status, Timings
from kernelpost_schemas.task import Task
from kernelpost_schemas.verification import Verification

type Capability = Literal["float64", "native_half", "subnormals", "exact_division"]
"""The name of a boolean field of `DeviceInfo`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    queued_jobs: int = 100_000
    jobs_per_key: int = 20_000
    """Counts queued and running jobs."""
    stored_bytes: int | None = None
    """The storage budget. By default two thirds of Redis's `maxmemory`, or else a third of its machine's memory."""
    job_retention_s: float = 24 * 3600
    large_tensor_retention_s: float = 3600


class StoredData(NamedTuple):
    """A reference to bytes that are stored in chunks, separately from any job."""

    id: str
    size: int


class StoredBlob(NamedTuple):
    data: StoredData
    description: bytes
    """The opaque bytes that were passed to `Tensors.register_blob`."""


class Tensor(NamedTuple):
    """A job's output. The data is little-endian and row-major."""

    dtype: DType
    shape: tuple[int, ...]
    data: bytes | StoredData


class Idempotency(NamedTuple):
    key: str
    request_digest: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    """A validated job that is ready to be queued."""

    task: Task
    inline_data: bytes = b""
    """The data of the task's payloads that have no `key`. It is stored in the job's record."""
    required_capabilities: frozenset[Capability] = frozenset()
    output_bytes: int = 0
    """The total size of the outputs, which is reserved in the storage budget."""


class Report(BaseModel):
    """Everything that a worker returns for a job, except the outputs."""

    cached: bool = False
    device: DeviceUsed | None = None
    diagnostics: list[Diagnostic] = Field(default_factory=list)
    timings: Timings = Field(default_factory=Timings)
    verification: Verification | None = None
    benchmark: Benchmark | None = None
    tuning: Tuning | None = None
    artifacts: Artifacts | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredJob:
    id: str
    status: Status
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    attempts: int = 0
    phase: str | None = None
    """Set only while the job is running."""
    queue_position: int | None = None
    """Set only while the job is queued. The next job to run has position 1."""
    waiting_for: str | None = None
    """Set only while the job is queued: a description of the devices that can run it."""
    report: Report = field(default_factory=Report)
    outputs: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None


class Event(NamedTuple):
    """A change of a job's status or phase."""

    number: int
    """The position in the job's event log, from 1."""
    time: float
    status: Status
    phase: str | None
    detail: str | None


class StoredJobPage(NamedTuple):
    jobs: list[StoredJob]
    """Newest first, without their reports and outputs."""
    cursor: str | None
    """The cursor of the next page, or None on the last page."""


class StoredBatch(NamedTuple):
    id: str
    description: bytes
    """The opaque bytes that were passed to `Batches.submit`."""
    jobs: list[StoredJob | None]
    """In submission order, with None for a job that was deleted or has expired."""


class WorkerPool(NamedTuple):
    """The workers that serve one queue. A pool is listed until ten minutes after its last heartbeat."""

    queue: str
    device: DeviceInfo | None
    """None for the pool that compiles CUDA without running it."""
    live_worker_count: int
    queued_job_count: int
    front_wait_s: float
    """The age of the job at the front of the queue."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StoreMetrics:
    """A snapshot of the whole deployment. `ended_job_counts` and the fields after it are monotonic counters."""

    pools: list[WorkerPool]
    live_worker_count: int
    queued_job_count: int
    running_job_count: int
    stored_bytes: int
    budget_bytes: int
    ended_job_counts: Mapping[str, int]
    """By final status."""
    retry_count: int
    queue_seconds: float
    run_seconds: float
