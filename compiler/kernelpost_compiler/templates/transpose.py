"""The base of the transpose templates, for elementwise groups that read a tensor across its contiguous axis.

  load a tile of each transposed read along its contiguous axis, into a scratch array
  compute and store the tile along the last axis, taking those reads from the array

Invariant: tiles never cross an edge of the result. At an edge, a tile overlaps its neighbour.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpost_compiler.analysis.classification import find_loop_bound_symbols
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue
from kernelpost_compiler.ir.access import get_non_unit_axes, get_read_offset
from kernelpost_compiler.ir.poly import Poly, unflatten_index
from kernelpost_compiler.ir.tensor import Read, Stage
from kernelpost_compiler.ir.values import Buffer, Value
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group

MIN_EXTENT = 16


@dataclass(frozen=True, slots=True)
class TransposedReads:
    """The reads of a group that are contiguous along `axis`, which is not the last axis of the result."""

    axis: int
    reads: tuple[tuple[Stage, Read], ...]

    @staticmethod
    def find(group: Group, lowering: LoweringContext) -> TransposedReads | None:
        """Return the largest set of transposed reads of `group`, or None if tiling it would not help."""
        sizes, free_symbols = lowering.sizes, FreeSymbols()
        rows = RowSpace.of(group.stages, sizes)
        has_ragged_loops = find_loop_bound_symbols(*group.stages) - sizes.values.keys()
        if has_ragged_loops or rows.length or len(rows.shape) < 2 or sizes(rows.shape[-1]) < MIN_EXTENT:
            return None
        reads_by_axis: dict[int, list[tuple[Stage, Read]]] = {}
        for stage in group.stages:
            axes, bounds = list(get_non_unit_axes(stage, sizes)), sizes.get_bounds(stage)
            for read in find_reads(stage.body):
                tensor = lowering.tensors[read.tensor]
                if free_symbols[read] - sizes.values.keys() <= set(axes) and sizes.is_in_bounds(read, tensor, bounds):
                    offset = sizes.recombine_divmod(get_read_offset(read, tensor))
                    strides = [sizes.try_evaluate(offset.get_coefficient(axis)) for axis in axes]
                    if 1 in strides[:-1] and (strides[-1] or 0) >= MIN_EXTENT:
                        reads_by_axis.setdefault(strides.index(1), []).append((stage, read))
        candidates = [
            TransposedReads(axis, tuple(axis_reads[:4]))
            for axis, axis_reads in reads_by_axis.items()
            if sizes(rows.shape[axis]) >= MIN_EXTENT
        ]
        return max(candidates, key=lambda transposed_reads: len(transposed_reads.reads), default=None)


class TransposeTemplate(ABC):
    """A tile has `height` elements along the transposed axis and `width` along the last."""

    def __init__(self, group: Group, lowering: LoweringContext, transposed_reads: TransposedReads) -> None:
        self.emitter, self.lowering, self.sizes = Emitter(lowering, "transpose", group), lowering, lowering.sizes
        self.last_stage = group.stages[-1]
        self.transposed_reads, self.rows = transposed_reads, RowSpace.of(group.stages, self.sizes)
        shape = self.rows.shape
        self.height, self.width = self._choose_tile([self.sizes(shape[axis]) for axis in (transposed_reads.axis, -1)])
        sides = {transposed_reads.axis: self.height, len(shape) - 1: self.width}
        self.tiles = tuple(extent.ceildiv(sides.get(axis, 1)) for axis, extent in enumerate(shape))
        self.exclusive_start = [
            tile * sides.get(axis, 1)
            for axis, tile in enumerate(unflatten_index(self.emitter.emit_block_index(), self.tiles))
        ]
        """The start of the part of this tile that does not overlap its neighbour."""
        self.corner = [
            index.min(shape[axis] - sides[axis]) if axis in sides else index
            for axis, index in enumerate(self.exclusive_start)
        ]

    @classmethod
    def try_emit(cls, group: Group, lowering: LoweringContext) -> bool:
        """Emit `group` if it has transposed reads."""
        if transposed_reads := TransposedReads.find(group, lowering):
            cls(group, lowering, transposed_reads).emit()
        return transposed_reads is not None

    @abstractmethod
    def emit(self) -> None: ...

    @abstractmethod
    def _choose_tile(self, extents: Sequence[int]) -> Sequence[int]:
        """Return the height and the width of a tile, given the `extents` of the two axes."""

    def _get_position(self, row: Poly, column: Poly) -> list[Poly]:
        moves = {self.transposed_reads.axis: row, len(self.corner) - 1: column}
        return [start + moves.get(axis, 0) for axis, start in enumerate(self.corner)]

    def _emit_read(self, stage: Stage, read: Read, row: Poly, column: Poly, lanes: int) -> Value:
        return self.emitter.emit_expr(
            read, Point(stage, self.rows.bind_axes(stage, self._get_position(row, column)), lanes)
        )

    def _emit_results(self, tiles: list[Buffer], pitches: list[int], row: Poly, column: Poly, lanes: int) -> None:
        for (_, read), tile, pitch in zip(self.transposed_reads.reads, tiles, pitches, strict=True):
            value = self.emitter.load_vector(tile, row * pitch + column, lanes)
            self.emitter.overrides[read] = self.emitter.let(read.tensor, value)
        emit_epilogue(self.emitter, self.rows, self._get_position(row, column), lanes)
