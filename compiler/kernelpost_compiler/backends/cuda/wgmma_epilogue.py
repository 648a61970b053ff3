"""The epilogues of the Hopper matmul. Both compute the rest of the group on the accumulators, where they are.

A single aligned result leaves through swizzled shared memory and TMA, so its stores overlap the next tile's products.
Any other is stored directly.

Invariant: each warp owns two staging buffers, and rewrites one only after TMA has read it.
"""

from collections.abc import Callable
from typing import NamedTuple

from kernelpost_compiler.backends.cuda import hopper_ptx
from kernelpost_compiler.backends.cuda.hopper_ptx import SWIZZLE_BYTES
from kernelpost_compiler.backends.cuda.tensor_maps import BATCH, COLUMN, ROW, TmaMatrix, describe_matrix
from kernelpost_compiler.ir.access import bind_axes, get_non_unit_axes
from kernelpost_compiler.ir.poly import ZERO, Poly, flatten_index
from kernelpost_compiler.ir.values import Value, constant
from kernelpost_compiler.templates.matmul import MatmulTemplate
from kernelpost_schemas.dtypes import DType

WARP_ROWS = 16
BLOCK_COLUMNS = 8
"""A thread holds two adjacent columns of every block of this many, in two rows that are 8 apart."""
STAGING_BUFFER_BYTES = WARP_ROWS * SWIZZLE_BYTES


class WarpResults(NamedTuple):
    """The 16 rows by `width` columns of results that the current warp holds."""

    batch: Poly
    row: Poly
    column: Poly
    width: int
    has_partial_tiles: bool
    """Whether some tile extends past an edge of the result."""
    lane: Poly
    select_totals: Callable[[Poly, int], Value]
    """Maps the index of an accumulator register and a lane count to the first stage's values there."""


def describe_result(matmul: MatmulTemplate, width: int) -> TmaMatrix | None:
    """Return the group's only stored stage, if TMA can store it from tiles of `width` columns."""
    sizes, stored = matmul.sizes, [stage for stage in matmul.group.stages if stage.name in matmul.group.stored]
    if len(stored) != 1 or width * stored[0].dtype.itemsize % SWIZZLE_BYTES or sizes(matmul.n.width) % 2:
        return None
    (stage,), variables = stored, matmul.contraction.batch.bind_position(Poly.of(BATCH), ZERO)
    variables |= matmul.m.bind_index(Poly.of(ROW)) | matmul.n.bind_index(Poly.of(COLUMN))
    position = bind_axes(stage, [variables[axis] for axis in get_non_unit_axes(matmul.stage, sizes)], sizes)
    offset = flatten_index((position[axis] for axis in stage.axes), stage.shape)
    return describe_matrix(stage, offset, sizes(matmul.m.count), sizes(matmul.n.count), sizes)


def emit_direct_epilogue(matmul: MatmulTemplate, results: WarpResults) -> None:
    """Store each thread's results from its registers, in pairs where the rows have an even length."""
    lanes = 1 if matmul.sizes(matmul.n.width) % 2 else 2
    with matmul.emitter.emit_loop("block", 0, results.width // BLOCK_COLUMNS, unroll=0) as block:
        first_column = results.column + block * BLOCK_COLUMNS + results.lane % 4 * 2
        for register in range(0, 4, lanes):
            row, vector = results.row + results.lane // 4 + register // 2 * 8, (first_column + register % 2) // lanes
            matmul.emit_results_if_in_bounds(row, vector, results.select_totals(block * 4 + register, lanes))


class TmaEpilogue:
    """Stores `matrix` through the two staging buffers that start `staging_offset` bytes into shared memory."""

    def __init__(self, matmul: MatmulTemplate, matrix: TmaMatrix, shared_base: Value, staging_offset: Value) -> None:
        self._matmul, self._matrix, self._shared_base = matmul, matrix, shared_base
        emitter = matmul.emitter
        self._tensor_map = matrix.declare_map(emitter, WARP_ROWS)
        self._shared = emitter.declare_array("staging", matrix.tensor.dtype, 0, "shared")
        self._buffer_offset = emitter.declare_variable("buffer", staging_offset)

    def emit_tile(self, results: WarpResults) -> None:
        emitter, itemsize = self._matmul.emitter, self._matrix.tensor.dtype.itemsize
        box_columns, is_leader = SWIZZLE_BYTES // itemsize, emitter.emit_less_than(results.lane, 1)
        block_count = box_columns // BLOCK_COLUMNS
        with emitter.emit_loop("box", 0, results.width // box_columns, unroll=0) as box:
            with emitter.emit_if(is_leader):
                emitter.add(hopper_ptx.make_tma_store_wait(1, only_reads=True))
            emitter.add(hopper_ptx.SYNC_WARP)
            with emitter.emit_loop("block", 0, block_count, unroll=0) as block:
                for half in range(2):
                    self._stage_pair(results, box * block_count + block, block, half)
            emitter.add(hopper_ptx.FENCE_ASYNC_PROXY)
            emitter.add(hopper_ptx.SYNC_WARP)
            with emitter.emit_if(is_leader):
                column = results.column + box * box_columns
                coordinates = self._matrix.emit_coordinates(emitter, results.batch, results.row, column)
                source = self._shared_base + self._buffer_offset
                emitter.add(hopper_ptx.make_tma_store(self._tensor_map, coordinates, source))
                emitter.add(hopper_ptx.COMMIT_TMA_STORES)
            emitter.assign(self._buffer_offset, self._buffer_offset ^ STAGING_BUFFER_BYTES)

    def emit_final_wait(self, lane: Poly) -> None:
        """Keep shared memory alive until the last store has completed."""
        with self._matmul.emitter.emit_if(self._matmul.emitter.emit_less_than(lane, 1)):
            self._matmul.emitter.add(hopper_ptx.make_tma_store_wait(0, only_reads=False))

    def _stage_pair(self, results: WarpResults, tile_block: Poly, box_block: Poly, half: int) -> None:
        """Compute two adjacent results, and write them to the current buffer."""
        matmul, emitter, itemsize = self._matmul, self._matmul.emitter, self._matrix.tensor.dtype.itemsize
        warp_row, block_pair = results.lane // 4 + half * 8, results.lane % 4
        row, pair = results.row + warp_row, results.column // 2 + tile_block * (BLOCK_COLUMNS // 2) + block_pair
        # TMA drops the results past an edge, but the later stages must not read there.
        if results.has_partial_tiles:
            row, pair = row.min(matmul.m.count - 1), pair.min(matmul.n.count // 2 - 1)

        def emit_int32(poly: Poly) -> Value:
            return emitter.emit_index(poly).cast(DType.INT32)

        def store_to_buffer(value: Value) -> None:
            column_bytes = emit_int32((box_block * BLOCK_COLUMNS + block_pair * 2) * itemsize)
            swizzled = emit_int32(warp_row * SWIZZLE_BYTES) + (column_bytes ^ emit_int32(results.lane // 4 * 16))
            offset = (self._buffer_offset + swizzled) >> constant(itemsize.bit_length() - 1, DType.INT32)
            emitter.store(self._shared, offset, value.broadcast(2), aligned=True)

        emitter.redirected_stores = {self._matrix.tensor.name: store_to_buffer}
        totals = emitter.let("total", results.select_totals(tile_block * 4 + half * 2, 2))
        matmul.emit_results(matmul.m.bind_vector(row) | matmul.n.bind_vector(pair, 2), totals)
