"""Converts tensors to and from their JSON forms: nested lists and base64.

A round trip keeps every value, except that a nested list loses a NaN's sign and payload.
"""

import binascii
import itertools
import math
import reprlib
from typing import Any

import numpy as np

from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import Encoded, Listed
from kernelpost_schemas.task import Layout
from kernelpost_schemas.tensors.convert import (
    Array,
    ConvertedTensor,
    convert_tensor,
    format_element,
    get_dtype,
    get_raw_bytes,
    make_unrepresentable_error,
    validate_shape,
)
from kernelpost_schemas.tensors.files import view_tensor

_NON_FINITE = {sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")}
_NUMBER_TYPES = {bool, int, float}


def to_json(array: Array) -> Any:
    """Return a number or a nested list. Finite floats are exact, and non-finite ones are strings."""
    dtype = get_dtype(array)
    if not dtype.is_float:
        return array.tolist()
    with np.errstate(invalid="ignore"):
        values = array.astype(dtype.widened.numpy, copy=False)
        if np.isfinite(values).all():
            return values.tolist()
        objects = values.astype(object)
    objects[np.isnan(values)] = "NaN"
    objects[np.isposinf(values)] = "Infinity"
    objects[np.isneginf(values)] = "-Infinity"
    return objects.tolist()


def from_json(name: str, value: Any, dtype: DType, *, allow_overflow: bool = False) -> ConvertedTensor:
    """Return a number or a nested list as a tensor of `dtype`."""
    shape, items = _flatten_nested_list(name, value)
    item_types = set(map(type, items))
    if not item_types <= _NUMBER_TYPES:
        items = [
            item if type(item) in _NUMBER_TYPES else _parse_non_finite(name, shape, index, item)
            for index, item in enumerate(items)
        ]
        item_types.add(float)
    if not dtype.is_float:
        return ConvertedTensor(_make_integer_array(name, shape, items, item_types, dtype).reshape(shape))
    doubles = _make_float64_array(name, shape, items, item_types, dtype)
    return convert_tensor(name, doubles.reshape(shape), dtype, allow_overflow=allow_overflow)


def from_listed(name: str, listed: Listed) -> ConvertedTensor:
    """Return the tensor in `listed.dtype`. Its data may be flat, or nested according to its shape."""
    shape = validate_shape(f"`{name}`", listed.shape)
    array, underflows = from_json(name, listed.data, listed.dtype)
    if array.size != math.prod(shape) or (array.size and array.ndim > 1 and array.shape != shape):
        raise make_error("bad-input", f"the data of `{name}` has shape {list(array.shape)}, not {list(shape)}")
    return ConvertedTensor(array.reshape(shape), underflows)


def to_base64(array: Array) -> dict[str, Any]:
    """Return the fields of an `Encoded` tensor that holds `array`."""
    text = binascii.b2a_base64(get_raw_bytes(array), newline=False).decode()
    return {"dtype": get_dtype(array).value, "shape": list(array.shape), "base64": text}


def from_base64(name: str, encoded: Encoded) -> Array:
    """Return the tensor in `encoded.dtype`. Whitespace is ignored, because the `base64` program wraps lines."""
    layout = Layout(dtype=encoded.dtype, shape=validate_shape(f"`{name}`", encoded.shape))
    try:
        data = binascii.a2b_base64("".join(encoded.base64.split()), strict_mode=True)
    except ValueError as cause:
        hint = "use the standard alphabet, with `+`, `/` and padding"
        raise make_error("bad-input", f"the base64 of `{name}` cannot be read: {cause}", hint=hint) from None
    if len(data) != layout.nbytes:
        expected = f"{layout.dtype}{list(layout.shape)} takes {layout.nbytes:,}"
        raise make_error("bad-input", f"the base64 of `{name}` holds {len(data):,} bytes, but {expected}")
    return view_tensor(data, layout)


def _flatten_nested_list(name: str, value: Any) -> tuple[tuple[int, ...], list[Any]]:
    """Return the shape of a nested list and its items in row-major order. Raise if it is ragged."""
    shape: tuple[int, ...] = ()
    items = [value]
    while items and type(items[0]) is list:
        length = len(items[0])
        for index, row in enumerate(items):
            if type(row) is not list or len(row) != length:
                problem = f"has length {len(row)}" if type(row) is list else "is not a list"
                first_row = f"{format_element(name, shape, 0)} has length {length}"
                raise make_error(
                    "bad-input",
                    f"`{name}` is ragged: {format_element(name, shape, index)} {problem}, but {first_row}",
                )
        shape = validate_shape(f"`{name}`", (*shape, length))
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
    return shape, items


def _parse_non_finite(name: str, shape: tuple[int, ...], index: int, item: Any) -> float:
    """Return the NaN or infinity that the string `item` names. Raise for any other item."""
    if isinstance(item, str) and item.lower() in _NON_FINITE:
        return _NON_FINITE[item.lower()]
    element_name = format_element(name, shape, index)
    if isinstance(item, list):
        raise make_error(
            "bad-input", f"`{name}` is ragged: {element_name} is a list, but {format_element(name, shape, 0)} is not"
        )
    item_text = "null" if item is None else reprlib.repr(item)
    hint = 'write numbers without quotes, and the non-finite ones as "NaN", "Infinity" or "-Infinity"'
    raise make_error("bad-input", f"{element_name} is {item_text}, which is not a number", hint=hint)


def _make_integer_array(
    name: str, shape: tuple[int, ...], items: list[Any], item_types: set[type], dtype: DType
) -> Array:
    """Return `items` as a flat array of an integer or bool dtype. Raise at the first unrepresentable value."""
    low, high = dtype.limits
    if float in item_types or (items and not low <= min(items) <= max(items) <= high):
        for index, item in enumerate(items):
            if not low <= item <= high or item != int(item):
                raise make_unrepresentable_error(format_element(name, shape, index), item, dtype)
        items = [int(item) for item in items]
    return np.array(items, dtype.numpy)


def _make_float64_array(
    name: str, shape: tuple[int, ...], items: list[Any], item_types: set[type], dtype: DType
) -> Array:
    """Return `items` as a flat float64 array that can be rounded to `dtype` with no double-rounding error."""
    try:
        doubles = np.array(items, np.float64)
    except OverflowError:
        index = max(
            (index for index, item in enumerate(items) if type(item) is int), key=lambda index: abs(items[index])
        )
        raise make_unrepresentable_error(format_element(name, shape, index), items[index], dtype) from None
    if int in item_types and dtype is not DType.FLOAT64:
        # An integer that float64 cannot hold is rounded to odd, so that rounding it to `dtype` is still correct.
        for index in np.flatnonzero((np.abs(doubles) >= 2.0**53) & (doubles.view(np.uint64) & 1 == 0)).tolist():
            exact, nearest = items[index], float(doubles[index])
            if exact != nearest:
                doubles[index] = math.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return doubles
