"""Recognizes a sum of products, however it is written, as a batch of matrix products.

Invariant: a `Contraction` reads no element that the stage as written would not read, unless that read is provably in
bounds and cannot fault.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.ir.access import (
    Access,
    CollapsedAxes,
    can_collapse_loops,
    get_non_unit_axes,
    get_read_offset,
    get_write_access,
)
from kernelpost_compiler.ir.exprs import apply, can_fault, cast, get_trip_count, has_loops, strip_names, zero
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ZERO, Poly, unflatten_index
from kernelpost_compiler.ir.tensor import Apply, Branch, Cast, Const, Expr, Index, Reduce, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads
from kernelpost_schemas.dtypes import DType

MAX_INT32_TERMS = 2**15
"""The sum of this many products of bytes fits in an int32."""


@dataclass(frozen=True, slots=True)
class AxisGroup(CollapsedAxes):
    """Several variables that are treated as one matrix index. Offsets are linear along the `inner` ones."""

    names: tuple[str, ...]

    @property
    def count(self) -> Poly:
        return self.height * self.width

    def bind_index(self, index: Poly) -> dict[str, Poly]:
        """Return the values of the variables at the linear `index`."""
        return dict(zip(self.names, unflatten_index(index, (*self.outer, *self.inner)), strict=True))

    def bind_position(self, row: Poly, column: Poly) -> dict[str, Poly]:
        """Return the values of the variables at `row` and `column`."""
        return dict(zip(self.names, self.get_position(row, column), strict=True))

    def bind_vector(self, vector_index: Poly, lanes: int = 1) -> dict[str, Poly]:
        """Return the values of the variables in a vector of `lanes` consecutive indices. `lanes` must divide
        the width.
        """
        vectors_per_row = self.width // lanes
        row, column = (
            (vector_index // vectors_per_row, vector_index % vectors_per_row) if self.outer else (ZERO, vector_index)
        )
        return self.bind_position(row, column * lanes + get_lane_index(lanes))


@dataclass(frozen=True, slots=True)
class Operand:
    """One factor of a contraction."""

    value: Expr
    """The factor, or zero where a filter drops the term."""
    axes: AxisGroup
    """The result's rows (for `a`) or columns (for `b`)."""
    is_k_contiguous: bool
    """Whether its largest tensor is contiguous along `k`, and not along `axes`."""


class Scaling(NamedTuple):
    """A factor that multiplies or divides every term, and is applied once to the sum instead."""

    op: str
    factor: Expr


@dataclass(frozen=True, slots=True)
class Contraction:
    """`stage[batch, m, n] = sum(a[batch, m, k] * b[batch, k, n] for k)`."""

    stage: Stage
    batch: AxisGroup
    k: AxisGroup
    a: Operand
    b: Operand
    """The operand that depends on the stage's last axis."""
    is_zero_padded: bool
    """Whether a zero replaces dropped terms. It turns an infinity in the other operand into NaN."""
    scaling: Scaling | None

    @property
    def dtype(self) -> DType:
        return self.a.value.dtype


def match_contraction(stage: Stage, analysis: ProgramAnalysis) -> Contraction | None:
    """Return `stage` as a contraction, or None if it is not one or is too thin for a matmul template."""
    sizes, free_symbols, reduction = analysis.sizes, FreeSymbols(), stage.body
    min_extents = analysis.heuristics.min_contraction_extents
    if min_extents is None or not isinstance(reduction, Reduce) or reduction.kind != "sum":
        return None
    (term, scaling), axes = _split_scale_factor(stage, reduction, analysis), get_non_unit_axes(stage, sizes)
    if not isinstance(term, Apply) or term.op != "mul" or not axes:
        return None
    loops = {
        loop.var: extent
        for loop in reduction.loops
        if sizes.try_evaluate(extent := get_trip_count(loop) or Poly.of("?"))
    }
    if len(loops) < len(reduction.loops) or any(sizes(extent) < 0 for extent in loops.values()):
        return None
    a, b = term.args if next(reversed(axes)) in free_symbols[term.args[1]] else reversed(term.args)
    free_axes = [
        {axis: extent for axis, extent in axes.items() if axis in free_symbols[x] - free_symbols[y]}
        for x, y in ((a, b), (b, a))
    ]
    counts = [sizes.count_elements(part.values()) for part in (*free_axes, loops)]
    if next(reversed(axes)) not in free_axes[1] or any(map(operator.lt, counts, min_extents, strict=True)):
        return None
    if has_loops(term):
        return None

    filters = [loop.condition for loop in reduction.loops if loop.condition]
    operand_filters = [
        [condition for condition in filters if free_symbols[condition].isdisjoint(other)]
        for other in reversed(free_axes)
    ]
    if find_reads(*filters) or any(
        can_fault(condition) or condition not in operand_filters[0] + operand_filters[1] for condition in filters
    ):
        return None
    accesses = [get_write_access(stage), *analysis.get_accesses(stage)]
    k = _make_axis_group(loops, accesses, analysis)
    operands = []
    for value, operand_axes, conditions in zip(
        _narrow_byte_operands(a, b, counts[2]), free_axes, operand_filters, strict=True
    ):
        if len(conditions) < len(filters) and not is_safe_to_speculate(value, stage, analysis, conditions):
            return None
        axis_group = _make_axis_group(operand_axes, accesses, analysis)
        is_k_contiguous = (
            get_operand_stride(value, k.names[-1], analysis) == 1
            and get_operand_stride(value, axis_group.names[-1], analysis) != 1
        )
        if conditions:
            value = Branch(value.dtype, reduce(lambda x, y: apply("and", x, y), conditions), value, zero(value.dtype))
        operands.append(Operand(value, axis_group, is_k_contiguous))
    batch = {axis: extent for axis, extent in axes.items() if axis not in free_axes[0] | free_axes[1]}
    is_zero_padded = stage.dtype.is_float and any(len(conditions) < len(filters) for conditions in operand_filters)
    batch_axes = AxisGroup(tuple(batch.values()), (), tuple(batch))
    contraction = Contraction(stage, batch_axes, k, operands[0], operands[1], is_zero_padded, scaling)
    is_dot_products = (
        find_thin_operand(contraction, analysis) is contraction.b and contraction.b.is_k_contiguous
    )  # what `passes.gemv` produces
    return None if is_dot_products else contraction


def _split_scale_factor(stage: Stage, reduction: Reduce, analysis: ProgramAnalysis) -> tuple[Expr, Scaling | None]:
    """Split a loop-invariant last factor off the term, as in `q * k / sqrt(d)`. Return the rest and the scaling."""
    term, free_symbols, loop_vars = strip_names(reduction.body), FreeSymbols(), {loop.var for loop in reduction.loops}
    if term.dtype.is_float and isinstance(term, Apply) and term.op in ("mul", "div"):
        rest, factor = term.args if term.op == "div" or loop_vars & free_symbols[term.args[0]] else reversed(term.args)
        is_invariant = loop_vars.isdisjoint(free_symbols[factor]) and not has_loops(factor)
        if is_invariant and (
            not any(loop.condition for loop in reduction.loops) or is_safe_to_speculate(factor, stage, analysis)
        ):
            return strip_names(rest), Scaling(term.op, factor)
    return term, None


def is_safe_to_speculate(value: Expr, stage: Stage, analysis: ProgramAnalysis, conditions: Sequence[Expr] = ()) -> bool:
    """Return whether `value` may be evaluated at indices where a filter other than `conditions` drops the term."""
    sizes, bounds = analysis.sizes, analysis.sizes.get_bounds(stage)
    margins = [ZERO]  # each is non-negative where `conditions` hold
    for condition in conditions:
        match condition:
            case Apply(op="lt", args=(Index(poly=position), Index(poly=limit))):  # as in the last chunk of a split sum
                margins.append(limit - 1 - position)

    def is_in_range(subscript: Expr, extent: Poly) -> bool:
        return (
            isinstance(subscript, Index)
            and not sizes.may_divide_negative(subscript.poly, bounds)
            and sizes.get_interval(subscript.poly, bounds)[0] >= 0
            and any(sizes.get_interval(subscript.poly + margin, bounds)[1] < sizes(extent) for margin in margins)
        )

    return not can_fault(value) and all(
        all(map(is_in_range, read.indices, analysis.tensors[read.tensor].shape, strict=True))
        for read in find_reads(value)
    )


def find_thin_operand(contraction: Contraction, analysis: ProgramAnalysis) -> Operand | None:
    """Return the operand with so few rows or columns that one dot product per result beats packing, if there is one."""
    sizes, reduction = analysis.sizes, contraction.stage.body
    assert isinstance(reduction, Reduce)
    thin, wide = sorted((contraction.a, contraction.b), key=lambda operand: sizes(operand.axes.count))
    has_plain_loop = len(reduction.loops) == 1 and not reduction.loops[0].condition and sizes(contraction.k.count) >= 32
    is_thin = (
        sizes(thin.axes.count) <= analysis.heuristics.max_gemv_width < sizes(wide.axes.count) and wide.is_k_contiguous
    )
    return thin if has_plain_loop and is_thin else None


def _make_axis_group(variables: dict[str, Poly], accesses: Sequence[Access], analysis: ProgramAnalysis) -> AxisGroup:
    """Group `variables`, merging as many of the last ones into `inner` as keeps the `accesses` linear."""
    loops, start = list(variables.items()), len(variables) - 1
    extents = tuple(variables.values())
    while start > 0:
        width = analysis.sizes.count_elements(extents[start:])
        # A narrow group is worth merging even if the filters then need divisions.
        considered = [access for access in accesses if access.tensor or width >= 16]
        if width >= analysis.heuristics.min_axis_group_width and not can_collapse_loops(
            considered, loops[start - 1 :], analysis.sizes
        ):
            break
        start -= 1
    return AxisGroup(extents[:start], extents[start:], tuple(variables))


def get_operand_stride(value: Expr, var: str, analysis: ProgramAnalysis) -> int | None:
    """Return the stride of `var` in the largest tensor that `value` reads."""
    tensors = [(analysis.tensors[read.tensor], read) for read in find_reads(value)]
    if not tensors:
        return None
    tensor, read = max(tensors, key=lambda pair: analysis.sizes.count_bytes(pair[0]))
    return analysis.sizes.try_evaluate(
        analysis.sizes.recombine_divmod(get_read_offset(read, tensor)).get_coefficient(var)
    )


def get_narrow_source(value: Expr) -> Expr | None:
    """Return the float16 or bfloat16 value that `value` was widened from, if any."""
    match strip_names(value):
        case Cast(dtype=DType.FLOAT32, value=inner) if inner.dtype in (DType.FLOAT16, DType.BFLOAT16):
            return inner
        case Branch(condition=condition, then=then, otherwise=Const(value=0)) if inner_then := get_narrow_source(then):
            return Branch(inner_then.dtype, condition, inner_then, zero(inner_then.dtype))
    return None


def get_byte_source(value: Expr) -> Expr | None:
    """Return the 8-bit integer that `value` was widened from, if any."""
    match strip_names(value):
        case Cast(value=inner) if value.dtype.is_integer and inner.dtype.bits == 8 and not inner.dtype.is_float:
            return inner
        case Cast(value=inner) if value.dtype.kind == inner.dtype.kind == "int":  # int8 with uint8 is first int16
            return get_byte_source(inner)
    return None


def _narrow_byte_operands(a: Expr, b: Expr, term_count: int) -> tuple[Expr, Expr]:
    """Return byte operands as int32 if the sum of `term_count` products cannot overflow that; otherwise unchanged."""
    if (x := get_byte_source(a)) and (y := get_byte_source(b)) and term_count <= MAX_INT32_TERMS:
        return cast(x, DType.INT32), cast(y, DType.INT32)
    return a, b
