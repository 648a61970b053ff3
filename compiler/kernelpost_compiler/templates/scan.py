"""The base of the scan templates: running sums, products and extremes along one axis. A line is one such sequence.

A long line is cut into chunks. Two earlier kernels reduce each chunk and scan those totals into carries; then

  for each chunk, in parallel:
      for index in the chunk: running = combine(running, term); store(combine(carry, running))

Invariant: a float sum never adds a term to the carry. It adds the chunk's own running total, which is blocked.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from kernelpost_compiler.emit.accumulators import COMBINER_OPS, apply_operation
from kernelpost_compiler.emit.blocked_sum import MAX_ADDENDS, is_float_sum
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue
from kernelpost_compiler.integer_math import ceildiv, round_up
from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import make_counted_loop, make_identity, make_unique_name, read, substitute_variables
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly, flatten_index, multiply_polys, unflatten_index
from kernelpost_compiler.ir.tensor import Reduce, Scan, Stage
from kernelpost_compiler.ir.values import Value, constant
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.domain import get_vector_start

MAX_CHUNK_LENGTH = 4096
MAX_VECTORIZED_CHUNK_LENGTH = 16 * MAX_CHUNK_LENGTH
"""The maximum terms per chunk where lanes or threads run along the line."""


class ChunkPolicy(NamedTuple):
    """How a device prefers lines to be cut."""

    task_count: int
    """The total number of chunks that fills the device."""
    min_length: int
    length_multiple: int


class ScanCarry:
    """The running totals of one chunk, in private arrays with one entry per vector of lines.

    A float sum keeps three parts apart: the `initial` carry, the `finished` blocks of this chunk, and the `running`
    total of the current block. `base` is the sum of the first two.
    """

    def __init__(self, scan: ScanTemplate, capacity: int, lanes: int, count: Poly, trips: int) -> None:
        self.scan, self.emitter, self.lanes, self.count = scan, scan.emitter, lanes, count
        self.block_lengths = [MAX_ADDENDS] if scan.is_float_sum and (scan.carries or trips > MAX_ADDENDS) else []
        names = ("running", "initial", "finished", "base") if self.block_lengths else ("running",)
        self.arrays = {name: scan.emitter.declare_array(name, scan.stage.dtype, capacity) for name in names}

    def _load(self, name: str, vector: Poly) -> Value:
        return self.emitter.let(
            name,
            self.emitter.load_vector(self.arrays[name], vector * self.lanes + get_lane_index(self.lanes), self.lanes),
        )

    def _store(self, name: str, vector: Poly, value: Value) -> None:
        self.emitter.store_vector(
            self.arrays[name], vector * self.lanes + get_lane_index(self.lanes), value, self.lanes
        )

    def start(self, vector: Poly, initial: Value) -> None:
        """Initialize the totals of one `vector` of lines from the total of the earlier chunks."""
        initial = self.emitter.let("carry", initial)
        for name in self.arrays:
            self._store(
                name, vector, initial if name in ("initial", "base") or not self.block_lengths else self.scan.identity
            )

    def advance(self, vector: Poly, prefix: Value, total: Value | None = None) -> Value:
        """Return the results for `prefix`, the scan of the next terms alone, and add their `total` (by default
        `prefix`).
        """
        combine, running = self.scan.combine, self._load("running", vector)
        result = self.emitter.let("total", combine(running, prefix))
        self._store("running", vector, result if total is None else combine(running, total))
        return combine(self._load("base", vector), result) if self.block_lengths else result

    @contextmanager
    def _open_block(self) -> Iterator[None]:
        yield
        with self.emitter.emit_loop("vector", 0, self.count) as vector:
            finished = self.emitter.let("finished", self._load("finished", vector) + self._load("running", vector))
            self._store("finished", vector, finished)
            self._store("base", vector, self._load("initial", vector) + finished)
            self._store("running", vector, self.scan.identity)

    def emit_loop(
        self, hint: str, start: Poly | int, stop: Poly, unroll: int | None = None
    ) -> AbstractContextManager[Poly]:
        """Open the loop over the terms of the chunk, in blocks if this is a float sum."""
        return self.emitter.emit_blocked_loop(hint, start, stop, self.block_lengths, self._open_block, 1, unroll)


class ScanLines:
    """The lines of a scan and their terms."""

    emitter: Emitter

    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        self.lowering, self.sizes, self.stage = lowering, lowering.sizes, group.stages[0]
        assert isinstance(self.stage.body, Scan)
        self.term, self.axis, self.kind = self.stage.body.body, self.stage.body.axis, self.stage.body.kind
        self.identity = constant(make_identity(self.kind, self.stage.dtype).value, self.stage.dtype)
        self.is_float_sum = is_float_sum(self.stage.body)
        self.rows = RowSpace.of(group.stages, self.sizes)
        index = list(get_non_unit_axes(self.stage, self.sizes)).index(self.axis)
        self.outer_shape, self.extent, self.inner_shape = (
            self.rows.shape[:index],
            self.rows.shape[index],
            self.rows.shape[index + 1 :],
        )

    def combine(self, earlier: Value, later: Value) -> Value:
        return apply_operation(COMBINER_OPS[self.kind], earlier, later)

    def _get_position(self, line: Poly, index: Poly, column: Poly = ZERO) -> tuple[Poly, ...]:
        return (*unflatten_index(line, self.outer_shape), index, *unflatten_index(column, self.inner_shape))

    def _emit_term(self, position: tuple[Poly, ...], lanes: int) -> Value:
        point = Point(self.stage, self.rows.bind_axes(self.stage, position), lanes)
        return self.emitter.let("term", self.emitter.emit_expr(self.term, point).broadcast(lanes))


class ScanTemplate(ScanLines, ABC):
    """Splits the lines into chunks, emits the kernels for their carries, and opens the scan kernel."""

    min_vectorized_extent: int
    """From this length, lanes or threads run along a contiguous line."""

    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        super().__init__(group, lowering)
        self.is_axis_vectorized = not self.inner_shape and self.sizes(self.extent) >= self.min_vectorized_extent
        length = self._choose_chunk_length()
        self.length = self.sizes.define_size("chunk", length)
        self.chunks = self.sizes.define_size("chunks", ceildiv(self.sizes(self.extent), length))
        self.carries = self._emit_carry_kernels() if self.sizes(self.chunks) > 1 else None
        self.emitter = Emitter(lowering, "scan", group)

    @abstractmethod
    def emit(self) -> None: ...

    @abstractmethod
    def _get_chunk_policy(self) -> ChunkPolicy: ...

    def _choose_chunk_length(self) -> int:
        task_count, min_length, multiple = self._get_chunk_policy()
        extent, line_count = self.sizes(self.extent), self.sizes.count_elements((*self.outer_shape, *self.inner_shape))
        chunks = task_count // line_count if extent > 4 * min_length else 1
        max_length = MAX_VECTORIZED_CHUNK_LENGTH if self.is_axis_vectorized else MAX_CHUNK_LENGTH
        return round_up(min(max(min_length, ceildiv(extent, max(chunks, 1))), max_length, extent), multiple)

    def _emit_line_per_lane(self, *, lanes: int, max_columns: int, threads: int, unroll: int | None) -> None:
        """Give each lane a line of its own. A thread scans up to `max_columns` adjacent lines."""
        emitter, sizes, width = self.emitter, self.sizes, multiply_polys(self.inner_shape)
        vectors = width.ceildiv(lanes)
        max_span = min(sizes(vectors), max_columns // lanes)
        is_span_constant = max_span <= 4  # a constant count lets the carries stay in registers
        span = Poly.of(max_span) if is_span_constant else sizes.define_size("span", max_span)
        tasks = (multiply_polys(self.outer_shape), self.chunks, vectors.ceildiv(span))
        task = (emitter.emit_block_index() * threads + emitter.emit_thread_index()).min(multiply_polys(tasks) - 1)
        line, chunk, span_index = unflatten_index(emitter.bind_symbol("task", emitter.emit_index(task)), tasks)
        count = span if is_span_constant else span.min(vectors - span_index * span)
        carry = ScanCarry(self, max_span * lanes if is_span_constant else max_columns, lanes, count, sizes(self.length))

        def get_column(vector: Poly) -> Poly:
            return get_vector_start(emitter, span_index * span + vector, width, lanes) + get_lane_index(lanes)

        with emitter.emit_loop("vector", 0, count) as vector:
            carry.start(vector, self._load_carry(line, chunk, get_column(vector), lanes))
        first = chunk * self.length
        with carry.emit_loop("term", first, (first + self.length).min(self.extent), unroll) as index:
            with emitter.emit_loop("vector", 0, count) as vector:
                position = self._get_position(line, index, get_column(vector))
                emit_epilogue(
                    emitter, self.rows, position, lanes, carry.advance(vector, self._emit_term(position, lanes))
                )
        emitter.finish_kernel(ceildiv(sizes.count_elements(tasks), threads), threads)

    def _emit_carry_kernels(self) -> Stage:
        """Emit the kernels for a stage whose entry `c` is the total of the chunks before chunk `c`, and return that
        stage.
        """
        stage, var = self.stage, make_unique_name("term", self.sizes.get_used_names(self.stage))
        shape = [
            self.chunks if axis == self.axis else extent for axis, extent in zip(stage.axes, stage.shape, strict=True)
        ]
        chunk = Poly.of(self.axis)
        term = substitute_variables(self.term, {self.axis: (chunk - 1) * self.length + Poly.of(var)})
        total = Reduce(stage.dtype, self.kind, (make_counted_loop(var, chunk.min(1) * self.length),), term)
        totals = self.lowering.add_stage(f"{stage.name}.totals", shape, stage.axes, total)
        self.lowering.emit_group(Group.of(totals))
        running = Scan(stage.dtype, self.axis, read(totals, stage.axes), self.kind)
        carries = self.lowering.add_stage(f"{stage.name}.carries", shape, stage.axes, running)
        self.lowering.emit_group(Group.of(carries))
        return carries

    def _load_carry(self, line: Poly, chunk: Poly, column: Poly = ZERO, lanes: int = 1) -> Value:
        """Return the total of the chunks before `chunk`."""
        if self.carries is None:
            return self.identity.broadcast(lanes)
        buffer, base = self.emitter.get_buffer(self.carries)
        offset = flatten_index(
            (line if self.outer_shape else ZERO, chunk, column), (ONE, self.chunks, multiply_polys(self.inner_shape))
        )
        return self.emitter.load_vector(buffer, offset + base, lanes).broadcast(lanes)
