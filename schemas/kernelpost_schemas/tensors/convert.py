"""Converts data to a declared dtype. A float is rounded exactly once, and an unrepresentable value is an error."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kernelpost_schemas.diagnostics import DiagnosedError, make_error
from kernelpost_schemas.dtypes import DType

type Array = NDArray[Any]

BLOCK_ELEMENTS = 1 << 16
"""The number of elements that are processed at a time, so that temporaries fit the CPU cache."""

_DTYPE_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}


class ConvertedTensor(NamedTuple):
    """An array in its target dtype."""

    array: Array
    underflows: int = 0
    """The number of nonzero values that were rounded to zero."""


def get_dtype(array: Array) -> DType:
    """Return the `DType` of an array in either byte order. Raise if it has none."""
    dtype = _DTYPE_BY_NUMPY.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if dtype is None:
        raise make_error("bad-input", f"a tensor cannot have NumPy's dtype `{array.dtype}`")
    return dtype


def get_raw_bytes(array: Array) -> memoryview:
    """Return the data in little-endian, row-major order, without a copy if the array is already in that order."""
    return np.ascontiguousarray(array, get_dtype(array).numpy).reshape(-1).view(np.uint8).data


def format_element(name: str, shape: Sequence[int], flat_index: int) -> str:
    """Return an element's name for a message, such as `A[2, 0]`."""
    position = ", ".join(str(index) for index in np.unravel_index(flat_index, shape)) if shape else ""
    return f"`{name}[{position}]`" if shape else f"`{name}`"


def make_unrepresentable_error(element_name: str, value: float, dtype: DType) -> DiagnosedError:
    """Return the error for a `value` that `dtype` cannot represent."""
    if dtype.is_float:
        hint = f"the largest {dtype} is {float(ml_dtypes.finfo(dtype.numpy).max):g}"
    else:
        hint = "{} holds the integers from {} to {}".format(dtype, *dtype.limits)
    value_text = "an integer of over 40 digits" if isinstance(value, int) and abs(value) >= 10**40 else value
    return make_error("bad-input", f"{element_name} is {value_text}, which {dtype} cannot hold", hint=hint)


def convert_tensor(name: str, array: Array, dtype: DType, *, allow_overflow: bool = False) -> ConvertedTensor:
    """Return `array` as a row-major array of `dtype`. Raise at the first value that `dtype` cannot represent.

    With `allow_overflow`, a float above the largest finite value rounds as it does in a kernel.
    """
    source_dtype = get_dtype(array)
    array = np.asarray(array, source_dtype.numpy, order="C")
    if source_dtype is dtype:
        return ConvertedTensor(array)
    flat, result = array.reshape(-1), np.empty(array.size, dtype.numpy)
    underflows = 0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, BLOCK_ELEMENTS):
            block = flat[start : start + BLOCK_ELEMENTS].astype(source_dtype.widened.numpy, copy=False)
            if dtype.is_float:
                result[start : start + BLOCK_ELEMENTS] = rounded = round_to_dtype(block, dtype)
                widened = rounded.astype(dtype.widened.numpy, copy=False)
                underflows += int(np.count_nonzero(block)) - int(np.count_nonzero(widened))
                invalid_mask = None if allow_overflow else _get_overflow_mask(block, widened)
            else:
                result[start : start + BLOCK_ELEMENTS] = block
                invalid_mask = _get_unrepresentable_mask(block, dtype)
            if invalid_mask is not None and invalid_mask.any():
                index = int(invalid_mask.argmax())
                raise make_unrepresentable_error(
                    format_element(name, array.shape, start + index), block[index].item(), dtype
                )
    return ConvertedTensor(result.reshape(array.shape), underflows)


def round_to_dtype(values: Array, dtype: DType) -> Array:
    """Round a one-dimensional array to the float type `dtype` in one step, to nearest even."""
    with np.errstate(all="ignore"):
        if dtype.is_narrow and dtype is not DType.FLOAT16 and values.dtype != np.float32:
            # ml_dtypes converts through float32. Rounding to odd in that step avoids a double-rounding error.
            values = _round_to_odd_float32(_round_to_odd_float64(values))
        return values.astype(dtype.numpy, copy=False)


def _round_to_odd_float64(values: Array) -> Array:
    """Convert to float64. A 64-bit integer that does not fit keeps its discarded bits as a sticky low bit."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        low_bits = values & 0x7FF
        inexact = (low_bits != 0) & (np.abs(values.astype(np.float64)) >= 2.0**53)
        values = np.where(inexact, (values - low_bits) | 0x800, values)
    return values.astype(np.float64, copy=False)


def _round_to_odd_float32(values: Array) -> Array:
    """Convert float64 to float32, truncating toward zero and setting the low bit of each inexact result."""
    nearest = values.astype(np.float32)
    bits = nearest.view(np.uint32)
    inexact = nearest != values
    bits -= np.abs(nearest) > np.abs(values)
    bits |= inexact
    return nearest


def _get_overflow_mask(values: Array, rounded: Array) -> Array | None:
    """Return where rounding made a finite value non-finite or an infinity NaN. None means nowhere."""
    finite = np.isfinite(rounded)
    if finite.all():
        return None
    invalid_mask: Array = (np.isfinite(values) & ~finite) | (np.isinf(values) & np.isnan(rounded))
    return invalid_mask


def _get_unrepresentable_mask(values: Array, dtype: DType) -> Array | None:
    """Return where a value is not one of the integer or bool type `dtype`. None means nowhere."""
    low, high = dtype.limits
    if values.dtype.kind == "b":
        return None
    if values.dtype.kind == "f":
        # `high + 1` is a power of two, which a float holds exactly.
        is_representable: Array = (values >= float(low)) & (values < float(high + 1)) & (values == np.trunc(values))
        return ~is_representable
    return (values < low) | (values > high)


def validate_shape(description: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` as a tuple. Raise if its rank or its extents exceed what an array, even an empty one, can have."""
    if len(shape) > 32:
        raise make_error("limit-exceeded", f"{description} has rank {len(shape)}, more than a tensor can have")
    if math.prod(extent or 1 for extent in shape) >= 1 << 56:
        raise make_error("limit-exceeded", f"{description} has a larger shape than a tensor can have")
    return tuple(shape)
