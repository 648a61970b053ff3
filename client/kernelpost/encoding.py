"""Encodes a request as an HTTP body. A small tensor is embedded in the JSON, and a large one is sent without a copy."""

import os
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pydantic_core
from urllib3.fields import RequestField

from kernelpost.arrays import is_tensor, to_array
from kernelpost.errors import UsageError, convert_to_usage_error
from kernelpost.tensor_files import TensorReference, read_tensor
from kernelpost.transport import Body
from kernelpost_schemas.tensors.convert import Array, get_dtype, get_raw_bytes
from kernelpost_schemas.tensors.files import make_safetensors_header
from kernelpost_schemas.tensors.values import to_base64

MAX_INLINE_BYTES = 64 << 10
"""A larger tensor is sent as a file."""

JSON_MEDIA_TYPE = "application/json"
TENSOR_FIELDS = ("inputs", "expect")

type LargeTensorHandler = Callable[[str, Array], dict[str, str] | None]
"""Takes a field path, such as `inputs.A`, and its array. Returns the JSON value for that field, or None to omit it."""


def encode_safetensors(array: Array) -> list[bytes | memoryview]:
    """Return the header and the data of a `.safetensors` file, which unlike `.npy` can name every dtype."""
    return [make_safetensors_header("tensor", get_dtype(array), array.shape), get_raw_bytes(array)]


def _convert_to_json_value(value: Any) -> Any:
    """Convert a NumPy dtype, a range or a tensor to a JSON value. This is the serializer's fallback."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, range):
        return list(value)
    if is_tensor(value):
        return to_array("an element", value).tolist()
    raise TypeError(f"{type(value).__name__} is neither a tensor nor a JSON value")


def encode_json(fields: Mapping[str, Any]) -> bytes:
    """Serialize request fields. NaN and the infinities become bare tokens, which the service accepts."""
    try:
        return pydantic_core.to_json(fields, fallback=_convert_to_json_value, inf_nan_mode="constants")
    except (TypeError, ValueError) as cause:
        raise UsageError(f"the request cannot be sent: {cause}") from None


def encode_tensors(
    fields: Mapping[str, Any],
    handle_large_tensor: LargeTensorHandler,
    read_file: Callable[[TensorReference, str], Any] = read_tensor,
) -> dict[str, Any]:
    """Return `fields` with each small array as base64 and each large one passed to `handle_large_tensor`.

    A path is first replaced with the tensor that `read_file` returns for it.
    """
    encoded = dict(fields)
    for field in TENSOR_FIELDS:
        if not isinstance(fields.get(field), Mapping):
            continue
        encoded[field] = {}
        for name, value in fields[field].items():
            if isinstance(value, os.PathLike):
                value = read_file(TensorReference.parse(os.fsdecode(value)), name)
            if not is_tensor(value):
                encoded[field][name] = value
                continue
            array = to_array(name, value)
            with convert_to_usage_error(f"`{name}`"):
                get_dtype(array)
            if array.nbytes <= MAX_INLINE_BYTES:
                encoded[field][name] = to_base64(array)
            elif reference := handle_large_tensor(f"{field}.{name}", array):
                encoded[field][name] = reference
    return encoded


def encode_job_body(fields: Mapping[str, Any]) -> tuple[Body, str]:
    """Return the body of `POST /v1/jobs` and its content type: JSON, or a multipart form if any tensor is large."""
    parts: dict[str, Array] = {}
    request = encode_json(encode_tensors(fields, parts.__setitem__))
    if not parts:
        return request, JSON_MEDIA_TYPE
    boundary = secrets.token_hex(24)

    def make_part_header(name: str, filename: str | None) -> bytes:
        field = RequestField(name, b"", filename)
        field.make_multipart()
        return f"--{boundary}\r\n{field.render_headers()}".encode()

    buffers: list[bytes | memoryview] = [make_part_header("job", None) + request]
    for name, array in parts.items():
        buffers += [b"\r\n" + make_part_header(name, "tensor.safetensors"), *encode_safetensors(array)]
    buffers.append(f"\r\n--{boundary}--\r\n".encode())
    return buffers, f"multipart/form-data; boundary={boundary}"
