"""The performance model through which shared code asks a backend about its device.

Invariant: these values affect speed and the order of reductions only. Any values give correct kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kernelpost_compiler.analysis.stage_kind import StageKind


@dataclass(frozen=True, slots=True, kw_only=True)
class Heuristics:
    simd_lanes: int
    """The 32-bit lanes of a thread's vector unit; 0 if threads are scalar and only aligned accesses are wide."""
    default_block_threads: int
    """The block size for a user's schedule that binds no loop."""
    max_unrolled_row_length: int
    """A reduction of at most this many terms is unrolled, and lanes or threads run along its results."""
    max_register_row_length: int | None = None
    """A longer row is read from memory by each reduction, so a variance or a softmax's sum is computed in the same pass
    as its mean or maximum. With None, it never is.
    """
    min_column_count: int
    """With fewer contiguous results than this, lanes run along the terms of a reduction."""
    min_inner_loop_terms: int
    """The inner loops of a long reduction are collapsed until they have this many terms."""
    hoists_lane_filters: bool
    """Whether loops whose filter varies between lanes move outermost."""
    row_chunk_multiple: int
    """The chunk length of a split row reduction is a multiple of this."""
    choose_chunk_count: Callable[[StageKind, int, int], int]
    """Maps a reduction's kind, result count and terms per result to the number of chunks that fills the device."""
    min_contraction_extents: tuple[int, int, int] | None
    """The least m, n and k for a matmul template, or None if the device can run none."""
    min_axis_group_width: int
    """The axes of a contraction are merged until they are this wide, even if that adds divisions."""
    max_gemv_width: int
    """A product with at most this many rows or columns is computed as dot products."""
    min_factoring_results: int
    """A sum of three or more factors is factored only if it has this many results, which its fallback needs."""
