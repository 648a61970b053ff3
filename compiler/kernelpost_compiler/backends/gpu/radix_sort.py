"""A stable radix sort of a scatter's terms by row, least significant digit first. For each digit:

    counts[digit, chunk] = how many terms of the chunk have the digit        # one kernel
    ends = cumsum(counts)                                                    # a scan
    for each tile of the chunk, with one term per thread:                    # one kernel
        set this thread's bit in masks[digit]
        sorted[positions[digit] + the count of lower bits in masks[digit]] = term
        positions[digit] += the count of all bits in masks[digit]

Invariant: the terms of one row keep their order, whatever the order in which threads and blocks run.
"""

from typing import NamedTuple

from kernelpost_compiler.backends.gpu.memory_access import (
    MASK_BITS,
    emit_atomic_add,
    emit_clear,
    get_shared_array_bytes,
)
from kernelpost_compiler.emit.kernel_builder import MAX_INT32_INDEX
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.integer_math import ceildiv, floor_power_of_two, round_up
from kernelpost_compiler.ir.exprs import read, zero
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Scan, Stage
from kernelpost_compiler.ir.values import Buffer, Value, call, constant, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.scatter import ScatterEmitter
from kernelpost_schemas.dtypes import DType

MAX_THREADS = 256
MAX_DIGIT_BITS = 10


class SortedTerms(NamedTuple):
    """For each position in sorted order, the term's row and its original index."""

    rows: Stage
    terms: Stage


class RadixSort(ScatterEmitter):
    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        super().__init__(group, lowering)
        target, sizes = lowering.target, self.sizes
        row_count, term_count = sizes(self.stage.shape[0]), sizes(self.scatter.extent)
        self.dtype = DType.INT32 if max(row_count, term_count) < MAX_INT32_INDEX else DType.INT64
        self.threads = min(MAX_THREADS, floor_power_of_two(target.max_threads))
        self.mask_words = ceildiv(self.threads, MASK_BITS)
        max_radix = get_shared_array_bytes(target) // (4 * self.mask_words + self.dtype.itemsize)
        self.row_bits = max(1, (row_count - 1).bit_length())
        pass_count = ceildiv(self.row_bits, min(MAX_DIGIT_BITS, max_radix.bit_length() - 1))
        self.digit_bits = ceildiv(self.row_bits, pass_count)
        self.radix = 1 << self.digit_bits
        length = round_up(max(2 * self.radix, ceildiv(term_count, 4 * target.compute_units)), self.threads)
        self.length = sizes.define_size("chunk", length)
        self.chunks = sizes.define_size("chunks", ceildiv(term_count, length))

    def emit_sort(self) -> SortedTerms:
        result: SortedTerms | None = None
        for shift in range(0, self.row_bits, self.digit_bits):
            counts = self._emit_counts(result, shift)
            running = Scan(self.dtype, counts.axes[0], read(counts, counts.axes))
            ends = self.lowering.add_stage(f"{self.stage.name}.ends", counts.shape, counts.axes, running)
            self.emit_group(Group.of(ends))
            result = self._emit_distribution(result, shift, ends)
        assert result
        return result

    def emit_row_starts(self, rows: Stage) -> Stage:
        """Emit a binary search in the sorted `rows` for each row's first position, and for the end of the last row."""
        starts = self._add_temporary("starts", self.stage.shape[0] + 1)
        emitter = self._start_kernel("search", rows, starts)
        row = (emitter.emit_block_index() * self.threads + emitter.emit_thread_index()).min(self.stage.shape[0])
        low = emitter.declare_variable("low", emitter.emit_index(0))
        high = emitter.declare_variable("high", emitter.emit_index(self.scatter.extent))
        step_count = self.sizes.define_size("steps", self.sizes(self.scatter.extent).bit_length())
        with emitter.emit_loop("step", 0, step_count), emitter.emit_if(low < high):
            middle = emitter.bind_symbol("middle", (low + high) >> 1)
            is_before = emitter.let("before", self._load(rows, middle) < emitter.emit_index(row))
            emitter.assign(low, where(is_before, emitter.emit_index(middle + 1), low))
            emitter.assign(high, where(is_before, high, emitter.emit_index(middle)))
        self._store(starts, row, low)
        emitter.finish_kernel(ceildiv(self.sizes(starts.shape[0]), self.threads), self.threads)
        return starts

    def _emit_counts(self, source: SortedTerms | None, shift: int) -> Stage:
        counts = self._add_temporary("counts", self.chunks * self.radix)
        emitter = self._start_kernel("count", counts)
        chunk, thread = emitter.emit_block_index(), emitter.emit_thread_index()
        table = emitter.declare_array("table", DType.UINT32, self.radix, "shared")
        emit_clear(emitter, table, thread, self.threads)
        emitter.add(Barrier())
        stop = (chunk * self.length + self.length).min(self.scatter.extent)
        with emitter.emit_loop("position", chunk * self.length + thread, stop, self.threads, unroll=4) as position:
            digit = self._emit_digit(self._load_row(source, position), shift)
            emit_atomic_add(emitter, table, digit, constant(1, DType.UINT32))
        emitter.add(Barrier())
        with emitter.emit_loop("digit", thread, self.radix, self.threads) as digit:
            self._store(counts, digit * self.chunks + chunk, emitter.load_vector(table, digit, 1))
        emitter.finish_kernel(self.sizes(self.chunks), self.threads)
        return counts

    def _emit_distribution(self, source: SortedTerms | None, shift: int, ends: Stage) -> SortedTerms:
        """Emit the kernel that moves the terms of `source`, or the scatter's own, into the order of one digit."""
        extent, threads = self.scatter.extent, self.threads
        result = SortedTerms(self._add_temporary("rows", extent), self._add_temporary("order", extent))
        emitter = self._start_kernel("sort", ends, *result)
        chunk, thread = emitter.emit_block_index(), emitter.emit_thread_index()
        masks = emitter.declare_array("masks", DType.UINT32, self.radix * self.mask_words, "shared")
        positions = emitter.declare_array("positions", self.dtype, self.radix, "shared")
        emit_clear(emitter, masks, thread, threads)
        with emitter.emit_loop("digit", thread, self.radix, threads) as digit:
            entry = digit * self.chunks + chunk
            start = where(emitter.emit_index(entry) > 0, self._load(ends, (entry - 1).max(0)), 0)
            emitter.store_vector(positions, digit, start.cast(self.dtype), 1)
        bit = emitter.let("bit", constant(1, DType.UINT32) << emitter.emit_index(thread % MASK_BITS).cast(DType.UINT32))
        stop = (chunk * self.length + self.length).min(extent)
        with emitter.emit_loop("tile", chunk * self.length, stop, threads) as tile:
            is_active = emitter.let("live", emitter.emit_less_than(tile + thread, extent))
            position = emitter.bind_symbol("position", emitter.emit_index((tile + thread).min(extent - 1)))
            row = self._load_row(source, position)
            term = emitter.let("term", self._load(source.terms, position) if source else emitter.emit_index(position))
            digit = self._emit_digit(row, shift)
            own_word = thread // MASK_BITS * self.radix + digit
            emitter.add(Barrier())
            with emitter.emit_if(is_active):
                emit_atomic_add(emitter, masks, own_word, bit)
            emitter.add(Barrier())
            rank, count = self._count_mask_bits(masks, digit, thread, bit)
            first = emitter.let("first", emitter.load_vector(positions, digit, 1))
            emitter.add(Barrier())
            with emitter.emit_if(is_active):
                destination = emitter.bind_symbol("destination", first + rank)
                self._store(result.rows, destination, row)
                self._store(result.terms, destination, term)
                emitter.store_vector(masks, own_word, constant(0, DType.UINT32), 1)
                with emitter.emit_if(rank.eq(0)):
                    emitter.store_vector(positions, digit, first + count, 1)
        emitter.finish_kernel(self.sizes(self.chunks), threads)
        return result

    def _count_mask_bits(self, masks: Buffer, digit: Poly, thread: Poly, bit: Value) -> tuple[Value, Value]:
        """Return how many threads before `thread` have `digit`, and how many in all."""
        emitter, own_word = self.emitter, self.emitter.emit_index(thread // MASK_BITS)
        rank, count = (emitter.declare_variable(name, constant(0, self.dtype)) for name in ("rank", "count"))
        with emitter.emit_loop("word", 0, self.mask_words, unroll=0) as word:
            mask = emitter.let("mask", emitter.load_vector(masks, word * self.radix + digit, 1))
            index = emitter.emit_index(word)
            lower_bits = where(index < own_word, mask, where(index.eq(own_word), mask & (bit - 1), 0))
            emitter.assign(rank, rank + call("popcount", lower_bits).cast(self.dtype))
            emitter.assign(count, count + call("popcount", mask).cast(self.dtype))
        return rank, count

    def _add_temporary(self, name: str, length: Poly) -> Stage:
        """Register a vector that one of the sort's kernels writes completely."""
        return self.lowering.add_stage(f"{self.stage.name}.{name}", [length], [self.scatter.var], zero(self.dtype))

    def _start_kernel(self, name: str, *temporaries: Stage) -> Emitter:
        self.emitter = Emitter(self.lowering, name, Group.of(self.stage), temporaries)
        if self.dtype is DType.INT64:
            self.emitter.index_type = DType.INT64
        return self.emitter

    def _load_row(self, source: SortedTerms | None, position: Poly) -> Value:
        row = self._load(source.rows, position) if source else self._emit_key(position)
        return self.emitter.let("row", row.cast(self.emitter.index_type))

    def _emit_digit(self, row: Value, shift: int) -> Poly:
        return self.emitter.bind_symbol("digit", (row >> shift) & (self.radix - 1))

    def _load(self, vector: Stage, position: Poly) -> Value:
        buffer, base = self.emitter.get_buffer(vector)
        return self.emitter.load_vector(buffer, position + base, 1).cast(self.emitter.index_type)

    def _store(self, vector: Stage, position: Poly, value: Value) -> None:
        buffer, base = self.emitter.get_buffer(vector, written=True)
        self.emitter.store_vector(buffer, position + base, value.cast(self.dtype), 1)
