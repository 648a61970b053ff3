"""Converts other libraries' tensors to NumPy arrays, without a copy where possible. It never imports PyTorch."""

import contextlib
import sys
from typing import Any

import numpy as np

from kernelpost.errors import UsageError
from kernelpost_schemas.dtypes import DTYPES_BY_NAME
from kernelpost_schemas.tensors.convert import Array


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a NumPy scalar or implements DLPack or `__array__`."""
    return isinstance(value, np.generic) or hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def get_shared_array(value: Any) -> Array | None:
    """Return an array that shares the memory of `value`, or None if that is impossible."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
        if _is_torch_tensor(value):
            return _view_torch_tensor(value)
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value)
        if hasattr(value, "__array__"):
            return np.asarray(value, copy=False)
    return None


def to_array(name: str, value: Any) -> Array:
    """Return the tensor `value` as an array in host memory, copying only if needed. `name` is for error messages."""
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise UsageError(f"`{name}` has masked elements; give them a value with .filled()")
    array = get_shared_array(value)
    if array is not None:
        return array
    try:
        if _is_torch_tensor(value):
            return _view_torch_tensor(value.cpu().resolve_neg())
        if not hasattr(value, "__array__") or hasattr(value, "__cuda_array_interface__"):
            return np.from_dlpack(value, device="cpu")
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise UsageError(f"`{name}` cannot be read as an array: {cause}") from cause


def _is_torch_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _view_torch_tensor(tensor: Any) -> Array:
    """Return an array over a CPU tensor's memory. It is viewed as integers first, as DLPack lacks bfloat16 and fp8."""
    dtype = DTYPES_BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise TypeError(f"no spec can hold {tensor.dtype}")
    bits: Array = tensor.detach().view(getattr(sys.modules["torch"], dtype.signed.value)).numpy()
    return bits.view(dtype.numpy)
