"""Decides whether each operand of the `mma.sync` matmul is copied in place, evaluated tile by tile, or stored first.

Invariant: only an operand with a slow function is stored at over `MAX_EXPANSION` times the size of its tensors.
"""

from collections.abc import Sequence
from dataclasses import replace

from kernelpost_compiler.analysis.contraction import AxisGroup, Contraction, Operand, match_contraction
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.backends.cuda.channels_last import move_channels_last
from kernelpost_compiler.backends.cuda.operand_types import convert_to_halves
from kernelpost_compiler.backends.cuda.ptx import MMA_SHAPES
from kernelpost_compiler.backends.cuda.tile_sources import TileSource, describe_source, is_denser_along_k
from kernelpost_compiler.backends.cuda.wgmma_operands import get_stored_value
from kernelpost_compiler.ir.exprs import has_slow_function, read
from kernelpost_compiler.ir.poly import ZERO, Poly, flatten_index
from kernelpost_compiler.ir.tensor import Stage
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads
from kernelpost_compiler.passes.inline_operands import is_zero_padding
from kernelpost_compiler.templates.matmul import MatmulTemplate
from kernelpost_schemas.dtypes import DType

MAX_EXPANSION = 2
MAX_THIN_EXTENT = 64
"""With at most this many rows, one tile covers them, so the right operand is loaded once. Columns are alike."""
MAX_IN_PLACE_EXTENT = 512
"""With at most this many rows, packing the right operand is estimated to take longer than `wgmma` then saves."""


def _has_mma_types(contraction: Contraction) -> bool:
    return (get_stored_value(contraction.a).dtype, get_stored_value(contraction.b).dtype) in MMA_SHAPES


def convert_for_mma(contraction: Contraction, *, has_native_half: bool = True) -> Contraction | None:
    """Return `contraction` with operands of types that `mma.sync` multiplies exactly, or None if it has none."""
    if contraction.dtype is DType.INT32:
        return contraction if _has_mma_types(contraction) else None
    return convert_to_halves(contraction) if has_native_half else None


def _count_elements(operand: Operand, contraction: Contraction, analysis: ProgramAnalysis) -> tuple[int, int]:
    """Return the elements of `operand` as dense matrices, and those of the tensors that it reads."""
    sizes, is_batched = analysis.sizes, not FreeSymbols()[operand.value].isdisjoint(contraction.batch.names)
    packed_count = sizes(operand.axes.count * contraction.k.count * (contraction.batch.count if is_batched else 1))
    tensors = {analysis.tensors[node.tensor] for node in find_reads(operand.value)}
    return packed_count, sum(sizes.count_elements(tensor.shape) for tensor in tensors)


def exceeds_im2col_limit(operand: Operand, contraction: Contraction, analysis: ProgramAnalysis) -> bool:
    """Return whether packing `operand` takes too much memory. A convolution's input is repeated once per filter tap."""
    packed_count, source_count = _count_elements(operand, contraction, analysis)
    return packed_count > max(2**26, 10 * source_count)


def _is_expanded(operand: Operand, contraction: Contraction, analysis: ProgramAnalysis) -> bool:
    packed_count, source_count = _count_elements(operand, contraction, analysis)
    return packed_count > MAX_EXPANSION * source_count


def should_avoid_packing(operand: Operand, contraction: Contraction, analysis: ProgramAnalysis) -> bool:
    """Return whether the loaders of the `mma.sync` matmul are a better choice for `operand` than a dense temporary."""
    if not _has_mma_types(contraction):
        return False
    if has_slow_function(get_stored_value(operand)):
        return exceeds_im2col_limit(operand, contraction, analysis)
    if _is_expanded(operand, contraction, analysis):
        return True
    source, other = (
        describe_source(contraction, operand, analysis),
        contraction.b if operand is contraction.a else contraction.a,
    )
    if source.is_copyable(analysis):
        return analysis.sizes(other.axes.count) <= MAX_IN_PLACE_EXTENT
    is_coalesced = not source.is_k_contiguous or is_denser_along_k(source, analysis)
    return is_coalesced and _is_thin_partner(other, operand, analysis)


def _is_thin_partner(partner: Operand, operand: Operand, analysis: ProgramAnalysis) -> bool:
    """Return whether `partner` is the smaller operand, and so thin that `operand` is loaded only once."""
    return analysis.sizes(partner.axes.count) <= min(MAX_THIN_EXTENT, analysis.sizes(operand.axes.count))


def should_inline_into_product(producer: Stage, reader: Stage, analysis: ProgramAnalysis) -> bool:
    """Return whether `producer` pads an operand of `reader`, or decompresses one that `reader` loads only once."""
    contraction, sizes = match_contraction(reader, analysis), analysis.sizes
    if not contraction or not (contraction := convert_for_mma(contraction)):
        return False
    if is_zero_padding(producer):
        return True
    sources = {analysis.tensors[node.tensor] for node in find_reads(producer.body)}
    if sum(map(sizes.count_bytes, sources)) >= sizes.count_bytes(producer):
        return False
    return any(
        sources <= {analysis.tensors[node.tensor] for node in find_reads(operand.value)}
        and _is_thin_partner(partner, operand, analysis)
        and should_avoid_packing(operand, contraction, analysis)
        for operand, partner in ((contraction.a, contraction.b), (contraction.b, contraction.a))
    )


def plan_sources(matmul: MatmulTemplate, right_operands: Sequence[Operand]) -> tuple[list[TileSource], list[Stage]]:
    """Return the sources of the left operand and of `right_operands`, and the temporaries that they read."""
    contraction, lowering = matmul.contraction, matmul.lowering
    operands = (contraction.a, *right_operands)
    sources = [describe_source(contraction, operand, lowering) for operand in operands]
    uncopyable = [position for position, source in enumerate(sources) if not source.is_copyable(lowering)]
    has_windows = len(contraction.k.names) > 1 and any(
        _is_expanded(operands[position], contraction, lowering) for position in uncopyable
    )
    if has_windows and (moved := move_channels_last(sources, lowering)):
        return moved
    stages = []
    for position in uncopyable:
        if not should_avoid_packing(operands[position], contraction, lowering):
            sources[position], stage = _pack_source(matmul, sources[position])
            stages.append(stage)
    return sources, stages


def _pack_source(matmul: MatmulTemplate, source: TileSource) -> tuple[TileSource, Stage]:
    """Add a stage that holds `source` as dense matrices of whole chunks, and return the source that reads it."""
    batch_axes, rows = matmul.contraction.batch, source.axes if source.is_k_contiguous else source.k
    stage = matmul.add_packed_stage(source.value, rows, source.contiguous_axes, source.lanes)
    is_batched = matmul.sizes(stage.shape[0]) > 1
    batch = flatten_index(map(Poly.of, batch_axes.names), batch_axes.outer) if is_batched else ZERO
    names = ("%packed_row", "%packed_column")
    groups = [AxisGroup((), (extent,), (name,)) for name, extent in zip(names, stage.shape[1:], strict=True)]
    axes, k = groups if source.is_k_contiguous else reversed(groups)
    return replace(source, value=read(stage, (batch, *names)), axes=axes, k=k), stage
