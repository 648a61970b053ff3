"""Submits, reads, waits for, cancels and deletes jobs. To any owner but its own, a job does not exist."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from itertools import batched

from kernelpost_schemas.jobs import FINAL_STATUSES
from kernelpost_store.admission import Admission, generate_id
from kernelpost_store.connection import RedisConnectionPool
from kernelpost_store.errors import UnavailableError
from kernelpost_store.formats import unpack_events, unpack_job
from kernelpost_store.records import Event, Idempotency, StoredJob, StoredJobPage, Submission
from kernelpost_store.subscriber import Subscriber, Waiter

_MAX_JOBS_PER_READ = 100  # Bounds the time for which one script blocks Redis.
_RETRY_INTERVAL_S = 1
_EVENT_POLL_INTERVAL_S = 15  # A fallback for lost notifications.


class Jobs:
    def __init__(self, redis: RedisConnectionPool, admission: Admission, subscriber: Subscriber) -> None:
        self._redis = redis
        self._admission = admission
        self._subscriber = subscriber

    async def submit(
        self, owner: str, submission: Submission, idempotency: Idempotency | None = None, wait_s: float = 0
    ) -> StoredJob:
        """Queue a job, wait up to `wait_s` seconds for it to end, and return it. Redis then has the job."""
        job_id = generate_id()
        channel = self._subscriber.channel if wait_s > 0 else None
        with self._subscriber.watch_job(job_id) as waiter:
            job = unpack_job(
                await self._admission.admit_jobs(owner, {job_id: submission}, idempotency, channel=channel)
            )
            if job.id == job_id:
                return await self._wait_until_ended(owner, job, waiter, wait_s) or job
        # The idempotency key matched an earlier job, which `waiter` does not watch.
        return job if job.has_ended or not channel else await self.get(owner, job.id, wait_s) or job

    async def get(self, owner: str, job_id: str, wait_s: float = 0) -> StoredJob | None:
        """Return the job once it has ended or `wait_s` seconds have passed, or None if it does not exist."""
        with self._subscriber.watch_job(job_id) as waiter:
            (job,) = await self.get_many(owner, [job_id], subscribe=wait_s > 0)
            return job and await self._wait_until_ended(owner, job, waiter, wait_s)

    async def get_many(self, owner: str, job_ids: Sequence[str], *, subscribe: bool = False) -> list[StoredJob | None]:
        """Return each job, or None for a missing one. With `subscribe`, this process is notified when each ends."""
        jobs: list[StoredJob | None] = []
        channel = self._subscriber.channel if subscribe else None
        for ids in batched(job_ids, _MAX_JOBS_PER_READ, strict=False):
            replies = await self._redis.run_script("read_jobs", {"owner": owner, "ids": ids, "channel": channel})
            jobs += (unpack_job(reply) if reply else None for reply in replies)
        return jobs

    async def _wait_until_ended(self, owner: str, job: StoredJob, waiter: Waiter, wait_s: float) -> StoredJob | None:
        """Return the job once it ends, `wait_s` passes or waiters are released. Return None if it is deleted."""
        deadline = time.monotonic() + wait_s
        latest_job: StoredJob | None = job
        poll_interval_s = wait_s
        while latest_job and not latest_job.has_ended and not self._subscriber.is_released:
            if (remaining_s := deadline - time.monotonic()) <= 0:
                break
            if serialized_job := await waiter.wait(min(remaining_s, poll_interval_s)):
                return unpack_job(serialized_job)
            try:
                (latest_job,) = await self.get_many(owner, [job.id], subscribe=True)
            except UnavailableError:
                # The job is already stored. Raising would make the client submit it a second time.
                poll_interval_s = _RETRY_INTERVAL_S
        return latest_job

    async def stream_events(self, owner: str, job_id: str, after: int = 0) -> AsyncIterator[Event]:
        """Yield the events numbered above `after` as they occur, until the job ends or waiters are released."""
        args = {"owner": owner, "id": job_id, "channel": self._subscriber.channel}
        with self._subscriber.watch_job(job_id) as waiter:
            while True:
                with contextlib.suppress(UnavailableError):
                    events = unpack_events(await self._redis.run_script("read_events", args))
                    for event in events[max(after, 0) :]:
                        yield event
                    if not events or events[-1].status in FINAL_STATUSES:
                        return
                    after = max(after, len(events))
                if self._subscriber.is_released:
                    return
                await waiter.wait(_EVENT_POLL_INTERVAL_S)

    async def cancel(self, owner: str, job_id: str) -> StoredJob | None:
        """Cancel the job unless it has ended, and return it, or None if it does not exist."""
        reply = await self._redis.run_script("cancel_job", {"owner": owner, "id": job_id})
        return unpack_job(reply) if reply else None

    async def delete(self, owner: str, job_id: str) -> bool:
        """Cancel the job and delete it with its outputs. Return whether it existed."""
        return bool(await self._redis.run_script("cancel_job", {"owner": owner, "id": job_id, "delete": True}))

    async def get_page(self, owner: str, limit: int, cursor: str | None = None) -> StoredJobPage:
        """Return up to `limit` jobs, newest first, starting after the job whose id is `cursor`."""
        # One additional job shows whether there is another page.
        args = {"owner": owner, "upper_bound": f"({cursor}" if cursor else "+", "limit": limit + 1}
        replies = await self._redis.run_script("list_jobs", args)
        jobs = [unpack_job(reply) for reply in replies[:limit]]
        return StoredJobPage(jobs, jobs[-1].id if len(replies) > limit else None)
