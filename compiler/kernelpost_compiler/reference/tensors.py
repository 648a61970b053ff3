"""Holds the reference's tensors, and reads them at indices that may themselves be uncertain."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernelpost_compiler.reference.conversions import widen_array
from kernelpost_compiler.reference.scope import Box
from kernelpost_compiler.reference.value import Array, Value, make_exact, make_interval, select_values, unbound_where
from kernelpost_schemas.dtypes import DType

type TensorReader = Callable[[Sequence[Array]], Value]
"""Gives a tensor's elements at indices that are in range: one array for each axis."""

MIN_VIEW_SIZE = 4096
"""A smaller block is copied, which is quicker than testing whether it can be a view."""


def _make_gather(indices: Sequence[Array], shape: Sequence[int]) -> Callable[[Array], Array]:
    """A function that reads a contiguous array of `shape` at `indices`: as a strided view if they are affine."""
    parts = [index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices)] or [np.zeros(1, np.int64)]
    result_shape = np.broadcast_shapes(*[part.shape for part in parts])
    strides = _find_strides(parts, len(result_shape)) if math.prod(result_shape) >= MIN_VIEW_SIZE else None
    if strides is None:
        first, *rest = sorted(parts, key=np.size)
        offsets = sum(rest, first)
        return lambda array: array.reshape(-1).take(offsets)
    start = sum(int(part.flat[0]) for part in parts)

    def make_view(array: Array) -> Array:
        bits = array.reshape(-1)[start:].view(f"u{array.itemsize}")  # `as_strided` does not know the fp8 types.
        view = as_strided(bits, result_shape, [stride * array.itemsize for stride in strides], writeable=False)
        return view.view(array.dtype)

    return make_view


def _find_strides(offset_parts: Sequence[Array], rank: int) -> list[int] | None:
    """The step of the sum of `offset_parts` along each of `rank` axes, if every step is constant."""
    strides = [0] * rank
    for part in offset_parts:
        for axis in (axis for axis in range(-part.ndim, 0) if part.shape[axis] > 1):
            steps = np.diff(part, axis=axis)
            if (steps != steps.flat[0]).any():
                return None
            strides[axis] += int(steps.flat[0])
    return strides


def make_input_reader(array: Array, dtype: DType) -> TensorReader:
    """An input stays in its own type, and only the elements that are read are widened."""
    contiguous = np.ascontiguousarray(array)
    return lambda indices: make_exact(widen_array(_make_gather(indices, array.shape)(contiguous), dtype))


class StoredTensor:
    """A stage's values, written block by block. Intervals and deviations take memory only once a block has them."""

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape = shape
        self.value = make_exact(np.zeros(shape, dtype.widened.numpy))

    def write(self, region: Box | tuple[Array, ...], block: Value) -> None:
        tensor = self.value
        if block.deviations and not tensor.deviations:
            unknown = np.zeros_like(tensor.best) if tensor.is_exact else np.full_like(tensor.best, np.nan)
            tensor = replace(tensor, deviations=(unknown, *(unknown.copy() for _ in block.deviations[1:])))
        if tensor.is_exact and not block.is_exact:
            tensor = replace(tensor, low=tensor.best.copy(), high=tensor.best.copy())
        if tensor.maybe_nan is None and block.maybe_nan is not None:
            tensor = replace(tensor, maybe_nan=np.zeros(self.shape, bool))
        tensor.best[region] = block.best
        if not tensor.is_exact:
            tensor.low[region], tensor.high[region] = block.low, block.high
        if tensor.maybe_nan is not None and block.maybe_nan is not None:
            tensor.maybe_nan[region] = block.maybe_nan
        for index, deviation in enumerate(tensor.deviations):
            deviation[region] = block.deviations[index] if block.deviations else 0 if block.is_exact else np.nan
        self.value = tensor

    def __call__(self, indices: Sequence[Array]) -> Value:
        return self.value.map(_make_gather(indices, self.shape))


def normalize_index(index: Array, extent: int, wraps: bool) -> Array:
    """`index` as an int64 clipped to `extent`. If it `wraps`, a negative one first counts from the end."""
    if index.dtype == np.uint64:
        index = np.minimum(index, extent)
    index = index.astype(np.int64, copy=False)
    if index.min(initial=0) >= 0 and index.max(initial=0) < extent:
        return index
    return (np.where(index < 0, index + extent, index) if wraps else index).clip(0, extent - 1)


def read_elements(reader: TensorReader, shape: Sequence[int], indices: Sequence[Value], wraps: Sequence[bool]) -> Value:
    """Reads a tensor. An index out of range gives some element: either it is unused, or `faults` has reported it.

    An index with two permitted values gives the interval of both elements. One with more gives no bound.
    """

    def read_at(arrays: Sequence[Array]) -> Value:
        return reader([normalize_index(*arguments) for arguments in zip(arrays, shape, wraps, strict=True)])

    value = read_at([index.best for index in indices])
    if not any(index.is_uncertain for index in indices):
        return value
    width = sum((index.high.astype(np.float64) - index.low for index in indices), np.zeros(1))
    either_end = make_interval(width == 0, width == 0, np.ones(1, bool))
    ends = select_values(either_end, read_at([i.low for i in indices]), read_at([i.high for i in indices]))
    interval = make_interval(value.best, ends.low, ends.high, ends.maybe_nan).with_deviations(ends.deviations)
    return unbound_where(width > 1, interval)
