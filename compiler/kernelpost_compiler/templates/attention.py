"""The base class of all attention templates: it assigns tiles, evaluates scores, and emits the results.

    [a kernel that finds the columns of the values that are not finite, if tiles are skipped]
    for each tile of queries, and each chunk of keys:
        the subclass's online softmax over the visible key tiles, giving row maxima, row sums and totals
    [a kernel that merges the chunks, if there are several]
    totals / sums, the rest of the group

Invariant: a result is finite only if every term of it is. A result that is not finite is recomputed as the spec wrote
it, unless it is certain to be NaN, so NaN and infinities are those of the unfused program.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from kernelpost_compiler.analysis.attention import DEPTH, Attention, find_attention
from kernelpost_compiler.analysis.attention_masks import (
    KEY,
    MAX_DATA_MAGNITUDE,
    KeyRange,
    KeyRanges,
    make_region_condition,
)
from kernelpost_compiler.analysis.contraction import get_narrow_source, is_safe_to_speculate
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import apply, make_counted_loop, read, zero
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly, flatten_index, unflatten_index
from kernelpost_compiler.ir.tensor import Branch, Const, Expr, Program, Reduce, Stage
from kernelpost_compiler.ir.values import Value, Var, call, constant, fma, join, where
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads
from kernelpost_compiler.schedule.context import LoweringContext, PatternMatch, PatternMatcher
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group
from kernelpost_schemas.dtypes import DType

LOWEST_SCORE = float(np.finfo(np.float32).min)
"""The initial running maximum. Unlike -inf, it gives a masked score the weight 0."""
MAX_CHUNK_KEYS = 2**17
"""More keys are split regardless of parallelism, which limits the additions into one accumulator."""
MIN_CHUNK_KEYS = 256
MIN_CHUNK_KEYS_PER_QUERY = 16
"""With fewer keys for each query of a tile, storing and merging the chunks costs more than it saves."""

type AttentionEmitter = Callable[[Group], None]
type AttentionSelector = Callable[[Attention, Program, LoweringContext], AttentionEmitter | None]
"""Returns the function that emits an attention, or None to decline it."""


def make_attention_matcher(*selectors: AttentionSelector) -> PatternMatcher:
    """Return a matcher that gives each attention to the first of `selectors` that accepts it."""

    def match_attention(program: Program, lowering: LoweringContext) -> Iterable[PatternMatch]:
        for attention in find_attention(program, lowering):
            if attention.softmax.probability_type and lowering.options.precision == "strict":
                continue  # a template would round the probabilities at another scale than the spec does
            if emit := next(filter(None, (select(attention, program, lowering) for select in selectors)), None):
                yield PatternMatch(attention.producers, attention.root, emit)

    return match_attention


class QueryTile(NamedTuple):
    """One unit of work: consecutive queries of one batch index, and the keys of one chunk."""

    batch_index: Poly
    first_query: Poly
    chunk: Poly
    key_tiles: KeyRange
    """The key tiles to visit. There is at least one."""
    unmasked_keys: KeyRange
    mask_data: Mapping[str, Poly]
    """The values of the data symbols in the masks' regions."""


class RowResult(NamedTuple):
    """What a thread holds of one query after the last key. `row_sum` and `totals` are relative to `row_max`."""

    row_max: Value
    row_sum: Value
    totals: Sequence[Var]


class ResultLayout(NamedTuple):
    """Where a thread's results are."""

    get_query: Callable[[Poly], Poly]
    """Maps the index of a `RowResult` to its query, which may be past the last."""
    get_column: Callable[[Poly], Poly]
    """Maps an index into `totals` to its column, which may be past the last."""
    lanes: int
    """Aligned runs of this many `totals` have consecutive columns."""


class AttentionTemplate:
    """A template whose unit of work is `tile_queries` queries, and which takes `tile_keys` keys per step."""

    emitter: Emitter
    batch_group = 8
    """Consecutive tiles cover up to this many batch indices, whose keys and values must fit in the cache."""
    weight_scale = 1.0
    """The power of two by which the subclass multiplies every weight."""

    def __init__(
        self, group: Group, lowering: LoweringContext, attention: Attention, tile_queries: int, tile_keys: int
    ) -> None:
        self.lowering, self.sizes, self.attention = lowering, lowering.sizes, attention
        self.tile_queries, self.tile_keys = tile_queries, tile_keys
        # The producers' tensors never exist, so they must not widen the kernel's index type.
        self.group = Group((attention.merged_root, *group.stages[1:]), group.stored)
        self.query_tile_count = attention.queries.count.ceildiv(tile_queries)
        self.key_tile_count = attention.key_count.ceildiv(tile_keys)
        self._regions = [mask.region for mask in attention.masks if mask.region is not None]
        self.skips_tiles = bool(self._regions) and self.sizes(self.query_tile_count) > 1
        self._temporaries: list[Stage] = []
        self._value_check: Expr | None = None
        self._partials: list[Stage] = []
        self._chunk_count, self._chunk_tiles = ONE, self.key_tile_count

    @property
    def work_count(self) -> Poly:
        return self.attention.batch.count * self.query_tile_count * self._chunk_count

    @property
    def has_chunks(self) -> bool:
        return bool(self._partials)

    def begin_kernel(self, parallel_tiles: int) -> Emitter:
        """Open the main kernel. The keys are split if there are fewer query tiles than `parallel_tiles`."""
        self._plan_chunks(parallel_tiles)
        if self.skips_tiles:
            self._emit_value_check()
        return self._open_kernel("attention")

    def finish_kernel(self, grid: int, block: int, shared_bytes: int = 0) -> None:
        self.emitter.finish_kernel(grid, block, shared_bytes)
        if self.has_chunks:
            self._emit_chunk_merge()

    def _open_kernel(self, name: str) -> Emitter:
        temporaries = [self.attention.stage, *self._temporaries, *self._partials]
        self.emitter = Emitter(self.lowering, name, self.group, temporaries)
        return self.emitter

    def add_temporary(self, name: str, axes: Mapping[str, Poly], body: Expr) -> Stage:
        """Add a stage over `axes` for the attention kernel to read, and emit the kernels that compute it."""
        stage = self.lowering.add_stage(f"{self.attention.root.name}.{name}", axes.values(), axes, body)
        self.lowering.emit_temporary(stage)
        self._temporaries.append(stage)
        return stage

    def get_used_axes(self, expr: Expr) -> dict[str, Poly]:
        """Return the axes of the attention on which `expr` depends, with their extents."""
        symbols = FreeSymbols()[expr]
        return {
            axis: extent
            for axis, extent in get_non_unit_axes(self.attention.stage, self.sizes).items()
            if axis in symbols
        }

    def _emit_value_check(self) -> None:
        """Compute 0 for each finite column of the values and NaN for the others, as a masked weight of 0 would."""
        softmax = self.attention.softmax
        loop = make_counted_loop(KEY, self.attention.key_count)
        body = Reduce(DType.FLOAT32, "sum", (loop,), apply("sub", softmax.value, softmax.value))
        axes = self.get_used_axes(softmax.value)
        self._value_check = read(self.add_temporary("check", axes, body), axes)

    def _plan_chunks(self, parallel_tiles: int) -> None:
        attention, sizes, name = self.attention, self.sizes, self.attention.root.name
        key_count, tile_count = sizes(attention.key_count), sizes(self.key_tile_count)
        minimum = ceildiv(key_count, MAX_CHUNK_KEYS)
        query_count = min(self.tile_queries, sizes(attention.queries.count))
        max_chunks = key_count // max(MIN_CHUNK_KEYS, MIN_CHUNK_KEYS_PER_QUERY * query_count)
        default = max(minimum, min(parallel_tiles // sizes(self.work_count), max_chunks))
        candidates = [max(minimum, count) for count in (1, default // 2, default * 2) if default > 1]
        length = ceildiv(tile_count, self.lowering.get_tuning_parameter(attention.root, "chunks", default, candidates))
        if length == tile_count:
            return
        self._chunk_tiles = sizes.define_size(f"{name}.chunk", length)
        self._chunk_count = sizes.define_size(f"{name}.chunks", ceildiv(tile_count, length))
        rows = (attention.batch.count, attention.queries.count, self._chunk_count)
        for part, width in (("maxima", ONE), ("sums", ONE), ("totals", attention.columns.count)):
            axes = ("batch", "query", "chunk", "column")
            self._partials.append(self.lowering.add_stage(f"{name}.{part}", (*rows, width), axes, zero(DType.FLOAT32)))

    def emit_tile(self, work_index: Poly, *, is_paired: bool = False) -> QueryTile:
        """Return the tile `work_index`. The last queries go first, since under a causal mask they have most keys.

        If `is_paired`, tiles alternate between the two ends of the queries, so that all pairs have as many keys.
        """
        attention, emitter, queries = self.attention, self.emitter, self.attention.queries
        group_size = 1 if is_paired else math.gcd(self.batch_group, self.sizes(attention.batch.count))
        grid = (attention.batch.count // group_size, self.query_tile_count, self._chunk_count, Poly.of(group_size))
        batch_group, reversed_tile, chunk, member = unflatten_index(work_index, grid)
        if is_paired:
            distance, is_second = reversed_tile // 2, reversed_tile % 2
            reversed_tile = distance + is_second * (self.query_tile_count - 1 - 2 * distance)
        batch_index = self.bind_index("batch", batch_group * group_size + member)
        first = self.bind_index("first_query", (self.query_tile_count - 1 - reversed_tile) * self.tile_queries)

        if len(queries.names) == 1:
            limits = {queries.names[0]: (first, self.clamp_query(first + (self.tile_queries - 1)))}
        else:
            extents = (*queries.outer, *queries.inner)
            limits = {axis: (ZERO, extent - 1) for axis, extent in zip(queries.names, extents, strict=True)}
        all_keys = KeyRange(ZERO, attention.key_count)
        ranges = reduce(
            KeyRanges.intersect,
            [attention.mask_analysis.find_key_ranges(region, limits, attention.key_count) for region in self._regions],
            KeyRanges(all_keys, all_keys),
        )
        point = self.make_point(batch_index)
        mask_data = {}
        for expr, symbol in attention.mask_analysis.data_symbols.items():
            clipped = call("clip", emitter.emit_expr(expr, point), -MAX_DATA_MAGNITUDE, MAX_DATA_MAGNITUDE)
            mask_data[symbol] = emitter.bind_symbol("limit", clipped)
        values = {**point.values, **mask_data}

        start, stop = chunk * self._chunk_tiles, self.key_tile_count
        if self.has_chunks:
            stop = stop.min(start + self._chunk_tiles)
        if self.skips_tiles:
            visible_start, visible_stop = (bound.substitute(values) for bound in ranges.visible)
            if visible_start != ZERO:
                start = start.max(visible_start // self.tile_keys).min(stop - 1)
            stop = stop.min(visible_stop.max(0).ceildiv(self.tile_keys)).max(start + 1)
        return QueryTile(
            batch_index,
            first,
            chunk,
            KeyRange(self.bind_index("first_tile", start), self.bind_index("stop_tile", stop)),
            KeyRange(*(self.bind_index("unmasked", bound.substitute(values)) for bound in ranges.unmasked)),
            mask_data,
        )

    def bind_index(self, hint: str, poly: Poly) -> Poly:
        """Return `poly` as one symbol, so that it is computed once. A constant stays one."""
        return poly if poly.constant is not None else self.emitter.bind_symbol(hint, self.emitter.emit_index(poly))

    def clamp_query(self, query: Poly) -> Poly:
        """Return `query`, or the last query if a partial tile exceeds it."""
        count = self.attention.queries.count
        return query.min(count - 1) if self.sizes(count) % self.tile_queries else query

    def clamp_key(self, key: Poly) -> Poly:
        count = self.attention.key_count
        return key.min(count - 1) if self.sizes(count) % self.tile_keys else key

    def make_point(
        self, batch_index: Poly, query: Poly = ZERO, key: Poly = ZERO, feature: Poly = ZERO, lanes: int = 1
    ) -> Point:
        """Return a point for any expression of the attention. `feature` indexes both the depth and the columns."""
        attention = self.attention
        values = dict.fromkeys(attention.stage.axes, ZERO) | {KEY: key, DEPTH: feature}
        values |= attention.batch.bind_index(batch_index) | attention.queries.bind_index(query)
        return Point(attention.stage, values | attention.columns.bind_index(feature), lanes)

    @contextmanager
    def _override(self, values: Mapping[Expr, Value]) -> Iterator[None]:
        saved, self.emitter.overrides = self.emitter.overrides, {**self.emitter.overrides, **values}
        yield
        self.emitter.overrides = saved

    def iter_mask_cases(self, tile: QueryTile, first_key: Poly) -> Iterator[bool]:
        """Yield `is_masked` for `emit_score` inside each side of a uniform branch on the key tile at `first_key`."""
        emitter, (start, stop) = self.emitter, tile.unmasked_keys
        if not self._regions and self.sizes(self.attention.key_count) % self.tile_keys == 0:
            yield False
            return
        is_masked = emitter.emit_less_than(stop, first_key + self.tile_keys)
        with emitter.emit_if(is_masked if start == ZERO else is_masked | emitter.emit_less_than(first_key, start)):
            yield True
        with emitter.emit_else():
            yield False

    def emit_score(self, tile: QueryTile, query: Poly, key: Poly, dot: Value, is_masked: bool) -> Value:
        """Return the score, without `Attention.scale`, for the sum `dot`. It is -inf for a masked or surplus key."""
        attention, emitter = self.attention, self.emitter
        score, masked_score = attention.score, Const(DType.FLOAT32, -math.inf)
        for mask in reversed(attention.masks):
            if is_masked or mask.region is None:
                reads = [item for item in find_reads(score) if item is not attention.dot]
                is_lazy = not all(is_safe_to_speculate(item, attention.stage, self.lowering) for item in reads)
                condition = mask.condition if mask.region is None else make_region_condition(mask.region)
                arguments = (condition, score, masked_score)
                score = Branch(score.dtype, *arguments) if is_lazy else apply("where", *arguments)
        clamped_key = self.clamp_key(key) if is_masked else key
        with self._override({attention.dot: dot}):
            point = self.make_point(tile.batch_index, self.clamp_query(query), clamped_key, lanes=dot.lanes)
            point = replace(point, values={**point.values, **tile.mask_data})
            result = emitter.emit_expr(score, point).broadcast(dot.lanes)
        if clamped_key != key:
            return where(emitter.emit_less_than(key, attention.key_count), result, -math.inf)
        return result

    def emit_scale(self, factor: float = 1) -> Value:
        """Return `Attention.scale` times `factor`."""
        scale = self.attention.scale
        return self.emitter.emit_expr(replace(scale, value=scale.value * factor), self.make_point(ZERO))

    def emit_weight(self, score: Value, row_max: Value) -> Value:
        """Return the weight of `score` relative to `row_max`, to full accuracy."""
        difference = score - row_max
        return call("exp", difference if self.attention.scale.value == 1 else difference * self.emit_scale())

    def round_weight(self, weight: Value) -> Value:
        """Apply the spec's cast of the probabilities to `weight`, if it has one."""
        narrow = self.attention.softmax.probability_type
        return weight.cast(narrow).cast(DType.FLOAT32) if narrow else weight

    def emit_results(self, tile: QueryTile, rows: Sequence[RowResult], layout: ResultLayout) -> None:
        """Finish a thread's part of `tile`: store it for the merge of the chunks, or emit the rest of the group."""
        if not self.has_chunks:
            self._emit_final_results(tile.batch_index, rows, layout)
            return
        emitter = self.emitter
        for row, query, column, total in self._iter_result_vectors(rows, layout):
            for partial, value in zip(self._partials, (row.row_max, row.row_sum, total), strict=True):
                is_total = value is total
                if is_total or column == layout.get_column(ZERO):
                    position = (tile.batch_index, query, tile.chunk, column + get_lane_index(value.lanes))
                    buffer, base = emitter.get_buffer(partial, written=True)
                    with emitter.emit_if(None if is_total else emitter.emit_index(column).eq(0)):
                        emitter.store_vector(buffer, flatten_index(position, partial.shape) + base, value, value.lanes)

    def _iter_result_vectors(
        self, rows: Sequence[RowResult], layout: ResultLayout
    ) -> Iterator[tuple[RowResult, Poly, Poly, Value]]:
        """Yield the row, query, first column and value of each vector of results, inside guards on its bounds."""
        attention, emitter = self.attention, self.emitter
        lanes = math.gcd(layout.lanes, self.sizes(attention.columns.width))
        for row_index, row in enumerate(rows):
            query = layout.get_query(Poly.of(row_index))
            with emitter.emit_if(emitter.emit_less_than(query, attention.queries.count)):
                for start in range(0, len(row.totals), lanes):
                    column = layout.get_column(Poly.of(start))
                    with emitter.emit_if(self._emit_column_guard(column)):
                        yield row, query, column, emitter.let("total", join(row.totals[start : start + lanes]))

    def _emit_column_guard(self, column: Poly) -> Value | None:
        """Return whether `column` exists, or None if it always does."""
        count = self.attention.columns.count
        is_inside = self.sizes.get_interval(column, {})[1] < self.sizes(count)
        return None if is_inside else self.emitter.emit_less_than(column, count)

    def _make_result_point(self, batch_index: Poly, query: Poly, column: Poly, lanes: int) -> Point:
        point = self.make_point(batch_index, query, lanes=lanes)
        columns = self.attention.columns.bind_vector(column // lanes, lanes)
        return replace(point, values={**point.values, **columns})

    def _emit_final_results(self, batch_index: Poly, rows: Sequence[RowResult], layout: ResultLayout) -> None:
        attention, emitter, softmax = self.attention, self.emitter, self.attention.softmax
        checks = self._load_value_checks(batch_index, layout, len(rows[0].totals))
        sums = []
        for row in rows:
            # The sum is 0 if every score is -inf, where the spec computes exp(-inf - -inf).
            row_sum = emitter.let("sum", where(row.row_sum > 0, row.row_sum, math.nan))
            sums.append(emitter.declare_variable("sum", row_sum * (1 / self.weight_scale)))
            factor = emitter.let(
                "factor", 1 / row_sum if softmax.is_normalized else row_sum * 0 + 1 / self.weight_scale
            )
            for total, check in zip(row.totals, checks, strict=True):
                emitter.assign(total, fma(total, factor, check))
        self._emit_recomputation(batch_index, sums, [total for row in rows for total in row.totals], layout)

        root_axes, row_space = get_non_unit_axes(attention.root, self.sizes), RowSpace.of(self.group.stages, self.sizes)
        rows = [row._replace(row_sum=row_sum) for row, row_sum in zip(rows, sums, strict=True)]
        for row, query, column, product in self._iter_result_vectors(rows, layout):
            point = self._make_result_point(batch_index, query, column, product.lanes)
            with self._override({softmax.product: product, softmax.row_sum: row.row_sum}):
                value = emitter.emit_expr(attention.stage.body, point).broadcast(product.lanes)
            position = [attention.root_position[axis].substitute(point.values) for axis in root_axes]
            emit_epilogue(emitter, row_space, position, product.lanes, value)

    def _load_value_checks(self, batch_index: Poly, layout: ResultLayout, count: int) -> list[Value]:
        if self._value_check is None:
            return [constant(0, DType.FLOAT32)] * count
        last = self.attention.columns.count - 1
        columns = [layout.get_column(Poly.of(position)) for position in range(count)]
        columns = [column if self._emit_column_guard(column) is None else column.min(last) for column in columns]
        points = [self.make_point(batch_index, feature=column) for column in columns]
        return [self.emitter.emit_expr(self._value_check, point) for point in points]

    def _emit_recomputation(
        self, batch_index: Poly, sums: Sequence[Var], totals: Sequence[Var], layout: ResultLayout
    ) -> None:
        """Emit the rarely taken loop that recomputes each of `totals` that is not finite, term by term."""
        attention, emitter, softmax = self.attention, self.emitter, self.attention.softmax
        row_length = len(totals) // len(sums)
        narrow_types = {(get_narrow_source(operand) or operand).dtype for operand in (attention.query, attention.key)}
        dot_may_overflow = attention.has_factored_dot and narrow_types != {DType.FLOAT16}
        probe = emitter.declare_variable("probe", constant(0, DType.FLOAT32))
        for total in totals:
            emitter.assign(probe, fma(total, 0, probe))

        def select(variables: Sequence[Var], position: Poly) -> Value:
            selected = emitter.declare_variable("selected", variables[0])
            for number, variable in enumerate(variables[1:], 1):
                emitter.assign(selected, where(emitter.emit_index(position).eq(number), variable, selected))
            return selected

        def update(variables: Sequence[Var], position: Poly, value: Value) -> None:
            for number, variable in enumerate(variables):
                emitter.assign(variable, where(emitter.emit_index(position).eq(number), value, variable))

        with emitter.emit_if(probe.ne(probe)), emitter.emit_loop("result", 0, len(totals), unroll=1) as position:
            row = position // row_length
            query, column = layout.get_query(row), layout.get_column(position % row_length)
            conditions = [
                ~call("isfinite", select(totals, position), dtype=DType.BOOL),
                emitter.emit_less_than(query, attention.queries.count),
                emitter.emit_less_than(column, attention.columns.count),
                *([] if dot_may_overflow else [select(sums, row) > 0]),
            ]
            with emitter.emit_if(reduce(operator.and_, conditions)):
                point = self.make_point(
                    batch_index, self.bind_index("query", query), feature=self.bind_index("column", column)
                )
                has_nan = Reduce(DType.BOOL, "any", softmax.product.loops, apply("isnan", softmax.value))
                with emitter.emit_if(~emitter.emit_expr(has_nan, point)):
                    with self._override({softmax.row_max: emitter.emit_expr(softmax.row_max, point)}):
                        row_sum = emitter.emit_expr(softmax.row_sum, point)
                        with self._override({softmax.row_sum: row_sum}):
                            update(totals, position, emitter.emit_expr(softmax.product, point))
                    if dot_may_overflow:
                        update(sums, row, row_sum)

    def _emit_chunk_merge(self) -> None:
        """Emit the kernel that rescales the results of all chunks to their common maximum, one thread per result."""
        attention, emitter = self.attention, self._open_kernel("merge")
        threads = self.lowering.heuristics.default_block_threads
        shape = (attention.batch.count, attention.queries.count, attention.columns.count)
        result_count = self.sizes.count_elements(shape)
        position = emitter.emit_block_index() * threads + emitter.emit_thread_index()
        with emitter.emit_if(emitter.emit_less_than(position, shape[0] * shape[1] * shape[2])):
            batch_index, query, column = (self.bind_index("index", part) for part in unflatten_index(position, shape))

            def load_partial(partial: Stage, chunk: Poly, offset: Poly = ZERO) -> Value:
                buffer, base = emitter.get_buffer(partial)
                address = flatten_index((batch_index, query, chunk, offset), partial.shape) + base
                return emitter.load_vector(buffer, address, 1)

            maxima, sums, totals = self._partials
            row_max, row_sum, total = (
                emitter.declare_variable(hint, constant(initial, DType.FLOAT32))
                for hint, initial in (("row_max", LOWEST_SCORE), ("row_sum", 0), ("total", 0))
            )
            with emitter.emit_loop("chunk", 0, self._chunk_count) as chunk:
                emitter.assign(row_max, call("maximum", row_max, load_partial(maxima, chunk)))
            with emitter.emit_loop("chunk", 0, self._chunk_count) as chunk:
                weight = emitter.let("weight", self.emit_weight(load_partial(maxima, chunk), row_max))
                emitter.assign(row_sum, fma(weight, load_partial(sums, chunk), row_sum))
                emitter.assign(total, fma(weight, load_partial(totals, chunk, column), total))
            layout = ResultLayout(lambda _: query, lambda _: column, 1)
            self._emit_final_results(batch_index, [RowResult(row_max, row_sum, [total])], layout)
        emitter.finish_kernel(ceildiv(result_count, threads), threads)
