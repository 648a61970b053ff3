"""Leases and fencing tokens: only the current attempt of a job can change it."""

import asyncio

import pytest

from kernelpost_store import Report, Result
from tests.support.store import CPU, EMPTY_RESULT, GPU, drain_queue, make_submission, register_worker

pytestmark = pytest.mark.anyio


async def test_writes_with_a_stale_lease_are_ignored(store, worker, sweep):
    stale_worker = await register_worker(store, CPU, lease_s=0)
    job = await store.jobs.submit("", make_submission())
    stale_lease = await stale_worker.claim_job()
    await sweep()
    current_lease = await worker.claim_job()
    assert current_lease.job_id == job.id and not await stale_worker.renew_lease(stale_lease)

    for status in ("running", "succeeded"):
        await stale_worker.finish_job(stale_lease, Result.from_report(Report(cached=True), {}))
        await stale_worker.abandon_attempt(stale_lease, "a crash")
        job = await store.jobs.get("", job.id)
        assert (job.status, job.attempts, job.report.cached) == (status, 2, False)
        await worker.finish_job(current_lease, EMPTY_RESULT)


async def test_the_lease_of_a_workers_earlier_attempt_is_stale(store, worker):
    job = await store.jobs.submit("", make_submission())
    earlier_lease = await worker.claim_job()
    await worker.abandon_attempt(earlier_lease, "a crash")
    await worker.claim_job()
    await worker.finish_job(earlier_lease, EMPTY_RESULT)
    assert (await store.jobs.get("", job.id)).status == "running"


async def test_renewal_extends_a_lease(store, sweep):
    worker = await register_worker(store, CPU, lease_s=1)
    await store.jobs.submit("", make_submission())
    lease = await worker.claim_job()
    for _ in range(6):
        await asyncio.sleep(0.2)
        assert await worker.renew_lease(lease)
        await sweep()


async def test_leases_have_a_grace_period_after_a_redis_outage(store, redis):
    worker = await register_worker(store, CPU, lease_s=0)
    await store.jobs.submit("", make_submission())
    lease = await worker.claim_job()
    redis.client.hset("kernelpost:sweeps", mapping={"last": 0, "grace": 0})
    await store.sweep_records()
    assert await worker.renew_lease(lease)


async def test_a_retry_is_queued_first_and_the_third_lost_attempt_fails_the_job(store, worker):
    job, next_job = [await store.jobs.submit("", make_submission()) for _ in range(2)]
    for _ in range(3):
        lease = await worker.claim_job()
        assert lease.job_id == job.id
        await worker.abandon_attempt(lease, "its executor was killed by SIGSEGV")
    job = await store.jobs.get("", job.id)
    (diagnostic,) = job.report.diagnostics
    assert (job.status, diagnostic.code) == ("failed", "worker-lost") and "SIGSEGV" in diagnostic.message
    assert await drain_queue(worker) == [next_job.id]


async def test_deregistering_requeues_the_job_without_counting_an_attempt(store, worker):
    job = await store.jobs.submit("", make_submission())
    await worker.claim_job()
    await worker.deregister_worker()
    job = await store.jobs.get("", job.id)
    assert (job.status, job.attempts, job.waiting_for) == ("queued", 0, "a device, whose workers are all away")


async def test_a_claim_whose_reply_was_lost_can_be_repeated(store, worker):
    for _ in range(2):
        await store.jobs.submit("", make_submission())
    assert await worker.claim_job() == await worker.claim_job()


async def test_a_physical_device_runs_one_job_at_a_time(store):
    as_opencl = GPU.model_copy(update={"target": "opencl"})
    cuda, opencl = (
        await register_worker(store, GPU, physical_device="0000:41"),
        await register_worker(store, as_opencl, physical_device="0000:41"),
    )
    for target in ("cuda", "opencl"):
        await store.jobs.submit("", make_submission(target=target))
    lease = await cuda.claim_job()
    assert await opencl.claim_job() is None
    await opencl.deregister_worker()
    assert await opencl.claim_job() is None
    await cuda.finish_job(lease, EMPTY_RESULT)
    assert await opencl.claim_job()


async def test_a_job_wakes_one_of_the_waiting_workers(store):
    workers = [await register_worker(store, CPU) for _ in range(5)]
    claims = [asyncio.create_task(worker.claim_job(wait_s=30)) for worker in workers]
    await asyncio.sleep(0.1)
    job = await store.jobs.submit("", make_submission())
    (completed_claim,), waiting = await asyncio.wait(claims, timeout=0.5)
    assert completed_claim.result().job_id == job.id
    for claim in waiting:
        claim.cancel()
    await asyncio.wait(waiting)
