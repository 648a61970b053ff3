"""Turns a program into dispatches: matches multi-stage patterns, fuses stages, and runs the templates.

Invariant: every stage belongs to exactly one group, and no kernel has more arguments than the target allows.
"""

from collections.abc import Sequence

from kernelpost_compiler.ir.kernel import MAX_SCALARS
from kernelpost_compiler.ir.tensor import Program, Stage
from kernelpost_compiler.ir.walk import find_reads
from kernelpost_compiler.schedule.context import LoweringContext, PatternMatch, PatternMatcher
from kernelpost_compiler.schedule.fusion import group_stages

RESERVED_ARGUMENTS = 8
"""The buffer arguments that a template may add for its temporaries."""


def match_patterns(program: Program, lowering: LoweringContext, matchers: Sequence[PatternMatcher]) -> None:
    """Record the matches of `matchers` in `lowering`, earlier ones first.

    A match is ignored if it overlaps an earlier one, has a scheduled or empty stage, or has a producer that is an
    output or is read from outside the match.
    """
    if not matchers:
        return
    readers: dict[str, set[Stage]] = {name: set() for name in lowering.tensors}
    for stage in program.stages:
        for read in find_reads(stage.body):
            readers[read.tensor].add(stage)

    def is_acceptable(match: PatternMatch) -> bool:
        stages = {*match.producers, match.root}
        return all(
            not stage.schedule and not lowering.is_in_pattern(stage) and lowering.sizes.count_elements(stage.shape)
            for stage in stages
        ) and all(stage.name not in program.outputs and readers[stage.name] <= stages for stage in match.producers)

    for matcher in matchers:
        for match in filter(is_acceptable, matcher(program, lowering)):
            lowering.add_pattern_match(match)


def schedule_program(program: Program, lowering: LoweringContext) -> None:
    """Fuse the stages of `program` into groups, and append the dispatches of each group to `lowering`."""
    groups = group_stages(program, lowering)
    max_buffers = lowering.target.parameter_bytes // 8 - MAX_SCALARS - RESERVED_ARGUMENTS
    for group in groups:
        stages = (*group.producers, *group.stages)
        read_tensors = {access.tensor for stage in stages for access in lowering.get_accesses(stage)}
        lowering.memory.pooled |= len(read_tensors) + len(group.stored) > max_buffers
    for group in groups:
        lowering.emit_group(group)
