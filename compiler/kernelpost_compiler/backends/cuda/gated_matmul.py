"""Fuses two products that share their left operand, as in `silu(X @ G.T) * (X @ U.T)`, into one matmul.

Invariant: neither product is stored, and the stage that combines them reads each only at its own position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from kernelpost_compiler.analysis.contraction import Contraction, match_contraction
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.backends.cuda.matmul_sm80 import TensorCoreMatmul
from kernelpost_compiler.backends.cuda.matmul_sm90 import WgmmaMatmul
from kernelpost_compiler.backends.cuda.operand_plans import convert_for_mma
from kernelpost_compiler.backends.cuda.wgmma_operands import (
    convert_operand_types,
    describe_in_place,
)
from kernelpost_compiler.ir.exprs import has_loops, zero
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Index, Program, Scan, Scatter, Stage
from kernelpost_compiler.ir.walk import find_reads
from kernelpost_compiler.passes.reshape_reductions import MAX_TERMS
from kernelpost_compiler.schedule.context import LoweringContext, PatternMatch
from kernelpost_compiler.schedule.group import Group


def match_gated_products(program: Program, lowering: LoweringContext) -> Iterator[PatternMatch]:
    """Find elementwise stages that combine two products with the same left operand and right operands of one layout."""
    sizes = lowering.sizes
    for stage in program.stages:
        if isinstance(stage.body, Scan | Scatter) or has_loops(stage.body):
            continue
        reads = [(lowering.tensors[node.tensor], node) for node in find_reads(stage.body)]
        candidates = {tensor: None for tensor, _ in reads if isinstance(tensor, Stage) and tensor.shape == stage.shape}
        products = [product for tensor in candidates if (product := match_contraction(tensor, lowering))]
        products = [converted for product in products if (converted := _convert_types(product, lowering))]
        if len(products) != 2:
            continue
        producers = tuple(product.stage for product in products)
        own_position = [Poly.of(axis) for axis in stage.axes]
        reads_own_position = all(
            [isinstance(index, Index) and index.poly for index in node.indices] == own_position
            for tensor, node in reads
            if tensor in producers
        )
        is_plain = not any(product.scaling or product.is_zero_padded for product in products)
        is_short = sizes(products[0].k.count) <= MAX_TERMS[StageKind.CONTRACTION]
        if reads_own_position and is_plain and is_short and _can_share_tiles(products[0], products[1], lowering):
            yield PatternMatch(producers, stage, partial(_emit_gated_products, lowering, products))


def _convert_types(product: Contraction, lowering: LoweringContext) -> Contraction | None:
    if lowering.target.has_wgmma:
        return convert_operand_types(product, lowering)
    return convert_for_mma(product, has_native_half=lowering.f16 == "native")


def _can_share_tiles(first: Contraction, second: Contraction, lowering: LoweringContext) -> bool:
    def describe_layout(product: Contraction) -> tuple[object, ...] | None:
        a, b = (describe_in_place(product, operand, lowering) for operand in (product.a, product.b))
        axes = [[product.stage.axes.index(name) for name in each.axes.names] for each in (product.a, product.b)]
        return (a, b.dtype, b.is_transposed, axes) if a and b else None

    layout = describe_layout(first)
    return layout is not None and layout == describe_layout(second)


def _emit_gated_products(lowering: LoweringContext, products: Sequence[Contraction], group: Group) -> None:
    # The second product's body is a placeholder, for which the epilogue substitutes the accumulators.
    first, second = (product.stage for product in products)
    stages = (first, replace(second, body=zero(second.dtype)), *group.stages)
    template = WgmmaMatmul if lowering.target.has_wgmma else TensorCoreMatmul
    template(Group(stages, group.stored), lowering, products).emit()
