"""Conversion to a declared dtype, against exact arithmetic."""

import bisect
import itertools
from fractions import Fraction

import numpy as np
import pytest

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.convert import BLOCK_ELEMENTS, convert_tensor, get_raw_bytes
from kernelpost_schemas.tensors.values import from_json

NARROW_DTYPES = [dtype for dtype in DType if dtype.is_narrow]
NON_FLOAT_DTYPES = [dtype for dtype in DType if not dtype.is_float]


def list_finite_values(dtype):
    """Return every finite non-negative value in order, so that an even index has an even significand."""
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << dtype.bits - 1, dtype=dtype.unsigned.numpy).view(dtype.numpy).astype(np.float64)
    return values[np.isfinite(values)]


def get_conversion_error(*args, **options):
    with pytest.raises(DiagnosedError) as caught:
        convert_tensor(*args, **options)
    (error,) = caught.value.diagnostics
    assert error.code == "bad-input"
    return error.message


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_doubles_adjacent_to_every_tie_round_once(dtype, sign):
    grid = list_finite_values(dtype)
    below, above = grid[:-1], grid[1:]
    ties = (below + above) / 2
    even = np.where(np.arange(ties.size) % 2, above, below)
    for values, nearest in (np.nextafter(ties, 0), below), (ties, even), (np.nextafter(ties, np.inf), above):
        actual = convert_tensor("A", sign * values, dtype).array
        assert actual.tobytes() == (sign * nearest).astype(dtype.numpy).tobytes()


@pytest.mark.parametrize("source", [np.int64, np.uint64, list])
def test_large_integers_round_once(source):
    grid = [int(value) for value in list_finite_values(DType.BFLOAT16) if 2**20 <= value < 2**63]
    values = [(low + high) // 2 + delta for low, high in itertools.pairwise(grid) for delta in (-1, 1)]
    nearest = [min(grid[(index := bisect.bisect(grid, x)) - 1 : index + 1], key=lambda s: abs(s - x)) for x in values]
    for sign in (1,) if source is np.uint64 else (1, -1):
        signed = [sign * x for x in values]
        read, data = (from_json, signed) if source is list else (convert_tensor, np.array(signed, source))
        assert [int(x) for x in read("A", data, DType.BFLOAT16).array.astype(float)] == [sign * x for x in nearest]


@pytest.mark.parametrize("dtype", NON_FLOAT_DTYPES)
@pytest.mark.parametrize("source", list(DType))
def test_an_integer_type_accepts_exactly_its_range(source, dtype):
    boundaries = [
        sign * 2**power + delta for sign in (1, -1) for power in (0, 7, 8, 15, 31, 32, 63, 64) for delta in (-1, 0)
    ]
    if source.is_float:
        with np.errstate(all="ignore"):
            values = np.array([*map(float, boundaries), 0.5, -0.0, np.nan, np.inf, -np.inf]).astype(source.numpy)
    else:
        values = np.array([x for x in boundaries if source.limits[0] <= x <= source.limits[1]], source.numpy)
    for value in values.reshape(-1, 1):
        exact = value.astype(source.widened.numpy).item()
        if (
            np.isfinite(float(exact))
            and Fraction(exact).denominator == 1
            and dtype.limits[0] <= exact <= dtype.limits[1]
        ):
            assert convert_tensor("A", value, dtype).array.tolist() == [exact]
        else:
            assert "`A[0]`" in get_conversion_error("A", value, dtype)


def test_an_error_names_the_position_past_the_first_block():
    values = np.zeros((3, BLOCK_ELEMENTS), order="F")
    values[2, 5] = 70000
    assert get_conversion_error("X", values, DType.FLOAT16) == "`X[2, 5]` is 70000.0, which float16 cannot hold"


def test_overflow_begins_where_rounding_reaches_infinity():
    assert convert_tensor("A", np.array([65519.99]), DType.FLOAT16).array.tolist() == [65504]
    assert "65520" in get_conversion_error("A", np.array([65520.0]), DType.FLOAT16)
    assert convert_tensor("A", np.array([65520.0]), DType.FLOAT16, allow_overflow=True).array.tolist() == [np.inf]
    assert "1e+39" in get_conversion_error("A", np.array([1e39]), DType.FLOAT32)


def test_non_finite_values_are_kept_where_the_type_has_them():
    values = np.array([np.inf, -np.inf, np.nan])
    for dtype in DType.FLOAT16, DType.BFLOAT16, DType.FLOAT8_E5M2, DType.FLOAT32:
        np.testing.assert_array_equal(convert_tensor("A", values, dtype).array.astype(float), values)
    assert "inf" in get_conversion_error("A", values, DType.FLOAT8_E4M3FN)


def test_underflows_are_counted():
    array, underflows = convert_tensor("A", np.array([1e-9, -1e-300, 0, -0.0, 6e-8, np.nan]), DType.FLOAT16)
    assert underflows == 2
    assert np.signbit(array[:4]).tolist() == [False, True, False, True]


def test_the_same_dtype_keeps_its_bits_and_its_memory():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert np.shares_memory(convert_tensor("A", halves, DType.FLOAT16).array, halves)
    assert get_raw_bytes(halves.byteswap().view(">f2")) == halves.tobytes()
