"""The base class of all matmul templates: it evaluates operands and emits the epilogue.

Invariant: if scaling or zero padding makes a result non-finite, it is recomputed term by term as the spec wrote it.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

from kernelpost_compiler.analysis.contraction import AxisGroup, Contraction
from kernelpost_compiler.emit.accumulators import apply_operation
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.prefetch import prefetch_read
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue
from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import apply, index, make_unique_name, substitute_variables, zero
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly
from kernelpost_compiler.ir.tensor import Branch, Expr, Stage
from kernelpost_compiler.ir.values import Value, call, fma
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group
from kernelpost_schemas.dtypes import DType


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    return fma(a, b, total) if total.dtype.is_float else apply_operation("add", total, apply_operation("mul", a, b))


class MatmulTemplate:
    """A template for a batch of `m` by `n` results, each a sum over `k`."""

    emitter: Emitter
    batch: dict[str, Poly]
    """The values of the batch variables in the current block."""

    def __init__(self, group: Group, lowering: LoweringContext, contraction: Contraction) -> None:
        self.group, self.contraction = group, contraction
        self.lowering, self.sizes = lowering, lowering.sizes
        self.stage, self.m, self.n, self.k = contraction.stage, contraction.a.axes, contraction.b.axes, contraction.k
        self.rows = RowSpace.of(group.stages, self.sizes)

    def add_packed_stage(self, value: Expr, rows: AxisGroup, columns: AxisGroup, multiple: int = 1) -> Stage:
        """Add a stage that holds `value` as dense matrices, with each row zero-padded to a `multiple` of elements."""
        taken = self.sizes.get_used_names(self.stage)
        axes = [make_unique_name(name, taken) for name in ("batch", "row", "column")]
        batch, row, column = map(Poly.of, axes)
        is_batched = not FreeSymbols()[value].isdisjoint(self.contraction.batch.names)
        value = substitute_variables(
            value, self.contraction.batch.bind_index(batch) | rows.bind_index(row) | columns.bind_index(column)
        )
        if self.sizes(columns.count) % multiple:
            value = Branch(value.dtype, apply("lt", index(column), index(columns.count)), value, zero(value.dtype))
        shape = (
            self.contraction.batch.count if is_batched else ONE,
            rows.count,
            columns.count.ceildiv(multiple) * multiple,
        )
        return self.lowering.add_stage(f"{self.stage.name}.packed", shape, axes, value)

    def begin_kernel(self, *packed: Stage, are_fused: bool = False) -> Emitter:
        """Emit the kernels that compute the `packed` stages, and open the matmul kernel.

        If `are_fused`, consecutive stages of one shape share a kernel.
        """
        for _, members in groupby(packed, key=lambda stage: stage.shape if are_fused else stage):
            stages = tuple(members)
            self.lowering.emit_group(Group(stages, frozenset(stage.name for stage in stages)))
        self.emitter = Emitter(self.lowering, "matmul", self.group, temporaries=packed)
        return self.emitter

    def emit_operand(self, value: Expr, values: Mapping[str, Poly], lanes: int) -> Value:
        """Return `lanes` elements of the operand expression `value`, at the variable `values` in the current batch."""
        return self.emitter.emit_expr(value, self._make_point(values, lanes)).broadcast(lanes)

    def prefetch_operand(self, value: Expr, values: Mapping[str, Poly]) -> None:
        for read in find_reads(value):
            prefetch_read(self.emitter, read, self._make_point(values, 1).values)

    def _make_point(self, values: Mapping[str, Poly], lanes: int) -> Point:
        return Point(self.stage, {**dict.fromkeys(self.stage.axes, ZERO), **self.batch, **values}, lanes)

    def provide_other_products(self, totals: Sequence[Value]) -> None:
        """Make `totals` the values of the stages that follow the first, for the next `emit_results`."""
        for stage, total in zip(self.group.stages[1:], totals, strict=False):
            self.emitter.overrides[stage.body] = self.emitter.let("total", total).cast(stage.dtype)

    def emit_results(self, values: Mapping[str, Poly], total: Value) -> None:
        """Emit the rest of the group for the sums `total`, at the `values` of the variables of `m` and `n`."""
        emitter, lanes = self.emitter, total.lanes
        total = total.cast(self.stage.dtype)
        if scaling := self.contraction.scaling:
            total = call(scaling.op, total, self.emit_operand(scaling.factor, values, lanes)) + 0  # a sum is never -0.0
        if self.contraction.is_zero_padded or self.contraction.scaling:  # either can make a finite sum non-finite
            total = emitter.declare_variable("total", total)
            needs_recomputation = (
                ~call("isfinite", total, dtype=DType.BOOL) if self.contraction.scaling else total.ne(total)
            )
            with emitter.emit_if(emitter.emit_any_lane(needs_recomputation)):
                emitter.assign(total, self.emit_operand(self.stage.body, values, lanes))
        position = [{**self.batch, **values}[axis] for axis in get_non_unit_axes(self.stage, self.sizes)]
        emit_epilogue(emitter, self.rows, position, lanes, total)

    def emit_results_if_in_bounds(self, row: Poly, vector: Poly, total: Value) -> None:
        """As `emit_results`, for a `row` and a `vector` of a tile that may extend past the edges of the result."""
        emitter, lanes = self.emitter, total.lanes
        with emitter.emit_if(
            emitter.emit_less_than(row, self.m.count) & emitter.emit_less_than(vector * lanes, self.n.count)
        ):
            self.emit_results(self.m.bind_vector(row) | self.n.bind_vector(vector, lanes), emitter.let("total", total))
