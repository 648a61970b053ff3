"""Models of a blob: a tensor file that is uploaded once for many jobs, and identified by the SHA-256 of its bytes."""

from pydantic import BaseModel, Field

from kernelpost_schemas.dtypes import DType


class BlobTensor(BaseModel):
    """A tensor in a blob that a job can read."""

    name: str | None = Field(description="Null in a `.npy` file.")
    dtype: DType
    shape: tuple[int, ...]


class Blob(BaseModel):
    """An uploaded file and its contents."""

    sha256: str
    size: int = Field(description="The stored bytes. A `.npz` file is stored unpacked.")
    tensors: list[BlobTensor]
    unsupported: dict[str, str] = Field(
        default_factory=dict, description="The element type of each tensor that no job can read, such as `F4`."
    )
