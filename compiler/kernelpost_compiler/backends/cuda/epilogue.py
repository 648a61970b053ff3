"""The epilogue of the tensor-core matmul. Fragments pass through shared memory, so later stages get whole vectors.

Invariant: no warp still reads operand tiles from shared memory when this code starts.
"""

import math

from kernelpost_compiler.backends.cuda.tiles import MMA_STEP, AccumulatorFragments, BlockTile
from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.lanes import LANE, get_lane_index
from kernelpost_compiler.ir.poly import Poly, unflatten_index
from kernelpost_compiler.ir.values import join


def emit_shared_memory_epilogue(tile: BlockTile, accumulators: AccumulatorFragments) -> None:
    """Emit the rest of the group for the in-bounds elements of `tile`."""
    matmul, emitter, shape, thread = tile.matmul, tile.matmul.emitter, tile.shape, tile.thread
    pitch, (warp_row, warp_column) = shape.width + 8, tile.get_warp_origin()
    first_pair = ((warp_row + thread % WARP_SIZE // 4) * pitch + warp_column) // 2 + thread % 4
    origin = emitter.bind_symbol("origin", emitter.emit_index(first_pair)) * 2
    for row_block, fragments in enumerate(accumulators):
        for column_block, fragment in enumerate(fragments):
            product, block = divmod(column_block, len(fragments) // tile.product_count)
            column = product * tile.result_width + block * 8
            for half in range(2):
                offset = origin + (row_block * MMA_STEP + half * 8) * pitch + column + LANE
                emitter.store_vector(tile.shared, offset, join(fragment[2 * half : 2 * half + 2]), 2)
    emitter.add(Barrier())
    lanes = math.gcd(4, matmul.sizes(matmul.n.width))
    vectors_per_row = tile.result_width // lanes
    with emitter.emit_loop("item", 0, shape.height * vectors_per_row // shape.threads, unroll=4) as item:
        row, vector = unflatten_index(item * shape.threads + thread, (Poly.of(shape.height), Poly.of(vectors_per_row)))
        offset = row * pitch + vector * lanes + get_lane_index(lanes)
        sums, *other_sums = (
            emitter.load_vector(tile.shared, offset + start, lanes)
            for start in range(0, shape.width, tile.result_width)
        )
        matmul.provide_other_products(other_sums)
        matmul.emit_results_if_in_bounds(tile.row * shape.height + row, tile.column * vectors_per_row + vector, sums)
