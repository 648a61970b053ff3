"""Admission control: routes submitted jobs, enforces the limits, and queues them.

A submission is atomic: either all its jobs are queued, or none is and its uploaded tensors are discarded.
"""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence

from kernelpost_schemas.task import Payload, Task
from kernelpost_store.connection import RedisConnectionPool, to_microseconds
from kernelpost_store.errors import (
    FullError,
    KeyReusedError,
    StoreError,
    TooManyJobsError,
    UnavailableError,
    make_expired_error,
    make_storage_full_error,
)
from kernelpost_store.formats import pack_task
from kernelpost_store.records import Idempotency, Limits, Submission
from kernelpost_store.registry import Registry
from kernelpost_store.routing import DeviceRequirements
from kernelpost_store.tensors import Tensors, make_retention_args


def generate_id() -> str:
    """Return 32 hexadecimal digits: the time, so that ids sort by creation, and then 72 random bits."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def _hash_text(text: str) -> str:
    """Return a fixed-length digest, so that a user's text never appears in a Redis key or a space-separated list."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _get_stored_tensor_ids(task: Task) -> set[str]:
    origins = (source.origin for source in (*task.inputs.values(), *task.expect.values()))
    return {origin.key for origin in origins if isinstance(origin, Payload) and origin.key}


class Admission:
    def __init__(self, redis: RedisConnectionPool, registry: Registry, tensors: Tensors, limits: Limits) -> None:
        self._redis = redis
        self._registry = registry
        self._tensors = tensors
        self._limits = limits

    async def admit_jobs(
        self,
        owner: str,
        submissions: Mapping[str, Submission],
        idempotency: Idempotency | None,
        *,
        channel: str | None = None,
        batch_id: str | None = None,
        description: bytes = b"",
    ) -> bytes:
        """Queue `submissions`, which are keyed by job id, and return the batch's id or the single serialized job.

        If `idempotency` matches an earlier request, queue nothing and return that request's batch or job.
        """
        discard_uploads = True
        try:
            budget_bytes = (await self._registry.get_cached_metrics()).budget_bytes
            args = {
                "owner": owner,
                "jobs": [await self._make_job_args(job_id, submission) for job_id, submission in submissions.items()],
                "batch_id": batch_id,
                "channel": channel,
                "idempotency_key": idempotency and _hash_text(idempotency.key),
                "request_digest": idempotency and _hash_text(idempotency.request_digest),
                "max_queued_jobs": self._limits.queued_jobs,
                "max_jobs_per_owner": self._limits.jobs_per_key,
                "budget": budget_bytes,
                **make_retention_args(self._limits),
            }
            tasks = (pack_task(submission.task, submission.inline_data) for submission in submissions.values())
            outcome, *details = await self._redis.run_script("submit_jobs", args, description, *tasks)
            if outcome not in (b"accepted", b"duplicate"):
                raise self._make_rejection_error(outcome, details, len(submissions), budget_bytes)
            discard_uploads = outcome == b"duplicate"
            return bytes(details[0])
        except UnavailableError:
            discard_uploads = False  # Another call to Redis would only delay the response, and uploads expire anyway.
            raise
        finally:
            if discard_uploads:
                id_sets = (_get_stored_tensor_ids(submission.task) for submission in submissions.values())
                await self._tensors.discard(*set[str]().union(*id_sets))

    async def _make_job_args(self, job_id: str, submission: Submission) -> dict[str, object]:
        """Route the job, and return its entry in the `jobs` argument of submit_jobs.lua."""
        options = submission.task.options
        requirements = DeviceRequirements.from_options(options, submission.required_capabilities)
        return {
            "id": job_id,
            "requirements": requirements.encode(),
            "queues": " ".join(await self._registry.select_queues(requirements)),
            "inputs": " ".join(_get_stored_tensor_ids(submission.task)),
            "output_bytes": submission.output_bytes,
            "timeout": to_microseconds(options.timeout_s),
            "queue_timeout": to_microseconds(options.queue_timeout_s),
        }

    def _make_rejection_error(
        self, outcome: bytes, details: Sequence[int], job_count: int, budget_bytes: int
    ) -> StoreError:
        """Return the exception for an unsuccessful result of submit_jobs.lua."""
        match outcome:
            case b"idempotency_conflict":
                return KeyReusedError("this `Idempotency-Key` was used for another request", "use a new key")
            case b"owner_limit":
                return TooManyJobsError(
                    f"this key has {details[0]:,} unfinished jobs, and {job_count:,} more would pass "
                    f"its limit of {self._limits.jobs_per_key:,}",
                    "wait for some to end, or cancel them",
                )
            case b"queue_limit":
                return FullError(
                    f"the queue holds {details[0]:,} jobs, and {job_count:,} more would pass "
                    f"its limit of {self._limits.queued_jobs:,}"
                )
            case b"storage_limit":
                return make_storage_full_error(details[0], budget_bytes)
            case _:
                return make_expired_error()
