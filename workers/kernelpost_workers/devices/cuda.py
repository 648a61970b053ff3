"""Runs kernels on NVIDIA GPUs through PyCUDA. Kernel times exclude the host's delays between launches."""

import atexit
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pycuda import driver

from kernelpost_compiler.backends.cuda.architectures import get_architecture
from kernelpost_compiler.plan import Launch, Pointer, TensorMap
from kernelpost_schemas.devices import DeviceInfo
from kernelpost_workers.devices import cuda_driver, nvrtc, tensor_maps
from kernelpost_workers.devices.base import (
    CommandList,
    CompiledModule,
    CompileError,
    DeviceError,
    DeviceTimings,
    DiscoveredDevice,
    LaunchRefusedError,
    OutOfMemoryError,
    UnavailableError,
)

log = logging.getLogger(__name__)

# Keeps the GPU busy while Python enqueues the timed launches, so that they run back to back.
_DELAY_SOURCE = """
extern "C" __global__ void delay(long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) {}
}
"""
_DELAY_US_PER_CALL = 15
_MAX_STATIC_SHARED_BYTES = 48 * 1024


def find_cuda_devices() -> list[DiscoveredDevice]:
    """Return the GPUs that the installed NVRTC can compile for. Raise `UnavailableError` if there are none."""
    driver.init()
    minimum_architecture = nvrtc.get_supported_architectures()[0]
    devices, reason = [], "NVIDIA's driver reports no GPU; `nvidia-smi` must list one."
    for ordinal, architecture in enumerate(cuda_driver.get_device_architectures()):
        info = _get_device_info(driver.Device(ordinal), architecture)
        if architecture >= minimum_architecture:
            devices.append(DiscoveredDevice(f"cuda:{ordinal}", str(cuda_driver.get_device_uuid(ordinal)), info))
        else:
            reason = (
                f"{info.name} is {info.arch}, and NVRTC {nvrtc.get_version()} needs sm_{minimum_architecture} or "
                "later; run `kernelpost install-cuda`."
            )
    if not devices:
        raise UnavailableError(reason)
    if len(devices) < driver.Device.count():
        log.warning("A GPU is not used through CUDA. %s", reason)
    return devices


def _get_device_info(gpu: Any, architecture: int) -> DeviceInfo:
    return DeviceInfo(
        name=gpu.name(),
        target="cuda",
        kind="gpu",
        platform="CUDA",
        driver=str(cuda_driver.get_driver_version()),
        arch=f"sm_{architecture}",
        compute_units=gpu.multiprocessor_count,
        memory_bytes=gpu.total_memory(),
        native_half=architecture >= 53,
        float64=True,
        subnormals=True,
        exact_division=True,
    )


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Re-raise PyCUDA's exceptions as those of `devices.base`."""
    try:
        yield
    except driver.MemoryError as error:
        raise OutOfMemoryError(str(error)) from error
    except driver.Error as error:
        raise DeviceError(str(error)) from error


class _LoadedModule(NamedTuple):
    functions: dict[str, Any]
    handle: Any
    """PyCUDA's module. Its functions hold no reference to it, and it is unloaded when the last one is dropped."""
    first_parameter_offsets: dict[str, int]
    """For the kernels whose arguments do not start at offset 0."""


class CudaDevice:
    """One GPU. Its context stays current on the thread that opened it, so a process opens at most one."""

    def __init__(self, ordinal: int) -> None:
        driver.init()
        gpu = driver.Device(ordinal)
        self._context = gpu.retain_primary_context()
        self._context.push()
        atexit.register(self._context.pop)

        architecture = cuda_driver.get_device_architectures()[ordinal]
        # For a GPU that is newer than NVRTC, the driver compiles the PTX of the newest older architecture.
        compiled_architecture = max(number for number in nvrtc.get_supported_architectures() if number <= architecture)
        self._compiler = nvrtc.NvrtcCompiler(compiled_architecture)
        self._loads_ptx = compiled_architecture != architecture or os.environ.get("CUDA_FORCE_PTX_JIT") == "1"
        self.info = _get_device_info(gpu, architecture)
        self.max_allocation_bytes = self.info.memory_bytes
        flops_per_cycle = get_architecture(architecture).tensor_flops_per_cycle * gpu.multiprocessor_count
        self.tensor_core_gflop_per_s: float = flops_per_cycle * gpu.clock_rate / 1e6  # the clock rate is in kHz
        self.target = replace(
            self._compiler.target,
            compute_units=gpu.multiprocessor_count,
            shared_bytes=max(gpu.max_shared_memory_per_block_optin, gpu.max_shared_memory_per_block),
            cache_bytes=gpu.l2_cache_size,
            has_wgmma=self._compiler.target.has_wgmma and compiled_architecture == architecture,
        )
        self._delay_module: _LoadedModule = self.compile_source(_DELAY_SOURCE).code
        self._delay_cycles_per_call = _DELAY_US_PER_CALL * gpu.clock_rate // 1000
        self._start_event, self._end_event = driver.Event(), driver.Event()

    def compile_source(self, source: str) -> CompiledModule:
        module = self._compiler.compile_source(source)
        image = f"{module.ptx}\0".encode() if self._loads_ptx else module.code
        try:
            handle = driver.module_from_buffer(image)
            functions = {name: handle.get_function(name) for name in re.findall(r"\.entry (\w+)", module.ptx or "")}
        except driver.Error as error:
            raise CompileError(f"{module.log}\n{error}") from error
        takes_tensor_maps = re.findall(r"\.entry (\w+)\(\s*\.param \.align 64", module.ptx or "")
        offsets = tensor_maps.query_first_parameter_offsets(image, takes_tensor_maps) if takes_tensor_maps else {}
        return replace(module, code=_LoadedModule(functions, handle, offsets))

    def allocate_buffer(self, size: int) -> Any:
        with _translate_errors():
            return driver.mem_alloc(size)

    def fill_buffer(self, buffer: Any, size: int, byte: int) -> None:
        with _translate_errors():
            driver.memset_d8(buffer, byte, size)
            self._context.synchronize()

    def execute_commands(self, module: CompiledModule, commands: CommandList) -> DeviceTimings:
        addresses = [int(buffer) for buffer in commands.buffers]
        with _translate_errors():
            upload_start = time.perf_counter()
            for allocation, offset, host_bytes in commands.uploads:
                driver.memcpy_htod(addresses[allocation] + offset, host_bytes)
            upload_ms = 1e3 * (time.perf_counter() - upload_start)
            kernel_ms = self._launch_kernels(module.code, commands.launches, addresses) if commands.launches else 0
            download_start = time.perf_counter()
            for allocation, offset, host_bytes in commands.downloads:
                driver.memcpy_dtoh(host_bytes, addresses[allocation] + offset)
            return DeviceTimings(upload_ms, kernel_ms, 1e3 * (time.perf_counter() - download_start))

    def _launch_kernels(self, module: _LoadedModule, launches: Sequence[Launch], addresses: Sequence[int]) -> float:
        """Run `launches` behind the delay kernel, wait for them, and return their device time in milliseconds."""
        # The delay covers one driver call for each launch and one for each of the two events.
        delay_cycles = np.int64(self._delay_cycles_per_call * (len(launches) + 2))
        delay_launch = Launch("delay", (1, 1, 1), (1, 1, 1), (delay_cycles,))
        try:
            launchers = [_prepare_launch(module, launch, addresses) for launch in launches]
            _prepare_launch(self._delay_module, delay_launch, addresses)()
            self._start_event.record()
            for launcher in launchers:
                launcher()
        except driver.Error as error:
            # If an earlier kernel's fault caused the error, this call raises it again, as a `DeviceError`.
            self._context.synchronize()
            raise LaunchRefusedError(str(error)) from error
        self._end_event.record()
        self._end_event.synchronize()
        return float(self._end_event.time_since(self._start_event))


def _prepare_launch(module: _LoadedModule, launch: Launch, addresses: Sequence[int]) -> Callable[[], None]:
    """Pack `launch`'s arguments, and return a function that only enqueues the kernel."""
    function = module.functions[launch.kernel]
    if launch.shared_bytes and launch.shared_bytes + function.shared_size_bytes > _MAX_STATIC_SHARED_BYTES:
        function.set_attribute(driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes)
    parameters = bytearray(module.first_parameter_offsets.get(launch.kernel, 0))
    for argument in launch.args:
        if isinstance(argument, TensorMap):
            address = addresses[argument.placement.allocation] + argument.placement.offset
            parameters += tensor_maps.encode_tensor_map(address, argument.layout)
            continue
        value = np.uint64(addresses[argument.allocation]) if isinstance(argument, Pointer) else argument
        parameters += bytes(-len(parameters) % value.itemsize) + value.tobytes()
    # PyCUDA's public launch methods would pack the arguments inside the timed region.
    return partial(function._launch_kernel, launch.grid, launch.block, bytes(parameters), launch.shared_bytes, None)
