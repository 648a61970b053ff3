"""The messages between the benchmark and its adapter processes. Tensors are passed as files."""

import math
from typing import Any, TypedDict

import ml_dtypes
import numpy as np

type Array = np.ndarray[Any, Any]

SAMPLE_STRIDE = 97
"""A peer's flattened output is checked at the indices that are multiples of this."""


class NotApplicableError(Exception):
    """The peer is not installed, or does not support the program, dtype or device."""


class TensorFile(TypedDict):
    """A row-major tensor that starts `offset` elements into a file."""

    path: str
    dtype: str
    shape: list[int]
    offset: int


class CaseDescription(TypedDict):
    workload: str
    program: str
    dtype: str
    sizes: dict[str, int]
    inputs: dict[str, TensorFile]
    on_gpu: bool
    device_name: str


def map_tensor(tensor: TensorFile) -> Array:
    """Return the tensor as a copy-on-write mapping of its file."""
    dtype = np.dtype(getattr(ml_dtypes, tensor["dtype"], tensor["dtype"]))
    shape = tensor["shape"]
    mapping = np.memmap(tensor["path"], dtype, "c", tensor["offset"] * dtype.itemsize, (math.prod(shape),))
    return np.asarray(mapping).reshape(shape)


def map_inputs(case: CaseDescription) -> list[Array]:
    return [map_tensor(tensor) for tensor in case["inputs"].values()]


def save_sample(path: str, sample: Array) -> None:
    sample.astype(np.float64).tofile(path)
