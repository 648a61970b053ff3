"""Parses a request's tensors in any of their forms. Data in memory is validated here, and stored data by the worker."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import BlobRef, Encoded, Fill, JobRequest, Listed, Random, normalize_name
from kernelpost_schemas.task import Payload, Source
from kernelpost_schemas.tensors.convert import ConvertedTensor, convert_tensor, get_dtype, get_raw_bytes
from kernelpost_schemas.tensors.files import select_tensor, view_tensor
from kernelpost_schemas.tensors.generate import generate_tensor
from kernelpost_schemas.tensors.values import from_base64, from_json, from_listed
from kernelpost_service.submission.files import TensorFile
from kernelpost_store import StoredData

_ALIGNMENT = 16


class ParsedTensor(NamedTuple):
    """An input or expectation: an array in memory, a reference to stored data, or a generator's parameters."""

    origin: ConvertedTensor | Payload | Fill | Random

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape, or None for a generated tensor, which takes its declared shape."""
        if isinstance(self.origin, ConvertedTensor):
            return self.origin.array.shape
        return self.origin.shape if isinstance(self.origin, Payload) else None


def merge_file_parts(request: JobRequest, files: Mapping[str, TensorFile]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the request's inputs and expectations, including the form parts `A`, `inputs.A` and `expect.C`.

    A part named `A:KEY` is the tensor `KEY` of its file.
    """
    inputs: dict[str, Any] = dict(request.inputs)
    expect: dict[str, Any] = dict(request.expect)
    for part, file in files.items():
        tensors = expect if part.startswith("expect.") else inputs
        name, _, key = part.removeprefix("expect." if tensors is expect else "inputs.").partition(":")
        name = normalize_name(name)
        if key:
            file = replace(file, tensors={key: select_tensor(file.description, file.tensors, name, key)})
        if name in tensors:
            raise make_error("bad-input", f"`{name}` is given twice", hint="keep either its file or its entry in `job`")
        tensors[name] = file
    return inputs, expect


def parse_tensor(
    name: str, value: Any, dtype: DType, blobs: Mapping[str, TensorFile], *, allow_overflow: bool
) -> ParsedTensor:
    """Parse the tensor `name` for the declared `dtype`. `allow_overflow` lets finite values round to infinity."""
    match value:
        case Fill() | Random():
            generate_tensor(name, value, dtype, (0,))  # Validates the parameters without generating any data.
            return ParsedTensor(value)
        case Encoded():
            return _convert_array(name, ConvertedTensor(from_base64(name, value)), dtype, allow_overflow)
        case Listed():
            return _convert_array(name, from_listed(name, value), dtype, allow_overflow)
        case TensorFile():
            return _parse_file_tensor(name, value, None, dtype, allow_overflow)
        case BlobRef():
            return _parse_file_tensor(name, blobs[value.blob], value.tensor, dtype, allow_overflow)
    return ParsedTensor(from_json(name, value, dtype, allow_overflow=allow_overflow))


def _convert_array(name: str, original: ConvertedTensor, dtype: DType, allow_overflow: bool) -> ParsedTensor:
    """Check that `dtype` can represent the array's values."""
    array, underflows = convert_tensor(name, original.array, dtype, allow_overflow=allow_overflow)
    # The smaller representation is stored. If that is the original, the worker repeats the conversion.
    return ParsedTensor(
        ConvertedTensor(array, original.underflows + underflows)
        if dtype.itemsize <= original.array.itemsize
        else original
    )


def _parse_file_tensor(
    name: str, file: TensorFile, key: str | None, dtype: DType, allow_overflow: bool
) -> ParsedTensor:
    """Select the tensor `key` of `file`, by default the one called `name`."""
    layout = select_tensor(file.description, file.tensors, name, key)
    if layout.untyped and dtype is not layout.dtype:
        hint = "`numpy.save` drops the name of an 8-bit float: save it as `.safetensors`"
        raise make_error("bad-input", f"{file.description} does not say which type its elements have", hint=hint)
    if isinstance(file.data, StoredData):
        return ParsedTensor(Payload(**dict(layout), key=file.data.id))
    return _convert_array(name, ConvertedTensor(view_tensor(file.data, layout)), dtype, allow_overflow)


class InlineDataPacker:
    """Concatenates a job's in-memory tensors into one buffer, with each aligned to `_ALIGNMENT` bytes."""

    def __init__(self) -> None:
        self._chunks: list[bytes | memoryview] = []
        self._size = 0

    def add_tensor(self, tensor: ParsedTensor, dtype: DType, shape: tuple[int, ...]) -> Source:
        """Return the tensor's `Source`. Append its data to the buffer if it is in memory."""
        if not isinstance(tensor.origin, ConvertedTensor):
            return Source(dtype=dtype, shape=shape, origin=tensor.origin)
        array, underflows = tensor.origin
        payload = Payload(dtype=get_dtype(array), shape=shape, offset=self._size, underflows=underflows)
        padding = bytes(-array.nbytes % _ALIGNMENT)
        self._chunks += get_raw_bytes(array), padding
        self._size += array.nbytes + len(padding)
        return Source(dtype=dtype, shape=shape, origin=payload)

    def get_data(self) -> bytes:
        return b"".join(self._chunks)
