"""Helpers that create, compare, encode and decode tensors."""

import io

import numpy as np

from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.files import parse_header, view_tensor

SHAPES = [(), (1,), (5,), (3, 4), (2, 1, 3), (0,), (3, 0), (0, 3), (2, 3, 0, 4)]


def make_random_tensor(dtype, shape, seed=0):
    """Return uniformly random bit patterns, which include subnormals, infinities and NaN."""
    high = 2 if dtype is DType.BOOL else 1 << dtype.bits
    return np.random.default_rng(seed).integers(0, high, shape, dtype.unsigned.numpy).view(dtype.numpy)


def assert_bitwise_equal(actual, expected):
    """Assert equal dtypes, shapes and bits, except that all NaNs are equal."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        is_number = expected == expected
        assert np.array_equal(actual == actual, is_number)
    assert actual[is_number].tobytes() == expected[is_number].tobytes()


def encode_npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(array), **options)
    return file.getvalue()


def read_tensors(data):
    """Return the tensors of a `.npy` or `.safetensors` file by key."""
    return {name: view_tensor(data, layout) for name, layout in parse_header("the file", data, len(data)).items()}
