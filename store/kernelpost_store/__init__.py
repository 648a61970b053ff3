"""Jobs, queues, leases, tensors and the worker registry, in Redis. No other package sends commands to Redis."""

from kernelpost_store.errors import (
    ExpiredError,
    FullError,
    KeyReusedError,
    NewerFormatError,
    NoDeviceError,
    StoreError,
    TooManyJobsError,
    UnavailableError,
)
from kernelpost_store.formats import unpack_task
from kernelpost_store.records import (
    Capability,
    Event,
    Idempotency,
    Limits,
    Report,
    StoredBatch,
    StoredBlob,
    StoredData,
    StoredJob,
    StoredJobPage,
    StoreMetrics,
    Submission,
    Tensor,
    WorkerPool,
)
from kernelpost_store.routing import NVRTC_QUEUE
from kernelpost_store.store import Store
from kernelpost_store.tensors import Upload
from kernelpost_store.worker_queue import HEARTBEAT_S, Lease, Phase, Result, WorkerQueue

__all__ = [
    "HEARTBEAT_S",
    "NVRTC_QUEUE",
    "Capability",
    "Event",
    "ExpiredError",
    "FullError",
    "Idempotency",
    "KeyReusedError",
    "Lease",
    "Limits",
    "NewerFormatError",
    "NoDeviceError",
    "Phase",
    "Report",
    "Result",
    "Store",
    "StoreError",
    "StoreMetrics",
    "StoredBatch",
    "StoredBlob",
    "StoredData",
    "StoredJob",
    "StoredJobPage",
    "Submission",
    "Tensor",
    "TooManyJobsError",
    "UnavailableError",
    "Upload",
    "WorkerPool",
    "WorkerQueue",
    "unpack_task",
]
