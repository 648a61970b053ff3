"""The adapter for CLBlast's float32 routines, called through its C interface on the same OpenCL device."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from benchmarks.kernels.peers.protocol import (
    SAMPLE_STRIDE,
    CaseDescription,
    NotApplicableError,
    map_inputs,
    save_sample,
)
from benchmarks.kernels.peers.timing import measure_median_ms, measure_wall_ms

_LIBRARY = ctypes.CDLL("libclblast.so.1")
_ROW_MAJOR, _NOT_TRANSPOSED, _TRANSPOSED = 101, 111, 112
_GEMM_LAYOUT = (_ROW_MAJOR, _NOT_TRANSPOSED, _NOT_TRANSPOSED)

# Each function takes the sizes, the input buffers and the output buffer, and returns the routine and its arguments.
# A matrix is passed as buffer, offset and leading dimension.
_CALLS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "copy": lambda n, x, y: ("Scopy", n, x, 0, 1, y, 0, 1),
    "axpy": lambda n, x, y: ("Saxpy", n, 2.5, x, 0, 1, y, 0, 1),
    "sum": lambda n, x, y: ("Ssum", n, y, 0, x, 0, 1),
    "transpose": lambda r, c, x, y: ("Somatcopy", _ROW_MAJOR, _TRANSPOSED, r, c, 1.0, x, 0, c, y, 0, r),
    "matvec": lambda r, c, a, x, y: ("Sgemv", _ROW_MAJOR, _NOT_TRANSPOSED, r, c, 1.0, a, 0, c, x, 0, 1, 0.0, y, 0, 1),
    "matmul": lambda m, k, n, a, b, y: ("Sgemm", *_GEMM_LAYOUT, m, n, k, 1.0, a, 0, k, b, 0, n, 0.0, y, 0, n),
    "batched_matmul": lambda count, m, k, n, a, b, y: (
        *("SgemmStridedBatched", *_GEMM_LAYOUT, m, n, k, 1.0),
        *(a, 0, k, m * k, b, 0, n, k * n, 0.0, y, 0, n, m * n, count),
    ),
}
_OUTPUT_ELEMENTS: dict[str, Callable[..., int]] = {
    "copy": lambda n: n,
    "sum": lambda n: 1,
    "transpose": lambda r, c: r * c,
    "matvec": lambda r, c: r,
    "matmul": lambda m, k, n: m * n,
    "batched_matmul": lambda count, m, k, n: count * m * n,
}
_queues: dict[str, cl.CommandQueue] = {}
_timers: dict[str, Callable[[], float]] = {}


def get_version() -> str:
    return next(line for line in Path("/proc/self/maps").read_text().split() if "libclblast" in line).split(".so.")[-1]


def _to_c_value(value: object) -> Any:
    if isinstance(value, cl.Buffer):
        return ctypes.c_void_p(value.int_ptr)
    return ctypes.c_size_t(value) if isinstance(value, int) else ctypes.c_float(float(str(value)))


def prepare_case(peer: str, case: CaseDescription, sample_path: str) -> None:
    program, device_name, sizes = case["program"], case["device_name"], case["sizes"].values()
    if case["dtype"] != "float32" or program not in _CALLS:
        raise NotApplicableError(f"CLBlast has no {case['dtype']} routine for {program}")
    if device_name not in _queues:
        devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
        device = next(device for device in devices if device.name.strip() == device_name)
        _queues[device_name] = cl.CommandQueue(cl.Context([device]))
    queue, arrays = _queues[device_name], map_inputs(case)
    # The other routines overwrite their last input.
    if program in _OUTPUT_ELEMENTS:
        arrays.append(np.zeros(_OUTPUT_ELEMENTS[program](*sizes), np.float32))
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(queue.context, flags, hostbuf=array) for array in arrays]
    routine, *arguments = _CALLS[program](*sizes, *buffers)

    def run_routine() -> None:
        queue_pointer = ctypes.byref(ctypes.c_void_p(queue.int_ptr))
        if status := getattr(_LIBRARY, f"CLBlast{routine}")(*map(_to_c_value, arguments), queue_pointer, None):
            raise RuntimeError(f"CLBlast{routine} returned status {status}")
        queue.finish()

    run_routine()
    output = np.empty(arrays[-1].size, np.float32)
    cl.enqueue_copy(queue, output, buffers[-1])
    save_sample(sample_path, output[::SAMPLE_STRIDE])
    _timers[peer] = lambda: measure_wall_ms(run_routine)


def measure_case(peer: str) -> float:
    return measure_median_ms(_timers[peer])
