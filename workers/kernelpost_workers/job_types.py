"""The input and the outcome of running one job. Importing this module loads no driver."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from kernelpost_schemas.benchmark import Benchmark, Tuning
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.jobs import Artifacts, DeviceUsed, Timings
from kernelpost_schemas.request import JobOptions
from kernelpost_schemas.verification import Verification

type Array = NDArray[Any]
type Shapes = Mapping[str, tuple[int, ...]]

type ProgressCallback = Callable[[str, str], None]
"""Called at the start of each phase (`compile`, `tune`, `run`, `verify`, `benchmark`) with its name and a detail."""


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInput:
    """A request with all of its tensors in host memory."""

    request: JobOptions
    inputs: Mapping[str, Array] = field(default_factory=dict)
    """The input tensors, in their declared dtypes."""
    underflows: Mapping[str, int] = field(default_factory=dict)
    """For each input, the number of nonzero values that the conversion to its dtype rounded to zero."""
    expected: Mapping[str, Array] = field(default_factory=dict)
    tuning: Mapping[str, int] = field(default_factory=dict)
    """The stored tuning parameters for this device model and tuning key."""

    @property
    def shapes(self) -> Shapes:
        return {name: array.shape for name, array in self.inputs.items()}


@dataclass(slots=True, kw_only=True)
class Outcome:
    """Everything that a job has produced. It is filled in phase by phase, so a failed job keeps its partial results."""

    device: DeviceUsed | None = None
    cached: bool = False
    outputs: dict[str, Array] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    timings: Timings = field(default_factory=Timings)
    """All timings except `queue_ms` and `total_ms`, which the store computes."""
    verification: Verification | None = None
    benchmark: Benchmark | None = None
    tuning: Tuning | None = None
    """The result of `tune`. Its parameters must be stored even if there are none, to replace an earlier result."""
    artifacts: Artifacts | None = None
    driver_failed: bool = False
    """Whether the driver reported an error after which this process must not use the device again."""

    @property
    def failed(self) -> bool:
        return any(diagnostic.severity == "error" for diagnostic in self.diagnostics)


def compute_tuning_key(request: JobOptions, shapes: Shapes) -> str:
    """Return the key under which jobs with this request and these input `shapes` share a tuning on one device model."""
    options = (request.spec, request.dtype, request.precision, request.f16, sorted(request.sizes.items()))
    return hashlib.sha256(repr((options, sorted(shapes.items()))).encode()).hexdigest()[:32]
