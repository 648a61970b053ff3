"""Recognizes a sum whose terms depend on an earlier reduction of the same operand, however the spec writes it:

    sum(exp(x - max(x)))          sum((x - mean(x)) ** 2)

Invariant: both reductions run over the same terms, without a filter, and the operand cannot fault.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from kernelpost_compiler.ir.exprs import get_trip_count, strip_names, substitute_variables
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Apply, Branch, Cast, Const, Expr, Index, Read, Reduce, ReduceKind, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads, get_children
from kernelpost_schemas.dtypes import DType


class CentredSum(NamedTuple):
    kind: ReduceKind
    """The reduction that computes both in one pass."""
    first: Stage
    """The maximum, or the sum behind the mean."""
    position: dict[str, Expr]
    """The index of each axis of `first`, in the variables of the centred sum."""
    centre: Expr
    """What is subtracted from each term."""


def match_centred_sum(stage: Stage, stages: Mapping[str, Stage], sizes: Sizes) -> CentredSum | None:
    """Return the match if `stage` is a centred sum. `stages` are those that the match may look into."""
    reduction = stage.body
    if (
        not isinstance(reduction, Reduce)
        or reduction.kind != "sum"
        or stage.dtype not in (DType.FLOAT32, DType.FLOAT64)
    ):
        return None
    kind: ReduceKind
    match _resolve_read(reduction.body, stages):
        case Apply(op="exp", args=(difference,)):
            kind = "softmax_statistics"
        case Apply(op="mul", args=(difference, other)) if _are_equal(difference, other, sizes):
            kind = "moments"
        case _:
            return None
    difference = _resolve_read(difference, stages)
    if not isinstance(difference, Apply) or difference.op != "sub":
        return None
    operand, centre = difference.args
    source = _find_scaled_read(centre, stages) if kind == "moments" else strip_names(centre)
    if not isinstance(source, Read) or not all(isinstance(index, Index) for index in source.indices):
        return None
    first = stages.get(source.tensor)
    if first is None or not FreeSymbols()[centre].isdisjoint(loop.var for loop in reduction.loops):
        return None
    position = dict(zip(first.axes, source.indices, strict=True))
    earlier = first.body
    if not isinstance(earlier, Reduce) or earlier.default or earlier.kind != ("sum" if kind == "moments" else "max"):
        return None
    extents = _get_extents(reduction, sizes)
    if not all(extents) or extents != _get_extents(earlier, sizes):
        return None
    variables = {old.var: Poly.of(new.var) for old, new in zip(earlier.loops, reduction.loops, strict=True)}
    has_same_terms = _are_equal(substitute_variables(earlier.body, {**position, **variables}), operand, sizes)
    return CentredSum(kind, first, position, centre) if has_same_terms else None


def _get_extents(reduction: Reduce, sizes: Sizes) -> list[int]:
    """Return the trip count of each loop, or 0 for one that has a filter or whose count varies."""
    return [0 if loop.condition else max(0, sizes.try_evaluate(get_trip_count(loop)) or 0) for loop in reduction.loops]


def _resolve_read(expr: Expr, stages: Mapping[str, Stage]) -> Expr:
    """Return `expr` without names; or, if it reads an elementwise stage, that stage's body at the indices."""
    expr = strip_names(expr)
    if not isinstance(expr, Read) or not all(isinstance(index, Index) for index in expr.indices):
        return expr
    source = stages.get(expr.tensor)
    if source is None or not isinstance(strip_names(source.body), Apply | Cast):
        return expr
    return strip_names(substitute_variables(source.body, dict(zip(source.axes, expr.indices, strict=True))))


def _find_scaled_read(expr: Expr, stages: Mapping[str, Stage]) -> Expr:
    """Return what `expr` converts between float types, or multiplies or divides by a constant."""
    match expr := _resolve_read(expr, stages):
        case Cast(value=value) if value.dtype.is_float:
            return _find_scaled_read(value, stages)
        case Apply(op="div" | "mul", args=(value, factor)) if not find_reads(factor):
            return _find_scaled_read(value, stages)
    return expr


def _are_equal(first: Expr, second: Expr, sizes: Sizes) -> bool:
    """Return whether two expressions without loops or checks have the same structure."""

    @cache
    def compare(a: Expr, b: Expr) -> bool:
        a, b = strip_names(a), strip_names(b)
        match a, b:
            case Index(), Index():
                return sizes.substitute_values(a.poly) == sizes.substitute_values(b.poly)
            case Const(), Const():
                return repr(replace(a, span=None)) == repr(replace(b, span=None))
            case Read(), Read():
                is_same_operation = a.tensor == b.tensor
            case Apply(), Apply():
                is_same_operation = a.op == b.op
            case (Cast(), Cast()) | (Branch(), Branch()):
                is_same_operation = True
            case _:
                return False
        operands = map(compare, get_children(a), get_children(b), strict=True)
        return is_same_operation and a.dtype is b.dtype and all(operands)

    return compare(first, second)
