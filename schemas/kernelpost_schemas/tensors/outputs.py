"""Describes a job's outputs, and encodes them in each download format.

Encoding is incremental, so memory use does not depend on the size of the tensor.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Literal
from urllib.parse import quote

import numpy as np
from pydantic_core import to_json as dump_json

from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.jobs import Output
from kernelpost_schemas.tensors.files import Bytes, make_npy_header, make_safetensors_header
from kernelpost_schemas.tensors.values import to_json

Format = Literal["npy", "raw", "json", "safetensors"]

INLINE_ELEMENTS = 4096
_JSON_BLOCK_ELEMENTS = 4096


def describe_output(job_id: str, name: str, dtype: DType, shape: tuple[int, ...], raw: Bytes | None) -> Output:
    """Return the API's model of an output. Its values are inline if `raw` is given and the tensor is small."""
    data = None
    if raw is not None and math.prod(get_list_extents(shape)) <= INLINE_ELEMENTS:
        data = to_json(np.frombuffer(raw, dtype.numpy).reshape(shape))
    return Output(dtype=dtype, shape=shape, data=data, url=f"/v1/jobs/{job_id}/outputs/{quote(name)}")


def get_list_extents(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the extents before the first zero: the list lengths that the tensor's nested-list form shows."""
    return tuple(itertools.takewhile(bool, shape))


class TensorEncoder:
    """Encodes a tensor's raw bytes as a file. This base class writes a header and then the bytes unchanged.

    `size` is the length of the file in bytes, or None if it is not known in advance.
    """

    media_type = "application/octet-stream"

    def __init__(self, header: bytes, body_bytes: int | None) -> None:
        self.header = header
        self.size = None if body_bytes is None else len(header) + body_bytes

    def encode_part(self, raw: bytes) -> Iterator[bytes]:
        """Yield the encoding of the next part of the tensor. `raw` must hold a whole number of elements."""
        yield raw

    def encode_trailer(self) -> Iterator[bytes]:
        """Yield the bytes that follow the last element."""
        return iter(())

    def encode_all(self, raw: bytes) -> bytes:
        """Return the complete file, given all of the tensor's bytes."""
        return b"".join([self.header, *self.encode_part(raw), *self.encode_trailer()])


class _WideningEncoder(TensorEncoder):
    """Encodes bfloat16 or fp8 as a float32 `.npy` file."""

    def __init__(self, dtype: DType, shape: tuple[int, ...]) -> None:
        super().__init__(make_npy_header(DType.FLOAT32, shape), 4 * math.prod(shape))
        self._dtype = dtype

    def encode_part(self, raw: bytes) -> Iterator[bytes]:
        yield np.frombuffer(raw, self._dtype.numpy).astype(np.float32).tobytes()


class _JsonEncoder(TensorEncoder):
    """Encodes a tensor as a JSON object with `dtype`, `shape` and nested `data`."""

    media_type = "application/json"

    def __init__(self, dtype: DType, shape: tuple[int, ...]) -> None:
        self._dtype, self._is_empty, self._list_extents = dtype, 0 in shape, get_list_extents(shape)
        self._item_count = 0
        metadata = dump_json({"dtype": dtype, "shape": shape})
        super().__init__(metadata[:-1] + b',"data":' + b"[" * len(self._list_extents), None)

    def encode_part(self, raw: bytes) -> Iterator[bytes]:
        values = np.frombuffer(raw, self._dtype.numpy)
        for start in range(0, values.size, _JSON_BLOCK_ELEMENTS):
            yield self._join_items(dump_json(to_json(values[start : start + _JSON_BLOCK_ELEMENTS]))[1:-1].split(b","))

    def encode_trailer(self) -> Iterator[bytes]:
        while self._is_empty and (remaining_count := math.prod(self._list_extents) - self._item_count):
            yield self._join_items([b"[]"] * min(remaining_count, _JSON_BLOCK_ELEMENTS))
        yield b"]" * len(self._list_extents) + b"}"

    def _join_items(self, items: list[bytes]) -> bytes:
        """Prefix each item with its separator: a comma, between the brackets of the lists that end and start there."""
        indices = np.arange(self._item_count, self._item_count + len(items))
        depths = np.zeros(len(items), np.intp)
        for stride in itertools.accumulate(reversed(self._list_extents[1:]), operator.mul):
            depths += indices % stride == 0
        separator_by_depth = [b"]" * depth + b"," + b"[" * depth for depth in range(len(self._list_extents) + 1)]
        separators = [separator_by_depth[depth] for depth in depths.tolist()]
        if not self._item_count:
            separators[0] = b""
        self._item_count += len(items)
        return b"".join(map(operator.add, separators, items, strict=True))


def create_encoder(file_format: Format, name: str, dtype: DType, shape: tuple[int, ...]) -> TensorEncoder:
    """Return the encoder of `file_format` for a tensor of this name and type."""
    byte_count = math.prod(shape) * dtype.itemsize
    match file_format:
        case "raw":
            return TensorEncoder(b"", byte_count)
        case "safetensors":
            return TensorEncoder(make_safetensors_header(name, dtype, shape), byte_count)
        case "json":
            return _JsonEncoder(dtype, shape)
        case "npy" if dtype.is_narrow and dtype is not DType.FLOAT16:
            return _WideningEncoder(dtype, shape)
        case "npy":
            return TensorEncoder(make_npy_header(dtype, shape), byte_count)
