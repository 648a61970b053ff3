"""Dead stage elimination."""

from collections.abc import Iterable
from dataclasses import replace

from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.ir.walk import find_reads


def prune_stages(program: Program, also_needed: Iterable[str] = ()) -> Program:
    """Return `program` with only the stages that its outputs or `also_needed` depend on."""
    needed = {*program.outputs, *also_needed}
    for stage in reversed(program.stages):
        if stage.name in needed:
            needed.update(read.tensor for read in find_reads(stage.body))
    return replace(program, stages=tuple(stage for stage in program.stages if stage.name in needed))
