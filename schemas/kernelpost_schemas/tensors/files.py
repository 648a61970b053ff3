"""Reads and writes the headers of `.npy` and `.safetensors` files.

A header is parsed without the data that follows it, so a file can be streamed. A tensor of an unsupported element type
is an error only when it is selected: the other tensors of its file stay usable.
"""

import ast
import io
import json
import math
import reprlib
import warnings
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, StrictBool
from pydantic_core import from_json

from kernelpost_schemas.diagnostics import DiagnosedError, make_error, suggest_name
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import normalize_name
from kernelpost_schemas.task import Layout
from kernelpost_schemas.tensors.convert import Array, validate_shape

type Bytes = bytes | bytearray | memoryview

MAX_HEADER_BYTES = 1 << 20
"""The service's limit on a `.safetensors` header, and on the central directory of a `.npz` archive."""
MAX_NPY_HEADER_BYTES = 10_000
"""NumPy's own limit."""
SAVE_HINT = "save the array with `numpy.save` or `numpy.savez`, or as a `.safetensors` file"

_NPY_MAGIC = b"\x93NUMPY"
_NPY_TYPE_CODES = {dtype.numpy.str[1:]: dtype for dtype in DType if not dtype.is_narrow} | {
    "f2": DType.FLOAT16,
    # The codes that `numpy.save` writes for the types of ml_dtypes.
    "V2": DType.BFLOAT16,
    "V1": DType.FLOAT8_E4M3FN,
    "f1": DType.FLOAT8_E5M2,
}
_SAFETENSORS_TYPE_NAMES = {dtype: f"{dtype.kind[0].upper()}{dtype.bits}" for dtype in DType} | {
    DType.BOOL: "BOOL",
    DType.BFLOAT16: "BF16",
    DType.FLOAT8_E4M3FN: "F8_E4M3",
    DType.FLOAT8_E5M2: "F8_E5M2",
}
_SAFETENSORS_DTYPES = {name: dtype for dtype, name in _SAFETENSORS_TYPE_NAMES.items()}
_SAFETENSORS_LENGTH_FIELD = slice(0, 8)

_Count = Annotated[int, Field(strict=True, ge=0)]


class UnsupportedTensor(BaseModel):
    """A tensor in a file whose element type is none of `DType`, such as `F4` or `<c8`."""

    element_type: str

    def make_error(self, description: str) -> DiagnosedError:
        """Return the error for an attempt to use this tensor, which `description` names."""
        if self.element_type[1:2] == "O" and self.element_type[0] in "|<>=":
            return make_error(
                "bad-input", f"{description} holds pickled Python objects", hint="save an array of numbers"
            )
        message = f"{description} holds elements of type {reprlib.repr(self.element_type)}"
        return make_error("bad-input", message, hint=f"convert it to one of {', '.join(DType)}")


type TensorIndex = dict[str | None, Layout | UnsupportedTensor]
"""The tensors of a file by key. The key of the one tensor in a `.npy` file is None."""


class _NpyHeader(BaseModel):
    descr: Any
    fortran_order: StrictBool
    shape: tuple[_Count, ...]


class _SafetensorsEntry(BaseModel):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


def get_header_size(prefix: Bytes) -> int:
    """Return how many leading bytes `parse_header` needs, given at least the first 12 bytes of the file."""
    if _is_safetensors(prefix):
        return _SAFETENSORS_LENGTH_FIELD.stop + int.from_bytes(prefix[_SAFETENSORS_LENGTH_FIELD], "little")
    return MAX_NPY_HEADER_BYTES


def parse_header(
    description: str, prefix: Bytes, file_size: int | None, max_header_bytes: int = MAX_HEADER_BYTES
) -> TensorIndex:
    """Parse the header at the start of `prefix`, and checks it against `file_size` unless that is None.

    `description` names the file in error messages.
    """
    if prefix[: len(_NPY_MAGIC)] == _NPY_MAGIC:
        layout = parse_npy_header(description, prefix, file_size)
        if isinstance(layout, UnsupportedTensor):
            raise layout.make_error(description)
        return {None: layout}
    if _is_safetensors(prefix):
        return _parse_safetensors_header(description, prefix, file_size, max_header_bytes)
    reason = "is neither a `.npy`, a `.npz` nor a `.safetensors` file" if prefix else "is empty"
    raise make_error("bad-input", f"{description} {reason}", hint=SAVE_HINT)


def view_tensor(data: Bytes, layout: Layout) -> Array:
    """Return the tensor in `data`. It is copied only to swap its byte order or to normalize its bools to 0 and 1."""
    bits = np.frombuffer(data, layout.dtype.unsigned.numpy, math.prod(layout.shape), layout.offset)
    if layout.big_endian:
        bits = bits.byteswap()
    flat = bits != 0 if layout.dtype is DType.BOOL else bits.view(layout.dtype.numpy)
    return flat.reshape(layout.shape, order="F" if layout.fortran else "C")


def select_key(
    description: str, tensors: Mapping[str | None, object], name: str, key: str | None = None, hint: str | None = None
) -> str | None:
    """Return the key in `tensors` of the tensor for the input `name`.

    That is `key` if given, else the only key, else `name`. A key that is spelled differently matches after Unicode
    normalization. If there is no match, `hint` is appended to the error's hint.
    """
    if key is None and len(tensors) == 1:
        return next(iter(tensors))
    requested = name if key is None else key
    if requested in tensors:
        return requested
    keys = {normalize_name(candidate): candidate for candidate in tensors if candidate is not None}
    if normalize_name(requested) in keys:
        return keys[normalize_name(requested)]
    contents = f"it holds {reprlib.repr(list(keys))}" if keys else "it holds no named tensor"
    hints = suggest_name(requested[:100], keys) or "; ".join(filter(None, [contents, hint]))
    raise make_error("bad-input", f"{description} holds no tensor named `{requested[:100]}`", hint=hints)


def select_tensor[T](
    description: str, tensors: Mapping[str | None, T | UnsupportedTensor], name: str, key: str | None = None
) -> T:
    """Return the entry of `tensors` that `select_key` selects. Raises if its element type is unsupported."""
    key = select_key(description, tensors, name, key)
    tensor = tensors[key]
    if isinstance(tensor, UnsupportedTensor):
        raise tensor.make_error(f"`{str(key)[:100]}` in {description}")
    return tensor


def make_npy_header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    """Return the bytes that precede the little-endian, row-major data in a `.npy` file."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.numpy.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def make_safetensors_header(name: str, dtype: DType, shape: tuple[int, ...]) -> bytes:
    """Return the bytes that precede the data in a `.safetensors` file of one tensor."""
    offsets = 0, math.prod(shape) * dtype.itemsize
    entry = {"dtype": _SAFETENSORS_TYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps({name: entry}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def make_corrupt_file_error(description: str, reason: str) -> DiagnosedError:
    """Return the error for a file that violates its format."""
    return make_error("bad-input", f"{description} is damaged: {reason}")


def parse_npy_header(description: str, prefix: Bytes, file_size: int | None) -> Layout | UnsupportedTensor:
    """Parse the `.npy` header at the start of `prefix`, and checks it against `file_size` unless that is None."""
    length_field = slice(8, 10 if prefix[6:7] == b"\x01" else 12)
    text = _get_header_text(description, prefix, length_field, MAX_NPY_HEADER_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):
            header = _NpyHeader.model_validate(ast.literal_eval(text.decode()))
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError:
        raise make_corrupt_file_error(description, "its `.npy` header cannot be read") from None
    descr = header.descr if isinstance(header.descr, str) else "records"
    if descr[:1] not in ("<", ">", "|", "=") or descr[1:] not in _NPY_TYPE_CODES:
        return UnsupportedTensor(element_type=ascii(descr[:100])[1:-1])
    layout = Layout(
        dtype=_NPY_TYPE_CODES[descr[1:]],
        shape=validate_shape(description, header.shape),
        offset=length_field.stop + len(text),
        big_endian=descr[0] == ">",
        fortran=header.fortran_order,
        untyped=descr[1:] == "V1",
    )
    if file_size is not None and file_size - layout.offset != layout.nbytes:
        expected = f"{layout.dtype}{list(layout.shape)} takes {layout.nbytes:,}"
        reason = f"it holds {file_size - layout.offset:,} bytes of data, but {expected}"
        raise make_corrupt_file_error(description, reason)
    return layout


def _is_safetensors(prefix: Bytes) -> bool:
    """The format has no magic number: it starts with a 64-bit length, below 2^32 in practice, and a JSON object."""
    return prefix[4:9] == b"\0\0\0\0{"


def _get_header_text(description: str, prefix: Bytes, length_field: slice, max_bytes: int) -> bytes:
    """Return the header that follows its little-endian length, which is at `prefix[length_field]`."""
    length = int.from_bytes(prefix[length_field], "little")
    if length_field.stop + length > max_bytes:
        message = f"{description} has a header of {length:,} bytes, over the limit of {max_bytes:,}"
        raise make_error("limit-exceeded", message)
    if length_field.stop + length > len(prefix):
        raise make_corrupt_file_error(description, "it ends inside its header")
    return bytes(prefix[length_field.stop : length_field.stop + length])


def _parse_safetensors_header(
    description: str, prefix: Bytes, file_size: int | None, max_header_bytes: int
) -> TensorIndex:
    text = _get_header_text(description, prefix, _SAFETENSORS_LENGTH_FIELD, max_header_bytes)
    try:
        header = from_json(text)
        header.pop("__metadata__", None)
        entries = {key: _SafetensorsEntry.model_validate(entry) for key, entry in header.items()}
    except ValueError:
        raise make_corrupt_file_error(description, "its `.safetensors` header cannot be read") from None
    data_offset = _SAFETENSORS_LENGTH_FIELD.stop + len(text)
    tensors: TensorIndex = {}
    for key, entry in entries.items():
        if entry.dtype not in _SAFETENSORS_DTYPES:
            tensors[key] = UnsupportedTensor(element_type=entry.dtype[:100])
            continue
        start, stop = entry.data_offsets
        shape = validate_shape(description, entry.shape)
        tensors[key] = layout = Layout(dtype=_SAFETENSORS_DTYPES[entry.dtype], shape=shape, offset=data_offset + start)
        if stop - start != layout.nbytes:
            raise make_corrupt_file_error(description, f"the offsets of {reprlib.repr(key)} do not fit its shape")
    expected_bytes = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if file_size is not None and file_size - data_offset != expected_bytes:
        reason = f"it holds {file_size - data_offset:,} bytes of data, and its header describes another amount"
        raise make_corrupt_file_error(description, reason)
    return tensors
