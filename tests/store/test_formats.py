"""Reads records in format 1.

`format_1.jsonl` has Redis commands, with Latin-1 arguments, that recreate what the first release stored. Never edit it.
"""

import json
import math
from pathlib import Path

import pytest

from kernelpost_store import Idempotency, NewerFormatError, unpack_task
from kernelpost_store.tensors import CHUNK_BYTES
from tests.support.store import EMPTY_RESULT, make_submission

pytestmark = pytest.mark.anyio


@pytest.fixture
async def jobs(redis, store):
    """Load the records, and return their two jobs: a queued job of a batch, and a job that succeeded."""
    for line in Path(__file__).with_name("format_1.jsonl").read_text().splitlines():
        name, *arguments = json.loads(line)
        redis.client.execute_command(name, *(argument.encode("latin-1") for argument in arguments))
    return (await store.jobs.get_page("ann", 10)).jobs


async def test_an_ended_job_is_readable(store, jobs):
    job = await store.jobs.get("ann", jobs[1].id)
    report = job.report
    assert (job.status, report.cached, report.device.f16) == ("succeeded", True, "promote")
    assert (report.diagnostics[0].code, report.timings.kernel_ms) == ("f16-legalized", 0.25)
    assert (report.verification.outputs["B"].max_ulp, report.benchmark.samples) == (1, 9)
    assert (report.tuning.knobs, report.artifacts.source) == ({"tile": 8}, "kernel")
    assert job.outputs["B"] == ("float16", (1,), b"\x00\x3c")
    assert await store.tensors.read(job.outputs["C"].data) == b"\1\2\3\4"
    events = [event.phase or event.status async for event in store.jobs.stream_events("ann", job.id)]
    assert events == ["queued", "running", "run", "succeeded"]


async def test_a_queued_job_runs(store, jobs, worker, redis):
    lease = await worker.claim_job()
    task, inline = unpack_task(lease.task)
    assert (task.options.f16, task.options.sizes, inline) == ("software", {"n": 4}, b"\x07")
    assert (float(task.inputs["F"].origin.fill), task.inputs["R"].origin.seed) == (math.inf, 3)
    assert task.inputs["A0"].origin.key == (await store.tensors.find_blob("ann", "digest")).data.id
    await worker.finish_job(lease, EMPTY_RESULT)
    (key,) = redis.client.keys("kernelpost:batch:*")
    batch = await store.batches.get("ann", key.decode().rpartition(":")[2])
    assert (batch.description, [job.status for job in batch.jobs]) == (b"labels", ["succeeded"])


async def test_blobs_tunings_and_idempotency_keys_are_readable(store, jobs, worker):
    blob = await store.tensors.find_blob("ann", "digest")
    assert (bytes(await store.tensors.read(blob.data)), blob.description) == (b"blob", b"layout")
    assert CHUNK_BYTES == 1_048_512, "format 1 does not record the size of a chunk"
    assert await store.tunings.get("model", "key") == {"tile": 8}
    assert (await store.jobs.submit("ann", make_submission(), Idempotency("key", "body"))).id == jobs[1].id


async def test_a_record_in_a_newer_format_is_rejected(store, jobs, redis):
    redis.client.hset(f"kernelpost:job:{jobs[1].id}", "format", 2)
    with pytest.raises(NewerFormatError, match="format 2"):
        await store.jobs.get("ann", jobs[1].id)
