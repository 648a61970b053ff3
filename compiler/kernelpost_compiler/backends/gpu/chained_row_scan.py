"""The chained scan of contiguous lines. A tile is a span of one line, and each warp takes a part of it.

    for item in this thread's vectors: prefixes[item] = running + a scan across the warp
    store(carry + (the earlier warps' total + prefixes))

Invariant: only the first warp waits for earlier tiles. See also `chained_scan`.
"""

from typing import override

from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.backends.gpu.chained_scan import THREADS, WARPS, ChainedScan
from kernelpost_compiler.backends.gpu.tile_totals import TileTotals
from kernelpost_compiler.backends.gpu.warp_scan import scan_across_threads
from kernelpost_compiler.emit.stages import emit_epilogue
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ZERO, Poly, multiply_polys
from kernelpost_compiler.ir.values import Buffer, Value
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.scan import MAX_VECTORIZED_CHUNK_LENGTH

MAX_ITEMS = 16
MIN_EXTENT = 8193
"""One warp scans a shorter line."""
MAX_LINES_PER_UNIT = 8
"""With more lines for each multiprocessor, one warp for each line fills the device."""


class ChainedRowScan(ChainedScan):
    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        super().__init__(group, lowering)
        self.line_count, extent = multiply_polys(self.outer_shape), self.sizes(self.extent)
        itemsizes = [tensor.dtype.itemsize for tensor in lowering.tensors.values() if tensor.name in group.stored]
        self.lanes = min(8, lowering.target.vector_bytes // max(itemsizes, default=4))
        if self.sizes(self.line_count) > 1:  # every line must start at an aligned address
            self.lanes = min(self.lanes, extent & -extent)
        self.items = min(MAX_ITEMS, self.terms_per_thread // self.lanes)

    @override
    def is_profitable(self) -> bool:
        extent, line_count = self.sizes(self.extent), self.sizes(self.line_count)
        has_few_lines = line_count <= MAX_LINES_PER_UNIT * self.lowering.target.compute_units
        return not self.inner_shape and extent >= MIN_EXTENT and (has_few_lines or extent > MAX_VECTORIZED_CHUNK_LENGTH)

    @override
    def emit(self) -> None:
        warp_length = self.items * WARP_SIZE * self.lanes
        tiles = self.extent.ceildiv(WARPS * warp_length)
        totals = TileTotals(self, self.line_count, tiles, radix=WARP_SIZE, columns=1)
        thread, task = self.start_kernel(totals)
        emitter = self.emitter
        line, tile = (task // tiles, task % tiles) if self.outer_shape else (ZERO, task)
        first = (tile * WARPS + thread // WARP_SIZE) * warp_length + thread % WARP_SIZE * self.lanes
        values = emitter.declare_array("values", self.stage.dtype, self.items * self.lanes)
        self._load_terms(values, line, first)
        warp_total = self._scan_items(values, thread)
        earlier_warps, tile_total = self.scan_across_warps(warp_total, thread, columns=1)
        shared_carry = emitter.declare_array("carry", self.stage.dtype, 1, "shared")
        with emitter.emit_if(emitter.emit_less_than(thread, WARP_SIZE)):
            carry = totals.emit_carry(
                line, tile, tile_total, thread, lambda total: self._scan_in_warp(total, thread)[1]
            )
            with emitter.emit_if(emitter.emit_index(thread).eq(0)):
                emitter.store_vector(shared_carry, ZERO, carry, 1)
        emitter.add(Barrier())
        carry = emitter.let("carry", emitter.load_vector(shared_carry, ZERO, 1))
        self._store_results(values, line, first, carry, earlier_warps)
        emitter.finish_kernel(self.sizes(self.line_count * tiles), THREADS)

    def _scan_in_warp(self, terms: Value, thread: Poly) -> tuple[Value, Value]:
        return scan_across_threads(self, terms, None, thread, WARP_SIZE, THREADS)

    def _get_start(self, first: Poly, item: Poly) -> Poly:
        """Return the index within its line of the first lane of a thread's `item`."""
        return first + item * WARP_SIZE * self.lanes

    def _load_terms(self, values: Buffer, line: Poly, first: Poly) -> None:
        """Fill `values` with this thread's terms. Past the end of the line they are repeats, which no result uses."""
        emitter, lanes, tail_start = self.emitter, self.lanes, self.extent // self.lanes * self.lanes
        with emitter.emit_loop("item", 0, self.items, unroll=0) as item:
            index = self._get_start(first, item).min(tail_start - lanes) + get_lane_index(lanes)
            self._store_item(values, item, self._emit_term(self._get_position(line, index), lanes))
        if self.sizes(self.extent) % lanes:
            with emitter.emit_loop("item", 0, self.items, unroll=0) as item:
                with emitter.emit_if(emitter.emit_index(self._get_start(first, item) - tail_start).eq(0)):
                    index = (tail_start + get_lane_index(lanes)).min(self.extent - 1)
                    self._store_item(values, item, self._emit_term(self._get_position(line, index), lanes))

    def _scan_items(self, values: Buffer, thread: Poly) -> Value:
        """Replace `values` by their running totals within the warp, and return the warp's total."""
        emitter = self.emitter
        running = emitter.declare_variable("running", self.identity)
        with emitter.emit_loop("item", 0, self.items, unroll=0) as item:
            prefixes, total = self._scan_in_warp(self._load_item(values, item), thread)
            self._store_item(values, item, self.combine(running, prefixes))
            emitter.assign(running, self.combine(running, total))
        return running

    def _store_results(self, values: Buffer, line: Poly, first: Poly, carry: Value, earlier_warps: Value) -> None:
        emitter, lanes, tail_start = self.emitter, self.lanes, self.extent // self.lanes * self.lanes
        with emitter.emit_loop("item", 0, self.items, unroll=0) as item:
            start = self._get_start(first, item)
            result = self.combine(carry, self.combine(earlier_warps, self._load_item(values, item)))
            result = emitter.let("result", result)
            with emitter.emit_if(emitter.emit_less_than(start, tail_start)):
                emit_epilogue(
                    emitter, self.rows, self._get_position(line, start + get_lane_index(lanes)), lanes, result
                )
            if self.sizes(self.extent) % lanes:
                with emitter.emit_else():
                    for lane in range(lanes - 1):
                        with emitter.emit_if(emitter.emit_less_than(start + lane, self.extent)):
                            position = self._get_position(line, start + lane)
                            emit_epilogue(emitter, self.rows, position, 1, result.extract_lanes(lane))

    def _load_item(self, values: Buffer, item: Poly) -> Value:
        offset = item * self.lanes + get_lane_index(self.lanes)
        return self.emitter.let("values", self.emitter.load_vector(values, offset, self.lanes))

    def _store_item(self, values: Buffer, item: Poly, value: Value) -> None:
        self.emitter.store_vector(values, item * self.lanes + get_lane_index(self.lanes), value, self.lanes)
