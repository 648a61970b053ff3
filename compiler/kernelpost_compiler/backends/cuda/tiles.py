"""The tile shapes of the tensor-core matmul, and the view of one block's tile that its parts share.

Invariant: a shape's `shared_bytes` holds either all pipeline stages of both operands, or the 32-bit results.
"""

from dataclasses import dataclass
from typing import NamedTuple

from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.values import Buffer, Value, Var
from kernelpost_compiler.templates.matmul import MatmulTemplate

TILE_DEPTH_BYTES = 128
"""The extent of a tile along k. One row then covers every shared-memory bank once."""
CHUNK_BYTES = 16
"""The size of one copy to shared memory, and of one row of an `ldmatrix` matrix."""
MMA_STEP = 16
"""The rows of a fragment of the left operand, and the columns of a pair of fragments of the right one."""


class TileShape(NamedTuple):
    """The tile of one block, its grid of warps, and the number of pipeline stages in shared memory."""

    height: int
    width: int
    warp_rows: int
    warp_columns: int
    stages: int

    @property
    def threads(self) -> int:
        return self.warp_rows * self.warp_columns * WARP_SIZE

    @property
    def slot_bytes(self) -> int:
        return (self.height + self.width) * TILE_DEPTH_BYTES

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.slot_bytes, self.height * (self.width + 8) * 4)


TILE_SHAPES = (
    TileShape(128, 256, 2, 4, 4),
    TileShape(128, 128, 2, 2, 3),
    TileShape(64, 128, 2, 2, 3),
    TileShape(64, 64, 2, 2, 4),
    TileShape(128, 64, 2, 2, 3),
    TileShape(32, 128, 1, 4, 3),
    TileShape(16, 128, 1, 4, 3),
    TileShape(128, 16, 4, 1, 3),
)
"""The first is the most efficient. The later ones make more blocks, or suit products with few rows or columns."""


@dataclass(frozen=True, slots=True)
class BlockTile:
    """The tile of the result that the current block computes."""

    matmul: MatmulTemplate
    shape: TileShape
    row: Poly
    column: Poly
    """`row` and `column` count tiles."""
    thread: Poly
    shared: Buffer
    """The block's dynamic shared memory."""
    shared_address: Value
    product_count: int
    """The products that share the left operand, and lie side by side in the tile."""

    @property
    def result_width(self) -> int:
        """The columns of each product."""
        return self.shape.width // self.product_count

    def get_warp_origin(self) -> tuple[Poly, Poly]:
        """Return the first row and the first column, within each product, of the current warp's part."""
        shape, warp = self.shape, self.thread // WARP_SIZE
        warp_row, warp_column = warp // shape.warp_columns, warp % shape.warp_columns
        return warp_row * (shape.height // shape.warp_rows), warp_column * (self.result_width // shape.warp_columns)


type AccumulatorFragments = list[list[list[Var]]]
"""A thread's sums, by 16-row block, by 8-column block of each product in turn, and by register of that fragment."""
