"""Queries NVIDIA's driver through ctypes. It needs neither PyCUDA nor NVRTC, so it can decide which ones to install."""

import ctypes
import functools
import uuid
from typing import NamedTuple, Self

from kernelpost_workers.devices.base import UnavailableError

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
"""Values of `CUdevice_attribute`."""


class CudaVersion(NamedTuple):
    """A CUDA release, such as 12.8."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse "MAJOR.MINOR", ignoring any further components."""
        major, minor, *_ = text.split(".")
        return cls(int(major), int(minor))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@functools.cache
def _load_driver() -> ctypes.CDLL:
    """Load and initialize the driver. Raise `UnavailableError` if it is missing or reports no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError("NVIDIA's driver is not installed; `nvidia-smi` must list a GPU.") from None
    if status := driver.cuInit(0):
        raise UnavailableError(f"NVIDIA's driver reports no GPU (cuInit error {status}); `nvidia-smi` must list one.")
    return driver


def _call_driver(function_name: str, *arguments: object) -> None:
    if status := getattr(_load_driver(), function_name)(*arguments):
        raise UnavailableError(f"NVIDIA's driver failed ({function_name} error {status}); check `nvidia-smi`.")


def _query_integer(function_name: str, *arguments: int) -> int:
    """Call a driver function whose first parameter is an `int *` result."""
    result = ctypes.c_int()
    _call_driver(function_name, ctypes.byref(result), *arguments)
    return result.value


def get_driver_version() -> CudaVersion:
    """Return the newest CUDA release that the driver supports."""
    encoded = _query_integer("cuDriverGetVersion")
    return CudaVersion(encoded // 1000, encoded % 1000 // 10)


def get_device_architectures() -> list[int]:
    """Return the architecture of each visible GPU by ordinal, such as 90 for sm_90."""
    devices = [_query_integer("cuDeviceGet", ordinal) for ordinal in range(_query_integer("cuDeviceGetCount"))]
    return [
        10 * _query_integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
        + _query_integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
        for device in devices
    ]


def get_device_uuid(ordinal: int) -> uuid.UUID:
    """Return the UUID of GPU `ordinal`. Each MIG instance has its own, though all share one PCI address."""
    result = ctypes.create_string_buffer(16)
    _call_driver("cuDeviceGetUuid_v2", result, _query_integer("cuDeviceGet", ordinal))
    return uuid.UUID(bytes=result.raw)
