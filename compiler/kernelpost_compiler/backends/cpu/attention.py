"""Attention for CPUs. Lanes run along the queries, so the softmax needs no reduction across lanes.

    pack the tile's queries, transposed
    for each visible key tile:
        pack the keys;   weights[key] = sum(keys[key, feature] * queries[feature] for feature)
        online softmax, in place
        pack the values; totals[column] = totals[column] * correction + sum(values[key, column] * weights[key] for key)
    the results, one query at a time

Invariant: queries, keys and columns past the last repeat it, so that all register tiles are whole.
"""

from collections.abc import Callable, Iterator, Sequence

from kernelpost_compiler.analysis.attention import Attention
from kernelpost_compiler.backends.cpu.vectorization import get_register_lanes
from kernelpost_compiler.integer_math import round_up
from kernelpost_compiler.ir.lanes import LANE, get_lane_index
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Expr, Program
from kernelpost_compiler.ir.values import MAX_LANES, Buffer, Value, Var, call, constant, fma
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

TILE_KEYS = 64
TILE_ROWS = 4
"""The keys or columns of one register tile."""
RESULT_LANES = 8
MIN_QUERIES = 48
MIN_KEYS = 512
MIN_SCORES = 2**22
"""With fewer keys or fewer scores in all, separate matmuls are as fast, and need little memory."""


def select_cpu_attention(attention: Attention, _: Program, lowering: LoweringContext) -> AttentionEmitter | None:
    sizes, queries = lowering.sizes, attention.queries.count
    score_count = sizes(attention.batch.count * queries * attention.key_count)
    if sizes(queries) < MIN_QUERIES or sizes(attention.key_count) < MIN_KEYS or score_count < MIN_SCORES:
        return None
    return lambda group: CpuAttention(group, lowering, attention).emit()


class CpuAttention(AttentionTemplate):
    batch_group = 1

    def __init__(self, group: Group, lowering: LoweringContext, attention: Attention) -> None:
        self._lanes = get_register_lanes(lowering.target, MAX_LANES)
        vector_count = (
            4 if self._lanes == MAX_LANES else 3
        )  # a register tile and its operands fit in 32 or 16 registers
        super().__init__(group, lowering, attention, vector_count * self._lanes, TILE_KEYS)
        self._offsets = range(0, self.tile_queries, self._lanes)
        self._depth, self._width = self.sizes(attention.depth), self.sizes(attention.columns.count)
        self._pitch = round_up(max(self._depth, self._width), MAX_LANES)

    def emit(self) -> None:
        attention, emitter = self.attention, self.begin_kernel(2 * self.lowering.target.compute_units)
        tile, padded_width = self.emit_tile(emitter.emit_block_index()), round_up(self._width, RESULT_LANES)
        queries, weights, totals = (
            emitter.declare_array(name, DType.FLOAT32, count * self.tile_queries)
            for name, count in (("queries", self._depth), ("weights", TILE_KEYS), ("totals", padded_width))
        )
        self._packed = emitter.declare_array("packed", DType.FLOAT32, TILE_KEYS * self._pitch)
        maxima, sums = self._declare_vectors("row_max", LOWEST_SCORE), self._declare_vectors("row_sum")
        with emitter.emit_loop("query", 0, self.tile_queries, unroll=1) as query:
            with emitter.emit_loop("feature", 0, self._depth, unroll=4) as feature:
                point = self.make_point(tile.batch_index, self.clamp_query(tile.first_query + query), feature=feature)
                value = emitter.emit_expr(attention.query, point)
                emitter.store_vector(queries, feature * self.tile_queries + query, value, 1)
        with emitter.emit_loop("slot", 0, totals.length // self._lanes) as slot:
            emitter.store_vector(totals, slot * self._lanes + LANE, constant(0, DType.FLOAT32), self._lanes)

        with emitter.emit_loop("tile", *tile.key_tiles, unroll=1) as key_tile:
            first_key = key_tile * TILE_KEYS
            self._pack_rows(attention.key, self._depth, tile, first_key)
            for key, dots in self._iter_products(TILE_KEYS, self._depth, queries, lambda k, d: k * self._pitch + d):
                self._store_vectors(weights, key, dots)
            corrections = self._emit_softmax(tile, first_key, weights, maxima, sums)
            self._pack_rows(attention.softmax.value, self._width, tile, first_key)
            products = self._iter_products(
                padded_width, TILE_KEYS, weights, lambda column, key: key * self._pitch + column.min(self._width - 1)
            )
            for column, partial_sums in products:
                previous = self._load_vectors(totals, column)
                self._store_vectors(totals, column, list(map(fma, previous, corrections, partial_sums, strict=True)))

        self._store_vectors(weights, Poly.of(0), maxima)
        self._store_vectors(weights, Poly.of(1), sums)
        self._emit_rows(tile, weights, totals)
        self.finish_kernel(self.sizes(self.work_count), 1)

    def _declare_vectors(self, hint: str, initial: float = 0) -> list[Var]:
        start = constant(initial, DType.FLOAT32, self._lanes)
        return [self.emitter.declare_variable(hint, start) for _ in self._offsets]

    def _load_vectors(self, buffer: Buffer, row: Poly) -> list[Value]:
        """Load one `row` of a buffer that has a column per query."""
        offsets = [row * self.tile_queries + offset + LANE for offset in self._offsets]
        return [self.emitter.let("row", self.emitter.load_vector(buffer, offset, self._lanes)) for offset in offsets]

    def _store_vectors(self, buffer: Buffer, row: Poly, vectors: Sequence[Value]) -> None:
        for offset, vector in zip(self._offsets, vectors, strict=True):
            self.emitter.store_vector(buffer, row * self.tile_queries + offset + LANE, vector, self._lanes)

    def _pack_rows(self, operand: Expr, width: int, tile: QueryTile, first_key: Poly) -> None:
        """Evaluate `width` features of `operand` for each key of a tile. The last vector overlaps the one before."""
        emitter, lanes = self.emitter, get_register_lanes(self.lowering.target, width)
        with emitter.emit_loop("key", 0, TILE_KEYS, unroll=1) as key:
            for start in range(0, width, lanes):
                feature = get_lane_index(lanes) + min(start, width - lanes)
                point = self.make_point(
                    tile.batch_index, key=self.clamp_key(first_key + key), feature=feature, lanes=lanes
                )
                emitter.store_vector(
                    self._packed, key * self._pitch + feature, emitter.emit_expr(operand, point), lanes
                )

    def _iter_products(
        self, row_count: int, term_count: int, right: Buffer, get_offset: Callable[[Poly, Poly], Poly]
    ) -> Iterator[tuple[Poly, list[Var]]]:
        """Yield each row of the product of the packed operand, whose elements are at `get_offset`, with `right`."""
        emitter = self.emitter
        with emitter.emit_loop("row", 0, row_count, TILE_ROWS, unroll=1) as first_row:
            rows = [(first_row + offset, self._declare_vectors("sum")) for offset in range(TILE_ROWS)]
            with emitter.emit_loop("term", 0, term_count, unroll=2) as term:
                vectors = self._load_vectors(right, term)
                for row, sums in rows:
                    factor = emitter.let("factor", emitter.load_vector(self._packed, get_offset(row, term), 1))
                    for total, vector in zip(sums, vectors, strict=True):
                        emitter.assign(total, fma(factor, vector, total))
            yield from rows

    def _emit_softmax(
        self, tile: QueryTile, first_key: Poly, weights: Buffer, maxima: Sequence[Var], sums: Sequence[Var]
    ) -> list[Value]:
        """Turn the dot products in `weights` into weights. Return the factors that rescale the earlier totals."""
        emitter = self.emitter
        previous_maxima = [emitter.declare_variable("previous", row_max) for row_max in maxima]
        for is_masked in self.iter_mask_cases(tile, first_key):
            with emitter.emit_loop("key", 0, TILE_KEYS, unroll=1) as key:
                scores = []
                for offset, dot, row_max in zip(self._offsets, self._load_vectors(weights, key), maxima, strict=True):
                    score = self.emit_score(tile, tile.first_query + offset + LANE, first_key + key, dot, is_masked)
                    scores.append(emitter.let("score", score))
                    emitter.assign(row_max, call("maximum", row_max, scores[-1]))
                self._store_vectors(weights, key, scores)
        partial_sums = self._declare_vectors("partial")
        with emitter.emit_loop("key", 0, TILE_KEYS, unroll=1) as key:
            row = [
                emitter.let("weight", item)
                for item in map(self.emit_weight, self._load_vectors(weights, key), maxima, strict=True)
            ]
            for partial_sum, weight in zip(partial_sums, row, strict=True):
                emitter.assign(partial_sum, partial_sum + weight)
            self._store_vectors(weights, key, list(map(self.round_weight, row)))
        corrections = [
            emitter.let("correction", item) for item in map(self.emit_weight, previous_maxima, maxima, strict=True)
        ]
        for row_sum, correction, partial_sum in zip(sums, corrections, partial_sums, strict=True):
            emitter.assign(row_sum, fma(row_sum, correction, partial_sum))
        return corrections

    def _emit_rows(self, tile: QueryTile, statistics: Buffer, totals: Buffer) -> None:
        """Emit the results. The first two rows of `statistics` are the maxima and the sums."""
        emitter, group_count = self.emitter, totals.length // self.tile_queries // RESULT_LANES
        with (
            emitter.emit_loop("query", 0, self.tile_queries, unroll=1) as query,
            emitter.emit_loop("columns", 0, group_count, unroll=1) as group,
        ):

            def load_result(buffer: Buffer, row: Poly | int) -> Var:
                return emitter.declare_variable(
                    "result", emitter.load_vector(buffer, query + row * self.tile_queries, 1)
                )

            first_column = group * RESULT_LANES
            results = [load_result(totals, first_column + offset) for offset in range(RESULT_LANES)]
            layout = ResultLayout(
                lambda _: tile.first_query + query, lambda offset: first_column + offset, RESULT_LANES
            )
            self.emit_results(
                tile, [RowResult(load_result(statistics, 0), load_result(statistics, 1), results)], layout
            )
