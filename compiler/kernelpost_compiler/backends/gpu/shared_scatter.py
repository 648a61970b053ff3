"""`scatter_add` into few rows, such as a histogram: each block sums a chunk of the terms in shared memory.

    table = 0; slot, column = divmod(thread, columns)
    for term in this slot's share of the chunk: table[key[term], slot % copies, column] += value[term, column]
    partials[chunk, row, column] = sum(table[row, copy, column] for copy)

A second kernel sums the chunks. Integers are added atomically, as 32-bit words with a carry. For floats each slot has
its own copy if that fits. Otherwise each thread sets its bit in a mask beside its cell, and the thread with the lowest
bit adds the terms of all of them in order.

Invariant: the order of float additions is fixed, and a cell takes at most `MAX_TERMS_PER_SLOT` of them.
"""

from typing import NamedTuple

from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.backends.gpu.memory_access import (
    MASK_BITS,
    emit_atomic_add,
    emit_clear,
    get_shared_array_bytes,
)
from kernelpost_compiler.emit.accumulators import apply_operation
from kernelpost_compiler.emit.kernel_builder import MAX_INT32_INDEX
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.integer_math import ceil_power_of_two, ceildiv, floor_power_of_two, round_up
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.sizes import CONSTANT_EXTENT_LIMIT
from kernelpost_compiler.ir.tensor import Cast, Const, Expr, Named
from kernelpost_compiler.ir.values import Buffer, Value, call, constant, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.scatter import ScatterEmitter
from kernelpost_schemas.dtypes import DType

MAX_THREADS = 256
MAX_TERMS_PER_SLOT = 2048
"""Summing the copies and the chunks adds fewer than 2,048 more additions to the path of a term."""
TERMS_PER_TRIP = 16
"""The terms that a thread loads before it adds any, so that their loads are in flight together."""
MIN_TERMS_PER_ROW = 64
"""A chunk has this many terms for each row if it can, so that `partials` adds little traffic."""
ATOMIC_TABLE_BYTES = 16 * 1024
"""Copies that only reduce the contention of atomic additions take at most this much shared memory."""


class SharedTable(NamedTuple):
    """The shape of a block's table, and the terms that it takes."""

    rows: int
    copies: int
    columns: int
    slots: int
    """A block has `slots * columns` threads."""
    chunk_length: int


def plan_shared_table(scatter: ScatterEmitter) -> SharedTable | None:
    """Return the table for `scatter`, or None if it does not fit or there are too few terms for each row."""
    sizes, target, dtype = scatter.sizes, scatter.lowering.target, scatter.stage.dtype
    row_count, width, term_count = map(sizes, (scatter.stage.shape[0], scatter.width, scatter.scatter.extent))
    threads = min(MAX_THREADS, floor_power_of_two(target.max_threads))
    columns = min(threads, width if width < CONSTANT_EXTENT_LIMIT else min(WARP_SIZE, ceil_power_of_two(width)))
    cell_bytes = 4 if _is_count(scatter.scatter.body) else dtype.itemsize
    available_cells = (get_shared_array_bytes(target) - threads * cell_bytes) // cell_bytes
    slots, copy_cells = floor_power_of_two(threads // columns), row_count * columns
    copies = min(slots, floor_power_of_two(available_cells // copy_cells))
    if not dtype.is_float:
        copies = floor_power_of_two(min(copies, WARP_SIZE // columns, ATOMIC_TABLE_BYTES // (copy_cells * cell_bytes)))
    elif copies == slots or 2 * copies * columns > WARP_SIZE:
        slots = copies
    else:
        available_cells = available_cells * cell_bytes // (cell_bytes + MASK_BITS // 8)
        copies = floor_power_of_two(available_cells // copy_cells)
        slots = min(slots, MASK_BITS * copies)
    if copy_cells > available_cells:
        return None
    to_fill_device = ceildiv(term_count * ceildiv(width, columns), 8 * target.compute_units)
    to_use_every_unit = ceildiv(term_count * ceildiv(width, columns), target.compute_units)
    preferred_length = max(to_fill_device, min(MIN_TERMS_PER_ROW * row_count, to_use_every_unit), 4 * row_count)
    length = min(round_up(preferred_length, slots * TERMS_PER_TRIP), slots * MAX_TERMS_PER_SLOT)
    if length < min(term_count, 4 * row_count):
        return None
    rows = min(ceil_power_of_two(row_count), available_cells // (copies * columns))  # so that sizes share a kernel
    return SharedTable(rows, copies, columns, slots, length)


def _is_count(term: Expr) -> bool:
    """Return whether `term` is an integer that is always 0 or 1, so that a chunk's sums fit 32 bits."""
    if term.dtype.is_float:
        return False
    if isinstance(term, Cast | Named) and term.dtype is not DType.BOOL:
        return _is_count(term.value)
    return term.dtype is DType.BOOL or (isinstance(term, Const) and term.value in (0, 1))


class SharedScatter(ScatterEmitter):
    def __init__(self, group: Group, lowering: LoweringContext, table: SharedTable) -> None:
        super().__init__(group, lowering)
        self.table, dtype = table, self.stage.dtype
        self.length = self.sizes.define_size("chunk", table.chunk_length)
        self.chunks = self.sizes.define_size("chunks", ceildiv(self.sizes(self.scatter.extent), table.chunk_length))
        self._add_partials(self.chunks, dtype)
        emitter = self.emitter = Emitter(lowering, "scatter", Group.of(self.stage), temporaries=[self.partials])
        if self.sizes(self.scatter.extent) >= MAX_INT32_INDEX:
            emitter.index_type = DType.INT64
        names = ("table",) if dtype.is_float or _is_count(self.scatter.body) else ("low", "high")
        word, length = dtype if dtype.is_float else DType.UINT32, table.rows * table.copies * table.columns
        self.arrays = [emitter.declare_array(name, word, length, "shared") for name in names]
        self.thread = emitter.emit_thread_index()
        self.masks: Buffer | None = None
        if dtype.is_float and table.copies < table.slots:
            self.masks = emitter.declare_array("masks", DType.UINT32, length, "shared")
            self.terms = emitter.declare_array("terms", dtype, table.slots * table.columns, "shared")

    def emit(self) -> None:
        emitter, table = self.emitter, self.table
        threads, tiles = table.slots * table.columns, self.width.ceildiv(table.columns)
        block, thread = emitter.emit_block_index(), self.thread
        chunk, slot = block // tiles, thread // table.columns
        column = block % tiles * table.columns + thread % table.columns
        for array in filter(None, (*self.arrays, self.masks)):
            emit_clear(emitter, array, thread, threads)
        emitter.add(Barrier())
        self._add_chunk(chunk, slot, column.min(self.width - 1), thread % (table.copies * table.columns))
        emitter.add(Barrier())
        buffer, base = emitter.get_buffer(self.partials, written=True)
        with emitter.emit_if(emitter.emit_less_than(column, self.width)):
            with emitter.emit_loop("row", slot, self.stage.shape[0], table.slots) as row:
                total = self._sum_copies(row, thread % table.columns)
                emitter.store_vector(buffer, (chunk * self.stage.shape[0] + row) * self.width + column + base, total, 1)
        emitter.finish_kernel(self.sizes(self.chunks * tiles), threads)
        self._emit_sum_of_partials()

    def _add_chunk(self, chunk: Poly, slot: Poly, column: Poly, row_offset: Poly) -> None:
        """Add the terms of `chunk` that belong to `slot`, at `row_offset` within their rows of the table."""
        emitter, table, lanes = self.emitter, self.table, self._choose_lanes()
        trip_length, first = table.slots * TERMS_PER_TRIP, chunk * self.length
        term_count = self.length.min(self.scatter.extent - first)

        def add_terms(starts: list[Poly], lanes: int, is_active: Value | None = None) -> None:
            terms = [start + get_lane_index(lanes) for start in starts]
            keys = [emitter.let("key", self._emit_key(term, lanes).broadcast(lanes)) for term in terms]
            values = [emitter.let("term", self._emit_term(term, column, lanes).broadcast(lanes)) for term in terms]
            for key, value in zip(keys, values, strict=True):
                for lane in range(lanes):
                    row = emitter.bind_symbol("row", key.extract_lanes(lane))
                    addend = where(is_active, value, 0) if is_active else value.extract_lanes(lane)
                    self._add_term(row * table.copies * table.columns + row_offset, addend)

        remainder_start = first
        if not (self.masks and self.lowering.target.is_pocl):  # PoCL 3.1 miscompiles keys that outlive these barriers
            with emitter.emit_loop("trip", 0, term_count // trip_length, unroll=1) as trip:
                start = first + trip * trip_length + slot * lanes
                add_terms([start + item * table.slots * lanes for item in range(TERMS_PER_TRIP // lanes)], lanes)
            remainder_start += term_count // trip_length * trip_length
        with emitter.emit_loop("start", remainder_start, first + term_count, table.slots) as start:
            is_active = emitter.emit_less_than(
                start + slot, self.scatter.extent
            )  # every thread must reach each barrier
            add_terms([(start + slot).min(self.scatter.extent - 1)], 1, is_active)

    def _choose_lanes(self) -> int:
        """Return how many consecutive terms a thread loads at once."""
        accesses = self.lowering.get_accesses(self.stage)
        itemsize = max([access.dtype.itemsize for access in accesses], default=4)
        return min(8, self.lowering.target.vector_bytes // itemsize) if self.sizes(self.width) == 1 else 1

    def _add_term(self, offset: Poly, value: Value) -> None:
        emitter, (low, *upper_words) = self.emitter, self.arrays
        if self.masks:
            self._add_in_thread_order(self.masks, offset, emitter.let("term", value))
            return
        if value.dtype.is_float:
            emitter.store_vector(low, offset, emitter.load_vector(low, offset, 1) + value, 1)
            return
        addend = emitter.let("addend", value.cast(DType.UINT32))
        previous = emit_atomic_add(emitter, low, offset, addend)
        for high in upper_words:
            carry = (previous > ~addend).cast(DType.UINT32)
            high_addend = emitter.let("addend", (value.cast(DType.UINT64) >> 32).cast(DType.UINT32) + carry)
            with emitter.emit_if(high_addend.ne(0)):
                emit_atomic_add(emitter, high, offset, high_addend)

    def _add_in_thread_order(self, masks: Buffer, offset: Poly, value: Value) -> None:
        """Add the float `value` of every thread of the block to its cell at `offset`, which others may share."""
        emitter, (table,), stride = self.emitter, self.arrays, self.table.copies * self.table.columns
        bit = constant(1, DType.UINT32) << emitter.emit_index(self.thread // stride).cast(DType.UINT32)
        emit_atomic_add(emitter, masks, offset, bit)
        emitter.store_vector(self.terms, self.thread, value, 1)
        emitter.add(Barrier())
        others = emitter.declare_variable("others", emitter.load_vector(masks, offset, 1) ^ bit)
        emitter.add(Barrier())
        with emitter.emit_if((others & (bit - 1)).eq(0)):
            total = emitter.declare_variable("total", value)
            count = emitter.let("count", call("popcount", others).cast(DType.INT32))
            with emitter.emit_for("other", 0, count, unroll=1):
                lowest_bit = emitter.bind_symbol("lowest", call("popcount", ~others & (others - 1)))
                emitter.assign(
                    total, total + emitter.load_vector(self.terms, lowest_bit * stride + self.thread % stride, 1)
                )
                emitter.assign(others, others & (others - 1))
            emitter.store_vector(table, offset, emitter.load_vector(table, offset, 1) + total, 1)
            emitter.store_vector(masks, offset, constant(0, DType.UINT32), 1)
        emitter.add(Barrier())

    def _sum_copies(self, row: Poly, column: Poly) -> Value:
        """Return the sum of the table's copies. Each `row` starts at another copy, which avoids bank conflicts."""
        emitter, table, dtype = self.emitter, self.table, self.stage.dtype
        total = emitter.declare_variable("total", constant(0, dtype))
        with emitter.emit_loop("copy", 0, table.copies) as copy:
            offset = (row * table.copies + (row + copy) % table.copies) * table.columns + column
            value, *upper_words = (emitter.load_vector(array, offset, 1) for array in self.arrays)
            for high in upper_words:
                value = high.cast(DType.UINT64) << 32 | value.cast(DType.UINT64)
            emitter.assign(total, apply_operation("add", total, value.cast(dtype)))
        return total
