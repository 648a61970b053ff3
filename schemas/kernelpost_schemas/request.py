"""Models of a job request. Every model rejects unknown fields, and every tensor or size name is NFKC-normalized."""

import math
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    SkipValidation,
    StrictBool,
    Tag,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from kernelpost_schemas.diagnostics import suggest_name
from kernelpost_schemas.dtypes import DTYPES_BY_NAME, DType
from kernelpost_schemas.verification import Tolerance

SHA256_PATTERN = "^[0-9a-fA-F]{64}$"


class StrictModel(BaseModel):
    """A model that rejects an unknown field and suggests the most similar known one."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, value: Any) -> Any:
        if isinstance(value, dict) and not value.keys() <= cls.model_fields.keys():
            name = str(next(key for key in value if key not in cls.model_fields))[:100]
            hint = suggest_name(name, cls.model_fields) or f"the fields are {', '.join(cls.model_fields)}"
            raise PydanticCustomError("unknown_field", "unknown field `{name}`", {"name": name, "hint": hint})
        return value


def normalize_name(name: str) -> str:
    """Return `name` in NFKC form, as Python's parser stores the identifiers of a spec."""
    return unicodedata.normalize("NFKC", name)


def _normalize_keys[V](mapping: dict[str, V]) -> dict[str, V]:
    """Apply NFKC normalization to the keys of `mapping`. Raise if two keys become equal."""
    normalized = {normalize_name(name): value for name, value in mapping.items()}
    if len(normalized) < len(mapping):
        raise ValueError("two names are spellings of the same identifier")
    return normalized


def _join_spec_lines(spec: Any) -> Any:
    """Join a list of lines into one string, and return any other value unchanged."""
    if isinstance(spec, list) and all(isinstance(line, str) for line in spec):
        return "\n".join(line.removesuffix("\n") for line in spec)
    return spec


def _parse_dtype(name: Any) -> DType:
    """Return the dtype that has the name or alias `name`, in any letter case."""
    text = str(name)[:100]
    if dtype := DTYPES_BY_NAME.get(text.lower()):
        return dtype
    hint = suggest_name(text.lower(), map(str, DType)) or f"the dtypes are {', '.join(DType)}"
    raise PydanticCustomError("unknown_dtype", "unknown dtype `{name}`", {"name": text, "hint": hint})


def _reject_bool_and_text(value: Any) -> Any:
    """Raise for a bool or a string, which pydantic would otherwise coerce to a number."""
    if isinstance(value, bool | str):
        raise ValueError(f"a number is needed, not {'text' if isinstance(value, str) else 'true or false'}")
    return value


def _encode_non_finite(value: Any) -> Any:
    """Convert NaN and the infinities to strings, so that they survive serialization to JSON."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


_NUMBER_VALIDATOR = BeforeValidator(_reject_bool_and_text)
V = TypeVar("V")
ByName = Annotated[dict[str, V], AfterValidator(_normalize_keys)]
AnyDType = Annotated[DType, BeforeValidator(_parse_dtype, json_schema_input_type=DType | str)]
Extent = Annotated[int, Field(ge=0, lt=1 << 53), _NUMBER_VALIDATOR]
Seed = Annotated[int, Field(ge=0, lt=1 << 64), _NUMBER_VALIDATOR]
Bound = Annotated[int | float, _NUMBER_VALIDATOR]
Seconds = Annotated[float, Field(gt=0, le=86_400, allow_inf_nan=False), _NUMBER_VALIDATOR]
Spec = Annotated[str, BeforeValidator(_join_spec_lines, json_schema_input_type=str | list[str])]
Scalar = bool | int | float | str
_VALUES_SCHEMA = {
    "description": 'A number or a nested list. Non-finite values are "NaN", "Infinity" and "-Infinity".',
    "anyOf": [{"type": "number"}, {"type": "boolean"}, {"type": "string"}, {"type": "array", "items": {}}],
}
Values = Annotated[SkipValidation[Scalar | list[Any]], WithJsonSchema(_VALUES_SCHEMA)]


class Encoded(StrictModel):
    """Little-endian, row-major bytes."""

    dtype: AnyDType
    shape: tuple[Extent, ...]
    base64: str


class Listed(StrictModel):
    """Values with their dtype and shape, as a job shows an output."""

    dtype: AnyDType
    shape: tuple[Extent, ...]
    data: Values
    url: str | None = Field(default=None, description="Ignored.")


class Fill(StrictModel):
    """A tensor of the declared shape in which every element has one value."""

    fill: Annotated[Scalar, AfterValidator(_encode_non_finite)]


class Random(StrictModel):
    """Seeded values in the declared shape, the same on every worker."""

    random: Literal["normal", "uniform"]
    seed: Seed | None = Field(default=None, description="Without one, taken from the tensor's name.")
    low: Bound | None = Field(default=None, description="For `uniform`; 0 unless given.")
    high: Bound | None = Field(default=None, description="Excluded for integers; 1 for floats unless given.")

    @model_validator(mode="after")
    def _reject_bounds_for_normal(self) -> Self:
        if self.random == "normal" and (self.low is not None or self.high is not None):
            raise ValueError("`low` and `high` go with `uniform`, not with `normal`")
        return self


class BlobRef(StrictModel):
    """A file that was uploaded to `/v1/blobs`."""

    blob: Annotated[str, Field(pattern=SHA256_PATTERN), AfterValidator(str.lower)]
    tensor: str | None = Field(
        default=None, description="A key of a `.safetensors` or `.npz` file. By default, the input's name."
    )


_TENSOR_FORMS: dict[str, type[StrictModel]] = {
    "fill": Fill,
    "random": Random,
    "blob": BlobRef,
    "base64": Encoded,
    "data": Listed,
}


def _get_tensor_form(value: Any) -> str | None:
    """Return the tag of the `TensorInput` member that must validate `value`.

    An object that has no form's key gets a form with a field similar to its first key, so that the error suggests the
    correct spelling.
    """
    if not isinstance(value, Mapping):
        return next((key for key, form in _TENSOR_FORMS.items() if isinstance(value, form)), "values")
    for key in _TENSOR_FORMS:
        if key in value:
            return key
    first_key = str(next(iter(value), ""))[:100]
    return next((key for key, form in _TENSOR_FORMS.items() if suggest_name(first_key, form.model_fields)), None)


TensorInput = Annotated[
    Annotated[Values, Tag("values")]
    | Annotated[Listed, Tag("data")]
    | Annotated[Encoded, Tag("base64")]
    | Annotated[Fill, Tag("fill")]
    | Annotated[Random, Tag("random")]
    | Annotated[BlobRef, Tag("blob")],
    Discriminator(
        _get_tensor_form,
        custom_error_type="tensor_form",
        custom_error_message="It must be numbers, or an object with `data`, `base64`, `fill`, `random` or `blob`",
    ),
]


class JobOptions(StrictModel):
    """The fields of a job request other than its tensors."""

    spec: Spec = Field(description="The text, or a list of its lines.")
    target: Literal["auto", "cuda", "opencl"] = Field(default="auto", description="`auto` prefers a GPU.")
    device: str | None = Field(default=None, max_length=200, description="Part of a device's name.")
    dtype: AnyDType | None = Field(default=None, description="What `T` means.")
    sizes: ByName[Extent] = Field(default_factory=dict, description="Sizes that the inputs' shapes do not give.")
    precision: Literal["wide", "strict", "fast"] = Field(
        default="wide", description="`strict` rounds after every operation; `fast` may round the operands of a matmul."
    )
    f16: Literal["auto", "native", "promote", "software"] = Field(default="auto", description="The float16 strategy.")
    verify: StrictBool = Field(default=False, description="Compare the outputs with the reference evaluation.")
    tolerance: ByName[Tolerance] = Field(default_factory=dict, description="Replaces the derived bound, by output.")
    benchmark: StrictBool = Field(default=False, description="Time repeated runs of the kernels.")
    tune: StrictBool = Field(default=False, description="Search for the fastest schedule first.")
    artifacts: StrictBool = Field(
        default=False, description="Return the IR, the source, the PTX and the compiler's log."
    )
    run: StrictBool = Field(default=True, description="`false` only compiles, and needs no inputs.")
    arch: str | None = Field(default=None, pattern=r"^sm_[0-9]{2,3}$", description="A CUDA architecture: `sm_90`.")
    timeout_s: Seconds = Field(default=60, description="The limit on the time after a worker starts the job.")
    queue_timeout_s: Seconds = Field(default=600, description="The limit on the time in the queue.")


class JobRequest(JobOptions):
    """The body of `POST /v1/jobs`."""

    inputs: ByName[TensorInput] = Field(default_factory=dict, description="A tensor for each input of the spec.")
    expect: ByName[TensorInput] = Field(default_factory=dict, description="Tensors to compare outputs with.")
