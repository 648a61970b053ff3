"""The facts about one program that analyses share, with their caches.

Stages are immutable and compare by identity, so a cached result never becomes stale.
"""

from functools import cache, partial

from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.ir.access import find_accesses
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Program, Stage


class ProgramAnalysis:
    def __init__(self, program: Program, heuristics: Heuristics) -> None:
        self.heuristics = heuristics
        self.sizes, self.tensors = Sizes(program), program.tensors
        self.stage_kinds: dict[Stage, StageKind] = {}
        self.get_accesses = cache(partial(find_accesses, tensors=self.tensors, sizes=self.sizes))
        """Returns the memory accesses of a stage."""
