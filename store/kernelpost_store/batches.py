"""Submits and reads batches: lists of jobs that are queued atomically. Only its owner can read a batch."""

import time
from collections.abc import Sequence

from kernelpost_store import keys
from kernelpost_store.admission import Admission, generate_id
from kernelpost_store.connection import RedisConnectionPool, make_command
from kernelpost_store.formats import check_format
from kernelpost_store.jobs import Jobs
from kernelpost_store.records import Idempotency, StoredBatch, Submission


class Batches:
    def __init__(self, redis: RedisConnectionPool, admission: Admission, jobs: Jobs) -> None:
        self._redis = redis
        self._admission = admission
        self._jobs = jobs

    async def submit(
        self, owner: str, submissions: Sequence[Submission], description: bytes, idempotency: Idempotency | None = None
    ) -> str:
        """Queue all of `submissions` or none, and return the batch's id."""
        submissions_by_id = {generate_id(): submission for submission in submissions}
        batch_id = await self._admission.admit_jobs(
            owner, submissions_by_id, idempotency, batch_id=generate_id(), description=description
        )
        return batch_id.decode()

    async def get(self, owner: str, batch_id: str, wait_s: float = 0) -> StoredBatch | None:
        """Return the batch once all its jobs have ended or `wait_s` seconds have passed; None if it does not exist."""
        deadline = time.monotonic() + wait_s
        ((version, stored_owner, id_list, description),) = await self._redis.send_commands(
            make_command("HMGET", keys.BATCH_PREFIX + batch_id, "format", "owner", "jobs", "description")
        )
        if stored_owner != owner.encode():
            return None
        check_format(version)
        job_ids = id_list.decode().split()
        jobs = await self._jobs.get_many(owner, job_ids)
        # The last job in the queue usually ends last, so waiting for it needs the fewest iterations.
        while (pending_ids := [job.id for job in jobs if job and not job.has_ended]) and time.monotonic() < deadline:
            last_job = await self._jobs.get(owner, pending_ids[-1], deadline - time.monotonic())
            updated_jobs = dict(zip(pending_ids, await self._jobs.get_many(owner, pending_ids), strict=True))
            jobs = [updated_jobs.get(job_id, job) for job_id, job in zip(job_ids, jobs, strict=True)]
            if last_job and not last_job.has_ended:
                break
        return StoredBatch(batch_id, description, jobs)
