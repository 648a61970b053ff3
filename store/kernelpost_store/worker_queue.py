"""A worker's interface to the store: heartbeats, and claiming, renewing and finishing jobs.

Every write for a job carries the fencing token of its attempt, so a worker that has lost its lease changes nothing.
"""

import hashlib
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from kernelpost_schemas.devices import DeviceInfo
from kernelpost_store import keys
from kernelpost_store.connection import Command, RedisConnectionPool, make_command, make_script_call, to_microseconds
from kernelpost_store.formats import pack_result
from kernelpost_store.records import Report, StoredData, Tensor

LEASE_S = 10.0
HEARTBEAT_S = 2.0


class Lease(NamedTuple):
    """The right to run one attempt of a job."""

    job_id: str
    token: str
    """The fencing token of this attempt."""
    queue: str
    """The queue that selects which of the worker's devices runs the job."""
    timeout_s: float
    tuning_generation: int
    """Increases whenever any tuning is stored, and is 0 if none ever was."""
    task: bytes
    """The argument for `unpack_task`."""


class Phase(NamedTuple):
    name: str
    detail: str
    start_time: float
    """By `time.monotonic`."""


class Result(NamedTuple):
    """A serialized report and its outputs."""

    failed: bool
    frame: bytes
    tensor_ids: str
    """The ids of the outputs that are not inline, separated by spaces."""

    @classmethod
    def from_report(cls, report: Report, outputs: dict[str, Tensor]) -> Self:
        """Serialize a result. The job fails if `report` has an error diagnostic."""
        failed = any(diagnostic.severity == "error" for diagnostic in report.diagnostics)
        tensor_ids = (tensor.data.id for tensor in outputs.values() if isinstance(tensor.data, StoredData))
        return cls(failed, pack_result(report, outputs), " ".join(tensor_ids))


def _encode_phases(phases: Sequence[Phase]) -> list[tuple[str, str, int]]:
    """Replace each start time with an age in microseconds, because Redis's clock may differ from this machine's."""
    now = time.monotonic()
    return [(phase.name, phase.detail, to_microseconds(now - phase.start_time)) for phase in phases]


class WorkerQueue:
    """Claims jobs for one physical device. Of all workers with the same `physical_device`, one has a job at a time."""

    def __init__(
        self,
        redis: RedisConnectionPool,
        physical_device: str,
        pools: Mapping[str, DeviceInfo | None],
        lease_s: float = LEASE_S,
    ) -> None:
        self.worker_id = uuid.uuid4().hex[:16]
        self._redis = redis
        self._pools = {queue: device.model_dump_json() if device else "" for queue, device in pools.items()}
        self._queues = list(pools)
        self._lease_us = to_microseconds(lease_s)
        self._worker_args = {
            "worker": self.worker_id,
            "physical_device": hashlib.sha256(physical_device.encode()).hexdigest()[:16],
            "queues": self._queues,
        }
        self._claim_count = 0

    async def send_heartbeat(self) -> None:
        """Register the worker as alive. Call this every `HEARTBEAT_S` seconds."""
        await self._redis.run_script("record_heartbeat", {"worker": self.worker_id, "pools": self._pools})

    async def deregister_worker(self) -> None:
        """Mark the worker as stopped, and requeue its running job without counting the attempt."""
        await self._redis.run_script("deregister_worker", self._worker_args)

    async def claim_job(self, wait_s: float = 0) -> Lease | None:
        """Lease the next job, waiting up to `wait_s` seconds for one to be queued.

        The claim is pipelined behind a blocking read of the wake-up streams, so Redis runs it with no extra round trip.
        """
        commands = [self._make_claim_call()]
        if wait_s:
            streams = [keys.WAKEUP_STREAM_PREFIX + queue for queue in self._queues]
            read = ("XREADGROUP", "GROUP", "workers", "any", "COUNT", 1, "BLOCK", round(wait_s * 1000), "NOACK")
            commands.insert(0, make_command(*read, "STREAMS", *streams, *[">"] * len(streams)))
        return self._accept_lease((await self._redis.send_commands(*commands, blocking_s=wait_s))[-1])

    async def renew_lease(self, lease: Lease, phases: Sequence[Phase] = ()) -> bool:
        """Extend the lease and record new `phases`. Return False if the job was cancelled or the lease was lost."""
        args = {
            "id": lease.job_id,
            "token": lease.token,
            "lease_duration": self._lease_us,
            "phases": _encode_phases(phases),
        }
        return bool(await self._redis.run_script("renew_lease", args))

    async def finish_job(
        self, lease: Lease, result: Result, phases: Sequence[Phase] = (), *, claim: bool = False
    ) -> Lease | None:
        """Store `result`, unless the lease was lost. With `claim`, also lease the next job in the same round trip."""
        args = {
            "id": lease.job_id,
            "token": lease.token,
            "status": "failed" if result.failed else "succeeded",
            "outputs": result.tensor_ids,
            "phases": _encode_phases(phases),
        }
        commands = [make_script_call("finish_job", args, result.frame)]
        if claim:
            commands.append(self._make_claim_call())
        replies = await self._redis.send_commands(*commands)
        return self._accept_lease(replies[1]) if claim else None

    async def abandon_attempt(self, lease: Lease, reason: str) -> None:
        """Move the job to the front of its queues, or after its third attempt fail it with `worker-lost`."""
        await self._redis.run_script("abandon_attempt", {"id": lease.job_id, "token": lease.token, "reason": reason})

    def _make_claim_call(self) -> Command:
        """Return a call of claim_job.lua. Successive claims start at successive queues, so that none starves."""
        args = {**self._worker_args, "first_queue": self._claim_count, "lease_duration": self._lease_us}
        return make_script_call("claim_job", args)

    def _accept_lease(self, reply: list[Any]) -> Lease | None:
        """Count and parse a result of claim_job.lua. The lease names the worker's first queue that the job was in."""
        if not reply:
            return None
        self._claim_count += 1
        job_id, token, queue_list, timeout_us, tuning_generation, task = reply
        job_queues = queue_list.decode().split()
        queue = next(queue for queue in self._queues if queue in job_queues)
        return Lease(job_id.decode(), token.decode(), queue, int(timeout_us) / 1e6, int(tuning_generation), task)
