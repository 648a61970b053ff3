"""How a job's outputs compare with the reference evaluation, or with the tensors that the user expects."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Number = bool | int | float | Literal["NaN", "Infinity", "-Infinity"]
Against = Literal["reference", "expect"]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Tolerance(BaseModel):
    """Replaces the derived error bound: `|got - expected| <= atol + rtol * |expected|`, or a distance in ULPs."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    rtol: _Amount | None = None
    atol: _Amount | None = None
    ulp: _Amount | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.ulp is None) == (self.rtol is None and self.atol is None):
            raise ValueError("give either `ulp`, or `rtol` and `atol` (one is enough)")
        return self


class WorstElement(BaseModel):
    """The mismatch that is most ULPs away, or without one, the element that is."""

    position: tuple[int, ...]
    got: Number
    expected: Number
    allowed: tuple[Number, Number]
    """The least and the greatest value that would pass."""


class UlpBin(BaseModel):
    label: str
    """`0`, `1`, `2`, `3-4`, `5-16`, `17-256`, `>256` or `non-finite`."""
    count: int


class OutputVerification(BaseModel):
    against: Against = "reference"
    """An output that is compared with both reports `expect`, unless only the reference differs."""
    elements: int = 0
    mismatches: int
    max_ulp: int
    """Like `max_abs_error`, over the elements where both values are finite. An integer's ULP is 1."""
    max_abs_error: float
    max_tolerance: float | None = None
    """The largest absolute difference that was allowed for any checked element. None in jobs stored without it."""
    unbounded: int = 0
    """Elements that were not checked, because the accuracy rules allow any value there."""
    worst: WorstElement | None = None
    """None if every element is equal."""
    histogram: list[UlpBin] = []


class Verification(BaseModel):
    passed: bool
    outputs: dict[str, OutputVerification]
