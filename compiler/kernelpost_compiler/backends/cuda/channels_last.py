"""Makes the operands of a convolution copyable, by summing over channels last and storing them contiguously.

    X[n, c, y + p, x + q]  becomes  X.channels_last[n, y + p, x + q, c]

Invariant: a temporary has the shape of the tensor that it replaces, apart from channels padded to a whole chunk. The
padding is zero in both operands.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from kernelpost_compiler.analysis.contraction import AxisGroup
from kernelpost_compiler.analysis.vector_access import split_guards
from kernelpost_compiler.backends.cuda.tile_sources import TileSource, find_largest_read
from kernelpost_compiler.ir.exprs import apply, can_fault, index, make_unique_name, read, zero
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Branch, Expr, Index, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads, find_unconditional_nodes, rewrite_bottom_up
from kernelpost_compiler.schedule.context import LoweringContext

MIN_CHANNELS = 3
"""With fewer, most of the padded products would be zeros."""


def move_channels_last(
    sources: Sequence[TileSource], lowering: LoweringContext
) -> tuple[list[TileSource], list[Stage]] | None:
    """Return copyable equivalents of `sources` and the temporaries that they read, or None if there are none."""
    sizes, k = lowering.sizes, sources[0].k
    extents = dict(zip(k.names, (*k.outer, *k.inner), strict=True))
    for channel in sorted(extents, key=lambda name: -sizes(extents[name])):
        if sizes(extents[channel]) >= MIN_CHANNELS and (result := _try_channel(sources, extents, channel, lowering)):
            return result
    return None


def _try_channel(
    sources: Sequence[TileSource], extents: dict[str, Poly], channel: str, lowering: LoweringContext
) -> tuple[list[TileSource], list[Stage]] | None:
    taps, lanes = {name: extent for name, extent in extents.items() if name != channel}, sources[0].lanes
    is_padded = lowering.sizes(extents[channel]) % lanes != 0
    channel_count = extents[channel].ceildiv(lanes) * lanes if is_padded else extents[channel]
    k, results, stages = AxisGroup(tuple(taps.values()), (channel_count,), (*taps, channel)), [], []
    for original in sources:
        source = replace(original, k=k)
        if is_padded or not source.is_copyable(lowering):
            if not (moved := _transpose_source(source, extents[channel] if is_padded else None, lowering)):
                return None
            source, stage = moved
            stages.append(stage)
        results.append(source)
    return (results, stages) if all(source.is_copyable(lowering) for source in results) else None


def _transpose_source(
    source: TileSource, unpadded_count: Poly | None, lowering: LoweringContext
) -> tuple[TileSource, Stage] | None:
    """Evaluate `source` once for each element of its largest tensor, with the last variable of k as the last axis."""
    sizes, channel, (conditions, core) = lowering.sizes, source.k.names[-1], split_guards(source.value)
    main_read = find_largest_read(core, lowering)
    # The temporary is read at the indices of `main_read`, which may be out of range if `core` has a branch around it.
    if not main_read or can_fault(core) or main_read not in find_unconditional_nodes(core):
        return None
    polys = [subscript.poly for subscript in main_read.indices if isinstance(subscript, Index)]
    channel_polys = [poly for poly in polys if channel in poly.symbols]
    if len(polys) < len(main_read.indices) or len(channel_polys) != 1:
        return None
    order = sorted(range(len(polys)), key=lambda axis: channel in polys[axis].symbols)
    axes = [make_unique_name(f"axis{axis}_", sizes.values) for axis in order]
    shape = [lowering.tensors[main_read.tensor].shape[axis] for axis in order]
    new_indices = {
        polys[axis]: index(name)
        for axis, name in zip(order, axes, strict=True)
        if sizes.try_evaluate(polys[axis]) is None
    }
    body = rewrite_bottom_up(core, lambda node: new_indices.get(node.poly, node) if isinstance(node, Index) else node)
    bounds = {name: (0, sizes(extent) - 1) for name, extent in zip(axes, shape, strict=True)}
    if not FreeSymbols()[body] <= {*axes, *sizes.values} or not all(
        sizes.is_in_bounds(node, lowering.tensors[node.tensor], bounds) for node in find_reads(body)
    ):
        return None
    if unpadded_count is not None:
        if channel_polys[0].name != channel:
            return None
        body = _guard_value(body, apply("lt", index(axes[-1]), index(unpadded_count.min(shape[-1]))))
        shape[-1] = source.k.width
    stage = lowering.add_stage(f"{main_read.tensor}.channels_last", shape, axes, body)
    value: Expr = read(stage, [polys[axis] for axis in order])
    value = reduce(_guard_value, reversed(conditions), value)
    return replace(source, value=value, is_k_contiguous=True), stage


def _guard_value(value: Expr, condition: Expr) -> Expr:
    return Branch(value.dtype, condition, value, zero(value.dtype))
