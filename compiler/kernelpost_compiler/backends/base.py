"""The interface between the pipeline and a kind of device.

Invariant: this is all that shared code knows about a device, apart from the limits in `Target`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.codegen.dialect import Dialect
from kernelpost_compiler.ir.intrinsics import Intrinsics
from kernelpost_compiler.ir.kernel import Kernel
from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.legalize.expand import Registries
from kernelpost_compiler.legalize.narrow_floats import FloatConversions
from kernelpost_compiler.schedule.context import LoweringContext, PatternMatcher, Template

type TensorPass = Callable[[Program], Program]
type KernelPass = Callable[[Kernel], Kernel]
type DispatchPass = Callable[[LoweringContext], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Language:
    """How kernels are spelled. It is chosen independently of the templates: OpenCL can run either family."""

    make_dialect: Callable[[], Dialect]
    intrinsics: Intrinsics
    conversions: FloatConversions
    expansions: Registries
    """Tried in order, before the portable expansion rules."""
    allocation_multiple: int = 1
    """Allocations are padded to a multiple of this many bytes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """The passes, templates and language for one target, in the order in which the pipeline uses them."""

    heuristics: Heuristics
    tensor_passes: Mapping[str, TensorPass] = field(default_factory=dict)
    """Run after inlining. The keys are the pass names in traces."""
    fast_passes: Mapping[str, TensorPass] = field(default_factory=dict)
    """Run after those, under `precision: "fast"` alone."""
    pattern_matchers: Sequence[PatternMatcher] = ()
    """Templates that claim several stages, before reductions are reshaped and stages are fused."""
    templates: Sequence[Template]
    """Offered each remaining group in order. The last must accept whatever the others decline."""
    dispatch_passes: Sequence[DispatchPass] = ()
    """Rewrite the list of dispatches after scheduling."""
    kernel_passes: Mapping[str, KernelPass] = field(default_factory=dict)
    """Run on each kernel before storage legalization. The keys are the pass names in traces."""
    language: Language
