"""Models of the results of `benchmark` and `tune`.

Every time is measured on the device, from the first kernel's start to the last kernel's end.
"""

from typing import Literal

from pydantic import BaseModel, Field


class Ceilings(BaseModel):
    """The device's measured peak rates, which form its roofline."""

    gb_per_s: float = Field(description="Bytes read and written by a copy that does not fit the cache.")
    gflop_per_s: float = Field(description="A large matrix product in the job's arithmetic.")


class Benchmark(BaseModel):
    """Timing statistics of a job's kernels, and their throughput relative to the device's peaks."""

    median_ms: float
    min_ms: float
    cold_median_ms: float = Field(description="The median with the cache flushed before each sample.")
    noise: float = Field(description="The samples' interquartile range, as a fraction of the median.")
    samples: int
    gb_per_s: float = Field(description="The minimum bytes read and written, divided by `median_ms`.")
    gflop_per_s: float
    ceilings: Ceilings | None = None
    bandwidth_share: float | None = Field(default=None, description="May exceed 1 if the data fits the cache.")
    compute_share: float | None = None
    bound: Literal["memory", "compute"] | None = Field(default=None, description="The ceiling with the larger share.")


class Tuning(BaseModel):
    """The outcome of the search for the fastest schedule."""

    knobs: dict[str, int] = Field(description="The tuning parameters that differ from the compiler's defaults.")
    default_ms: float
    best_ms: float
    candidates: int = Field(description="The number of candidates that were timed.")
    rejected: int = Field(description="The number of candidates that could not run or gave different results.")
