"""Models of the response of `POST /v1/check`, which types a spec without running it. Sizes may be unbound."""

from pydantic import BaseModel, Field

from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.dtypes import DType


class CheckedTensor(BaseModel):
    """The type of one input or output of a spec."""

    dtype: DType
    dims: list[str] = Field(description="Each extent in terms of the sizes, such as `n - k + 1`.")
    shape: list[int | None] = Field(description="Each extent's value, or null while one of its sizes is unbound.")


class CheckResult(BaseModel):
    """The signature of a well-typed spec."""

    inputs: dict[str, CheckedTensor]
    outputs: dict[str, CheckedTensor]
    sizes: dict[str, int | None] = Field(description="Every size, with null for one that is unbound.")
    uses_dtype: bool = Field(description="Whether the spec uses `T`. Without a `dtype` it is checked as float32.")
    diagnostics: list[Diagnostic] = Field(description="Notes and warnings.")
