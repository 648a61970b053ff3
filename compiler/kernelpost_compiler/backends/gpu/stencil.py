"""The stencil template for GPUs: reductions over small overlapping windows, such as a depthwise convolution.

    each thread takes one vector in each of a few consecutive rows
    for each tap, for each row:      # unrolled
        load the aligned vectors that the term needs, unless an earlier term did; accumulate it
    the epilogue of each row

Invariant: an index that may be out of range is clamped, and the term's own conditions discard what it loads.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from kernelpost_compiler.analysis.contraction import match_contraction
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.emit.accumulators import Combiner
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue
from kernelpost_compiler.integer_math import ceildiv, floor_power_of_two
from kernelpost_compiler.ir.access import bind_axes, get_non_unit_axes
from kernelpost_compiler.ir.exprs import apply, can_fault, get_trip_count, has_loops, is_index_condition
from kernelpost_compiler.ir.lanes import LANE_NAME, get_lane_index, substitute_lane
from kernelpost_compiler.ir.poly import Poly, flatten_index, multiply_polys, unflatten_index
from kernelpost_compiler.ir.tensor import Branch, Expr, Index, Read, Reduce, Stage
from kernelpost_compiler.ir.values import Value, join
from kernelpost_compiler.ir.walk import find_reads, rewrite_bottom_up
from kernelpost_compiler.passes.inline_operands import is_zero_padding
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group

MAX_TAPS = 49
MAX_UNROLLED_READS = 200
"""The limit on taps times rows times reads per term."""
MAX_VECTOR_LANES = 8
MIN_THREADS_PER_UNIT = 512
THREADS = 128


@dataclass(frozen=True, slots=True)
class Stencil:
    stage: Stage
    reduction: Reduce
    taps: dict[str, int]
    """The trip count of each loop."""
    reads: list[Read]
    windows: dict[str, str]
    """For each axis along which neighbouring results read the same elements, the loop variable that slides along it."""


def match_stencil(stage: Stage, analysis: ProgramAnalysis) -> Stencil | None:
    """Return `stage` as a stencil, or None if it is not one."""
    sizes, reduction, axes = analysis.sizes, stage.body, list(get_non_unit_axes(stage, analysis.sizes))
    if not isinstance(reduction, Reduce) or reduction.kind not in ("sum", "max", "min") or not axes:
        return None
    taps = {loop.var: max(0, sizes.try_evaluate(get_trip_count(loop)) or 0) for loop in reduction.loops}
    reads, tap_count = find_reads(reduction), math.prod(taps.values())
    if not 1 < tap_count <= MAX_TAPS or tap_count * len(reads) > MAX_UNROLLED_READS:
        return None
    has_index_filters = all(is_index_condition(loop.condition) for loop in reduction.loops if loop.condition)
    if not has_index_filters or has_loops(reduction.body) or can_fault(reduction):
        return None
    windows = {}
    for read in reads:
        for dimension, subscript in enumerate(read.indices, 1):
            if not isinstance(subscript, Index) or sizes.may_divide_negative(subscript.poly, sizes.get_bounds(stage)):
                return None
            strides = {name: sizes.try_evaluate(subscript.poly.get_coefficient(name)) for name in (*axes, *taps)}
            if strides[axes[-1]] not in ((0, 1, 2) if dimension == len(read.indices) else (0,)):
                return None
            for axis, var in itertools.product(axes, taps):
                if 0 < (strides[axis] or 0) < abs(strides[var] or 0) * taps[var]:
                    windows[axis] = var
    if not windows or match_contraction(stage, analysis):
        return None
    return Stencil(stage, reduction, taps, reads, windows)


def should_inline_into_stencil(producer: Stage, reader: Stage, analysis: ProgramAnalysis) -> bool:
    return is_zero_padding(producer) and match_stencil(reader, analysis) is not None


def try_stencil(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group` if it is a stencil with an elementwise epilogue."""
    stencil, rows = match_stencil(group.stages[0], lowering), RowSpace.of(group.stages, lowering.sizes)
    if not stencil or rows.length or has_loops(*(stage.body for stage in group.stages[1:])):
        return False
    _StencilTemplate(group, lowering, stencil, rows).emit()
    return True


class _Line(NamedTuple):
    """Elements of one read whose indices differ only by a constant in the last."""

    read: Read
    indices: tuple[Poly, ...]


class _StencilTemplate:
    def __init__(self, group: Group, lowering: LoweringContext, stencil: Stencil, rows: RowSpace) -> None:
        self.lowering, self.sizes, self.stencil, self.rows = lowering, lowering.sizes, stencil, rows
        self.emitter, self.axes = Emitter(lowering, "stencil", group), get_non_unit_axes(stencil.stage, self.sizes)
        *outer_axes, self.lane_axis = self.axes
        itemsize = max(read.dtype.itemsize for read in stencil.reads)
        max_lanes = min(MAX_VECTOR_LANES, lowering.target.vector_bytes // itemsize)
        self.lanes = math.gcd(max_lanes, self.sizes(self.axes[self.lane_axis]))
        self.row_axis = next((axis for axis in outer_axes if axis in stencil.windows), None)
        self.row_count = self._choose_row_count()
        self._used_distances: dict[_Line, set[int]] = defaultdict(set)
        self._elements: dict[tuple[_Line, int], Value] = {}

    def _choose_row_count(self) -> int:
        if self.row_axis is None:
            return 1
        sizes, stencil = self.sizes, self.stencil
        reads_per_row = math.prod(stencil.taps.values()) * len(stencil.reads)
        limit = min(sizes(self.axes[self.row_axis]), MAX_UNROLLED_READS // reads_per_row, 32 // self.lanes)
        candidates = [count for count in (1, 2, 4, 8) if count <= limit]
        vector_count = sizes.count_elements(stencil.stage.shape) // self.lanes
        rows_that_fill = max(1, vector_count // (MIN_THREADS_PER_UNIT * self.lowering.target.compute_units))
        default = max(count for count in candidates if count <= rows_that_fill)
        return self.lowering.get_tuning_parameter(stencil.stage, "rows", default, candidates)

    def emit(self) -> None:
        emitter, threads = self.emitter, min(THREADS, floor_power_of_two(self.lowering.target.max_threads))
        emitter.resident_blocks = 2  # without a bound, ptxas spills a few registers to fit one more block
        steps = {self.row_axis: self.row_count, self.lane_axis: self.lanes}
        grid = tuple(extent.ceildiv(steps.get(axis, 1)) for axis, extent in self.axes.items())
        # Threads past the end repeat the last, and the last rows overlap the ones before: both store the same values.
        item = (emitter.emit_block_index() * threads + emitter.emit_thread_index()).min(multiply_polys(grid) - 1)
        origin = {}
        for (axis, extent), position in zip(self.axes.items(), unflatten_index(item, grid), strict=True):
            if axis == self.row_axis:
                position = (position * self.row_count).min(extent - self.row_count)
            origin[axis] = emitter.bind_symbol(axis, emitter.emit_index(position))
        origin[self.lane_axis] = origin[self.lane_axis] * self.lanes + get_lane_index(self.lanes)
        positions = [
            [start + (row if axis == self.row_axis else 0) for axis, start in origin.items()]
            for row in range(self.row_count)
        ]
        for row_position, total in zip(positions, self._emit_totals(positions), strict=True):
            emit_epilogue(emitter, self.rows, row_position, self.lanes, total)
        emitter.finish_kernel(ceildiv(self.sizes.count_elements(grid), threads), threads)

    def _emit_totals(self, positions: list[list[Poly]]) -> list[Value]:
        emitter, stencil = self.emitter, self.stencil
        # The loops along which inputs are reused run innermost, so that inputs stay in registers only briefly.
        reusing = [stencil.windows.get(axis or "") for axis in (self.lane_axis, self.row_axis)]
        loop_vars = sorted(stencil.taps, key=lambda var: [var == other for other in reusing])
        terms = []
        for tap in itertools.product(*(range(stencil.taps[var]) for var in loop_vars)):
            for row, position in enumerate(positions):
                values = bind_axes(stencil.stage, position, self.sizes)
                values |= zip(loop_vars, map(Poly.of, tap), strict=True)
                elements = {read: self._locate_elements(read, values) for read in stencil.reads}
                terms.append((row, Point(stencil.stage, values, self.lanes), elements))

        reduction = replace(stencil.reduction, body=rewrite_bottom_up(stencil.reduction.body, _make_branch_eager))
        filters = [loop.condition for loop in reduction.loops if loop.condition]
        condition = reduce(lambda a, b: apply("and", a, b), filters) if filters else None
        combiner = Combiner(emitter, reduction, reduction.kind)
        states = [combiner.make_identity(self.lanes)] * len(positions)
        for row, point, elements in terms:
            for read, (line, distances) in elements.items():
                emitter.overrides[read] = emitter.let("tap", join([self._load_element(line, d) for d in distances]))
            is_active = emitter.emit_expr(condition, point) if condition else None
            states[row] = combiner.bind_state(
                emitter.accumulate_term(combiner, states[row], reduction, point, is_active)
            )
        for read in stencil.reads:
            del emitter.overrides[read]
        return list(map(combiner.get_result, states))

    def _locate_elements(self, read: Read, values: dict[str, Poly]) -> tuple[_Line, list[int]]:
        """Return the line of `read` at `values` and each lane's distance along it, and record those as used."""
        indices = [subscript.poly.substitute(values) for subscript in read.indices if isinstance(subscript, Index)]
        distances = [0]
        if indices:
            first, stride = substitute_lane(indices[-1], 0), self.emitter.get_lane_stride(indices[-1]) or 0
            lanes = self.lanes if LANE_NAME in indices[-1].symbols else 1
            distances = [first.constant_term + lane * stride for lane in range(lanes)]
            indices[-1] = first - first.constant_term
        line = _Line(read, tuple(indices))
        self._used_distances[line].update(distances)
        return line, distances

    def _load_element(self, line: _Line, distance: int) -> Value:
        """Return an element of `line`. It is loaded with its whole aligned vector if another of those is used."""
        if (line, distance) not in self._elements:
            tensor = self.lowering.tensors[line.read.tensor]
            alignments = map(self.sizes.get_known_divisor, (*line.indices[-1:], multiply_polys(tensor.shape[-1:])))
            count = math.gcd(self.lowering.target.vector_bytes // tensor.dtype.itemsize, *alignments)
            start = distance - distance % count
            if len(self._used_distances[line].intersection(range(start, start + count))) == 1:
                start, count = distance, 1
            vector = self.emitter.let(tensor.name, self._load_clamped(line, start, count))
            self._elements |= {(line, start + lane): vector.extract_lanes(lane) for lane in range(count)}
        return self._elements[line, distance]

    def _load_clamped(self, line: _Line, start: int, count: int) -> Value:
        sizes, tensor = self.sizes, self.lowering.tensors[line.read.tensor]
        indices = []
        for axis, (subscript, position, extent) in enumerate(
            zip(line.read.indices, line.indices, tensor.shape, strict=True)
        ):
            assert isinstance(subscript, Index)
            distance, width = (start, count) if axis == len(tensor.shape) - 1 else (0, 1)
            low, high = sizes.get_interval(subscript.poly, sizes.get_bounds(self.stencil.stage))
            position = (position + distance).max(0) if low < 0 else position + distance
            indices.append(position.min(extent - width) if high >= sizes(extent) else position)
        buffer, base = self.emitter.get_buffer(tensor)
        offset = flatten_index(indices, tensor.shape) + base + get_lane_index(count)
        return self.emitter.load_vector(buffer, offset, count)


def _make_branch_eager(expr: Expr) -> Expr:
    """Turn a branch into a selection, which is safe because its reads are already in registers."""
    if isinstance(expr, Branch) and not is_index_condition(expr):
        return apply("where", expr.condition, expr.then, expr.otherwise)
    return expr
