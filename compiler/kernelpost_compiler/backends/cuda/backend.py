"""The CUDA backend: the templates for any GPU, with the tensor-core templates of the target tried first."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.backends.base import Backend
from kernelpost_compiler.backends.cuda.attention import select_tensor_core_attention
from kernelpost_compiler.backends.cuda.expert_sorting import sort_rows_by_expert
from kernelpost_compiler.backends.cuda.fast_products import round_product_operands
from kernelpost_compiler.backends.cuda.gated_matmul import match_gated_products
from kernelpost_compiler.backends.cuda.language import make_cuda_language
from kernelpost_compiler.backends.cuda.matmul_sm80 import has_mma_sync, try_tensor_core_matmul
from kernelpost_compiler.backends.cuda.matmul_sm90 import try_wgmma_matmul
from kernelpost_compiler.backends.cuda.operand_plans import should_inline_into_product
from kernelpost_compiler.backends.cuda.wgmma_tiles import choose_split_count
from kernelpost_compiler.backends.gpu.backend import make_gpu_backend
from kernelpost_compiler.options import HalfStrategy
from kernelpost_compiler.passes.inline_operands import inline_operands
from kernelpost_compiler.target import Target


def make_cuda_backend(target: Target, f16: HalfStrategy) -> Backend:
    matmul_templates = [try_wgmma_matmul, try_tensor_core_matmul] if target.has_wgmma else [try_tensor_core_matmul]
    backend = make_gpu_backend(
        target, make_cuda_language(target, f16), matmul_templates, [select_tensor_core_attention]
    )
    if not has_mma_sync(target):
        return backend
    backend = replace(backend, pattern_matchers=(*backend.pattern_matchers, match_gated_products))
    if f16 == "native":
        backend = _add_product_passes(backend)
    if not target.has_wgmma:
        return backend
    choose_chunk_count = partial(
        _choose_hopper_chunk_count, target.compute_units, backend.heuristics.choose_chunk_count
    )
    return replace(backend, heuristics=replace(backend.heuristics, choose_chunk_count=choose_chunk_count))


def _add_product_passes(backend: Backend) -> Backend:
    """Return `backend` with the passes that prepare products for the tensor cores."""
    heuristics = backend.heuristics
    inline = partial(inline_operands, heuristics=heuristics, should_inline=should_inline_into_product)
    return replace(
        backend,
        tensor_passes={
            **backend.tensor_passes,
            "inline operands": inline,
            "sort rows by expert": partial(sort_rows_by_expert, heuristics=heuristics),
        },
        fast_passes={
            "round operands": partial(round_product_operands, heuristics=heuristics),
            "inline rounded operands": inline,
        },
    )


def _choose_hopper_chunk_count(
    units: int,
    choose_default: Callable[[StageKind, int, int], int],
    kind: StageKind,
    result_count: int,
    term_count: int,
) -> int:
    """As `choose_default`, but Hopper's larger tiles may need a contraction split further to fill the GPU."""
    split_count = choose_split_count(units, result_count, term_count) if kind is StageKind.CONTRACTION else 0
    return max(choose_default(kind, result_count, term_count), split_count)
