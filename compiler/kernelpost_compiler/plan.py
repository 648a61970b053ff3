"""The compiler's output: one source file, the memory that it needs, and the launches in order.

Invariant: a plan is plain data. It is all that a worker needs to know about a lowering.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelpost_compiler.options import HalfStrategy
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.dtypes import DType


class Placement(NamedTuple):
    """Where a tensor is stored, dense and row-major."""

    allocation: int
    offset: int
    """In bytes."""
    dtype: DType
    shape: tuple[int, ...]


class Pointer(NamedTuple):
    """A kernel argument that points at the start of an allocation."""

    allocation: int


class BoxLayout(NamedTuple):
    """How Hopper's tensor memory accelerator sees a tensor. Each tuple starts at the contiguous axis."""

    element_bytes: int
    extents: tuple[int, ...]
    byte_strides: tuple[int, ...]
    """Of all axes but the contiguous one."""
    box: tuple[int, ...]
    """The extents of what one instruction copies."""


class TensorMap(NamedTuple):
    """A kernel argument that the device encodes from a tensor's address and layout. These precede all others."""

    placement: Placement
    layout: BoxLayout


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int, int]
    """Counted in blocks, also on OpenCL. Never empty."""
    block: tuple[int, int, int]
    args: tuple[TensorMap | Pointer | np.generic, ...]
    shared_bytes: int = 0
    """Dynamic shared memory, on CUDA alone. Past 48 KiB the kernel must opt in."""


class TuningParameter(NamedTuple):
    """A choice that a template made, and the values that the autotuner may try instead."""

    value: int
    candidates: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """A plan is valid for one set of sizes. Other sizes often give the same `source`, with other launches."""

    source: str
    allocations: tuple[int, ...]
    """Bytes, never 0. Each must be aligned to 128 and need not be cleared."""
    inputs: Mapping[str, Placement]
    """Kernels never write to these, so the launches can be repeated."""
    outputs: Mapping[str, Placement]
    launches: tuple[Launch, ...]
    fault_flag: Placement | None
    """An int32 to clear before the launches. A nonzero value `k` afterwards means that `faults[k - 1]` occurred."""
    faults: tuple[Diagnostic, ...]
    """Each has its line; `reference.locate_fault` finds the value and the position."""
    f16: HalfStrategy
    diagnostics: tuple[Diagnostic, ...]
    """The program's notes and warnings, and those of lowering."""
    tuning_parameters: Mapping[str, TuningParameter]
    flops: int
    traffic_bytes: int
    """The minimum number of bytes that must be read and written."""
    stages: tuple[tuple[str, str], ...]
    """With `Options.trace`, each pass's name and the IR after it."""
