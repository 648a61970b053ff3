"""Devices, submissions and workers for tests that call the store directly. No job is really executed."""

import uuid

from kernelpost_schemas.devices import DeviceInfo
from kernelpost_schemas.request import JobOptions
from kernelpost_schemas.task import Payload, Source, Task
from kernelpost_store import NVRTC_QUEUE, Report, Result, Submission

CPU = DeviceInfo(
    name="Some CPU",
    target="opencl",
    kind="cpu",
    platform="Portable Computing Language",
    driver="3.1",
    compute_units=2,
    memory_bytes=1 << 30,
    native_half=False,
    float64=True,
    subnormals=True,
    exact_division=True,
)
GPU = CPU.model_copy(update={"name": "NVIDIA H100", "target": "cuda", "kind": "gpu", "native_half": True})
EMPTY_RESULT = Result.from_report(Report(), {})


def make_submission(*stored_inputs, capabilities=(), output_bytes=0, inline_data=b"", spec="B = 1", **options):
    """Return a submission with one uint8 input for each `StoredData` in `stored_inputs`."""
    inputs = {
        f"A{index}": Source(
            dtype="uint8", shape=(data.size,), origin=Payload(dtype="uint8", shape=(data.size,), key=data.id)
        )
        for index, data in enumerate(stored_inputs)
    }
    task = Task(options=JobOptions(spec=spec, **options), inputs=inputs)
    return Submission(
        task=task, inline_data=inline_data, required_capabilities=frozenset(capabilities), output_bytes=output_bytes
    )


async def register_worker(store, *devices, physical_device=None, nvrtc=False, **options):
    """Return a `WorkerQueue` that has sent a heartbeat. By default it has a physical device of its own."""
    pools = {device.model_key: device for device in devices} | ({NVRTC_QUEUE: None} if nvrtc else {})
    worker = store.create_worker_queue(physical_device or uuid.uuid4().hex, pools, **options)
    await worker.send_heartbeat()
    await store.get_metrics()  # Refreshes the cached pools, by which jobs are routed.
    return worker


async def drain_queue(worker):
    """Claim and finish every job that is available to `worker`, and return their ids in order."""
    job_ids, lease = [], await worker.claim_job()
    while lease:
        job_ids.append(lease.job_id)
        lease = await worker.finish_job(lease, EMPTY_RESULT, claim=True)
    return job_ids
