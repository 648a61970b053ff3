"""Selects the queues for a job. The selection is a pure function of the job's requirements and the worker pools."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic_core import from_json, to_json

from kernelpost_schemas.devices import DeviceInfo
from kernelpost_schemas.request import JobOptions
from kernelpost_store.errors import NoDeviceError
from kernelpost_store.records import Capability, WorkerPool

NVRTC_QUEUE = "nvrtc"
# A job fails on a device that lacks one of these. The lack of any other capability only causes a warning.
_MANDATORY_CAPABILITIES = ("float64", "native_half")
_TARGET_DESCRIPTIONS = {"auto": "a device", "cuda": "a CUDA device", "opencl": "an OpenCL device"}


class DeviceRequirements(NamedTuple):
    """What a job requires of a worker. It is stored as a JSON array, so the order of the fields must not change."""

    target: str
    device: str
    """A substring of the device's name, or "" for any device."""
    capabilities: tuple[str, ...]
    run: bool
    nvrtc_only: bool
    """True if the job only compiles for an explicit CUDA architecture, so that it has no use for a GPU."""

    @classmethod
    def from_options(cls, options: JobOptions, capabilities: frozenset[Capability]) -> Self:
        nvrtc_only = not options.run and options.arch is not None and options.target != "opencl"
        target = "cuda" if nvrtc_only else options.target
        return cls(target, options.device or "", tuple(sorted(capabilities)), options.run, nvrtc_only)

    def encode(self) -> str:
        return to_json(tuple(self)).decode()

    @classmethod
    def decode(cls, text: str | bytes) -> Self:
        target, device, capabilities, run, nvrtc_only = from_json(text)
        return cls(target, device, tuple(capabilities), run, nvrtc_only)

    @property
    def accepts_nvrtc_pool(self) -> bool:
        """Whether a worker with NVRTC and no GPU can serve the job."""
        return self.nvrtc_only or (self.target == "cuda" and not self.run and not self.device)

    @property
    def description(self) -> str:
        """A noun phrase for messages, such as "a CUDA device"."""
        if self.accepts_nvrtc_pool:
            return "a CUDA compiler (NVRTC)"
        return _TARGET_DESCRIPTIONS[self.target] + (f" with `{self.device}` in its name" if self.device else "")

    def accepts_device(self, device: DeviceInfo | None) -> bool:
        """Return whether the target and the name match. None stands for the NVRTC pool."""
        if device is None:
            return self.accepts_nvrtc_pool
        name_matches = self.device.casefold() in device.name.casefold()
        return name_matches and self.target in ("auto", device.target) and not self.nvrtc_only

    def rank_pool(self, pool: WorkerPool) -> tuple[bool, ...]:
        """Return a sort key that is greater for a better pool.

        Missing capabilities lower the rank but do not exclude a pool: if no device has them, the compiler reports why.
        """
        is_alive, device = pool.live_worker_count > 0, pool.device
        if device is None:
            return True, is_alive
        missing = {name for name in self.capabilities if not getattr(device, name)}
        can_run = missing.isdisjoint(_MANDATORY_CAPABILITIES)
        return can_run, is_alive, not missing, device.kind == "gpu", device.target == "cuda"


def select_pools(requirements: DeviceRequirements, pools: Sequence[WorkerPool]) -> list[WorkerPool]:
    """Return all acceptable pools with the highest rank, or raise `NoDeviceError`. The job waits in all of them."""
    ranked_pools = [(requirements.rank_pool(pool), pool) for pool in pools if requirements.accepts_device(pool.device)]
    if not ranked_pools:
        raise _make_no_device_error(requirements, pools)
    best_rank = max(rank for rank, _ in ranked_pools)
    return [pool for rank, pool in ranked_pools if rank == best_rank]


def _make_no_device_error(requirements: DeviceRequirements, pools: Sequence[WorkerPool]) -> NoDeviceError:
    devices = [pool.device for pool in pools if pool.device and pool.live_worker_count]
    names = sorted(f"{device.name} ({device.target})" for device in devices)
    available = f"the devices are: {', '.join(names)}" if names else "there are no devices"
    hint = "start `kernelpost worker --redis URL` on a machine that has one"
    if requirements.accepts_nvrtc_pool:
        hint = "on a worker's machine, run `pip install 'kernelpost[nvrtc]'` and restart the worker"
    return NoDeviceError(f"no worker has {requirements.description}; {available}", hint)
