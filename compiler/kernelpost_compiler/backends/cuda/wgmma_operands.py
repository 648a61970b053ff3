"""The operands of the Hopper matmul, as matrices that TMA copies and `wgmma` reads.

Invariant: an operand is read in place if TMA can copy it; any other is first packed into a dense temporary.
"""

from dataclasses import dataclass

from kernelpost_compiler.analysis.contraction import Contraction, Operand, get_narrow_source
from kernelpost_compiler.backends.cuda.hopper_ptx import SWIZZLE_BYTES, WGMMA_DEPTH_BYTES, WGMMA_ROWS
from kernelpost_compiler.backends.cuda.operand_types import HALF_TYPES, convert_to_halves, get_source
from kernelpost_compiler.backends.cuda.tensor_maps import BATCH, COLUMN, ROW, TMA_ALIGNMENT, TmaMatrix, describe_matrix
from kernelpost_compiler.ir.access import get_read_offset
from kernelpost_compiler.ir.exprs import strip_names
from kernelpost_compiler.ir.poly import ZERO, Poly, flatten_index
from kernelpost_compiler.ir.tensor import Apply, Branch, Expr, Index, Read
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.templates.matmul import MatmulTemplate
from kernelpost_schemas.dtypes import DType

BOX_BYTES = WGMMA_ROWS * SWIZZLE_BYTES
"""A box holds 64 values of m or n, and 128 bytes' worth of k for each."""


@dataclass(frozen=True, slots=True)
class WgmmaOperand:
    matrix: TmaMatrix
    is_transposed: bool
    """Whether the matrix has k along its rows, and so is contiguous along m or n."""
    k_origin: Poly = ZERO
    """Where this batch's terms start along k, in terms of `BATCH`. It is nonzero in the chunks of a split sum."""

    @property
    def dtype(self) -> DType:
        return self.matrix.tensor.dtype

    @property
    def descriptor_step(self) -> int:
        """What a matrix descriptor advances by from one `wgmma` to the next along k."""
        rows_per_step = WGMMA_DEPTH_BYTES // self.dtype.itemsize
        return (rows_per_step * SWIZZLE_BYTES if self.is_transposed else WGMMA_DEPTH_BYTES) // 16

    def get_position(self, batch: Poly, free_index: Poly, k_index: Poly) -> tuple[Poly, Poly]:
        """Return the row and column of the matrix at `free_index`, along m or n, and `k_index`."""
        k_index += self.k_origin.substitute({BATCH: batch})
        return (k_index, free_index) if self.is_transposed else (free_index, k_index)


def convert_operand_types(contraction: Contraction, lowering: LoweringContext) -> Contraction | None:
    """Return `contraction` with operands of types that `wgmma` multiplies, or None if it has none."""
    types = [get_source(operand.value).dtype for operand in (contraction.a, contraction.b)]
    if contraction.dtype is DType.INT32:
        return contraction if all(dtype.bits == 8 for dtype in types) else None
    if lowering.f16 != "native" or contraction.dtype is not DType.FLOAT32:
        return None
    is_fp8, is_float32 = all(dtype.bits == 8 and dtype.is_float for dtype in types), {*types} == {DType.FLOAT32}
    return (
        contraction
        if lowering.options.precision == "fast" and (is_fp8 or is_float32)
        else convert_to_halves(contraction)
    )


def get_stored_value(operand: Operand) -> Expr:
    """Return the operand in the type that `wgmma` reads."""
    return strip_names(get_narrow_source(operand.value) or get_source(operand.value))


def _get_chunk_limit(contraction: Contraction, value: Expr, lowering: LoweringContext) -> int | None:
    """Return `n` if `value` is filtered by exactly `chunk * chunk_length + k < n`, in chunks of whole steps."""
    sizes, stage, k = lowering.sizes, contraction.stage, contraction.k
    is_chunk = stage.name in lowering.partial_results and stage.axes[0] in contraction.batch.names
    if not is_chunk or len(k.names) > 1 or sizes(k.count) * value.dtype.itemsize % SWIZZLE_BYTES:
        return None
    match value:
        case Branch(condition=Apply(op="lt", args=(Index(poly=position), Index(poly=limit)))):
            is_term_number = position == Poly.of(stage.axes[0]) * k.count + Poly.of(k.names[0])
            return max(sizes.try_evaluate(limit) or 0, 0) if is_term_number else None
    return None


def describe_in_place(contraction: Contraction, operand: Operand, lowering: LoweringContext) -> WgmmaOperand | None:
    """Return `operand` as a matrix within the tensor that it reads, if it is one."""
    sizes, value, is_transposed = lowering.sizes, get_stored_value(operand), not operand.is_k_contiguous
    free_index, k_index = map(Poly.of, (COLUMN, ROW) if is_transposed else (ROW, COLUMN))
    variables = contraction.batch.bind_position(Poly.of(BATCH), ZERO)
    variables |= operand.axes.bind_index(free_index) | contraction.k.bind_index(k_index)
    k_origin, k_count = ZERO, sizes(contraction.k.count)
    # The last chunk of a split sum is filtered. Mapping the whole of k lets TMA's zero fill do that.
    if (limit := _get_chunk_limit(contraction, value, lowering)) and isinstance(value, Branch):
        value, k_count = value.then, limit
        k_origin = variables[contraction.stage.axes[0]] * contraction.k.count
    is_plain_read = isinstance(value, Read) and all(isinstance(index, Index) for index in value.indices)
    if not (isinstance(value, Read) and is_plain_read):
        return None
    if is_transposed and value.dtype not in HALF_TYPES:  # `wgmma` transposes only 16-bit types
        return None
    tensor = lowering.tensors[value.tensor]
    offset = get_read_offset(value, tensor).substitute(variables).substitute({k_index.name or "": k_index - k_origin})
    counts = sizes(operand.axes.count), k_count
    matrix = describe_matrix(tensor, offset, *(counts[::-1] if is_transposed else counts), sizes)
    return WgmmaOperand(matrix, is_transposed, k_origin) if matrix else None


def pack_operand(matmul: MatmulTemplate, operand: Operand, value: Expr) -> WgmmaOperand:
    """Add a stage that holds `value`, a form of `operand`, densely: in its own orientation if `wgmma` can read that."""
    sizes = matmul.sizes
    is_transposed = not operand.is_k_contiguous and value.dtype in HALF_TYPES
    rows, columns = (matmul.k, operand.axes) if is_transposed else (operand.axes, matmul.k)
    stage = matmul.add_packed_stage(value, rows, columns, TMA_ALIGNMENT // value.dtype.itemsize)
    batch = Poly.of(BATCH) if sizes(stage.shape[0]) > 1 else ZERO
    offset = flatten_index((batch, Poly.of(ROW), Poly.of(COLUMN)), stage.shape)
    matrix = describe_matrix(stage, offset, sizes(rows.count), sizes(columns.count), sizes)
    assert matrix, f"TMA cannot copy the packed operand {stage.name}"
    return WgmmaOperand(matrix, is_transposed)
