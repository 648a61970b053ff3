"""Runs kernels on OpenCL devices through PyOpenCL. Kernel times exclude compilation, even a deferred one."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

# This module must be imported before PyOpenCL, because it sets the environment that PyOpenCL reads.
from kernelpost_workers.devices import opencl_discovery

# isort: split
import pyopencl as cl

from kernelpost_compiler.plan import Launch, Pointer
from kernelpost_schemas.jobs import KernelResources
from kernelpost_workers.devices.base import (
    CommandList,
    CompiledModule,
    CompileError,
    DeviceError,
    DeviceTimings,
    LaunchRefusedError,
    OutOfMemoryError,
)

_PAGE_BYTES = 4096
_OUT_OF_MEMORY_CODES = {cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY}
_POCL_LARGE_GRID_WORK_ITEMS = 65535


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Re-raise PyOpenCL's exceptions as those of `devices.base`."""
    try:
        yield
    except cl.Error as error:
        raise (OutOfMemoryError if error.code in _OUT_OF_MEMORY_CODES else DeviceError)(str(error)) from error


@dataclass(slots=True)
class _BuiltProgram:
    kernels: dict[str, cl.Kernel]
    kernels_with_argument_types: set[str] = field(default_factory=set)
    launched_variants: set[tuple[object, ...]] = field(default_factory=set)
    """The results of `_get_variant_key` for every launch so far."""


class OpenCLDevice:
    def __init__(self, platform_index: int, device_index: int) -> None:
        self._device = opencl_discovery.list_devices_by_platform()[platform_index][device_index]
        self._context = cl.Context([self._device])
        self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._profiling_tick_ns = opencl_discovery.get_profiling_tick_ns(self._device)
        self.info = opencl_discovery.get_device_info(self._device)
        self.target = opencl_discovery.make_opencl_target(self._device, self.info)
        self.tensor_core_gflop_per_s = 0.0
        self.max_allocation_bytes = self._device.max_mem_alloc_size

    def compile_source(self, source: str) -> CompiledModule:
        options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if self.info.exact_division else []
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = cl.Program(self._context, source).build(options)
            kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
        except cl.Error as error:
            raise CompileError(str(error)) from error
        local_memory_query = cl.kernel_work_group_info.LOCAL_MEM_SIZE
        resources = tuple(
            KernelResources(name=name, shared_bytes=kernel.get_work_group_info(local_memory_query, self._device))
            for name, kernel in kernels.items()
        )
        log = program.get_build_info(self._device, cl.program_build_info.LOG)
        return CompiledModule(log=log.strip(), resources=resources, code=_BuiltProgram(kernels))

    def allocate_buffer(self, size: int) -> cl.Buffer:
        with _translate_errors():
            if self.info.kind != "cpu":
                return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            # Unlike the OpenCL runtimes, NumPy requests huge pages, which means fewer page faults and TLB misses.
            try:
                host_memory = np.empty(size + _PAGE_BYTES, np.uint8)
            except MemoryError as error:
                raise OutOfMemoryError(str(error)) from error
            page_aligned = host_memory[-host_memory.ctypes.data % _PAGE_BYTES :][:size]
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=page_aligned)

    def fill_buffer(self, buffer: cl.Buffer, size: int, byte: int) -> None:
        # The pattern's length must be a power of two that divides `size`, and a longer one fills faster.
        pattern = np.full(min(size & -size, 64), byte, np.uint8)
        with _translate_errors():
            cl.enqueue_fill_buffer(self._queue, buffer, pattern, 0, size).wait()

    def execute_commands(self, module: CompiledModule, commands: CommandList) -> DeviceTimings:
        program: _BuiltProgram = module.code
        queue, buffers = self._queue, commands.buffers
        start_time = time.perf_counter()
        with _translate_errors():
            upload_events = [
                cl.enqueue_copy(queue, buffers[allocation], host_bytes, dst_offset=offset, is_blocking=False)
                for allocation, offset, host_bytes in commands.uploads
            ]
            kernel_events = [self._enqueue_launch(program, launch, buffers) for launch in commands.launches]
            download_events = [
                cl.enqueue_copy(queue, host_bytes, buffers[allocation], src_offset=offset, is_blocking=False)
                for allocation, offset, host_bytes in commands.downloads
            ]
            queue.finish()
            upload_ms, download_ms = self._get_span_ms(upload_events), self._get_span_ms(download_events)
            variants = {_get_variant_key(launch) for launch in commands.launches}
            if variants <= program.launched_variants:
                return DeviceTimings(upload_ms, self._get_span_ms(kernel_events), download_ms)
            program.launched_variants |= variants
            # The gaps between these kernels include their deferred compilation, so each is timed separately.
            kernel_ms = sum(self._get_span_ms([event]) for event in kernel_events)
        wall_ms = 1e3 * (time.perf_counter() - start_time)
        return DeviceTimings(upload_ms, kernel_ms, download_ms, max(0, wall_ms - upload_ms - kernel_ms - download_ms))

    def _enqueue_launch(self, program: _BuiltProgram, launch: Launch, buffers: Sequence[cl.Buffer]) -> cl.Event:
        kernel = program.kernels[launch.kernel]
        # Without declared types, PyOpenCL spends 9 microseconds per launch on inferring each scalar's type.
        if launch.kernel not in program.kernels_with_argument_types:
            kernel.set_scalar_arg_dtypes([arg.dtype if isinstance(arg, np.generic) else None for arg in launch.args])
            program.kernels_with_argument_types.add(launch.kernel)
        args: list[Any] = [buffers[arg.allocation] if isinstance(arg, Pointer) else arg for arg in launch.args]
        kernel.set_args(*args)
        try:
            return cl.enqueue_nd_range_kernel(self._queue, kernel, launch.grid, launch.block, g_times_l=True)
        except cl.Error as error:
            self._queue.finish()
            raise LaunchRefusedError(str(error)) from error

    def _get_span_ms(self, events: Sequence[cl.Event]) -> float:
        """Return the device time from the start of the first of `events` to the end of the last."""
        if not events:
            return 0
        start_ticks = cast(int, events[0].get_profiling_info(cl.profiling_info.START))
        end_ticks = cast(int, events[-1].get_profiling_info(cl.profiling_info.END))
        return (end_ticks - start_ticks) * self._profiling_tick_ns / 1e6


def _get_variant_key(launch: Launch) -> tuple[object, ...]:
    """Return what PoCL specializes machine code on: the kernel, the block, and whether the grid is large."""
    work_items = (blocks * threads for blocks, threads in zip(launch.grid, launch.block, strict=True))
    return launch.kernel, launch.block, max(work_items) >= _POCL_LARGE_GRID_WORK_ITEMS
