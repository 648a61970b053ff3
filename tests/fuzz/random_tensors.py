"""Generates random tensors, with distributions from small integers to arbitrary bit patterns."""

import ml_dtypes
import numpy as np

from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.convert import Array

DISTRIBUTIONS = ("integers", "normal", "positive", "constant", "edges", "bits")


def get_edge_values(dtype: DType) -> Array:
    """Return the dtype's limits, its special values, and values at which functions and casts change behavior."""
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        low, high = dtype.limits
        values = {low, low + 1, high - 1, high, high // 2 + 1, dtype.bits - 1, dtype.bits, *range(-3, 4)}
        return np.array(sorted(value for value in values if low <= value <= high), dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    limits = [float(x) for x in (info.smallest_subnormal, info.smallest_normal, info.eps, info.max)]
    magnitudes = np.array(
        [0, 0.5, 1, 1.5, 2, 2.5, 3, 20, 88, 104, 127, 128, 255.5, 2.0**31, 2.0**63, np.inf, np.nan, *limits]
    )
    with np.errstate(all="ignore"):
        return np.concatenate([magnitudes, -magnitudes]).astype(dtype.numpy)


def make_random_tensor(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...], distribution: str) -> Array:
    """With the `integers` distribution a sum is exact in any order, so a missing or repeated term is detected."""
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < rng.choice([0.02, 0.5, 0.5, 0.98]))
    if distribution == "bits":
        return rng.integers(0, 1 << dtype.bits, shape, dtype.unsigned.numpy).view(dtype.numpy)
    if distribution == "integers" or dtype.is_integer:
        max_magnitude = 4 if distribution == "integers" else 100
        values = rng.integers(0 if dtype.kind == "uint" else -max_magnitude, max_magnitude + 1, shape)
    elif distribution == "constant":
        values = np.full(shape, rng.random())
    else:
        values = rng.random(shape) + 0.25 if distribution == "positive" else rng.standard_normal(shape)
    values = np.asarray(values).astype(dtype.numpy)
    if distribution == "edges":
        is_edge = rng.random(shape) < rng.choice([0.02, 0.3, 1])
        values = np.where(is_edge, rng.choice(get_edge_values(dtype), shape), values).astype(dtype.numpy)
    return values
