"""How discovered devices become workers."""

import asyncio

import pytest

from kernelpost_store import Store
from kernelpost_testing.redis_server import running_redis
from kernelpost_workers.devices import DiscoveredDevice, discover_devices
from kernelpost_workers.supervision.supervisor import Supervisor
from kernelpost_workers.supervision.worker_group import group_by_physical_device


def test_each_physical_device_is_one_group_with_gpus_and_cuda_first(opencl):
    def make_device(address, physical_id, kind):
        info = opencl.info.model_copy(update={"target": address.partition(":")[0], "kind": kind})
        return DiscoveredDevice(address, physical_id, info)

    devices = [
        make_device("opencl:0:0", "cpu", "cpu"),
        make_device("opencl:1:0", "a", "gpu"),
        make_device("cuda:0", "a", "gpu"),
        make_device("cuda:1", "b", "gpu"),
    ]
    addresses = [[device.address for device in group] for group in group_by_physical_device(devices)]
    assert addresses == [["cuda:0", "opencl:1:0"], ["cuda:1"], ["opencl:0:0"]]


@pytest.mark.opencl
def test_a_device_that_cuda_cannot_open_is_still_served_through_opencl():
    opencl_device = discover_devices("opencl").devices[0]
    cuda_info = opencl_device.info.model_copy(update={"target": "cuda"})
    cuda_device = opencl_device._replace(address="cuda:99", info=cuda_info)

    async def start_and_stop_supervisor(redis_url):
        async with Store(redis_url) as store:
            supervisor = Supervisor(store, redis_url, [cuda_device, opencl_device], has_nvrtc=False)
            task = asyncio.create_task(supervisor.run())
            await supervisor.startup_finished.wait()
            supervisor.stop()
            await task
            return supervisor

    with running_redis() as redis:
        supervisor = asyncio.run(start_and_stop_supervisor(redis.url))
    assert supervisor.is_available and supervisor.devices == [opencl_device]
