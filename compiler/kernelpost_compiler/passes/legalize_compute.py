"""Compute legalization: narrow floats are computed in float32, and each rounding becomes an explicit cast.

Invariant: afterwards a narrow value is only read, selected, cast and stored, except in `native` half arithmetic.
"""

from dataclasses import replace

import numpy as np

from kernelpost_compiler.ir.exprs import cast, read
from kernelpost_compiler.ir.tensor import Apply, Bitcast, Branch, Cast, Const, Expr, Program, Read, Stage, Tensor
from kernelpost_compiler.ir.walk import find_reads, map_children
from kernelpost_compiler.options import Precision
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.convert import round_to_dtype

# float32 has over twice the precision of float16, so for these, double rounding equals a single rounding.
EXACT_HALF_OPS = ("add", "sub", "mul")


def legalize_compute(program: Program, precision: Precision, native_half: bool) -> Program:
    """An output keeps its name and type. Its readers get the unrounded value from an added stage before it."""
    legalizer = _Legalizer(program, precision == "strict", native_half)
    read_tensors = {read_node.tensor for read_node in find_reads(*(stage.body for stage in program.stages))}
    outputs = set(program.outputs)
    stages: list[Stage] = []
    for stage in program.stages:
        body = legalizer.legalize(stage.body)
        exact = legalizer.try_narrow_exactly(body, stage.dtype) if stage.dtype.is_narrow else body
        if exact is not None or stage.name not in outputs:
            stored_value = exact or body
            stages.append(replace(stage, dtype=stored_value.dtype, body=stored_value))
            legalizer.stored[stage.name] = stages[-1]
            continue
        output = legalizer.round_to_narrow(body, stage.dtype)
        if stage.name in read_tensors:
            stages.append(replace(stage, name=f"{stage.name}.unrounded", dtype=body.dtype, body=body))
            legalizer.stored[stage.name] = stages[-1]
            output = output if stage.schedule else cast(read(stages[-1], stage.axes), stage.dtype)
        stages.append(replace(stage, body=output))
    return replace(program, stages=tuple(stages))


class _Legalizer:
    def __init__(self, program: Program, strict: bool, native_half: bool) -> None:
        self.strict, self.native_half = strict, native_half
        self.stored: dict[str, Tensor] = {tensor.name: tensor for tensor in program.inputs}
        self._results: dict[Expr, Expr] = {}

    def legalize(self, expr: Expr) -> Expr:
        """Return the legalized `expr`, in float32 if its type is narrow."""
        if expr not in self._results:
            self._results[expr] = self._widen(expr, map_children(expr, self.legalize))
        return self._results[expr]

    def _widen(self, old: Expr, new: Expr) -> Expr:
        narrow, wide = old.dtype, old.dtype.widened
        match new:
            case Read():
                stored = self.stored[new.tensor]
                return cast(replace(new, tensor=stored.name, dtype=stored.dtype), wide)
            case Const() if narrow.is_narrow:
                return replace(new, dtype=wide, value=round_constant(new.value, narrow) if self.strict else new.value)
            case Cast() if narrow.is_narrow and (new.explicit or self.strict):
                return cast(self.round_to_narrow(new.value, narrow), wide)
            case Cast(value=Const(dtype=DType.FLOAT32) as literal) if wide is DType.FLOAT32:
                return replace(literal, value=round_constant(literal.value, wide))
            case Cast():
                return cast(new.value, wide)
            case Bitcast():
                assert isinstance(old, Bitcast)
                source = old.value.dtype
                return cast(
                    replace(new, value=self.round_to_narrow(new.value, source) if source.is_narrow else new.value), wide
                )
            case Apply() if narrow.is_narrow and self.strict:
                return cast(self.round_to_narrow(replace(new, dtype=wide), narrow), wide)
        return replace(new, dtype=wide) if narrow.is_narrow else new

    def round_to_narrow(self, expr: Expr, narrow: DType) -> Expr:
        """Return the legalized `expr` rounded to the type `narrow`."""
        if isinstance(expr, Const) and not expr.from_sizes:
            return Const(narrow, round_constant(expr.value, narrow))
        if self.native_half and narrow is DType.FLOAT16 and isinstance(expr, Apply) and expr.op in EXACT_HALF_OPS:
            left, right = (self.try_narrow_exactly(arg, narrow) for arg in expr.args)
            if left and right:
                return replace(expr, dtype=narrow, args=(left, right))
        return self.try_narrow_exactly(expr, narrow) or cast(expr, narrow)

    def try_narrow_exactly(self, expr: Expr, narrow: DType) -> Expr | None:
        """Return `expr` in the type `narrow` if it was widened from that, so that data that is only moved is not
        converted.
        """
        match expr:
            case Cast(value=value) if value.dtype is narrow and expr.dtype.is_float:
                return value
            case Const(from_sizes=False) if expr.dtype.is_float and round_constant(expr.value, narrow) == expr.value:
                return Const(narrow, expr.value)
            case Branch(condition=condition, then=a, otherwise=b) | Apply(op="where", args=(condition, a, b)):
                then = self.try_narrow_exactly(a, narrow)
                otherwise = then and self.try_narrow_exactly(b, narrow)
                if then and otherwise and isinstance(expr, Branch):
                    return Branch(narrow, condition, then, otherwise)
                if then and otherwise:
                    return Apply(narrow, "where", (condition, then, otherwise))
        return None


def round_constant(value: float, dtype: DType) -> float:
    return float(round_to_dtype(np.array([float(value)]), dtype)[0])
