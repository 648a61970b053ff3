"""Runs all of a machine's workers in one process, with exactly one supervisor for each physical device.

`kernelpost serve` runs this module as a child process.
"""

import asyncio
import gc
import logging
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import uvloop

from kernelpost_schemas import logs
from kernelpost_store import Store
from kernelpost_workers.devices import DiscoveredDevice
from kernelpost_workers.processes import Channel
from kernelpost_workers.supervision.supervisor import Supervisor

WORKER_GROUP_MODULE = "kernelpost_workers.supervision.worker_group"
log = logging.getLogger(WORKER_GROUP_MODULE)


@dataclass(frozen=True, slots=True)
class WorkerGroup:
    redis_url: str
    physical_devices: list[list[DiscoveredDevice]]
    """For each physical device, its entry under each runtime that reports it."""
    has_nvrtc: bool

    def run(self, on_ready: Callable[[WorkerGroup], None]) -> None:
        """Process jobs until a signal arrives.

        After SIGTERM or SIGINT, the running jobs end first. A second such signal, or SIGQUIT, requeues them at once.
        `on_ready` receives a group of the devices that could be opened. If there are none, this method returns.
        """
        gc.freeze()
        uvloop.run(self._run_supervisors(on_ready))

    async def _run_supervisors(self, on_ready: Callable[[WorkerGroup], None]) -> None:
        async with Store(self.redis_url) as store, asyncio.TaskGroup() as task_group:
            supervisors = [
                Supervisor(store, self.redis_url, devices, has_nvrtc=self.has_nvrtc)
                for devices in self.physical_devices
            ]
            _install_signal_handlers(supervisors)
            supervisor_tasks = [task_group.create_task(supervisor.run()) for supervisor in supervisors]
            report_task = task_group.create_task(self._report_startup(supervisors, on_ready))
            await asyncio.wait(supervisor_tasks)
            report_task.cancel()

    async def _report_startup(self, supervisors: list[Supervisor], on_ready: Callable[[WorkerGroup], None]) -> None:
        """Call `on_ready` once every supervisor has tried its device, and stop them all if none succeeded."""
        for supervisor in supervisors:
            await supervisor.startup_finished.wait()
        available_devices = [supervisor.devices for supervisor in supervisors if supervisor.is_available]
        on_ready(replace(self, physical_devices=available_devices))
        if not available_devices:
            for supervisor in supervisors:
                supervisor.stop()


def group_by_physical_device(devices: Iterable[DiscoveredDevice]) -> list[list[DiscoveredDevice]]:
    """Group `devices` by `physical_id`. GPUs come before CPUs, and within a group CUDA comes before OpenCL."""
    groups = defaultdict(list)
    for device in sorted(devices, key=lambda device: (device.info.kind != "gpu", device.info.target != "cuda")):
        groups[device.physical_id].append(device)
    return list(groups.values())


def _install_signal_handlers(supervisors: list[Supervisor]) -> None:
    loop = asyncio.get_running_loop()

    def stop_all() -> None:
        for supervisor in supervisors:
            supervisor.stop()

    def drain_all() -> None:
        log.info("stopping after the running jobs; signal again to requeue them now")
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, stop_all)
        for supervisor in supervisors:
            supervisor.drain()

    loop.add_signal_handler(signal.SIGTERM, drain_all)
    loop.add_signal_handler(signal.SIGINT, drain_all)
    loop.add_signal_handler(signal.SIGQUIT, stop_all)


if __name__ == "__main__":
    logs.configure_logging()
    channel = Channel.connect_to_parent()
    worker_group: WorkerGroup = channel.receive()
    worker_group.run(channel.send)
