"""Rewrites a matrix product with very few rows or columns as dot products, with the thin axis innermost.

Invariant: the stage keeps its name, shape and terms.
"""

from dataclasses import replace

from kernelpost_compiler.analysis.contraction import find_thin_operand, match_contraction
from kernelpost_compiler.ir.exprs import apply, cast, read
from kernelpost_compiler.ir.tensor import Reduce, Stage
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_compiler.schedule.context import LoweringContext


def rewrite_as_dot_products(stage: Stage, lowering: LoweringContext) -> list[Stage]:
    """Return the stages that replace the contraction `stage`, or `[stage]` if no operand is thin."""
    contraction, reduction = match_contraction(stage, lowering), stage.body
    assert contraction and isinstance(reduction, Reduce)
    if not (thin := find_thin_operand(contraction, lowering)):
        return [stage]
    wide = contraction.a if thin is contraction.b else contraction.b
    extents = {**dict(zip(stage.axes, stage.shape, strict=True)), contraction.k.names[0]: contraction.k.count}
    thin_axes = [axis for axis in extents if axis in FreeSymbols()[thin.value]]
    packed = lowering.add_stage(f"{stage.name}.packed", map(extents.__getitem__, thin_axes), thin_axes, thin.value)
    axes = sorted(stage.axes, key=lambda axis: (axis in thin.axes.names, axis in wide.axes.names))
    term = cast(apply("mul", wide.value, read(packed, thin_axes)), stage.dtype)
    dot_products = replace(
        reduction, body=apply(contraction.scaling.op, term, contraction.scaling.factor) if contraction.scaling else term
    )
    if tuple(axes) == stage.axes:
        return [packed, replace(stage, body=dot_products)]
    transposed = lowering.add_stage(f"{stage.name}.turned", map(extents.__getitem__, axes), axes, dot_products)
    return [packed, transposed, replace(stage, body=read(transposed, axes))]
