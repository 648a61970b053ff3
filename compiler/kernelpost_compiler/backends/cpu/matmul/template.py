"""The matmul template for CPUs. A work-item packs a block of `b`, and multiplies slabs of `a` with it in register
tiles.

  for part in k:
      pack b[part, columns] into the L2 cache
      for slab in this work-item's rows:
          pack a[slab, part]
          for tile, panel: sums = 0; for step in part: sums += a * b; totals += sums
          after the last part: the epilogue of the slab

Invariant: the packed arrays are zero past the operands' edges, and each part of k is summed from zero.
"""

from collections.abc import Callable, Sequence

from kernelpost_compiler.backends.cpu.matmul.arithmetic import BfloatPairs, select_arithmetic
from kernelpost_compiler.backends.cpu.matmul.blocking import MAX_COLUMNS, ROW_PITCH, SLAB_ROWS, plan_blocking
from kernelpost_compiler.backends.cpu.matmul.packing import Packer, TermRange, Window
from kernelpost_compiler.backends.cpu.vectorization import choose_cpu_lanes
from kernelpost_compiler.emit.accumulators import apply_operation
from kernelpost_compiler.emit.prefetch import CACHE_LINE, emit_prefetch
from kernelpost_compiler.integer_math import ceildiv, round_up
from kernelpost_compiler.ir.kernel import InlineCode
from kernelpost_compiler.ir.lanes import LANE, get_lane_index
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly, unflatten_index
from kernelpost_compiler.ir.values import Buffer, Value, call, constant
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.matmul import MatmulTemplate
from kernelpost_compiler.templates.selection import match_group_contraction

PREFETCH_DISTANCE_STEPS = 8


def _make_register_clobber() -> InlineCode:
    """Clobber all vector registers. Otherwise LLVM may keep the packing loop's constants live and spill the
    accumulators.
    """
    lines = []
    for feature, first in (("__AVX__", 0), ("__AVX512F__", 16)):
        names = ", ".join(f'"ymm{number}"' for number in range(first, first + 16))
        lines += [f"#ifdef {feature}", f'__asm__ volatile("" ::: {names});', "#endif"]
    return InlineCode("\n".join(lines), ())


class CpuMatmul(MatmulTemplate):
    def emit(self) -> None:
        emitter, sizes, m, n, k = self.begin_kernel(), self.sizes, self.m, self.n, self.k
        self.arithmetic = arithmetic = select_arithmetic(self.contraction, self.lowering.target)
        self.blocking = blocking = plan_blocking(self.contraction, arithmetic, self.lowering)
        lines, span, band, length = (
            sizes.define_size(name, getattr(blocking, name)) for name in ("lines", "span", "band", "length")
        )
        self.pitch = sizes.define_size("pitch", round_up(blocking.lines * blocking.span, blocking.panel))
        self.is_k_split = blocking.length < sizes(k.count)

        slabs = m.count.ceildiv(blocking.slab)
        tasks = (self.contraction.batch.count, slabs.ceildiv(band), n.height.ceildiv(lines), n.width.ceildiv(span))
        batch, row_block, line, column_block = unflatten_index(emitter.emit_block_index(), tasks)
        self.batch = self.contraction.batch.bind_position(batch, ZERO)
        self.columns = Window.of(
            emitter,
            n,
            line * lines,
            lines,
            column_block * span,
            span,
            choose_cpu_lanes(self.lowering.target, blocking.span),
        )
        self.panels = self.columns.count.ceildiv(blocking.panel)

        packed_rows = max(
            ceildiv(blocking.length, arithmetic.terms_per_word),
            blocking.slab * (blocking.band if self.is_k_split else 1),
        )
        assert packed_rows * sizes(self.pitch) <= blocking.words, (
            f"{packed_rows} packed rows do not fit in {blocking.words} words"
        )
        self.a = Packer(
            self, arithmetic, self.contraction.a, emitter.declare_array("a", arithmetic.word, blocking.slab_words)
        )
        self.b = Packer(
            self, arithmetic, self.contraction.b, emitter.declare_array("b", arithmetic.word, blocking.words)
        )
        self.totals = emitter.declare_array("totals", arithmetic.total, blocking.words)

        with emitter.emit_loop("part", 0, k.count.ceildiv(length) if self.is_k_split else 1) as part:
            first, count = (part * length, length.min(k.count - part * length)) if self.is_k_split else (ZERO, k.count)
            self.terms = TermRange(
                first, count, count.ceildiv(arithmetic.terms_per_word), (sizes(k.count) - 1) % blocking.length + 1
            )
            if sizes.get_known_divisor(self.columns.count) % blocking.panel:
                self.b.clear(self.terms, self.pitch, self.columns.count, self.panels * blocking.panel, blocking.lanes)
            self.b.pack_k_major(self.columns, self.terms, self.pitch, blocking.lanes)
            self.bias_corrections = self._emit_bias_corrections() if arithmetic.bias else None
            with emitter.emit_loop("slab", 0, band.min(slabs - row_block * band)) as slab:
                self._emit_slab(
                    (row_block * band + slab) * blocking.slab, slab * blocking.slab if self.is_k_split else ZERO
                )
        emitter.finish_kernel(sizes.count_elements(tasks))

    def _emit_bias_corrections(self) -> Buffer:
        """Return an array with, for each packed column, minus its dot product with a row of biases."""
        emitter, arithmetic, lanes = self.emitter, self.arithmetic, self.blocking.lanes
        corrections = emitter.declare_array("starts", arithmetic.total, MAX_COLUMNS)
        with emitter.emit_loop("panel", 0, self.panels, unroll=1) as panel:
            columns = self._get_panel_columns(panel)
            sums = [emitter.declare_variable("gain", constant(0, arithmetic.total, lanes)) for _ in columns]
            with emitter.emit_loop("step", 0, self.terms.steps) as step:
                for column, total in zip(columns, sums, strict=True):
                    words = emitter.load_vector(self.b.buffer, step * self.pitch + column, lanes)
                    emitter.assign(
                        total, arithmetic.multiply_add(constant(arithmetic.bias, arithmetic.word), words, total)
                    )
            for column, total in zip(columns, sums, strict=True):
                emitter.store_vector(corrections, column, -total, lanes)
        return corrections

    def _get_panel_columns(self, panel: Poly) -> list[Poly]:
        width = self.blocking.panel
        return [panel * width + offset + LANE for offset in range(0, width, self.blocking.lanes)]

    def _emit_slab(self, first_row: Poly, totals_row: Poly) -> None:
        """Multiply the slab that starts at `first_row`. Its totals are stored from `totals_row`."""
        emitter, blocking, terms = self.emitter, self.blocking, self.terms
        if blocking.is_a_k_major:
            window = Window.of(emitter, self.m, ZERO, ONE, first_row, Poly.of(blocking.slab), blocking.lanes)
            first_row, rows = window.start, window.span
            with emitter.emit_if(emitter.emit_index(rows % blocking.tile_rows) > 0):
                self.a.clear(terms, Poly.of(SLAB_ROWS), rows, Poly.of(SLAB_ROWS), blocking.lanes)
            self.a.pack_k_major(window, terms, Poly.of(SLAB_ROWS), blocking.lanes)
        else:
            rows = (self.m.count - first_row).min(blocking.slab)
            self.a.pack_row_major(
                first_row, blocking.slab, terms, ROW_PITCH, choose_cpu_lanes(self.lowering.target, blocking.length)
            )

        with emitter.emit_loop("tile", 0, rows.ceildiv(blocking.tile_rows) if blocking.is_a_k_major else 1) as tile:
            self._emit_tile_rows(tile * blocking.tile_rows, totals_row)
        is_last = ~emitter.emit_less_than(terms.first + terms.count, self.k.count) if self.is_k_split else None
        with emitter.emit_if(is_last), emitter.emit_loop("row", 0, rows, unroll=1) as row:
            lanes = self.columns.lanes
            for slot, line, column in self.columns.iter_vectors(emitter):
                total = emitter.load_vector(
                    self.totals, (totals_row + row) * self.pitch + slot + get_lane_index(lanes), lanes
                )
                self.emit_results(
                    self.m.bind_index(first_row + row) | self.n.bind_position(line, column + get_lane_index(lanes)),
                    total,
                )

    def _emit_tile_rows(self, first: Poly, totals_row: Poly) -> None:
        emitter, arithmetic, count = self.emitter, self.arithmetic, self.blocking.tile_rows
        rows = [first + row for row in range(count)]
        if not (isinstance(arithmetic, BfloatPairs) and self.a.may_flush and self.b.may_flush):
            self._emit_register_tiles(rows, totals_row, arithmetic.multiply_add)
            return
        with emitter.emit_if(self.a.may_flush | self.b.may_flush):
            with emitter.emit_loop("row", first, first + count, unroll=1) as row:
                self._emit_register_tiles([row], totals_row, arithmetic.multiply_add_exactly)
        with emitter.emit_else():
            self._emit_register_tiles(rows, totals_row, arithmetic.multiply_add)

    def _emit_register_tiles(
        self, rows: Sequence[Poly], totals_row: Poly, multiply_add: Callable[[Value, Value, Value], Value]
    ) -> None:
        """Add the packed terms to the totals of these `rows` of the slab."""
        emitter, blocking, lanes = self.emitter, self.blocking, self.blocking.lanes
        if self.lowering.target.is_pocl:
            emitter.add(_make_register_clobber())
        with emitter.emit_loop("panel", 0, self.panels, unroll=1) as panel:
            columns, zeros = self._get_panel_columns(panel), constant(0, self.totals.dtype, lanes)
            initial_sums = [
                emitter.load_vector(self.bias_corrections, offset, lanes) if self.bias_corrections else zeros
                for offset in columns
            ]
            sums = [[emitter.declare_variable("sum", start) for start in initial_sums] for _ in rows]
            # Unless LLVM can prove that the loop runs at least once, it may copy the sums between registers per step.
            with emitter.emit_loop(
                "step",
                0,
                emitter.bind_symbol("steps", call("maximum", emitter.emit_index(self.terms.steps), 1)),
                unroll=1,
            ) as step:
                right = [
                    emitter.let("b", emitter.load_vector(self.b.buffer, step * self.pitch + offset, lanes))
                    for offset in columns
                ]
                if self.lowering.target.vector_bytes < CACHE_LINE:  # the hardware prefetcher cannot keep up
                    for offset in columns[::2]:
                        emit_prefetch(
                            emitter, self.b.buffer, (step + PREFETCH_DISTANCE_STEPS) * self.pitch + offset, to_l1=True
                        )
                for row, line in zip(rows, sums, strict=True):
                    offset = step * SLAB_ROWS + row if blocking.is_a_k_major else row * ROW_PITCH + step
                    left = emitter.let("a", emitter.load_vector(self.a.buffer, offset, 1))
                    for total, vector in zip(line, right, strict=True):
                        emitter.assign(total, multiply_add(left, vector, total))
            slots = [
                ((totals_row + row) * self.pitch + column, total)
                for row, line in zip(rows, sums, strict=True)
                for column, total in zip(columns, line, strict=True)
            ]
            if self.is_k_split:
                with emitter.emit_if(emitter.emit_index(self.terms.first) > 0):
                    for slot, total in slots:
                        emitter.assign(
                            total, apply_operation("add", total, emitter.load_vector(self.totals, slot, lanes))
                        )
            for slot, total in slots:
                emitter.store_vector(self.totals, slot, total, lanes)


def try_matmul(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group` if it starts with a contraction."""
    if contraction := match_group_contraction(group, lowering):
        CpuMatmul(group, lowering, contraction).emit()
    return contraction is not None
