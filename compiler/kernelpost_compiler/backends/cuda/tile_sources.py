"""Describes an operand of the `mma.sync` matmul as rows of 16-byte chunks, and finds those that can be copied.

Invariant: the chunks of a copyable source are aligned, contiguous, and either wholly guarded out or not at all.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kernelpost_compiler.analysis.contraction import AxisGroup, Contraction, Operand
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.analysis.vector_access import (
    is_aligned_vector,
    is_uniform_condition,
    separate_lane,
    split_guards,
)
from kernelpost_compiler.backends.cuda.tiles import CHUNK_BYTES
from kernelpost_compiler.backends.cuda.wgmma_operands import get_stored_value
from kernelpost_compiler.ir.access import get_read_offset
from kernelpost_compiler.ir.exprs import index
from kernelpost_compiler.ir.lanes import LANE, LANE_NAME
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Expr, Index, Read
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads, rewrite_bottom_up


@dataclass(frozen=True, slots=True)
class TileSource:
    """An operand, and the direction of its chunks. Positions count chunks along it, and elements across it."""

    value: Expr
    """In the type that the tensor cores read."""
    axes: AxisGroup
    k: AxisGroup
    is_k_contiguous: bool

    @property
    def lanes(self) -> int:
        """The elements in one chunk."""
        return CHUNK_BYTES // self.value.dtype.itemsize

    @property
    def contiguous_axes(self) -> AxisGroup:
        return self.k if self.is_k_contiguous else self.axes

    def has_whole_chunks(self, sizes: Sizes) -> bool:
        return sizes(self.contiguous_axes.width) % self.lanes == 0

    def has_aligned_rows(self, analysis: ProgramAnalysis) -> bool:
        """Return whether the rows of the source and of its largest tensor are whole chunks, as vector loads need."""
        read = find_largest_read(self.value, analysis)
        row_length = analysis.sizes.count_elements(analysis.tensors[read.tensor].shape[-1:]) if read else 0
        return self.has_whole_chunks(analysis.sizes) and row_length % self.lanes == 0

    def bind_chunk(self, free_position: Poly, k_position: Poly, sizes: Sizes) -> dict[str, Poly]:
        """Return the values of the variables in one chunk. Lanes past the edge repeat the last element."""
        row, chunk = (free_position, k_position) if self.is_k_contiguous else (k_position, free_position)
        values, columns = (self.axes if self.is_k_contiguous else self.k).bind_vector(row), self.contiguous_axes
        if self.has_whole_chunks(sizes):
            return values | columns.bind_vector(chunk, self.lanes)
        return values | columns.bind_index((chunk * self.lanes + LANE).min(columns.count - 1))

    def substitute_chunk(self, expr: Expr, values: Mapping[str, Poly], sizes: Sizes) -> Expr:
        """Return `expr` at the `values` of `bind_chunk`, with `LANE` outside of divisions where possible."""

        def substitute_index(node: Expr) -> Expr:
            if not isinstance(node, Index):
                return node
            return index(separate_lane(node.poly.substitute(values), self.lanes, sizes))

        return rewrite_bottom_up(expr, substitute_index)

    def get_chunk_offset(self, read: Read, values: Mapping[str, Poly], analysis: ProgramAnalysis) -> Poly:
        """Return the offsets of `read` at the `values` of `bind_chunk`, counting gathered indices as 0."""
        offset = get_read_offset(read, analysis.tensors[read.tensor]).substitute(values)
        return separate_lane(offset, self.lanes, analysis.sizes)

    def is_copyable(self, analysis: ProgramAnalysis) -> bool:
        """Return whether `cp.async` can copy every chunk, or fill it with zeros."""
        sizes, (conditions, read) = analysis.sizes, split_guards(self.value)
        if not isinstance(read, Read) or not self.has_whole_chunks(sizes):
            return False
        values, shape = self.bind_chunk(Poly.of("%free"), Poly.of("%k"), sizes), analysis.tensors[read.tensor].shape
        are_gathers_aligned = all(
            isinstance(subscript, Index)
            or (
                LANE_NAME not in FreeSymbols()[self.substitute_chunk(subscript, values, sizes)]
                and sizes.count_elements(shape[axis + 1 :]) % self.lanes == 0
            )
            for axis, subscript in enumerate(read.indices)
        )
        return (
            are_gathers_aligned
            and is_aligned_vector(self.get_chunk_offset(read, values, analysis), self.lanes, sizes)
            and all(
                is_uniform_condition(self.substitute_chunk(condition, values, sizes), self.lanes, sizes)
                for condition in conditions
            )
        )


def find_largest_read(value: Expr, analysis: ProgramAnalysis) -> Read | None:
    return max(
        find_reads(value), key=lambda read: analysis.sizes.count_bytes(analysis.tensors[read.tensor]), default=None
    )


def is_denser_along_k(source: TileSource, analysis: ProgramAnalysis) -> bool:
    """Return whether a chunk along k spans less of the largest tensor of `source` than one along its axes."""
    if not (read := find_largest_read(source.value, analysis)):
        return True
    offset, sizes = get_read_offset(read, analysis.tensors[read.tensor]), analysis.sizes
    origin = dict.fromkeys(offset.symbols - sizes.values.keys(), ZERO)
    k_span, free_span = (
        abs(sizes(offset.substitute(origin | {group.names[-1]: Poly.of(source.lanes)}) - offset.substitute(origin)))
        for group in (source.k, source.axes)
    )
    return not free_span or 0 < k_span < free_span


def describe_source(contraction: Contraction, operand: Operand, analysis: ProgramAnalysis) -> TileSource:
    """Return `operand` with its chunks in the better direction. `ldmatrix` transposes only 16-bit types."""
    along_k = TileSource(get_stored_value(operand), operand.axes, contraction.k, is_k_contiguous=True)
    if along_k.value.dtype.itemsize != 2 or along_k.is_copyable(analysis):
        return along_k
    along_axes = replace(along_k, is_k_contiguous=False)
    return along_axes if along_axes.is_copyable(analysis) or not is_denser_along_k(along_k, analysis) else along_k
