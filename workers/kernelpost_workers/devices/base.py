"""The interface that the CUDA and OpenCL runtimes implement.

No exception of PyCUDA or PyOpenCL crosses it: a runtime raises only those defined here, or `DiagnosedError`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kernelpost_compiler.plan import Launch
from kernelpost_compiler.target import Target
from kernelpost_schemas.devices import DeviceInfo
from kernelpost_schemas.jobs import KernelResources


class DeviceError(Exception):
    """The driver failed, and this process must not use the device again."""


class UnavailableError(Exception):
    """A runtime is missing or unusable. The message gives the cause and the fix."""


class OutOfMemoryError(Exception):
    """The device refused an allocation."""


class LaunchRefusedError(Exception):
    """The device rejected a launch's grid, block or shared memory size. It remains usable."""


class CompileError(Exception):
    """The device's compiler rejected the generated source. The message is its log."""


class DiscoveredDevice(NamedTuple):
    address: str
    """The argument of `open_device`: `cuda:ORDINAL` or `opencl:PLATFORM_INDEX:DEVICE_INDEX`."""
    physical_id: str
    """Identifies the hardware within this machine, and is equal for all runtimes that report it."""
    info: DeviceInfo


@dataclass(frozen=True, slots=True, kw_only=True)
class CompiledModule:
    log: str
    resources: tuple[KernelResources, ...]
    ptx: str | None = None
    code: Any = None
    """The executable code, in a form that only the runtime that compiled it interprets."""


class Transfer(NamedTuple):
    """A copy between `host_bytes` and the buffer with index `allocation`, from byte `offset` of that buffer."""

    allocation: int
    offset: int
    host_bytes: NDArray[np.uint8]


class CommandList(NamedTuple):
    """Uploads, launches and downloads, in that order, submitted together to save host-device synchronizations."""

    buffers: Sequence[Any]
    uploads: Sequence[Transfer] = ()
    launches: Sequence[Launch] = ()
    downloads: Sequence[Transfer] = ()


class DeviceTimings(NamedTuple):
    upload_ms: float
    kernel_ms: float
    download_ms: float
    deferred_compile_ms: float = 0
    """The compile time of a runtime that generates machine code at a kernel's first launch."""


class Compiler(Protocol):
    target: Target

    def compile_source(self, source: str) -> CompiledModule: ...


class Device(Compiler, Protocol):
    """Every method blocks until the device has finished. A buffer is freed when its last reference is dropped."""

    info: DeviceInfo
    max_allocation_bytes: int
    tensor_core_gflop_per_s: float
    """The peak rate on 16-bit operands at the highest clock; 0 if generated code uses no tensor cores."""

    def allocate_buffer(self, size: int) -> Any: ...

    def fill_buffer(self, buffer: Any, size: int, byte: int) -> None: ...

    def execute_commands(self, module: CompiledModule, commands: CommandList) -> DeviceTimings: ...
