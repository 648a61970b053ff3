"""Under `precision: "fast"`, rounds the float32 operand of a matrix product to its partner's 16-bit type.

Invariant: every operand that this rounds gets a note at its product's line.
"""

from dataclasses import replace

from kernelpost_compiler.analysis.contraction import get_narrow_source, match_contraction
from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.backends.cuda.operand_types import get_source
from kernelpost_compiler.ir.exprs import cast, strip_names
from kernelpost_compiler.ir.tensor import Apply, Program, Reduce, Stage
from kernelpost_schemas.diagnostics import Diagnostic, make_diagnostic
from kernelpost_schemas.dtypes import DType


def make_fast_note(stage: Stage, action: str) -> Diagnostic:
    """Return the note that the product in `stage` lost precision by `action`."""
    message = f'`"precision": "fast"` {action} in this matrix product'
    return make_diagnostic("note", "fast-precision", message, stage.body.span or stage.span)


def round_product_operands(program: Program, heuristics: Heuristics) -> Program:
    analysis, stages, notes = ProgramAnalysis(program, heuristics), [], []
    for stage in program.stages:
        contraction = None if stage.schedule else match_contraction(stage, analysis)
        if contraction and contraction.dtype is DType.FLOAT32 and not contraction.scaling:
            total = stage.body
            assert isinstance(total, Reduce)
            term = strip_names(total.body)
            assert isinstance(term, Apply)
            half_types = [source.dtype for source in map(get_narrow_source, term.args) if source]
            wide_args = [arg for arg in term.args if get_source(arg).dtype is DType.FLOAT32]
            if half_types and wide_args:
                args = [cast(cast(arg, half_types[0]), DType.FLOAT32) if arg in wide_args else arg for arg in term.args]
                notes.append(make_fast_note(stage, f"rounded an operand to {half_types[0]}"))
                stage = replace(stage, body=replace(total, body=replace(term, args=tuple(args))))
        stages.append(stage)
    return replace(program, stages=tuple(stages), diagnostics=(*program.diagnostics, *notes))
