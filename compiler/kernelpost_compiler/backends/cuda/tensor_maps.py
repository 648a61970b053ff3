"""Describes a batch of matrices in global memory to TMA, which copies rectangular boxes of it.

Invariant: a map covers exactly the matrix, so a box that extends past an edge loads zeros and stores nothing there.
"""

import math
from dataclasses import dataclass

from kernelpost_compiler.backends.cuda.hopper_ptx import SWIZZLE_BYTES
from kernelpost_compiler.emit.kernel_builder import KernelBuilder
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Tensor
from kernelpost_compiler.ir.values import Value, Var
from kernelpost_compiler.plan import BoxLayout
from kernelpost_schemas.dtypes import DType

BATCH, ROW, COLUMN = "%matrix_batch", "%matrix_row", "%matrix_column"
"""The variables of the offset that `describe_matrix` takes."""
TMA_ALIGNMENT = 16
MAX_TMA_ELEMENTS = 2**31
"""Coordinates are int32."""


@dataclass(frozen=True, slots=True)
class TmaMatrix:
    """Matrices in `tensor` whose columns are contiguous. Strides and offsets count elements."""

    tensor: Tensor
    row_count: int
    column_count: int
    row_stride: int
    batch_offset: Poly
    """The offset of a matrix's first element, in terms of `BATCH`."""
    batch_stride: int
    """A divisor of every value of `batch_offset`."""

    def declare_map(self, builder: KernelBuilder, box_rows: int) -> Var:
        """Return the kernel parameter that copies boxes of `box_rows` rows of 128 bytes."""
        itemsize = self.tensor.dtype.itemsize
        batch_count = -(-builder.sizes.count_elements(self.tensor.shape) // self.batch_stride)
        layout = BoxLayout(
            element_bytes=itemsize,
            extents=(self.column_count, self.row_count, batch_count),
            byte_strides=(self.row_stride * itemsize, self.batch_stride * itemsize),
            box=(SWIZZLE_BYTES // itemsize, box_rows, 1),
        )
        return builder.get_tensor_map(self.tensor, layout)

    def emit_coordinates(self, builder: KernelBuilder, batch: Poly, row: Poly, column: Poly) -> list[Value]:
        """Return the TMA coordinates of the box that starts at `row` and `column` of matrix `batch`."""
        offset = self.batch_offset.substitute({BATCH: batch})
        if offset != ZERO:
            offset //= builder.sizes.define_size(f"{self.tensor.name}.stride", self.batch_stride)
        return [builder.emit_index(poly).cast(DType.INT32) for poly in (column, row, offset)]


def describe_matrix(tensor: Tensor, offset: Poly, row_count: int, column_count: int, sizes: Sizes) -> TmaMatrix | None:
    """Return the matrices at `offset`, a polynomial of `BATCH`, `ROW` and `COLUMN`, if TMA can copy them.

    TMA needs contiguous columns, and rows that start at multiples of 16 bytes and do not overlap.
    """
    offset, element_count = sizes.recombine_divmod(offset), sizes.count_elements(tensor.shape)
    row_stride, column_stride = (sizes.try_evaluate(offset.get_coefficient(name)) for name in (ROW, COLUMN))
    if column_stride != 1 or row_stride is None or row_stride < column_count or element_count >= MAX_TMA_ELEMENTS:
        return None
    batch_offset = offset.substitute({ROW: ZERO, COLUMN: ZERO})
    coefficients = [coefficient for _, coefficient in sizes.substitute_values(batch_offset).terms]
    batch_stride = math.gcd(*coefficients) or row_stride * row_count
    if math.gcd(row_stride, batch_stride) * tensor.dtype.itemsize % TMA_ALIGNMENT:
        return None
    return TmaMatrix(tensor, row_count, column_count, row_stride, batch_offset, batch_stride)
