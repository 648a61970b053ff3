"""The chained scan along an outer axis. A tile is a span of 32 adjacent lines, and each warp takes a part of the span.

    for item in this warp's part: prefixes[item] = prefixes[item - 1] + term[item, this thread's line]
    store(carry + (the earlier warps' total + prefixes))

Invariant: threads past the last line repeat it, and store the same values. See also `chained_scan`.
"""

from typing import override

from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.backends.gpu.chained_scan import THREADS, WARPS, ChainedScan
from kernelpost_compiler.backends.gpu.tile_totals import TileTotals
from kernelpost_compiler.emit.stages import emit_epilogue
from kernelpost_compiler.ir.poly import multiply_polys, unflatten_index
from kernelpost_compiler.templates.scan import MAX_CHUNK_LENGTH

MIN_WIDTH = WARP_SIZE // 2
MIN_EXTENT = 129
"""One thread scans a shorter line."""
MAX_LINES_PER_UNIT = 512
"""With more lines for each multiprocessor, one thread for each line fills the device."""


class ChainedColumnScan(ChainedScan):
    @override
    def is_profitable(self) -> bool:
        extent, width = self.sizes(self.extent), self.sizes.count_elements(self.inner_shape)
        line_count = width * self.sizes.count_elements(self.outer_shape)
        has_few_lines = line_count <= MAX_LINES_PER_UNIT * self.lowering.target.compute_units
        return width >= MIN_WIDTH and extent >= MIN_EXTENT and (has_few_lines or extent > MAX_CHUNK_LENGTH)

    @override
    def emit(self) -> None:
        width, items, outer_count = (
            multiply_polys(self.inner_shape),
            self.terms_per_thread,
            multiply_polys(self.outer_shape),
        )
        tiles, strips = self.extent.ceildiv(WARPS * items), width.ceildiv(WARP_SIZE)
        totals = TileTotals(self, outer_count * strips, tiles, radix=WARPS, columns=WARP_SIZE)
        thread, task = self.start_kernel(totals)
        emitter = self.emitter
        line, tile, strip = unflatten_index(task, (outer_count, tiles, strips))
        first, column = (
            (tile * WARPS + thread // WARP_SIZE) * items,
            (strip * WARP_SIZE + thread % WARP_SIZE).min(width - 1),
        )
        prefixes = emitter.declare_array("prefixes", self.stage.dtype, items)
        running = emitter.declare_variable("running", self.identity)
        with emitter.emit_loop("item", 0, items, unroll=0) as item:  # no result uses the repeats past the end
            term = self._emit_term(self._get_position(line, (first + item).min(self.extent - 1), column), 1)
            emitter.assign(running, self.combine(running, term))
            emitter.store_vector(prefixes, item, running, 1)
        earlier_warps, tile_total = self.scan_across_warps(running, thread, WARP_SIZE)
        carry = totals.emit_carry(
            line * strips + strip,
            tile,
            tile_total,
            thread,
            lambda total: self.scan_across_warps(total, thread, WARP_SIZE)[1],
        )
        with emitter.emit_loop("item", 0, items, unroll=0) as item:
            with emitter.emit_if(emitter.emit_less_than(first + item, self.extent)):
                in_tile = self.combine(earlier_warps, emitter.let("prefix", emitter.load_vector(prefixes, item, 1)))
                position = self._get_position(line, first + item, column)
                emit_epilogue(emitter, self.rows, position, 1, self.combine(carry, in_tile))
        emitter.finish_kernel(self.sizes(outer_count * tiles * strips), THREADS)
