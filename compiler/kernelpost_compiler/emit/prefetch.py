"""Software prefetching, for backends whose intrinsics have it. Elsewhere these functions emit nothing.

Invariant: a prefetch has no effect on results and cannot fault, wherever it points.
"""

from collections.abc import Mapping

from kernelpost_compiler.emit.kernel_builder import KernelBuilder
from kernelpost_compiler.ir.access import get_read_offset
from kernelpost_compiler.ir.exprs import has_loops
from kernelpost_compiler.ir.lanes import substitute_lane
from kernelpost_compiler.ir.poly import Poly, multiply_polys
from kernelpost_compiler.ir.tensor import Index, Read, Tensor
from kernelpost_compiler.ir.values import Address, Buffer, call
from kernelpost_compiler.ir.walk import find_reads

CACHE_LINE = 64
PREFETCH_DISTANCE_KEYS = 24
MIN_TABLE_BYTES = 2**20
MAX_ROW_BYTES = 2**14
"""The hardware prefetcher follows longer rows unaided."""


def emit_prefetch(builder: KernelBuilder, buffer: Buffer, offset: Poly, *, to_l1: bool = False) -> None:
    """Prefetch the cache line of the first lane of `offset` into the L2 cache, or into L1."""
    if builder.intrinsics.has_prefetch:
        address = Address(buffer.dtype, 1, buffer, builder.emit_index(substitute_lane(offset, 0)))
        builder.add(builder.intrinsics.make_prefetch(address, to_l1=to_l1))


def prefetch_element(builder: KernelBuilder, tensor: Tensor, offset: Poly) -> None:
    buffer, base = builder.get_buffer(tensor)
    emit_prefetch(builder, buffer, offset + base)


def prefetch_read(builder: KernelBuilder, read: Read, values: Mapping[str, Poly]) -> None:
    """Prefetch the element of `read` at the variable `values`, unless its indices are gathered."""
    tensor = builder.lowering.tensors[read.tensor]
    if all(isinstance(index, Index) for index in read.indices):
        prefetch_element(
            builder, tensor, builder.sizes.recombine_divmod(get_read_offset(read, tensor).substitute(values))
        )


def prefetch_later_row(
    builder: KernelBuilder, gather: Read, values: Mapping[str, Poly], offset: Poly, pitch: Poly, lanes: int
) -> None:
    """Prefetch the row that `gather` will read `PREFETCH_DISTANCE_KEYS` keys later, which hardware cannot predict.

    `offset` is the offset of the current vector within row 0, and `pitch` is the row length.
    """
    lowering, key_reads = builder.lowering, find_reads(*gather.indices)
    table, itemsize = lowering.tensors[gather.tensor], gather.dtype.itemsize
    row_bytes = builder.sizes(pitch) * itemsize
    is_worthwhile = lowering.sizes.count_bytes(table) >= MIN_TABLE_BYTES and CACHE_LINE <= row_bytes <= MAX_ROW_BYTES
    offsets = [offset] if offset.constant_term * itemsize % CACHE_LINE == 0 else []
    if row_bytes % CACHE_LINE:  # a row starts anywhere in a line
        offsets = [*[offset] * (offset.constant_term == 0), substitute_lane(offset, lanes - 1)]
    if not (builder.intrinsics.has_prefetch and is_worthwhile and offsets):
        return
    if len(key_reads) != 1 or not key_reads[0].dtype.is_integer or has_loops(gather):
        return
    keys = lowering.tensors[key_reads[0].tensor]
    key_offset = (
        (get_read_offset(key_reads[0], keys).substitute(values) + PREFETCH_DISTANCE_KEYS)
        .max(0)
        .min(multiply_polys(keys.shape) - 1)
    )
    buffer, base = builder.get_buffer(keys)
    key = builder.load_vector(buffer, substitute_lane(key_offset, 0) + base, 1).cast(builder.index_type.unsigned)
    row = builder.bind_symbol(
        "later", call("minimum", key, builder.emit_index(multiply_polys(table.shape) // pitch).cast(key.dtype))
    )
    for row_offset in offsets:
        emit_prefetch(builder, builder.get_buffer(table)[0], row * pitch + row_offset, to_l1=True)
