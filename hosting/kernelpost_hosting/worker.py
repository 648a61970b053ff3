"""`kernelpost worker`: runs workers for this machine's devices in the foreground. They connect only to Redis."""

from typing import Literal

from kernelpost_hosting.preflight import format_device_lines, make_worker_group, require_opened_device, require_redis
from kernelpost_schemas import logs
from kernelpost_workers.supervision.discovery_process import DiscoveryProcess
from kernelpost_workers.supervision.worker_group import WorkerGroup


def run_workers(
    *, redis_url: str, target: Literal["cuda", "opencl"] | None = None, max_devices: int | None = None
) -> None:
    """Process jobs until a signal arrives. Raise `HostingError` if Redis or every device is unusable."""
    logs.configure_logging()
    require_redis(redis_url)
    group = make_worker_group(redis_url, DiscoveryProcess(target).wait_for_result(), target, max_devices)
    started_group = None

    def print_banner(available_group: WorkerGroup) -> None:
        nonlocal started_group
        started_group = available_group
        if available_group.physical_devices:
            print("Taking jobs for", *format_device_lines(available_group), sep="\n  ", flush=True)

    group.run(print_banner)
    if started_group:
        require_opened_device(started_group)
