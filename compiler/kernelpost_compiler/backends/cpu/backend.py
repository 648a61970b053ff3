"""The backend for CPUs, through OpenCL: its heuristics, its templates in order, and its math functions."""

from dataclasses import replace
from functools import partial

from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.backends.base import Backend, Language
from kernelpost_compiler.backends.cpu import avx512
from kernelpost_compiler.backends.cpu.attention import select_cpu_attention
from kernelpost_compiler.backends.cpu.column_reduction import try_column_reduction
from kernelpost_compiler.backends.cpu.elementwise import emit_elementwise
from kernelpost_compiler.backends.cpu.launch_fusion import fuse_small_launches
from kernelpost_compiler.backends.cpu.math import (
    arctangent,
    error_functions,
    exponentials,
    hyperbolics,
    logarithms,
    power,
)
from kernelpost_compiler.backends.cpu.matmul.template import try_matmul
from kernelpost_compiler.backends.cpu.pocl import PoclCpuConversions, PoclCpuIntrinsics
from kernelpost_compiler.backends.cpu.row_reduction import CpuRowTemplate
from kernelpost_compiler.backends.cpu.scan import CpuScanTemplate
from kernelpost_compiler.backends.cpu.scatter import CpuScatterTemplate
from kernelpost_compiler.backends.cpu.transpose import CpuTransposeTemplate
from kernelpost_compiler.backends.cpu.vectorization import get_register_lanes
from kernelpost_compiler.backends.opencl.language import make_opencl_language
from kernelpost_compiler.integer_math import ceildiv, floor_power_of_two
from kernelpost_compiler.ir.values import MAX_LANES
from kernelpost_compiler.options import HalfStrategy
from kernelpost_compiler.passes.hoist_invariants import hoist_invariants
from kernelpost_compiler.target import Target
from kernelpost_compiler.templates.attention import make_attention_matcher
from kernelpost_compiler.templates.selection import for_stage_kind, skip_empty_group
from kernelpost_compiler.templates.user_schedule import try_user_schedule

_VECTOR_MATH = tuple(
    family.RULES for family in (exponentials, logarithms, power, error_functions, hyperbolics, arctangent)
)


def make_cpu_backend(target: Target, f16: HalfStrategy) -> Backend:
    return Backend(
        heuristics=_make_heuristics(target),
        tensor_passes={"hoist invariants": hoist_invariants},
        pattern_matchers=(make_attention_matcher(select_cpu_attention),),
        templates=(
            for_stage_kind(StageKind.SCATTER, CpuScatterTemplate),  # an empty scatter must still check its keys
            skip_empty_group,
            try_user_schedule,
            try_matmul,
            for_stage_kind(StageKind.SCAN, CpuScanTemplate),
            for_stage_kind(StageKind.ROWS, CpuRowTemplate),
            try_column_reduction,
            CpuTransposeTemplate.try_emit,
            emit_elementwise,
        ),
        dispatch_passes=(fuse_small_launches,),
        language=_make_language(target, f16),
    )


def _make_language(target: Target, f16: HalfStrategy) -> Language:
    language = make_opencl_language(target, f16, array_alignment=128)
    language = replace(language, expansions=(*_VECTOR_MATH, *language.expansions))
    if not target.is_pocl:
        return language
    conversions = PoclCpuConversions(f16 == "native", True, target.has_avx512_bfloat16_conversion)
    return replace(
        language,
        intrinsics=PoclCpuIntrinsics(),
        conversions=language.conversions if f16 == "software" else conversions,
        expansions=(avx512.POCL_RULES, power.POCL_RULES, *language.expansions),
    )


def _make_heuristics(target: Target) -> Heuristics:
    return Heuristics(
        simd_lanes=get_register_lanes(target, MAX_LANES),
        default_block_threads=1,
        max_unrolled_row_length=15,
        min_column_count=8,
        min_inner_loop_terms=16,
        hoists_lane_filters=True,
        row_chunk_multiple=64,
        choose_chunk_count=partial(_choose_chunk_count, target.compute_units),
        min_contraction_extents=(2, 2, 8),
        min_axis_group_width=4,
        max_gemv_width=4,
        min_factoring_results=64 * target.compute_units,
    )


def _choose_chunk_count(cores: int, kind: StageKind, result_count: int, term_count: int) -> int:
    """Return the chunks that keep `cores` busy, but no more than leaves each chunk enough terms."""
    if kind is StageKind.CONTRACTION:
        return min(
            floor_power_of_two(2 * cores // ceildiv(result_count, 64 * 64)), floor_power_of_two(term_count // 4096)
        )
    if kind is StageKind.ROWS:
        return min(1 if result_count >= 2 * cores else 16 * cores // result_count, term_count // 2**16)
    return min(8 * cores // ceildiv(result_count, 4096), term_count // 128, term_count * result_count // 2**16)
