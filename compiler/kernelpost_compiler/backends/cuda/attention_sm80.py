"""Attention with `mma.sync`, from sm_80. Each warp owns 16 queries, and the block shares tiles of keys and values.

    start copying the queries and the first keys
    for each visible key tile:
        wait for the keys; start copying the values;     scores = queries @ keys.T
        wait for the values; start copying the next keys; online softmax; totals += probabilities @ values
    the results

Invariant: a tile is overwritten only after a barrier that follows its last `ldmatrix`. Rows past the edge of an operand
repeat its last, and columns past the edge are zero.
"""

from kernelpost_compiler.analysis.attention import Attention
from kernelpost_compiler.backends.cuda.attention_fragments import (
    CHUNK_ELEMENTS,
    WARP_ROWS,
    FragmentSoftmax,
    OperandMatrix,
    ProbabilityFormat,
    plan_operands,
)
from kernelpost_compiler.backends.cuda.ptx import (
    COMMIT_COPIES,
    make_async_copy,
    make_copy_wait,
    make_ldmatrix,
    make_mma,
    make_shared_address,
)
from kernelpost_compiler.backends.cuda.tensor_maps import BATCH, COLUMN, ROW
from kernelpost_compiler.backends.cuda.tiles import MMA_STEP
from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.integer_math import ceil_power_of_two, ceildiv, round_up
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.values import Address, Value, Var, constant, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.attention import AttentionTemplate
from kernelpost_schemas.dtypes import DType

MAX_WARPS = 4
MAX_RESIDENT_FEATURES = 256
"""Up to this depth plus width, the queries stay in registers and a tile has 64 keys; beyond it, 32."""
MAX_SHARED_BYTES = 72 * 1024
"""The tiles of any attention fit in this."""
BLOCKS_PER_UNIT = 4
"""The keys are split until each multiprocessor has this many blocks."""


class _SharedTile:
    """Rows of an operand in shared memory. One chunk of padding per row avoids bank conflicts."""

    def __init__(
        self, template: MmaAttention, matrix: OperandMatrix, batch_index: Poly, row_count: int, address: Value
    ) -> None:
        self._template, self._emitter, self._matrix = template, template.emitter, matrix
        self._batch_index, self._row_count, self._address = batch_index, row_count, address
        self.width = round_up(template.sizes(matrix.column_count), MMA_STEP)
        self._pitch = self.width + CHUNK_ELEMENTS
        self.byte_count = row_count * self._pitch * 2

    def _emit_address(self, row: Poly, column: Poly) -> Value:
        return self._address + self._emitter.emit_index((row * self._pitch + column) * 2).cast(DType.INT32)

    def start_copy(self, first_row: Poly) -> None:
        emitter, matrix, thread, threads = self._emitter, self._matrix, self._template.thread, self._template.threads
        sizes, threads_per_row = emitter.sizes, ceil_power_of_two(self.width // CHUNK_ELEMENTS)
        threads_per_row = max(threads_per_row, threads // self._row_count)
        column, rows_per_copy = thread % threads_per_row * CHUNK_ELEMENTS, threads // threads_per_row
        source_column, byte_count = column, constant(16, DType.INT32)
        if sizes(matrix.column_count) < self.width:
            source_column = column.min(matrix.column_count - CHUNK_ELEMENTS)
            byte_count = where(emitter.emit_less_than(column, matrix.column_count), byte_count, 0)
        has_idle_threads = threads_per_row * CHUNK_ELEMENTS > self.width
        guard = emitter.emit_less_than(column, self.width) if has_idle_threads else None
        with emitter.emit_if(guard), emitter.emit_loop("copy", 0, self._row_count // rows_per_copy, unroll=0) as copy:
            row = thread // threads_per_row + copy * rows_per_copy
            source_row = first_row + row
            if sizes(matrix.row_count) % self._row_count:
                source_row = source_row.min(matrix.row_count - 1)
            offset = matrix.offset.substitute({BATCH: self._batch_index, ROW: source_row, COLUMN: source_column})
            buffer, base = emitter.get_buffer(matrix.tensor)
            source = Address(buffer.dtype, 1, buffer, emitter.emit_index(offset + base))
            emitter.add(make_async_copy(self._emit_address(row, column), source, byte_count))
        emitter.add(COMMIT_COPIES)

    def load_fragment(self, row: Poly | int, column: int, *, rows_first: bool, transposed: bool = False) -> list[Var]:
        """Load the 16 by 16 elements at `row` and `column`. If `rows_first`, the second quarter is below the first."""
        thread = self._template.thread
        down, across = (thread // 8 % 2, thread // 16 % 2) if rows_first else (thread // 16 % 2, thread // 8 % 2)
        registers = [self._emitter.declare_variable("fragment", constant(0, DType.UINT32)) for _ in range(4)]
        address = self._emit_address(down * 8 + thread % 8 + row, across * 8 + column)
        self._emitter.add(make_ldmatrix(registers, address, transposed))
        return registers


class MmaAttention(AttentionTemplate):
    thread: Poly

    def __init__(
        self, group: Group, lowering: LoweringContext, attention: Attention, probability_format: ProbabilityFormat
    ) -> None:
        sizes = lowering.sizes
        warp_count = min(MAX_WARPS, ceil_power_of_two(ceildiv(sizes(attention.queries.count), WARP_ROWS)))
        self._keeps_queries = sizes(attention.depth + attention.columns.count) <= MAX_RESIDENT_FEATURES
        super().__init__(group, lowering, attention, warp_count * WARP_ROWS, 64 if self._keeps_queries else 32)
        self._format, self.threads = probability_format, warp_count * WARP_SIZE
        self.weight_scale = 2.0**probability_format.exponent_offset

    def _can_copy(self, matrix: OperandMatrix) -> bool:
        """Return whether the rows of `matrix` consist of whole, aligned chunks."""
        sizes, row_start = self.sizes, matrix.offset.substitute({COLUMN: ZERO})
        is_contiguous = sizes.try_evaluate(matrix.offset.get_coefficient(COLUMN)) == 1
        return is_contiguous and not any(
            count % CHUNK_ELEMENTS for count in (sizes(matrix.column_count), sizes.get_known_divisor(row_start))
        )

    def emit(self) -> None:
        matrices = plan_operands(self, self._can_copy)
        emitter = self.begin_kernel(BLOCKS_PER_UNIT * self.lowering.target.compute_units)
        emitter.resident_blocks = 2  # without a bound, ptxas spills to fit a third block
        tile, self.thread = self.emit_tile(emitter.emit_block_index()), emitter.emit_thread_index()
        shared = emitter.declare_array("shared", DType.FLOAT32, 0, "shared")
        base = emitter.declare_variable("base", constant(0, DType.INT32))
        emitter.add(make_shared_address(base, Address(shared.dtype, 1, shared, constant(0, DType.INT32))))
        tiles, shared_bytes = [], 0
        for matrix, row_count in zip(matrices, (self.tile_queries, self.tile_keys, self.tile_keys), strict=True):
            tiles.append(_SharedTile(self, matrix, tile.batch_index, row_count, base + shared_bytes))
            shared_bytes += tiles[-1].byte_count
        queries, keys, values = tiles

        def load_queries(column: int) -> list[Var]:
            return queries.load_fragment(self.thread // WARP_SIZE * WARP_ROWS, column, rows_first=True)

        queries.start_copy(tile.first_query)
        keys.start_copy(tile.key_tiles.start * self.tile_keys)
        softmax = FragmentSoftmax(self, self._format, tile, self.thread, values.width)
        self._wait_for_copies(pending=1)
        depth_steps = range(0, queries.width, MMA_STEP)
        resident_queries = {column: load_queries(column) for column in depth_steps if self._keeps_queries}
        with emitter.emit_loop("tile", *tile.key_tiles, unroll=1) as key_tile:
            self._wait_for_copies()
            values.start_copy(key_tile * self.tile_keys)
            for score in softmax.scores:
                emitter.assign(score, constant(0, DType.FLOAT32))
            for column in depth_steps:
                left = resident_queries.get(column) or load_queries(column)
                for key in range(0, self.tile_keys, MMA_STEP):
                    self._multiply(softmax.scores, key, left, keys.load_fragment(key, column, rows_first=False))
            self._wait_for_copies()
            with emitter.emit_if(emitter.emit_less_than(key_tile + 1, tile.key_tiles.stop)):
                keys.start_copy((key_tile + 1) * self.tile_keys)
            softmax.emit_weights(key_tile * self.tile_keys)
            softmax.emit_probabilities()
            for key in range(0, self.tile_keys, MMA_STEP):
                for column in range(0, values.width, MMA_STEP):
                    right = values.load_fragment(key, column, rows_first=True, transposed=True)
                    for term in softmax.probabilities:
                        self._multiply(softmax.totals, column, term[key // 4 :][:4], right)
        softmax.emit_results()
        self.finish_kernel(self.sizes(self.work_count), self.threads, shared_bytes)

    def _wait_for_copies(self, pending: int = 0) -> None:
        self.emitter.add(make_copy_wait(pending))
        self.emitter.add(Barrier())

    def _multiply(self, accumulators: list[Var], column: int, left: list[Var], right: list[Var]) -> None:
        """Add the product of two 16 by 16 fragments to the `accumulators` of the 16 columns from `column`."""
        for half in range(2):
            totals = accumulators[column // 2 + 4 * half :][:4]
            self.emitter.add(make_mma(totals, left, right[2 * half :][:2], self._format.dtype))
