"""The options of a job that affect code generation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

type Precision = Literal["wide", "strict", "fast"]
type HalfStrategy = Literal["native", "promote", "software"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    precision: Precision = "wide"
    f16: HalfStrategy | Literal["auto"] = "auto"
    tuning: Mapping[str, int] = field(default_factory=dict)
    """Values for a plan's `tuning_parameters`. An unknown name, or a value that is not a candidate, is ignored."""
    trace: bool = False
    """Whether to verify and print the IR after each pass."""
