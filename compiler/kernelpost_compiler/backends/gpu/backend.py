"""The backend for any GPU, in any language: its heuristics, its templates in order, and scalarization."""

from collections.abc import Sequence
from functools import partial

from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.backends.base import Backend, Language
from kernelpost_compiler.backends.gpu.attention_fma import select_fma_attention
from kernelpost_compiler.backends.gpu.chained_column_scan import ChainedColumnScan
from kernelpost_compiler.backends.gpu.chained_row_scan import ChainedRowScan
from kernelpost_compiler.backends.gpu.column_reduction import GpuColumnTemplate
from kernelpost_compiler.backends.gpu.elementwise import emit_elementwise
from kernelpost_compiler.backends.gpu.matmul_fma import THREADS, try_fma_matmul
from kernelpost_compiler.backends.gpu.row_reduction import GpuRowTemplate, get_max_register_row_length
from kernelpost_compiler.backends.gpu.scalarize import scalarize_kernel
from kernelpost_compiler.backends.gpu.scan import GpuScanTemplate
from kernelpost_compiler.backends.gpu.scatter import GpuScatterTemplate
from kernelpost_compiler.backends.gpu.stencil import should_inline_into_stencil, try_stencil
from kernelpost_compiler.backends.gpu.transpose import GpuTransposeTemplate
from kernelpost_compiler.integer_math import ceildiv, floor_power_of_two
from kernelpost_compiler.passes.inline_operands import inline_operands
from kernelpost_compiler.schedule.context import Template
from kernelpost_compiler.target import Target
from kernelpost_compiler.templates.attention import AttentionSelector, make_attention_matcher
from kernelpost_compiler.templates.selection import for_stage_kind, skip_empty_group
from kernelpost_compiler.templates.user_schedule import try_user_schedule


def make_gpu_backend(
    target: Target,
    language: Language,
    preferred_templates: Sequence[Template] = (),
    preferred_attention: Sequence[AttentionSelector] = (),
) -> Backend:
    """`preferred_templates` see each non-empty group without a scatter or a user's schedule before the portable
    ones, and `preferred_attention` sees each attention first.
    """
    heuristics = _make_heuristics(target)
    return Backend(
        heuristics=heuristics,
        tensor_passes={
            "inline padding": partial(inline_operands, heuristics=heuristics, should_inline=should_inline_into_stencil)
        },
        pattern_matchers=(make_attention_matcher(*preferred_attention, select_fma_attention),),
        templates=(
            for_stage_kind(StageKind.SCATTER, GpuScatterTemplate),  # an empty scatter must still check its keys
            skip_empty_group,
            try_user_schedule,
            *preferred_templates,
            try_fma_matmul,
            try_stencil,
            ChainedRowScan.try_emit,
            ChainedColumnScan.try_emit,
            for_stage_kind(StageKind.SCAN, GpuScanTemplate),
            for_stage_kind(StageKind.ROWS, GpuRowTemplate),
            for_stage_kind(StageKind.COLUMNS, GpuColumnTemplate),
            GpuTransposeTemplate.try_emit,
            emit_elementwise,
        ),
        kernel_passes={"scalarize": partial(scalarize_kernel, access_bytes=target.vector_bytes)},
        language=language,
    )


def _make_heuristics(target: Target) -> Heuristics:
    return Heuristics(
        simd_lanes=0,
        default_block_threads=min(128, target.max_threads),
        max_unrolled_row_length=4,
        max_register_row_length=get_max_register_row_length(target),
        min_column_count=0,
        min_inner_loop_terms=256,
        hoists_lane_filters=False,
        row_chunk_multiple=2048,
        choose_chunk_count=partial(_choose_chunk_count, target.compute_units),
        min_contraction_extents=(3, 8, 8) if target.max_threads >= THREADS else None,
        min_axis_group_width=16,
        max_gemv_width=0,
        min_factoring_results=128 * target.compute_units,
    )


def _choose_chunk_count(units: int, kind: StageKind, result_count: int, term_count: int) -> int:
    """Return the chunks that fill `units` multiprocessors, but no more than leaves each block enough terms."""
    if kind is StageKind.CONTRACTION:
        return min(
            floor_power_of_two(2 * units // ceildiv(result_count, 64 * 64)), floor_power_of_two(term_count // 512)
        )
    if kind is StageKind.ROWS:
        is_worth_splitting = result_count < units and term_count > 2**15
        return min(8 * units // result_count if is_worth_splitting else 1, term_count // 2**13)
    return min(4 * units // ceildiv(result_count, 128), term_count * min(result_count, 128) // 2**14)
