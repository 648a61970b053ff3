"""The mutable state of one lowering, and the protocol of templates.

Invariant: `dispatches` is in execution order, so a template emits the kernels of its temporaries before its own.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.ir.exprs import make_unique_name
from kernelpost_compiler.ir.intrinsics import Intrinsics
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Expr, Program, Stage, Tensor
from kernelpost_compiler.options import HalfStrategy, Options
from kernelpost_compiler.plan import TuningParameter
from kernelpost_compiler.schedule.group import Dispatch, Group
from kernelpost_compiler.schedule.memory_plan import MemoryPlan
from kernelpost_compiler.target import Target
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_schemas.dtypes import DType

FAULT_FLAG = Tensor(".fault", DType.INT32, ())

type Template = Callable[[Group, LoweringContext], bool]
"""Emits the kernels of a group and returns True, or declines by returning False without emitting any."""

type PatternMatcher = Callable[[Program, LoweringContext], Iterable[PatternMatch]]
"""Finds the sets of stages that one multi-stage template can compute. It must not change the context."""


class PatternMatch(NamedTuple):
    """Stages that one template computes together, such as the scores, softmax and product of attention."""

    producers: tuple[Stage, ...]
    """The stages that only this pattern reads, in program order."""
    root: Stage
    """The last stage. Elementwise stages that follow it may be fused into its group."""
    emit: Callable[[Group], None]
    """Emits the group, whose `stages[0]` is `root` and whose other stages are its epilogue."""


class LoweringContext(ProgramAnalysis):
    def __init__(
        self,
        program: Program,
        target: Target,
        options: Options,
        f16: HalfStrategy,
        heuristics: Heuristics,
        intrinsics: Intrinsics,
        templates: Sequence[Template],
        reshape_reductions: Callable[[Program, LoweringContext], Program],
    ) -> None:
        super().__init__(program, heuristics)
        self.target, self.options, self.f16 = target, options, f16
        self.intrinsics, self._templates = intrinsics, templates
        self._reshape_reductions = reshape_reductions
        self.memory = MemoryPlan(self.sizes)
        self.dispatches: list[Dispatch] = []
        self.faults: dict[Diagnostic, int] = {}
        """The value that a kernel writes to `FAULT_FLAG` for each run-time error."""
        self.notes: list[Diagnostic] = []
        self.tuning_parameters: dict[str, TuningParameter] = {}
        self.partial_results: set[str] = set()
        """The names of the stages that hold the per-chunk results of a split reduction."""
        self.pattern_matches: dict[Stage, PatternMatch] = {}
        """The accepted matches, by their root."""
        self._pattern_stages: set[Stage] = set()

    def get_tuning_parameter(self, stage: Stage, name: str, default: int, candidates: Iterable[int]) -> int:
        """Declare a choice for the autotuner and return its value. Every candidate must give a correct kernel."""
        key, allowed = f"{stage.name}.{name}", tuple(sorted({default, *candidates}))
        value = self.options.tuning.get(key, default)
        value = value if value in allowed else default
        if len(allowed) > 1:
            self.tuning_parameters[key] = TuningParameter(value, allowed)
        return value

    def add_stage(self, name: str, shape: Iterable[Poly], axes: Iterable[str], body: Expr) -> Stage:
        """Register a temporary stage under an unused name like `name`. The caller must have it computed."""
        stage = Stage(make_unique_name(name, self.tensors), body.dtype, tuple(shape), tuple(axes), body)
        self.tensors[stage.name] = stage
        return stage

    def add_pattern_match(self, match: PatternMatch) -> None:
        self.pattern_matches[match.root] = match
        self._pattern_stages.update((*match.producers, match.root))

    def is_in_pattern(self, stage: Stage) -> bool:
        """Return whether a pattern has claimed `stage`. Later passes must leave such a stage unchanged."""
        return stage in self._pattern_stages

    def emit_temporary(self, stage: Stage) -> None:
        """Emit the kernels that compute a `stage` from `add_stage`. A long reduction is split, as in a program."""
        for part in self._reshape_reductions(Program((), (stage,), (), {}), self).stages:
            self.emit_group(Group.of(part))

    def emit_group(self, group: Group) -> None:
        """Emit `group` with its pattern's template, or else with the backend's first template that accepts it."""
        if match := self.pattern_matches.get(group.stages[0]):
            match.emit(group)
        elif not any(template(group, self) for template in self._templates):
            raise AssertionError(f"every template declined the stages {[stage.name for stage in group.stages]}")
