"""A validated job, as the service passes it to a worker.

Every size is bound, and tensor data is referenced, not embedded. Tasks are stored in Redis, so a later release must
still read these fields.
"""

import math
from typing import Literal

from pydantic import BaseModel, Field

from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import Fill, JobOptions, Random


class Layout(BaseModel):
    """The type, position and memory order of a tensor in a byte buffer."""

    dtype: DType
    shape: tuple[int, ...]
    offset: int = 0
    big_endian: bool = False
    fortran: bool = False
    untyped: bool = False
    """True if the file gives only the element width. `dtype` is then the most common type that NumPy saves so."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Payload(Layout):
    """A tensor whose data is in the store."""

    key: str | None = None
    """The id of the stored buffer, or None if the data is in the job's inline buffer."""
    underflows: int = 0
    """The number of nonzero values that became zero when the service converted them."""


class Source(BaseModel):
    """A tensor's declared type, and the stored data or the generator that supplies its values."""

    dtype: DType
    shape: tuple[int, ...]
    # By default pydantic tries every member of the union, and each failure runs a slow search for a hint.
    origin: Payload | Fill | Random = Field(union_mode="left_to_right")


class Task(BaseModel):
    """The options and tensors of one job."""

    version: Literal[1] = 1
    options: JobOptions
    """Its `sizes` holds every size, so that the spec can be checked without the inputs' shapes."""
    inputs: dict[str, Source] = Field(default_factory=dict)
    expect: dict[str, Source] = Field(default_factory=dict)
