"""The `scatter_add` template for CPUs.

    for term in this work-item's chunk:
        if this work-item owns the row key[term]: partials[chunk, key[term]] += value[term]

With wide rows and no space for copies, the terms are sorted by row instead, and each row sums its own.

Invariant: each element of `partials` has one writer, so results are deterministic and need no atomics.
"""

from dataclasses import replace
from typing import override

from kernelpost_compiler.backends.cpu.vectorization import choose_cpu_lanes
from kernelpost_compiler.emit.accumulators import apply_operation
from kernelpost_compiler.emit.kernel_builder import MAX_INT32_INDEX
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.exprs import cast, read, substitute_variables, zero
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Loop, Reduce
from kernelpost_compiler.ir.values import Value
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.scatter import ScatterTemplate, emit_rounding_error
from kernelpost_schemas.dtypes import DType

MIN_SORTED_WIDTH = 16
"""From this row width, sorting the terms costs less than adding them to a copy."""


class CpuScatterTemplate(ScatterTemplate):
    @override
    def _get_requested_copies(self, term_count: int) -> int:
        copies = super()._get_requested_copies(term_count)
        return min(copies, 4 * self.lowering.target.compute_units) if self.stage.dtype.is_integer else copies

    @override
    def _try_without_copies(self, chunk_length: int) -> bool:
        term_count, is_wide = self.sizes(self.scatter.extent), self.sizes(self.width) >= MIN_SORTED_WIDTH
        if not (is_wide and chunk_length > term_count // 2 and term_count < MAX_INT32_INDEX):
            return False
        self._emit_result(replace(self.stage, body=self._emit_counting_sort()))
        return True

    def _emit_counting_sort(self) -> Reduce:
        """Emit a counting sort of the terms by row, and return a reduction in which each row sums its own terms."""
        stage, scatter, lowering, rows = self.stage, self.scatter, self.lowering, self.stage.shape[0]
        # Row `r` has the positions from `starts[r]` to `starts[r + 1]`. The sort writes all of `order`.
        starts = lowering.add_stage(f"{stage.name}.starts", [rows + 1], stage.axes[:1], zero(DType.INT32))
        order = lowering.add_stage(f"{stage.name}.order", [scatter.extent], [scatter.var], zero(DType.INT32))
        self.emit_group(Group.of(starts))
        emitter = self.emitter = Emitter(lowering, "sort", Group.of(stage), temporaries=[starts, order])
        (counts, base), (terms, first) = (emitter.get_buffer(temporary, written=True) for temporary in (starts, order))

        def add_to_count(row: Poly, amount: Value | int) -> Value:
            count = emitter.let("count", emitter.load_vector(counts, row + base, 1) + amount)
            emitter.store_vector(counts, row + base, count, 1)
            return count

        with emitter.emit_loop("term", 0, scatter.extent) as term:
            add_to_count(self._emit_row_index(term), 1)
        with emitter.emit_loop("row", 0, rows) as row:
            add_to_count(row + 1, emitter.load_vector(counts, row + base, 1))
        with emitter.emit_loop("back", 1, scatter.extent + 1) as reverse_index:
            position = emitter.bind_symbol(
                "place", add_to_count(self._emit_row_index(scatter.extent - reverse_index), -1)
            )
            emitter.store_vector(
                terms, position + first, emitter.emit_index(scatter.extent - reverse_index).cast(DType.INT32), 1
            )
        emitter.finish_kernel(1)

        start, stop = (cast(read(starts, [Poly.of(stage.axes[0]) + offset]), DType.INT64) for offset in (0, 1))
        body = substitute_variables(scatter.body, {scatter.var: read(order, [scatter.var])})
        return Reduce(stage.dtype, "sum", (Loop(scatter.var, start, stop),), body)

    def _emit_additions(self) -> None:
        """Work-items that share a copy each own a range of its rows."""
        emitter, sizes, rows = self.emitter, self.sizes, self.stage.shape[0]
        lanes = choose_cpu_lanes(self.lowering.target, sizes(self.width))
        owners = ceildiv(self.lowering.target.compute_units, sizes(self.copies)) if lanes >= 8 else 1
        rows_per_owner, count = (
            sizes.define_size("share", ceildiv(sizes(rows), owners)),
            sizes.define_size("owners", owners),
        )
        block = emitter.emit_block_index()
        copy, first_row = block // count, block % count * rows_per_owner
        buffer, base = emitter.get_buffer(self.partials, written=True)

        def add_vector(column: Poly, lanes: int) -> None:
            offset = (copy * rows + row) * self.width + column + base
            old = emitter.let("old", emitter.load_vector(buffer, offset, lanes))
            value = emitter.let("term", self._emit_term(term, column, lanes))
            emitter.store_vector(buffer, offset, apply_operation("add", old, value), lanes)
            if self.is_compensated:
                offset += self.copies * rows * self.width
                emitter.store_vector(
                    buffer, offset, emitter.load_vector(buffer, offset, lanes) + emit_rounding_error(old, value), lanes
                )

        with emitter.emit_loop(
            "term", copy * self.length, (copy * self.length + self.length).min(self.scatter.extent)
        ) as term:
            row = self._emit_row_index(term)
            with emitter.emit_if(
                ~emitter.emit_less_than(row, first_row) & emitter.emit_less_than(row, first_row + rows_per_owner)
                if owners > 1
                else None
            ):
                with emitter.emit_loop("vector", 0, self.width // lanes) as vector:
                    add_vector(vector * lanes + get_lane_index(lanes), lanes)
                if sizes(self.width) % lanes:
                    with emitter.emit_loop("column", self.width // lanes * lanes, self.width) as column:
                        add_vector(column, 1)
        emitter.finish_kernel(sizes(self.copies) * owners)
