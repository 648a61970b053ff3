"""Tensors and blobs: chunking, reference counts, expiry and the storage budget."""

import asyncio
import random

import pytest

from kernelpost_schemas.dtypes import DType
from kernelpost_store import (
    ExpiredError,
    FullError,
    Idempotency,
    Limits,
    Report,
    Result,
    Store,
    StoreError,
    Tensor,
    TooManyJobsError,
)
from kernelpost_store.tensors import CHUNK_BYTES
from tests.support.store import CPU, EMPTY_RESULT, GPU, drain_queue, make_submission, register_worker

pytestmark = pytest.mark.anyio

LARGE_DATA = bytes(2 * CHUNK_BYTES)


@pytest.fixture
async def open_store_with_limits(redis):
    stores = []

    def open_store(**limits):
        stores.append(Store(redis.url, Limits(**limits)))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


def get_data_key_kinds(redis):
    """Return the kinds of key in Redis, except those of the worker registry and the counters."""
    kinds = {key.decode().split(":")[1] for key in redis.client.scan_iter()}
    return kinds - {"pools", "seen", "bell", "workers", "totals", "sweeps", "chips"}


@pytest.mark.parametrize(
    "size", [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 4 * CHUNK_BYTES, 9 * CHUNK_BYTES + 17]
)
async def test_writes_of_any_size_and_reads_of_any_range_round_trip(store, size):
    rng = random.Random(size)
    data, upload, start = rng.randbytes(size), store.tensors.start_upload(), 0
    while start < size:
        stop = start + rng.choice([0, 1, 4096, CHUNK_BYTES, 5 * CHUNK_BYTES + 5])
        await upload.write(data[start:stop])
        start = stop
    stored = await upload.finish()
    assert stored.size == size and await store.tensors.read(stored) == data
    for _ in range(5):
        start, stop = sorted(rng.randrange(size + 10) for _ in range(2))
        assert b"".join([chunk async for chunk in store.tensors.stream(stored, start, stop)]) == data[start:stop]


async def test_an_input_is_deleted_when_its_last_job_ends(store, worker):
    stored = await store.tensors.put(LARGE_DATA)
    await store.batches.submit("", [make_submission(stored, stored)] * 2, b"")
    await worker.finish_job(await worker.claim_job(), EMPTY_RESULT)
    await store.tensors.discard(stored.id)
    assert await store.tensors.read(stored) == LARGE_DATA
    await drain_queue(worker)
    with pytest.raises(ExpiredError):
        await store.tensors.read(stored)
    with pytest.raises(ExpiredError):
        await store.jobs.submit("", make_submission(stored))


async def test_large_outputs_expire_before_their_job(open_store_with_limits, worker, sweep):
    store = open_store_with_limits(large_tensor_retention_s=0)
    job = await store.jobs.submit("", make_submission())
    large, medium = await store.tensors.put(LARGE_DATA), await store.tensors.put(bytes(1 << 20))
    outputs = {name: Tensor(DType.UINT8, (data.size,), data) for name, data in (("L", large), ("M", medium))}
    await worker.finish_job(await worker.claim_job(), Result.from_report(Report(), outputs))
    await sweep()
    assert (await store.jobs.get("", job.id)).outputs == outputs
    assert len(await store.tensors.read(medium)) == 1 << 20
    with pytest.raises(ExpiredError):
        await store.tensors.read(large)


async def test_a_blob_is_private_and_does_not_expire_while_referenced(open_store_with_limits, store, worker, sweep):
    first, second = await store.tensors.put(LARGE_DATA), await store.tensors.put(LARGE_DATA)
    assert await store.tensors.register_blob("ann", "digest", first, b"layout")
    assert not await store.tensors.register_blob("ann", "digest", second, b"layout")
    assert (await store.get_metrics()).stored_bytes < 1.1 * len(LARGE_DATA)
    assert await store.tensors.find_blob("bob", "digest") is None

    await open_store_with_limits(large_tensor_retention_s=0).jobs.submit("ann", make_submission(first))
    await sweep()
    await drain_queue(worker)
    assert await store.tensors.find_blob("ann", "digest") == (first, b"layout")
    await sweep()
    assert await store.tensors.find_blob("ann", "digest") is None


async def test_rejected_and_duplicate_submissions_discard_their_uploads(store, worker):
    idempotency = Idempotency("key", "body")
    await store.jobs.submit("", make_submission(), idempotency)
    before = (await store.get_metrics()).stored_bytes
    await store.jobs.submit("", make_submission(await store.tensors.put(LARGE_DATA)), idempotency)
    with pytest.raises(StoreError):
        await store.jobs.submit("", make_submission(await store.tensors.put(LARGE_DATA), target="cuda"))
    assert (await store.get_metrics()).stored_bytes == before


async def test_job_limits_reject_a_batch_atomically(open_store_with_limits, worker):
    store = open_store_with_limits(queued_jobs=5, jobs_per_key=3)
    await store.batches.submit("ann", [make_submission()] * 2, b"")
    with pytest.raises(TooManyJobsError, match="limit of 3"):
        await store.batches.submit("ann", [make_submission()] * 2, b"")
    await store.batches.submit("bob", [make_submission()] * 3, b"")
    with pytest.raises(FullError, match="limit of 5"):
        await store.jobs.submit("cat", make_submission())
    assert len(await drain_queue(worker)) == 5
    await store.batches.submit("ann", [make_submission()] * 3, b"")


async def test_the_budget_counts_uploads_and_reserved_outputs(open_store_with_limits, worker):
    store = open_store_with_limits(stored_bytes=3 * CHUNK_BYTES)
    job = await store.jobs.submit("", make_submission(output_bytes=2 * CHUNK_BYTES))
    with pytest.raises(FullError, match="storage budget"):
        await store.jobs.submit("", make_submission(output_bytes=CHUNK_BYTES))
    with pytest.raises(FullError, match="storage budget"):
        await store.tensors.put(LARGE_DATA)
    await store.jobs.cancel("", job.id)
    await store.tensors.put(LARGE_DATA)


async def test_an_upload_may_fill_the_budget_and_is_discarded_if_it_exceeds_it(open_store_with_limits):
    store = open_store_with_limits(stored_bytes=14 * CHUNK_BYTES)
    with pytest.raises(FullError, match="storage budget"):
        await store.tensors.put(bytes(30 * CHUNK_BYTES))
    upload = store.tensors.start_upload()
    await upload.write(bytes(5 * CHUNK_BYTES))
    await upload.abort()
    assert (await store.get_metrics()).stored_bytes == 0
    await store.tensors.put(bytes(13 * CHUNK_BYTES))
    assert (await store.get_metrics()).stored_bytes == pytest.approx(13 * CHUNK_BYTES, rel=0.001)


@pytest.mark.parametrize("seed", range(3))
async def test_random_operations_leave_no_data_after_expiry(open_store_with_limits, redis, sweep, seed):
    rng, store = random.Random(seed), open_store_with_limits(job_retention_s=0, large_tensor_retention_s=0)
    devices = ([CPU], [GPU], [GPU.model_copy(update={"name": "Other"}), CPU])
    workers = [await register_worker(store, *pool_devices, lease_s=rng.choice([0, 60])) for pool_devices in devices]
    ids, leases = ["none"], []
    for _ in range(400):
        owner, worker = rng.choice("ab"), rng.choice(workers)
        match rng.choice(
            ["submit", "submit", "claim", "claim", "finish", "abandon", "cancel", "delete", "deregister", ""]
        ):
            case "submit":
                job = make_submission(
                    await store.tensors.put(b"in"), target=rng.choice(["auto", "opencl"]), output_bytes=9
                )
                ids.append((await store.jobs.submit(owner, job)).id)
            case "claim":
                leases += filter(None, [await worker.claim_job()])
            case "finish" if leases:
                lease, outputs = leases.pop(), {}
                if await worker.renew_lease(lease):
                    outputs["B"] = Tensor(DType.UINT8, (3,), await store.tensors.put(b"out"))
                await worker.finish_job(lease, Result.from_report(Report(), outputs))
            case "abandon" if leases:
                await worker.abandon_attempt(leases.pop(0), "a crash")
            case "cancel":
                await store.jobs.cancel(owner, rng.choice(ids[-10:]))
            case "delete":
                await store.jobs.delete(owner, rng.choice(ids[-10:]))
            case "deregister":
                await rng.choice([worker.deregister_worker, worker.send_heartbeat])()
            case _:
                await sweep()
    await store.batches.submit("a", [make_submission(queue_timeout_s=0.001)], b"labels", Idempotency("key", "body"))
    for worker in workers:
        await drain_queue(worker)
    await asyncio.sleep(0.01)
    await sweep()
    metrics = await store.get_metrics()
    assert sum(metrics.ended_job_counts.values()) == len(ids) and metrics.stored_bytes == 0
    assert get_data_key_kinds(redis) == set()
    assert not any(redis.client.xlen(stream) for stream in redis.client.scan_iter("kernelpost:bell:*"))
