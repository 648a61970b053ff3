"""The checks that `serve` and `worker` share: a usable Redis and at least one device.

Every failure is a `HostingError` of one line that names the fix.
"""

import asyncio
import logging
import shutil

from kernelpost_hosting import HostingError
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_store import Store, StoreError
from kernelpost_workers.devices import Discovery
from kernelpost_workers.supervision.worker_group import WorkerGroup, group_by_physical_device

log = logging.getLogger(__name__)


def _format_error(error: DiagnosedError, default_hint: str) -> str:
    """Return `error`'s first diagnostic and its hint as one sentence."""
    diagnostic = error.diagnostics[0]
    return f"{diagnostic.message[0].upper()}{diagnostic.message[1:].rstrip('.')}; {diagnostic.hint or default_hint}."


def find_redis_error(url: str) -> StoreError | None:
    """Return the reason why the Redis at `url` cannot hold jobs, or None if it can."""

    async def check_store() -> None:
        store = Store(url)
        try:
            await store.check_server()
        finally:
            await store.close()

    try:
        asyncio.run(check_store())
    except StoreError as error:
        return error
    return None


def require_redis(url: str) -> None:
    """Raise `HostingError` unless the Redis at `url` can hold jobs."""
    if error := find_redis_error(url):
        raise HostingError(_format_error(error, "start it, and check `--redis` with `redis-cli -u URL ping`"))


def make_worker_group(
    redis_url: str, discovery: Discovery, target: str | None = None, max_devices: int | None = None
) -> WorkerGroup:
    """Return a group for the first `max_devices` physical devices. Raise `HostingError` if there is no device."""
    reasons = discovery.unavailable_reasons
    if "cuda" in reasons and target != "cuda" and shutil.which("nvidia-smi"):
        log.warning("CUDA is not used. %s", reasons["cuda"])
    if not discovery.devices:
        raise HostingError(reasons[target or "opencl"])
    physical_devices = group_by_physical_device(discovery.devices)[:max_devices]
    return WorkerGroup(redis_url, physical_devices, has_nvrtc=discovery.nvrtc_version is not None)


def require_opened_device(started_group: WorkerGroup | None) -> WorkerGroup:
    """Return the group that the workers reported at startup. Raise `HostingError` if they opened no device."""
    if not (started_group and started_group.physical_devices):
        raise HostingError("No device could be opened; the log above says why.")
    return started_group


def format_device_lines(group: WorkerGroup) -> list[str]:
    """Return one line of a startup banner for each of `group`'s devices, and one for NVRTC."""
    infos = [device.info for devices in group.physical_devices for device in devices]
    lines = [f"{info.name} ({info.target}, {info.kind})" for info in infos]
    return [*lines, "NVRTC (compiles for CUDA)"] if group.has_nvrtc else lines
