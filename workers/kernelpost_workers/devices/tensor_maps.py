"""Encodes the tensor maps of Hopper kernels as kernel arguments, through driver calls that PyCUDA lacks."""

import ctypes
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver

from kernelpost_compiler.plan import BoxLayout
from kernelpost_workers.devices.base import LaunchRefusedError

TENSOR_MAP_BYTES = 128


def encode_tensor_map(address: int, layout: BoxLayout) -> bytes:
    """Return the driver's descriptor of the tensor at the device `address`, with the 128-byte swizzle."""
    type_name = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.element_bytes}"
    tensor_map = _check_result(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, type_name),
            len(layout.extents),
            address,
            [*map(driver.cuuint64_t, layout.extents)],
            [*map(driver.cuuint64_t, layout.byte_strides)],
            [*map(driver.cuuint32_t, layout.box)],
            [driver.cuuint32_t(1) for _ in layout.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES)


def query_first_parameter_offsets(image: bytes, kernel_names: Iterable[str]) -> dict[str, int]:
    """Return where each kernel's first parameter lies in its argument buffer.

    The assembler aligns a tensor map within constant memory and not within that buffer, so it is not at offset 0.
    """
    module = _check_result(driver.cuModuleLoadData(image))
    try:
        functions = {name: _check_result(driver.cuModuleGetFunction(module, name.encode())) for name in kernel_names}
        return {name: _check_result(driver.cuFuncGetParamInfo(function, 0)) for name, function in functions.items()}
    finally:
        driver.cuModuleUnload(module)


def _check_result(result: tuple[Any, ...]) -> Any:
    """Return the first value of a driver call's `result`, whose first item is its status."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise LaunchRefusedError(f"the driver refused a tensor map parameter with {result[0].name}")
    return result[1]
