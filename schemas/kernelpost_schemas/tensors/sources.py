"""Materializes a task's tensors on the worker. The result always has the declared dtype and shape."""

from kernelpost_schemas.task import Payload, Source
from kernelpost_schemas.tensors.convert import ConvertedTensor, convert_tensor
from kernelpost_schemas.tensors.files import Bytes, view_tensor
from kernelpost_schemas.tensors.generate import generate_tensor


def load_tensor(
    name: str, source: Source, data: Bytes | None = None, *, allow_overflow: bool = False
) -> ConvertedTensor:
    """Generate the tensor, or read it from `data`, the buffer that its payload refers to, and convert it.

    `allow_overflow` is for expectations, in which a float may round to infinity.
    """
    origin = source.origin
    if not isinstance(origin, Payload):
        return generate_tensor(name, origin, source.dtype, source.shape)
    array, underflows = convert_tensor(
        name, view_tensor(data or b"", origin), source.dtype, allow_overflow=allow_overflow
    )
    return ConvertedTensor(array, underflows + origin.underflows)
