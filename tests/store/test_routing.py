"""Routing of jobs to worker pools, and fair queueing among owners."""

import pytest

from kernelpost_store import NVRTC_QUEUE, NoDeviceError
from tests.support.store import CPU, EMPTY_RESULT, GPU, drain_queue, make_submission, register_worker

pytestmark = pytest.mark.anyio

LIMITED_GPU = GPU.model_copy(update={"name": "Laptop GPU", "target": "opencl", "float64": False, "subnormals": False})
DEVICES = {"cpu": CPU, "gpu": GPU, "limited": LIMITED_GPU}


@pytest.mark.parametrize(
    ("device_names", "options", "expected_worker"),
    [
        ("cpu limited gpu", {}, "gpu"),
        ("cpu limited", {}, "limited"),
        ("cpu limited gpu", {"target": "opencl"}, "limited"),
        ("cpu gpu", {"device": "some c"}, "cpu"),
        ("cpu limited", {"capabilities": ["float64"]}, "cpu"),
        ("cpu limited", {"capabilities": ["subnormals"]}, "cpu"),
        ("cpu limited", {"capabilities": ["subnormals", "native_half"]}, "limited"),
        ("limited", {"capabilities": ["float64"]}, "limited"),
        ("gpu cpu", {"run": False, "target": "opencl"}, "cpu"),
        ("cpu gpu", {"run": False, "target": "cuda"}, "gpu"),
    ],
)
async def test_a_job_is_routed_to_the_best_device(store, device_names, options, expected_worker):
    workers = {name: await register_worker(store, DEVICES[name]) for name in device_names.split()}
    await store.jobs.submit("", make_submission(**options))
    assert [name for name in sorted(workers, key=expected_worker.__eq__) if await drain_queue(workers[name])] == [
        expected_worker
    ]


@pytest.mark.parametrize("options", [{"target": "cuda"}, {"target": "cuda", "arch": "sm_90"}, {"arch": "sm_90"}])
async def test_compiling_for_cuda_needs_only_nvrtc(store, worker, options):
    with pytest.raises(NoDeviceError, match="NVRTC"):
        await store.jobs.submit("", make_submission(run=False, **options))
    compiler = await register_worker(store, CPU, nvrtc=True)
    await store.jobs.submit("", make_submission(run=False, **options))
    assert await worker.claim_job() is None
    assert (await compiler.claim_job()).queue == NVRTC_QUEUE


async def test_the_no_device_error_lists_the_available_devices(store):
    with pytest.raises(NoDeviceError, match="there are no devices"):
        await store.jobs.submit("", make_submission())
    await register_worker(store, CPU, nvrtc=True)
    with pytest.raises(NoDeviceError, match=r"a CUDA device; the devices are: Some CPU \(opencl\)"):
        await store.jobs.submit("", make_submission(target="cuda"))


async def test_a_pool_accepts_jobs_for_ten_minutes_after_its_last_heartbeat(store, worker, redis):
    await worker.deregister_worker()
    await store.jobs.submit("", make_submission())
    redis.client.zincrby(f"kernelpost:seen:{CPU.model_key}", -600e6, worker.worker_id)
    assert await store.registry.get_pools() == []
    with pytest.raises(NoDeviceError):
        await store.jobs.submit("", make_submission())


async def test_equally_ranked_pools_share_jobs(store):
    one, other = (
        await register_worker(store, GPU),
        await register_worker(store, GPU.model_copy(update={"name": "NVIDIA A100"})),
    )
    ids = [(await store.jobs.submit("", make_submission())).id for _ in range(2)]
    assert [(await worker.claim_job()).job_id for worker in (other, one)] == ids


async def test_jobs_are_rerouted_from_a_pool_without_live_workers(store, worker, sweep):
    gpu = await register_worker(store, GPU)
    cuda_job, auto_job = [await store.jobs.submit("", make_submission(target=target)) for target in ("cuda", "auto")]
    await gpu.deregister_worker()
    await sweep()
    assert await drain_queue(worker) == [auto_job.id]
    assert (
        await drain_queue(
            await register_worker(store, GPU.model_copy(update={"name": "NVIDIA B200"}), physical_device="new")
        )
        == []
    )
    await sweep()
    assert await drain_queue(await register_worker(store, GPU.model_copy(update={"name": "NVIDIA B200"}))) == [
        cuda_job.id
    ]


async def test_a_worker_with_two_queues_starves_neither(store):
    worker = await register_worker(store, GPU, GPU.model_copy(update={"target": "opencl"}))
    await store.batches.submit("", [make_submission(target="cuda")] * 10, b"")
    job = await store.jobs.submit("", make_submission(target="opencl"))
    assert job.id in (await drain_queue(worker))[:2]


async def test_a_batch_of_a_thousand_does_not_starve_another_key(store, worker):
    await store.batches.submit("ann", [make_submission()] * 1000, b"")
    for _ in range(5):
        await worker.finish_job(await worker.claim_job(), EMPTY_RESULT)
    bob_jobs = [await store.jobs.submit("bob", make_submission()) for _ in range(3)]
    assert [job.queue_position for job in bob_jobs] == [2, 4, 6]
    assert (await drain_queue(worker))[1:6:2] == [job.id for job in bob_jobs]


async def test_a_stream_of_single_jobs_does_not_starve_a_batch(store, worker):
    await store.batches.submit("ann", [make_submission()] * 10, b"")
    for _ in range(5):
        job = await store.jobs.submit("bob", make_submission())
        assert job.queue_position == 2
        for _ in range(2):
            await worker.finish_job(await worker.claim_job(), EMPTY_RESULT)


async def test_cancelled_jobs_do_not_delay_their_owners_later_jobs(store, worker):
    batches = {owner: await store.batches.submit(owner, [make_submission()] * 50, b"") for owner in ("ann", "bob")}
    for job in (await store.batches.get("bob", batches["bob"])).jobs:
        await store.jobs.cancel("bob", job.id)
    assert [(await store.jobs.submit("bob", make_submission())).queue_position for _ in range(2)] == [2, 4]
