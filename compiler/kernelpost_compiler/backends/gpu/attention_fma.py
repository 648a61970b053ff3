"""Attention for any GPU and any operands: shared-memory tiles, register tiles and FMA.

    for each visible tile of 64 keys:
        for each slice of the depth: load queries and keys; barrier; scores += outer(queries, keys)
        online softmax, across the 16 threads that share 4 queries; store the weights
        for each slice of the keys: load values; barrier; partial sums += outer(weights, values)
        totals = totals * correction + partial sums
    the results

Invariant: every thread reaches every barrier. Queries and keys past the last repeat it, and features past it are zero.
"""

from collections.abc import Sequence

from kernelpost_compiler.analysis.attention import Attention
from kernelpost_compiler.backends.gpu.all_reduce import reduce_across_threads
from kernelpost_compiler.backends.gpu.matmul_fma import QUAD, THREADS, THREADS_PER_SIDE
from kernelpost_compiler.emit.accumulators import Combiner
from kernelpost_compiler.integer_math import floor_power_of_two, round_up
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.lanes import LANE
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Program, Reduce
from kernelpost_compiler.ir.values import Buffer, Value, Var, call, constant, fma, join, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.attention import (
    LOWEST_SCORE,
    AttentionEmitter,
    AttentionTemplate,
    QueryTile,
    ResultLayout,
    RowResult,
)
from kernelpost_schemas.dtypes import DType

TILE_SIDE = THREADS_PER_SIDE * QUAD
PITCH = TILE_SIDE + QUAD
DEPTH_SLICE = TILE_SIDE // 2
"""A slice of the queries and one of the keys together take the space of a tile of weights."""
FIXED_WORDS = TILE_SIDE * PITCH + 2 * THREADS * QUAD
"""The shared memory for the weights and for two reductions across threads. The rest holds a slice of the values."""
MIN_SHARED_BYTES, MAX_STATIC_SHARED_BYTES = 32 * 1024, 48 * 1024
MIN_QUERIES = 16
"""Fewer would leave most of a tile idle, and their scores take no more memory than the keys."""

type _Registers = list[list[Var]]
"""For each of a thread's queries, its scores or its totals."""


def select_fma_attention(attention: Attention, _: Program, lowering: LoweringContext) -> AttentionEmitter | None:
    target = lowering.target
    fits = target.max_threads >= THREADS and target.shared_bytes >= MIN_SHARED_BYTES
    if not fits or lowering.sizes(attention.queries.count) < MIN_QUERIES:
        return None
    return lambda group: FmaAttention(group, lowering, attention).emit()


class FmaAttention(AttentionTemplate):
    def __init__(self, group: Group, lowering: LoweringContext, attention: Attention) -> None:
        super().__init__(group, lowering, attention, TILE_SIDE, TILE_SIDE)
        self._width = round_up(self.sizes(attention.columns.count), TILE_SIDE)
        free_words = min(lowering.target.shared_bytes, MAX_STATIC_SHARED_BYTES) // 4 - FIXED_WORDS
        self._key_slice = min(TILE_SIDE, floor_power_of_two(free_words // self._width))

    def emit(self) -> None:
        emitter, softmax = self.begin_kernel(2 * self.lowering.target.compute_units), self.attention.softmax
        tile, self._thread = self.emit_tile(emitter.emit_block_index()), emitter.emit_thread_index()
        self._row, self._column = self._thread // THREADS_PER_SIDE * QUAD, self._thread % THREADS_PER_SIDE * QUAD
        self._tiles = emitter.declare_array("tiles", DType.FLOAT32, TILE_SIDE * PITCH, "shared")
        self._values = emitter.declare_array("values", DType.FLOAT32, self._key_slice * self._width, "shared")
        totals = self._declare_registers("total", self._width // THREADS_PER_SIDE)
        maxima = [emitter.declare_variable("row_max", constant(LOWEST_SCORE, DType.FLOAT32)) for _ in range(QUAD)]
        sums = [emitter.declare_variable("row_sum", constant(0, DType.FLOAT32)) for _ in range(QUAD)]

        with emitter.emit_loop("tile", *tile.key_tiles, unroll=1) as key_tile:
            first_key = key_tile * TILE_SIDE
            scores = self._emit_scores(tile, first_key)
            own_maxima = [
                call("maximum", call("maximum", call("maximum", a, b), call("maximum", c, d)), row_max)
                for (a, b, c, d), row_max in zip(scores, maxima, strict=True)
            ]
            corrections = []
            new_maxima = self._reduce_rows(softmax.row_max, own_maxima)
            for row, row_max, row_sum, new_max in zip(scores, maxima, sums, new_maxima, strict=True):
                corrections.append(emitter.let("correction", self.emit_weight(row_max, new_max)))
                emitter.assign(row_max, new_max)
                for score in row:
                    emitter.assign(score, self.emit_weight(score, new_max))
                emitter.assign(row_sum, fma(row_sum, corrections[-1], (row[0] + row[1]) + (row[2] + row[3])))
            partial_sums = self._emit_value_products(tile, first_key, scores)
            for row, partial_row, correction in zip(totals, partial_sums, corrections, strict=True):
                for total, partial_sum in zip(row, partial_row, strict=True):
                    emitter.assign(total, fma(total, correction, partial_sum))

        layout = ResultLayout(
            lambda row: tile.first_query + self._row + row,
            lambda position: self._column + position // QUAD * TILE_SIDE + position % QUAD,
            QUAD,
        )
        self.emit_results(
            tile, list(map(RowResult, maxima, self._reduce_rows(softmax.row_sum, sums), totals, strict=True)), layout
        )
        self.finish_kernel(self.sizes(self.work_count), THREADS)

    def _declare_registers(self, hint: str, count: int) -> _Registers:
        zero = constant(0, DType.FLOAT32)
        return [[self.emitter.declare_variable(hint, zero) for _ in range(count)] for _ in range(QUAD)]

    def _reduce_rows(self, reduction: Reduce, values: Sequence[Value]) -> list[Value]:
        """Combine each of `values` over the threads that share its query."""
        combiner = Combiner(self.emitter, reduction, reduction.kind)
        state = combiner.bind_state((join([self.emitter.let("own", value) for value in values]),))
        (result,) = reduce_across_threads(combiner, state, self._thread, THREADS, THREADS_PER_SIDE)
        return [self.emitter.let(reduction.kind, result.extract_lanes(row)) for row in range(QUAD)]

    def _load_quads(self, buffer: Buffer, offset: Poly, count: int = 1) -> list[Value]:
        """Load `count` runs of `QUAD` elements that are `TILE_SIDE` apart."""
        emitter = self.emitter
        offsets = [offset + quad * TILE_SIDE + LANE for quad in range(count)]
        quads = [emitter.let("quad", emitter.load_vector(buffer, item, QUAD)) for item in offsets]
        return [quad.extract_lanes(lane) for quad in quads for lane in range(QUAD)]

    def _add_outer_product(self, sums: _Registers, left: Sequence[Value], right: Sequence[Value]) -> None:
        for row, a in zip(sums, left, strict=True):
            for total, b in zip(row, right, strict=True):
                self.emitter.assign(total, fma(a, b, total))

    def _emit_scores(self, tile: QueryTile, first_key: Poly) -> _Registers:
        attention, emitter, thread = self.attention, self.emitter, self._thread
        scores = self._declare_registers("score", QUAD)
        with emitter.emit_loop("slice", 0, attention.depth, DEPTH_SLICE, unroll=1) as first_feature:
            emitter.add(Barrier())
            # A warp takes 8 features of 4 rows: whole sectors to load, and distinct banks to store to.
            with emitter.emit_loop("item", 0, DEPTH_SLICE * TILE_SIDE // THREADS, unroll=0) as item:
                row, feature = thread // 8 + item % 2 * (THREADS // 8), item // 2 * 8 + thread % 8
                query, key = self.clamp_query(tile.first_query + row), self.clamp_key(first_key + row)
                position = first_feature + feature
                is_ragged = self.sizes(attention.depth) % DEPTH_SLICE != 0
                point = self.make_point(
                    tile.batch_index, query, key, position.min(attention.depth - 1) if is_ragged else position
                )
                for number, operand in enumerate((attention.query, attention.key)):
                    value = emitter.emit_expr(operand, point)
                    value = where(emitter.emit_less_than(position, attention.depth), value, 0) if is_ragged else value
                    emitter.store_vector(self._tiles, (feature + number * DEPTH_SLICE) * PITCH + row, value, 1)
            emitter.add(Barrier())
            with emitter.emit_loop("feature", 0, DEPTH_SLICE, unroll=8) as feature:
                queries = self._load_quads(self._tiles, feature * PITCH + self._row)
                keys = self._load_quads(self._tiles, (feature + DEPTH_SLICE) * PITCH + self._column)
                self._add_outer_product(scores, queries, keys)
        for is_masked in self.iter_mask_cases(tile, first_key):
            for query_offset, registers in enumerate(scores):
                for key_offset, score in enumerate(registers):
                    query, key = tile.first_query + self._row + query_offset, first_key + self._column + key_offset
                    emitter.assign(score, self.emit_score(tile, query, key, score, is_masked))
        return scores

    def _emit_value_products(self, tile: QueryTile, first_key: Poly, weights: _Registers) -> _Registers:
        attention, emitter, width = self.attention, self.emitter, self._width
        sums = self._declare_registers("partial", width // THREADS_PER_SIDE)
        emitter.add(Barrier())
        for key_offset, column in enumerate(zip(*weights, strict=True)):
            quad = emitter.let("weights", join([emitter.let("weight", self.round_weight(item)) for item in column]))
            emitter.store_vector(self._tiles, (self._column + key_offset) * PITCH + self._row + LANE, quad, QUAD)
        with emitter.emit_loop("slice", 0, TILE_SIDE // self._key_slice, unroll=1) as slice_index:
            start = slice_index * self._key_slice
            emitter.add(Barrier())
            with emitter.emit_loop("item", 0, self._key_slice * width // THREADS, unroll=4) as item:
                position = item * THREADS + self._thread
                key, feature = self.clamp_key(first_key + start + position // width), position % width
                point = self.make_point(tile.batch_index, key=key, feature=feature.min(attention.columns.count - 1))
                emitter.store_vector(self._values, position, emitter.emit_expr(attention.softmax.value, point), 1)
            emitter.add(Barrier())
            with emitter.emit_loop("key", 0, self._key_slice, unroll=4) as key:
                left = self._load_quads(self._tiles, (start + key) * PITCH + self._row)
                right = self._load_quads(self._values, key * width + self._column, width // TILE_SIDE)
                self._add_outer_product(sums, left, right)
        return sums
