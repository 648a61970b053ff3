"""Discovers and opens devices.

Importing this package loads no driver. Calling its functions does, and the process must not fork afterwards.
"""

import importlib.util
from dataclasses import dataclass

from kernelpost_workers.devices import cuda_driver, nvrtc
from kernelpost_workers.devices.base import Device, DiscoveredDevice, UnavailableError
lazy from kernelpost_workers.devices.cuda import CudaDevice, find_cuda_devices
lazy from kernelpost_workers.devices.opencl import OpenCLDevice
lazy from kernelpost_workers.devices.opencl_discovery import find_opencl_devices

__all__ = ["Device", "DiscoveredDevice", "Discovery", "discover_devices", "open_device"]


@dataclass(frozen=True, slots=True)
class Discovery:
    devices: tuple[DiscoveredDevice, ...]
    nvrtc_version: str | None
    """None if this machine cannot compile CUDA."""
    unavailable_reasons: dict[str, str]
    """For each of `cuda`, `opencl` and `nvrtc` that is unavailable, a sentence with the cause and the fix."""


def discover_devices(target: str | None = None) -> Discovery:
    """Return this machine's devices, or only those of `target`. An unusable runtime does not hide the other."""
    devices: list[DiscoveredDevice] = []
    unavailable_reasons: dict[str, str] = {}
    for runtime in ("cuda", "opencl"):
        if target in (None, "auto", runtime):
            try:
                devices += _find_usable_cuda_devices() if runtime == "cuda" else find_opencl_devices()
            except UnavailableError as error:
                unavailable_reasons[runtime] = str(error)
    try:
        nvrtc_version = str(nvrtc.get_version())
    except UnavailableError as error:
        nvrtc_version, unavailable_reasons["nvrtc"] = None, str(error)
    return Discovery(tuple(devices), nvrtc_version, unavailable_reasons)


def open_device(address: str) -> Device:
    """Open the device with this `DiscoveredDevice.address`."""
    target, *indices = address.split(":")
    return CudaDevice(*map(int, indices)) if target == "cuda" else OpenCLDevice(*map(int, indices))


def _find_usable_cuda_devices() -> list[DiscoveredDevice]:
    """Check that the driver, NVRTC and PyCUDA are installed and compatible, and return the GPUs."""
    driver_version = cuda_driver.get_driver_version()
    if not importlib.util.find_spec("pycuda"):
        raise UnavailableError("PyCUDA is not installed; run `kernelpost install-cuda`.")
    if (nvrtc_version := nvrtc.get_version()).major > driver_version.major:
        raise UnavailableError(
            f"NVIDIA's driver supports CUDA {driver_version} and cannot load code from NVRTC {nvrtc_version}; "
            "run `kernelpost install-cuda`."
        )
    try:
        return find_cuda_devices()
    except ImportError as error:
        raise UnavailableError(f"PyCUDA cannot use this driver ({error}); run `kernelpost install-cuda`.") from None
