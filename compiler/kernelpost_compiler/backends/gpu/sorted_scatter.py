"""Float `scatter_add` into many rows: the terms are sorted by row, and each row sums its own.

    spans[k] = the sum of the sorted terms k * SPAN to (k + 1) * SPAN, if they all belong to one row
    result[row] = sum(its terms before its first whole span) + sum(its spans) + sum(its terms after them)

Spans of spans follow until few are left, so that no thread sums a long row alone.

Invariant: each term is evaluated once, and the order of the additions depends only on the keys.
"""

from collections.abc import Sequence
from dataclasses import replace

from kernelpost_compiler.backends.gpu.radix_sort import RadixSort
from kernelpost_compiler.ir.exprs import apply, cast, index, make_unique_name, read, substitute_variables, zero
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Branch, Expr, Loop, Reduce, Stage
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.scatter import ScatterEmitter
from kernelpost_schemas.dtypes import DType

SPAN = 128
MAX_SERIAL_TERMS = 512


class SortedScatter(ScatterEmitter):
    def emit(self) -> None:
        stage, scatter, sort = self.stage, self.scatter, RadixSort(self.group, self.lowering)
        rows, order = sort.emit_sort()
        starts = sort.emit_row_starts(rows)
        levels = [substitute_variables(scatter.body, {scatter.var: read(order, [scatter.var])})]
        while self.sizes(scatter.extent) // SPAN ** (len(levels) - 1) > MAX_SERIAL_TERMS:
            spans = self._emit_spans(levels[-1], rows, SPAN ** len(levels))
            levels.append(read(spans, (scatter.var, *stage.axes[1:])))
        start, stop = (cast(read(starts, [Poly.of(stage.axes[0]) + offset]), DType.INT64) for offset in (0, 1))
        self._emit_result(replace(stage, body=self._sum_range(levels, start, stop)))

    def _emit_spans(self, term: Expr, rows: Stage, length: int) -> Stage:
        """Emit the sums of each `SPAN` values of `term`. Each sum covers `length` positions of the sorted `rows`."""
        stage, var = self.stage, self.scatter.var
        axis = make_unique_name("span", self.sizes.get_used_names(stage))
        span = Poly.of(axis)
        total = self._sum_terms(substitute_variables(term, {var: span * SPAN + Poly.of(var)}), index(0), index(SPAN))
        is_one_row = apply("eq", read(rows, [span * length]), read(rows, [span * length + length - 1]))
        shape, axes = (self.scatter.extent // length, *stage.shape[1:]), (axis, *stage.axes[1:])
        body = Branch(stage.dtype, is_one_row, total, zero(stage.dtype))
        spans = self.lowering.add_stage(f"{stage.name}.spans", shape, axes, body)
        self.emit_group(Group.of(spans))
        return spans

    def _sum_range(self, levels: Sequence[Expr], start: Expr, stop: Expr) -> Expr:
        """Return the sum of `levels[0]` from `start` to `stop`, taking its whole spans from `levels[1:]`."""
        if len(levels) == 1:
            return self._sum_terms(levels[0], start, stop)
        first_span = apply("floordiv", apply("add", start, index(SPAN - 1)), index(SPAN))
        stop_span = apply("maximum", first_span, apply("floordiv", stop, index(SPAN)))
        head = self._sum_terms(levels[0], start, apply("minimum", apply("mul", first_span, index(SPAN)), stop))
        tail = self._sum_terms(levels[0], apply("mul", stop_span, index(SPAN)), stop)
        return apply("add", apply("add", head, tail), self._sum_range(levels[1:], first_span, stop_span))

    def _sum_terms(self, term: Expr, start: Expr, stop: Expr) -> Reduce:
        return Reduce(self.stage.dtype, "sum", (Loop(self.scatter.var, start, stop),), term)
