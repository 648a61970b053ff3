"""The life cycle of jobs and batches in the store: submission, waiting, events, cancellation and listing."""

import asyncio
import math
import time

import pytest

from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import Fill
from kernelpost_schemas.task import Source
from kernelpost_store import Idempotency, KeyReusedError, Phase, Report, Result, Store, Tensor, unpack_task
from tests.support.store import EMPTY_RESULT, drain_queue, make_submission

pytestmark = pytest.mark.anyio


async def test_a_job_goes_from_queued_to_succeeded_with_its_data(store, worker):
    submission = make_submission(inline_data=b"\x00\xff\r\n", spec="B = 'é' # []", timeout_s=1.5)
    submission.task.inputs["F"] = Source(dtype="float16", shape=(), origin=Fill(fill=-math.inf))
    job = await store.jobs.submit("", submission)
    assert (job.status, job.queue_position, job.waiting_for) == ("queued", 1, "a device to be free")

    lease = await worker.claim_job()
    assert unpack_task(lease.task) == (submission.task, submission.inline_data) and lease.timeout_s == 1.5
    assert (await store.jobs.get("", job.id)).status == "running"

    outputs = {"B": Tensor(DType.INT8, (2,), b"\n\x01"), "empty": Tensor(DType.BOOL, (0,), b"")}
    await worker.finish_job(lease, Result.from_report(Report(cached=True), outputs))
    job = await store.jobs.get("", job.id)
    assert (job.status, job.attempts, job.report.cached, job.outputs) == ("succeeded", 1, True, outputs)
    assert 0 < job.report.timings.queue_ms < job.report.timings.total_ms


async def test_an_error_in_the_report_fails_the_job(store, worker):
    job = await store.jobs.submit("", make_submission())
    await worker.finish_job(
        await worker.claim_job(), Result.from_report(Report(diagnostics=[make_diagnostic("error", "x", "y")]), {})
    )
    assert (await store.jobs.get("", job.id)).status == "failed"


@pytest.mark.parametrize("size", [10, 200_000])
async def test_submit_with_wait_returns_a_result_of_any_size(store, worker, size):
    outputs = {"B": Tensor(DType.UINT8, (size,), bytes(size))}
    waiting = asyncio.create_task(store.jobs.submit("", make_submission(), wait_s=30))
    await worker.finish_job(await worker.claim_job(wait_s=5), Result.from_report(Report(), outputs))
    assert (await asyncio.wait_for(waiting, 5)).outputs == outputs


async def test_a_small_job_needs_one_script_call_from_the_api(store, worker, redis):
    async def run_job():
        waiting = asyncio.create_task(store.jobs.submit("", make_submission(), wait_s=30))
        await worker.finish_job(await worker.claim_job(wait_s=5), EMPTY_RESULT)
        await waiting

    await run_job()
    await store.get_metrics()
    redis.client.config_resetstat()
    await run_job()
    assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] == len(["submit", "claim", "finish"])


async def test_waiters_in_other_processes_are_all_woken(store, worker, redis):
    job = await store.jobs.submit("", make_submission())
    async with Store(redis.url) as other:
        waiting = asyncio.gather(
            *(process_store.jobs.get("", job.id, wait_s=30) for process_store in (store, other) * 200)
        )
        await asyncio.sleep(0.2)
        await drain_queue(worker)
        assert {job.status for job in await asyncio.wait_for(waiting, 10)} == {"succeeded"}


async def test_a_wait_ends_on_timeout_or_shutdown(store, worker):
    job = await store.jobs.submit("", make_submission(), wait_s=0.05)
    assert job.status == "queued"
    waiting = asyncio.create_task(store.jobs.get("", job.id, wait_s=60))
    await asyncio.sleep(0.05)
    store.release_waiters()
    assert (await asyncio.wait_for(waiting, 5)).status == "queued"


async def test_events_stream_live_and_can_be_resumed(store, worker):
    job = await store.jobs.submit("", make_submission())
    events = store.jobs.stream_events("", job.id)
    assert (await anext(events)).status == "queued"
    lease = await worker.claim_job()
    assert (await anext(events)).status == "running"
    await worker.renew_lease(lease, [Phase("tune", "3 of 8\n", time.monotonic())])
    assert (await anext(events))[2:] == ("running", "tune", "3 of 8\n")
    assert (await store.jobs.get("", job.id)).phase == "tune"
    await worker.finish_job(lease, EMPTY_RESULT, [Phase("run", "", time.monotonic())])
    remaining_events = [event async for event in events]
    assert [(event.number, event.phase or event.status) for event in remaining_events] == [(4, "run"), (5, "succeeded")]
    assert [event async for event in store.jobs.stream_events("", job.id, after=3)] == remaining_events
    assert [event async for event in store.jobs.stream_events("", job.id, after=99)] == []


async def test_cancel_ends_queued_and_running_jobs(store, worker):
    running, queued, last = [await store.jobs.submit("", make_submission()) for _ in range(3)]
    lease = await worker.claim_job()
    assert (await store.jobs.cancel("", queued.id)).status == "cancelled"
    assert (await store.jobs.get("", last.id)).queue_position == 1
    await store.jobs.cancel("", running.id)
    assert not await worker.renew_lease(lease)
    await worker.finish_job(lease, EMPTY_RESULT)
    assert (await store.jobs.get("", running.id)).status == "cancelled"
    assert await drain_queue(worker) == [last.id]
    assert (await store.jobs.cancel("", last.id)).status == "succeeded"


async def test_a_job_that_waits_too_long_times_out(store, worker, sweep):
    expiring = await store.jobs.submit("", make_submission(queue_timeout_s=0.001, device="cpu"))
    waiting = await store.jobs.submit("", make_submission())
    await asyncio.sleep(0.01)
    await sweep()
    (error,) = (await store.jobs.get("", expiring.id)).report.diagnostics
    assert error.code == "timeout" and "`cpu`" in error.message
    assert await drain_queue(worker) == [waiting.id]


async def test_pagination_is_stable_under_inserts_and_deletes(store, worker):
    ids = [(await store.jobs.submit("ann", make_submission())).id for _ in range(7)]
    first = await store.jobs.get_page("ann", 3)
    await store.jobs.submit("ann", make_submission())
    await store.jobs.delete("ann", first.cursor)
    second = await store.jobs.get_page("ann", 4, first.cursor)
    assert [job.id for job in first.jobs + second.jobs] == ids[::-1] and second.cursor is None


async def test_jobs_and_batches_are_isolated_by_owner(store, worker):
    job = await store.jobs.submit("ann", make_submission(), Idempotency("key", "body"))
    batch = await store.batches.submit("ann", [make_submission()], b"")
    for other in ("bob", "", "ann:"):
        assert await store.jobs.get(other, job.id) is None
        assert await store.jobs.cancel(other, job.id) is None
        assert not await store.jobs.delete(other, job.id)
        assert [event async for event in store.jobs.stream_events(other, job.id)] == []
        assert (await store.jobs.get_page(other, 10)).jobs == []
        assert await store.batches.get(other, batch) is None
        assert (await store.jobs.submit(other, make_submission(), Idempotency("key", "body"))).id != job.id
    assert (await store.jobs.get("ann", job.id)).status == "queued"


async def test_an_idempotency_key_creates_one_job(store, worker):
    idempotency = Idempotency("key", "body")
    jobs = await asyncio.gather(*(store.jobs.submit("", make_submission(), idempotency) for _ in range(10)))
    waiting = asyncio.create_task(store.jobs.submit("", make_submission(), idempotency, wait_s=30))
    assert {job.id for job in jobs} == set(await drain_queue(worker)) == {(await waiting).id}
    assert (await waiting).status == "succeeded"
    with pytest.raises(KeyReusedError):
        await store.jobs.submit("", make_submission(), Idempotency("key", "another body"))
    with pytest.raises(KeyReusedError):
        await store.batches.submit("", [make_submission()], b"", idempotency)
    await store.jobs.delete("", jobs[0].id)
    assert (await store.jobs.submit("", make_submission(), idempotency)).id != jobs[0].id


async def test_waiting_for_a_batch_waits_for_all_its_jobs(store, worker):
    idempotency = Idempotency("key", "body")
    batch_id = await store.batches.submit("", [make_submission()] * 250, b"labels", idempotency)
    assert await store.batches.submit("", [make_submission()] * 250, b"labels", idempotency) == batch_id
    unfinished = await store.batches.get("", batch_id, wait_s=0.02)
    assert [job.queue_position for job in unfinished.jobs] == list(range(1, 251))
    await store.jobs.delete("", unfinished.jobs[3].id)
    waiting = asyncio.create_task(store.batches.get("", batch_id, wait_s=30))
    await drain_queue(worker)
    batch = await waiting
    assert [job and job.status for job in batch.jobs] == ["succeeded"] * 3 + [None] + ["succeeded"] * 246
    assert batch.description == b"labels"


async def test_metrics_count_jobs_and_retries(store, worker):
    jobs = [await store.jobs.submit("", make_submission()) for _ in range(4)]
    await store.jobs.cancel("", jobs[3].id)
    await worker.abandon_attempt(await worker.claim_job(), "a crash")
    await worker.finish_job(await worker.claim_job(), EMPTY_RESULT, claim=True)
    metrics = await store.get_metrics()
    assert (metrics.live_worker_count, metrics.queued_job_count, metrics.running_job_count, metrics.retry_count) == (
        1,
        1,
        1,
        1,
    )
    assert metrics.ended_job_counts == {"succeeded": 1, "failed": 0, "cancelled": 1}
    assert metrics.pools[0].queued_job_count == 1 and metrics.pools[0].front_wait_s > 0
    assert metrics.queue_seconds > 0 and metrics.run_seconds > 0


async def test_tunings_are_stored_by_device_model(store, worker):
    await store.tunings.put("one model", "key", {"tile": 8})
    assert await store.tunings.get("one model", "key") == {"tile": 8}
    assert await store.tunings.get("another", "key") == {}
    await store.jobs.submit("", make_submission())
    assert (await worker.claim_job()).tuning_generation == 1
