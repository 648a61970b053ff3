"""Transposes a square of vectors with shuffles alone. Narrow floats move as their bits, so NaN payloads are kept."""

from collections.abc import Sequence

from kernelpost_compiler.emit.kernel_builder import KernelBuilder
from kernelpost_compiler.ir.values import Value, shuffle
from kernelpost_schemas.dtypes import DType


def transpose_vectors(builder: KernelBuilder, vectors: list[Value]) -> list[Value]:
    """Transpose a square of vectors in registers: first within each 16 bytes, where shuffles are cheapest."""
    lanes, dtype = len(vectors), vectors[0].dtype
    group = min(lanes, 16 // (4 if dtype is DType.BOOL else dtype.itemsize))
    vectors = [builder.let("line", vector.bitcast(dtype.unsigned) if dtype.is_narrow else vector) for vector in vectors]
    blocks = [_transpose_blocks(builder, vectors[first : first + group], 1) for first in range(0, lanes, group)]
    columns = [_transpose_blocks(builder, column, group) for column in zip(*blocks, strict=True)]
    return [vector.bitcast(dtype) for block in zip(*columns, strict=True) for vector in block]


def _transpose_blocks(builder: KernelBuilder, vectors: Sequence[Value], block_lanes: int) -> Sequence[Value]:
    """Transpose each square that `vectors` form out of blocks of `block_lanes` lanes."""
    lanes, count = vectors[0].lanes, len(vectors)
    side = count * block_lanes
    low_indices = [
        index
        - index % side
        + index % side // (2 * block_lanes) * block_lanes
        + index % block_lanes
        + index // block_lanes % 2 * lanes
        for index in range(lanes)
    ]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [
            builder.let("mixed", shuffle(*pair, [index + half for index in low_indices]))
            for pair in pairs
            for half in (0, side // 2)
        ]
    return vectors
