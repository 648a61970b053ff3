"""Generates `fill` and `random` tensors.

Random values are those of `numpy.random.default_rng(seed)`, rounded once to the dtype, and so equal on every worker.
"""

import math
import zlib
from collections.abc import Callable

import numpy as np

from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import Fill, Random
from kernelpost_schemas.tensors.convert import BLOCK_ELEMENTS, Array, ConvertedTensor, round_to_dtype
from kernelpost_schemas.tensors.values import from_json


def generate_tensor(name: str, origin: Fill | Random, dtype: DType, shape: tuple[int, ...]) -> ConvertedTensor:
    """Return the tensor that `origin` describes. An invalid `origin` raises for any shape, even an empty one."""
    count = math.prod(shape)
    if isinstance(origin, Fill):
        value, underflows = from_json(f"{name}.fill", origin.fill, dtype)
        return ConvertedTensor(np.full(shape, value, dtype.numpy), underflows * count)
    rng = np.random.default_rng(zlib.crc32(name.encode()) if origin.seed is None else origin.seed)
    sample = (
        _make_float_sampler(name, origin, dtype, rng)
        if dtype.is_float
        else _make_integer_sampler(name, origin, dtype, rng)
    )
    result = np.empty(count, dtype.numpy)
    for start in range(0, count, BLOCK_ELEMENTS):
        result[start : start + BLOCK_ELEMENTS] = sample(min(BLOCK_ELEMENTS, count - start))
    return ConvertedTensor(result.reshape(shape))


def _make_float_sampler(name: str, origin: Random, dtype: DType, rng: np.random.Generator) -> Callable[[int], Array]:
    """Validate `origin` for a float dtype, and return a function that draws a given number of values."""
    if origin.random == "normal":
        return lambda count: round_to_dtype(rng.standard_normal(count), dtype)
    low, high = origin.low or 0, 1 if origin.high is None else origin.high
    from_json(f"{name}.low", low, dtype)
    from_json(f"{name}.high", high, dtype)
    if not 0 <= float(high) - float(low) < math.inf:
        raise make_error(
            "bad-input", f"`{name}` cannot be uniform from {low} to {high}", hint="`high` must be above `low`"
        )
    return lambda count: round_to_dtype(rng.uniform(low, high, count), dtype)


def _make_integer_sampler(name: str, origin: Random, dtype: DType, rng: np.random.Generator) -> Callable[[int], Array]:
    """Validate `origin` for an integer or bool dtype, and return a function that draws a given number of values."""
    hint = 'give a range: {"random": "uniform", "low": 0, "high": 10}'
    if origin.random == "normal":
        raise make_error("bad-input", f"`{name}` is {dtype}, and `normal` makes floats", hint=hint)
    high = 2 if origin.high is None and dtype is DType.BOOL else origin.high
    if high is None:
        raise make_error("bad-input", f"`{name}` is {dtype}, so `uniform` needs `high`", hint=hint)
    low = int(from_json(f"{name}.low", origin.low or 0, dtype).array)
    if not low < high <= dtype.limits[1] + 1 or high != int(high):
        hint = f"`high` is excluded: an integer from {low + 1} to {dtype.limits[1] + 1}"
        raise make_error("bad-input", f"`{name}` is {dtype} and cannot be uniform from {low} to `high`", hint=hint)
    sample_dtype = np.uint64 if dtype is DType.UINT64 else np.int64
    return lambda count: rng.integers(low, int(high), count, dtype=sample_dtype)
