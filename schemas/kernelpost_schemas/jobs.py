"""Models of a job in the HTTP API. Their class and field names are public, and a final status never changes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from kernelpost_schemas.benchmark import Benchmark, Tuning
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.verification import Verification

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
FINAL_STATUSES: frozenset[Status] = frozenset({"succeeded", "failed", "cancelled"})


class DeviceUsed(BaseModel):
    """The device that ran a job, and its float16 strategy."""

    name: str
    target: Literal["cuda", "opencl"]
    f16: Literal["native", "promote", "software"] | None = None


class Output(BaseModel):
    """One output tensor of a job."""

    dtype: DType
    shape: tuple[int, ...]
    data: Any = Field(default=None, description="A number or a nested list, for up to 4,096 elements.")
    url: str


class Timings(BaseModel):
    """The duration of each phase of a job."""

    queue_ms: float = 0
    lower_ms: float = 0
    compile_ms: float = 0
    upload_ms: float = 0
    kernel_ms: float = 0
    download_ms: float = 0
    total_ms: float = 0


class PrintedStage(BaseModel):
    """The IR after one compiler pass."""

    name: str
    text: str


class KernelResources(BaseModel):
    """The device resources that one compiled kernel uses, where its compiler reports them."""

    name: str
    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None


class Artifacts(BaseModel):
    """The intermediate products of a compilation."""

    stages: list[PrintedStage]
    source: str
    ptx: str | None = None
    log: str = ""
    kernels: list[KernelResources] = []


class QueuePlace(BaseModel):
    """A queued job's position in its queue."""

    position: int = Field(description="1 for the job that starts next.")
    waiting_for: str = Field(description="The device, and whether it is busy or has no worker.")


class Job(BaseModel):
    """The current state of a job."""

    id: str
    status: Status
    phase: str | None = Field(default=None, description="What a running job is doing.")
    queue: QueuePlace | None = None
    created_at: datetime | None = None
    attempts: int = Field(default=0, description="The number of times that a worker has started it.")
    cached: bool = Field(default=False, description="No compiler ran. Results are never cached.")
    device: DeviceUsed | None = None
    outputs: dict[str, Output] = Field(default_factory=dict)
    diagnostics: list[Diagnostic] = Field(default_factory=list)
    timings: Timings = Field(default_factory=Timings)
    verification: Verification | None = None
    benchmark: Benchmark | None = None
    tuning: Tuning | None = None
    artifacts: Artifacts | None = None


class JobEvent(BaseModel):
    """The data of a server-sent event."""

    status: Status
    phase: str | None = None
    detail: str | None = None


class JobSummary(BaseModel):
    """One entry of the job list."""

    id: str
    status: Status
    created_at: datetime


class JobPage(BaseModel):
    """One page of the job list."""

    jobs: list[JobSummary] = Field(description="The newest first.")
    next: str | None = Field(default=None, description="The `cursor` of the next page, if there is one.")
