"""Helpers for writing the entries of a backend's template list."""

from collections.abc import Callable
from typing import Protocol

from kernelpost_compiler.analysis.classification import classify_stage
from kernelpost_compiler.analysis.contraction import Contraction, match_contraction
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.schedule.context import LoweringContext, Template
from kernelpost_compiler.schedule.group import Group


def has_stage_kind(group: Group, kind: StageKind, lowering: LoweringContext) -> bool:
    """Return whether any stage of `group` is of this `kind`."""
    return any(classify_stage(stage, lowering) is kind for stage in group.stages)


def match_group_contraction(group: Group, lowering: LoweringContext) -> Contraction | None:
    """Return the contraction that leads `group`, if there is one."""
    is_contraction = classify_stage(group.stages[0], lowering) is StageKind.CONTRACTION
    return match_contraction(group.stages[0], lowering) if is_contraction else None


def skip_empty_group(group: Group, lowering: LoweringContext) -> bool:
    """Accept a group without elements, which needs no kernel. Templates after this one may assume elements."""
    return lowering.sizes.count_elements(group.stages[0].shape) == 0


class KernelEmitter(Protocol):
    """An object that was constructed for one group, and emits its kernels."""

    def emit(self) -> None: ...


def for_stage_kind(kind: StageKind, make_emitter: Callable[[Group, LoweringContext], KernelEmitter]) -> Template:
    """Return a template that accepts exactly the groups with a stage of this `kind`."""

    def try_template(group: Group, lowering: LoweringContext) -> bool:
        if not has_stage_kind(group, kind, lowering):
            return False
        make_emitter(group, lowering).emit()
        return True

    return try_template
