"""Lists OpenCL devices, and derives their identity, capabilities and compiler target.

Importing this module sets the environment variables that the OpenCL runtimes read when they are first queried.
"""

import atexit
import ctypes
import os
import shutil
import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

# PyOpenCL reads this at import. Its disk caches are unbounded, and would retain users' kernels.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

import pyopencl as cl

from kernelpost_compiler.target import Target
from kernelpost_schemas.devices import DeviceInfo
from kernelpost_workers.devices.base import DiscoveredDevice, UnavailableError

# Queries of `clGetDeviceInfo` that return 16 bytes, by extension, in order of preference. PyOpenCL wraps neither.
_IDENTITY_QUERIES = {"cl_khr_device_uuid": 0x106A, "cl_khr_pci_bus_info": 0x410F}


def _configure_runtimes() -> None:
    # Processes that share a PoCL cache directory corrupt each other's builds.
    cache_directory = tempfile.mkdtemp(prefix="kernelpost-pocl-")
    atexit.register(shutil.rmtree, cache_directory, ignore_errors=True)
    os.environ["POCL_CACHE_DIR"] = cache_directory
    # PoCL then deletes a program's files when the program is released.
    os.environ.setdefault("POCL_KERNEL_CACHE", "0")
    # Unpinned, PoCL's threads wake on the same core, and a short kernel takes 1.5 times as long. It pins thread n to
    # core n, which is valid only if this process may use every core.
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) == os.cpu_count():
        os.environ.setdefault("POCL_AFFINITY", "1")
    # The generated CPU kernels are already vectorized, and Intel's vectorizer crashes on some and miscompiles others.
    os.environ.setdefault("CL_CONFIG_USE_VECTORIZER", "false")


_configure_runtimes()


def list_devices_by_platform() -> list[list[cl.Device]]:
    """Return each platform's devices. A platform that reports an error has none."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    return [_list_platform_devices(platform) for platform in platforms]


def _list_platform_devices(platform: cl.Platform) -> list[cl.Device]:
    try:
        return list(platform.get_devices())
    except cl.Error:
        return []


def find_opencl_devices() -> list[DiscoveredDevice]:
    """Return the devices that have a compiler. Raise `UnavailableError` if there are none."""
    devices = []
    for platform_index, platform_devices in enumerate(list_devices_by_platform()):
        for device_index, device in enumerate(platform_devices):
            if device.available and device.compiler_available:
                address = f"opencl:{platform_index}:{device_index}"
                devices.append(DiscoveredDevice(address, get_physical_id(device) or address, get_device_info(device)))
    if not devices:
        raise UnavailableError(
            "No OpenCL device was found; for the CPU, run `apt install pocl-opencl-icd` "
            "or `pip install 'pyopencl[pocl]'`."
        )
    return devices


def get_physical_id(device: cl.Device) -> str | None:
    """Return an id that does not depend on enumeration order, or None if the driver has none.

    For a GPU it is the UUID, formatted as for CUDA, or else the PCI address.
    """
    if device.type == cl.device_type.CPU:
        return "cpu"
    extensions = device.extensions.split()
    for extension, parameter in _IDENTITY_QUERIES.items():
        if extension in extensions and any(identity := _query_16_bytes(device, parameter)):
            return str(uuid.UUID(bytes=identity))
    if "cl_amd_device_attribute_query" in extensions:
        topology = device.topology_amd
        return f"pci-{topology.bus}-{topology.device}-{topology.function}"
    return None


def _query_16_bytes(device: cl.Device, parameter: int) -> bytes:
    """Return the result of `clGetDeviceInfo(device, parameter)`, or zeros if it fails."""
    # A symbol lookup in PyOpenCL's extension module finds the ICD loader that it links, which may be a private copy.
    get_info = ctypes.CDLL(sys.modules["pyopencl._cl"].__file__).clGetDeviceInfo
    result = ctypes.create_string_buffer(16)
    get_info(ctypes.c_void_p(device.int_ptr), ctypes.c_uint(parameter), ctypes.c_size_t(len(result)), result, None)
    return result.raw


def get_device_info(device: cl.Device) -> DeviceInfo:
    extensions = device.extensions.split()
    is_cpu = device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU
    return DeviceInfo(
        name=device.name.strip(),
        target="opencl",
        kind="cpu" if is_cpu else "gpu",
        platform=device.platform.name.strip(),
        driver=device.driver_version.strip(),
        compute_units=device.max_compute_units,
        memory_bytes=device.global_mem_size,
        native_half="cl_khr_fp16" in extensions,
        float64="cl_khr_fp64" in extensions,
        subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
        exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )


def make_opencl_target(device: cl.Device, info: DeviceInfo) -> Target:
    """Return the limits and features of `device` that the compiler needs."""
    max_block_x, max_block_y, max_block_z = device.max_work_item_sizes[:3]
    # OpenCL reports no grid limit, but NVIDIA's driver has CUDA's.
    max_grid_yz = 2**31 - 1 if info.kind == "cpu" else 65535
    target = Target(
        language="opencl",
        kind=info.kind,
        compute_units=info.compute_units,
        max_threads=device.max_work_group_size,
        max_block=(max_block_x, max_block_y, max_block_z),
        max_grid=(2**31 - 1, max_grid_yz, max_grid_yz),
        shared_bytes=device.local_mem_size,
        parameter_bytes=device.max_parameter_size,
        vector_bytes=max(16, 4 * device.native_vector_width_float) if info.kind == "cpu" else 16,
        cache_bytes=device.global_mem_cache_size,
        platform=info.platform,
        native_half=info.native_half,
        float64=info.float64,
        subnormals=info.subnormals,
        exact_division=info.exact_division,
    )
    # PoCL runs kernels on this CPU, and older versions do not report these extensions, so /proc/cpuinfo decides.
    has_avx512 = target.is_pocl and info.kind == "cpu" and {"avx512_bf16", "avx512_vnni"} <= _read_cpu_flags()
    return replace(target, has_avx512_dot_product=has_avx512, has_avx512_bfloat16_conversion=has_avx512)


def _read_cpu_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split()) if sys.platform == "linux" else set()


def get_profiling_tick_ns(device: cl.Device) -> float:
    """Return the length of one unit of `device`'s profiling counters, in nanoseconds.

    OpenCL specifies 1, but on Apple silicon the counters are ticks of a 24 MHz clock.
    """
    return 125 / 3 if device.platform.name.strip() == device.vendor.strip() == "Apple" else 1
