"""Inlines an elementwise stage into the reduction that alone reads it, if a template evaluates it cheaply there.

Padding before a convolution and dequantization before a thin product then need no temporary.

Invariant: an inlined stage cannot fault, so evaluating only some of its elements hides no error.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.analysis.vector_access import split_guards
from kernelpost_compiler.ir.exprs import can_fault, has_loops
from kernelpost_compiler.ir.tensor import Cast, Index, Program, Read, Reduce, Scan, Scatter, Stage
from kernelpost_compiler.ir.walk import find_reads
from kernelpost_compiler.passes.inline import inline_into
from kernelpost_compiler.passes.prune import prune_stages

type InliningRule = Callable[[Stage, Stage, ProgramAnalysis], bool]
"""Receives a producer, and its reader with the producer inlined. Returns whether to keep that form."""


def inline_operands(program: Program, heuristics: Heuristics, should_inline: InliningRule) -> Program:
    analysis = ProgramAnalysis(program, heuristics)
    reader_counts = Counter(name for stage in program.stages for name in _find_read_names(stage))
    producers = {
        stage.name: stage
        for stage in program.stages
        if reader_counts[stage.name] == 1 and stage.name not in program.outputs and _is_pure_map(stage)
    }

    def inline_producers(stage: Stage) -> Stage:
        if not isinstance(stage.body, Reduce) or stage.schedule:
            return stage
        for name in filter(producers.__contains__, _find_read_names(stage)):
            reads = [node for node in find_reads(stage.body) if node.tensor == name]
            if all(isinstance(subscript, Index) for node in reads for subscript in node.indices):
                candidate = replace(stage, body=inline_into(stage.body, {name: producers[name]}))
                stage = candidate if should_inline(producers[name], candidate, analysis) else stage
        return stage

    stages = tuple(map(inline_producers, program.stages))
    return prune_stages(replace(program, stages=stages), (stage.name for stage in stages if can_fault(stage.body)))


def is_zero_padding(stage: Stage) -> bool:
    """Return whether `stage` only copies or converts a tensor, with zeros where a condition on its indices fails."""
    conditions, core = split_guards(stage.body)
    while isinstance(core, Cast):
        core = core.value
    return bool(conditions) and isinstance(core, Read)


def _find_read_names(stage: Stage) -> list[str]:
    return list(dict.fromkeys(node.tensor for node in find_reads(stage.body)))


def _is_pure_map(stage: Stage) -> bool:
    return not (
        stage.schedule or isinstance(stage.body, Scan | Scatter) or has_loops(stage.body) or can_fault(stage.body)
    )
