"""The base of the `scatter_add` templates: chunks of the terms add into copies of the result, which are then summed.

  partials[copy, row] = 0
  partials[term // chunk, key[term]] += value[term]
  result[row] = sum(partials[copy, row] for copy)

Invariant: a float accumulator takes at most `MAX_TERMS_PER_COPY` terms at the result's precision. Where that would need
too many copies, float32 accumulates in float64; and if there is no wider type, the rounding errors are summed in a
second set of copies.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

from kernelpost_compiler.emit.blocked_sum import is_float_sum
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.exprs import cast, make_counted_loop, make_unique_name, read, zero
from kernelpost_compiler.ir.poly import ZERO, Poly, multiply_polys, unflatten_index
from kernelpost_compiler.ir.tensor import Expr, Reduce, Scatter, Stage
from kernelpost_compiler.ir.values import Value, call, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_schemas.dtypes import DType

MAX_TERMS_PER_COPY = 3072
"""Summing the copies adds at most 1,024 more additions to the path of a term."""


class ScatterEmitter:
    """The steps that every method of computing a scatter uses."""

    emitter: Emitter
    """The kernel under construction."""
    partials: Stage

    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        self.group, self.lowering, self.sizes, self.emit_group = group, lowering, lowering.sizes, lowering.emit_group
        self.stage = group.stages[0]
        assert isinstance(self.stage.body, Scatter)
        self.scatter, self.width = self.stage.body, multiply_polys(self.stage.shape[1:])

    def _add_partials(self, copies: Poly, dtype: DType) -> None:
        """Register `partials`, which holds `copies` of the result. Emitting that stage fills it with zeros."""
        stage, copy = self.stage, make_unique_name("copy", {*self.sizes.values, *self.stage.axes})
        self.partials = self.lowering.add_stage(
            f"{stage.name}.parts", (copies, *stage.shape), (copy, *stage.axes), zero(dtype)
        )

    def _emit_sum_of_partials(self) -> None:
        """Emit the group, with the sum of the copies in `partials` as the scatter's value."""
        stage, partials = self.stage, self.partials
        total: Expr = read(partials, (ZERO, *stage.axes))
        if self.sizes(partials.shape[0]) > 1:
            over_copies = make_counted_loop(partials.axes[0], partials.shape[0])
            total = Reduce(partials.dtype, "sum", (over_copies,), read(partials, partials.axes))
        stages = []
        if isinstance(total, Reduce) and partials.dtype is not stage.dtype:
            stages.append(self.lowering.add_stage(f"{stage.name}.sum", stage.shape, stage.axes, total))
            total = read(stages[0], stage.axes)
        self._emit_result(*stages, replace(stage, body=cast(total, stage.dtype)))

    def _emit_result(self, *stages: Stage) -> None:
        self.emit_group(Group((*stages, *self.group.stages[1:]), self.group.stored))

    def _emit_key(self, term: Poly, lanes: int = 1) -> Value:
        """Return the row of `term`, which is in range even if its key is not."""
        return self.emitter.emit_expr(self.scatter.key, Point(self.stage, {self.scatter.var: term}, lanes))

    def _emit_row_index(self, term: Poly) -> Poly:
        return self.emitter.bind_symbol("row", self._emit_key(term))

    def _emit_term(self, term: Poly, column: Poly, lanes: int) -> Value:
        values = dict(zip(self.stage.axes[1:], unflatten_index(column, self.stage.shape[1:]), strict=True))
        point = Point(self.stage, {self.scatter.var: term, **values}, lanes)
        return self.emitter.emit_expr(self.scatter.body, point).cast(self.partials.dtype)


class ScatterTemplate(ScatterEmitter, ABC):
    def emit(self) -> None:
        stage, scatter, sizes, lowering = self.stage, self.scatter, self.sizes, self.lowering
        if sizes.count_elements(stage.shape) == 0:  # there is nothing to add, but a key may still be out of range
            self.emit_group(
                Group.of(lowering.add_stage(f"{stage.name}.keys", [scatter.extent], [scatter.var], scatter.key))
            )
            return
        term_count = sizes(scatter.extent)
        requested_copies = self._get_requested_copies(term_count)
        affordable_copies = term_count // (8 * sizes(stage.shape[0]))
        avoids_float64 = stage.dtype is DType.FLOAT32 and requested_copies <= 3 * affordable_copies
        length = ceildiv(
            term_count, max(1, requested_copies if avoids_float64 else min(requested_copies, affordable_copies))
        )
        if self._try_without_copies(length):
            return
        self.length, self.copies = (
            sizes.define_size("chunk", length),
            sizes.define_size("copies", ceildiv(term_count, length)),
        )
        uses_float64 = stage.dtype is DType.FLOAT32 and length > MAX_TERMS_PER_COPY and lowering.target.float64
        dtype = DType.FLOAT64 if uses_float64 else stage.dtype
        self.is_compensated = is_float_sum(scatter) and length > MAX_TERMS_PER_COPY and not uses_float64
        self._add_partials(self.copies * (2 if self.is_compensated else 1), dtype)
        self.emit_group(Group.of(self.partials))
        self.emitter = Emitter(lowering, "scatter", Group.of(stage), temporaries=[self.partials])
        self._emit_additions()
        self._emit_sum_of_partials()

    @abstractmethod
    def _emit_additions(self) -> None:
        """Emit the kernel that adds each term to its row of `partials`."""

    def _get_requested_copies(self, term_count: int) -> int:
        return ceildiv(term_count, MAX_TERMS_PER_COPY)

    def _try_without_copies(self, chunk_length: int) -> bool:
        """Emit the whole group by another method, if that is better than chunks of `chunk_length` terms."""
        return False


def emit_rounding_error(a: Value, b: Value) -> Value:
    """Return the error of rounding `a + b` (Knuth's TwoSum), or 0 if that is not finite."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    return where(call("isfinite", error, dtype=DType.BOOL), error, 0)
