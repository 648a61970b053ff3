"""Chooses the block sizes of the CPU matmul, to fit the registers, the caches and the number of cores.

Invariant: the chosen blocks fit the packed arrays, whose sizes are constants of the source.
"""

from typing import NamedTuple

from kernelpost_compiler.analysis.contraction import Contraction, get_operand_stride
from kernelpost_compiler.backends.cpu.matmul.arithmetic import Arithmetic
from kernelpost_compiler.backends.cpu.vectorization import get_register_lanes
from kernelpost_compiler.integer_math import ceildiv, round_up
from kernelpost_compiler.schedule.context import LoweringContext

MAX_DEPTH = 1024
ROW_PITCH = MAX_DEPTH + 16
"""The row pitch of packed `a`. It is not a power of two, so that a tile's rows map to different cache sets."""
MAX_COLUMNS = 1024
SLAB_ROWS = 48
"""The rows packed at once if `a` is contiguous along m. It is a multiple of every tile height and vector width."""
MIN_PARALLEL_WORK = 2**16
"""Fewer vector multiplications than this finish before a second thread would wake."""
PACKING_COST = 12
"""The time to pack a word, in multiplications by it."""


class Blocking(NamedTuple):
    lanes: int
    tile_rows: int
    tile_vectors: int
    """The tile of totals that is kept in registers."""
    is_a_k_major: bool
    """Whether `a` is packed k-major, as `b` is, instead of row-major."""
    slab: int
    """Rows of `a` that are packed at once."""
    length: int
    """Terms that are packed at once."""
    lines: int
    span: int
    """A work-item takes `span` columns of each of `lines` lines. A line is a contiguous range of columns of `b`."""
    band: int
    """The slabs per work-item."""
    words: int
    """The capacity of packed `b`, and also of the totals."""

    @property
    def slab_words(self) -> int:
        return MAX_DEPTH * SLAB_ROWS if self.is_a_k_major else ROW_PITCH * self.slab

    @property
    def panel(self) -> int:
        return self.tile_vectors * self.lanes


def plan_blocking(contraction: Contraction, arithmetic: Arithmetic, lowering: LoweringContext) -> Blocking:
    """Return the blocking with the least estimated time."""
    sizes, target, stage = lowering.sizes, lowering.target, contraction.stage
    batch, m, n, k = (
        sizes(axes.count) for axes in (contraction.batch, contraction.a.axes, contraction.b.axes, contraction.k)
    )
    height, width, word = sizes(contraction.b.axes.height), sizes(contraction.b.axes.width), arithmetic.word.itemsize
    lanes = get_register_lanes(lowering.target, target.vector_bytes // word)
    words = (2**19 if target.vector_bytes >= 64 else 2**18) // word  # about half such a CPU's second-level cache
    is_a_k_major = (
        get_operand_stride(contraction.a.value, contraction.a.axes.names[-1], lowering) == 1
        and not contraction.a.axes.outer
        and m >= lanes
    )
    tile_rows, tile_vectors = _choose_register_tile(contraction, ceildiv(n, lanes), is_a_k_major, lowering)
    slab, panel = SLAB_ROWS if is_a_k_major else tile_rows, tile_vectors * lanes

    # With few rows, reading `b` is most of the work, and goes fastest in long runs.
    is_streamed = len(contraction.k.names) == 1 and not contraction.b.is_k_contiguous and k * n > words
    depth = 64 if m < SLAB_ROWS and is_streamed and n > 2 * panel else 512
    if is_a_k_major and target.vector_bytes < 64:  # or a slab would not stay in the first-level cache
        depth = min(depth, 128)
    depth = lowering.get_tuning_parameter(stage, "depth", depth, (64, 128, 256, 512, MAX_DEPTH))
    blocks = ceildiv(k, depth * arithmetic.terms_per_word)
    length = round_up(ceildiv(k, blocks), 32 if k % 32 == 0 else arithmetic.terms_per_word)
    max_columns = min(MAX_COLUMNS, words // max(ceildiv(length, arithmetic.terms_per_word), slab)) // panel * panel
    max_columns = lowering.get_tuning_parameter(
        stage,
        "columns",
        max_columns,
        [panel_count * panel for panel_count in (1, 2, 4) if panel_count * panel < max_columns],
    )
    units = target.compute_units if batch * m * n * k >= MIN_PARALLEL_WORK * lanes else 1

    def make_candidate(lines: int, span: int, parts: int) -> Blocking:
        band = ceildiv(ceildiv(m, slab), parts)
        if length < k:  # the totals of the whole band stay live between parts of k
            band = min(band, words // (round_up(lines * span, panel) * slab))
        return Blocking(lanes, tile_rows, tile_vectors, is_a_k_major, slab, length, lines, span, band, words)

    def estimate_time(blocking: Blocking) -> float:
        rows, columns = blocking.band * slab, round_up(blocking.lines * blocking.span, panel)
        tasks = batch * ceildiv(m, rows) * ceildiv(height, blocking.lines) * ceildiv(width, blocking.span)
        waves = ceildiv(tasks, units) + (units > 1) / 4  # cores do not start at once, nor run equally fast
        return waves * (rows + PACKING_COST) * (columns + PACKING_COST)

    shapes = [(1, span) for span in range(panel, min(max_columns + 1, width), panel)]
    shapes += [(lines, width) for lines in range(1, min(height, max_columns // width) + 1)]
    splits = {1, 2, 3, 4, units, 2 * units, 4 * units, 8 * units}
    return min(
        (make_candidate(*shape, parts) for shape in shapes[:: -ceildiv(len(shapes), 64)] for parts in splits),
        key=estimate_time,
    )


def _choose_register_tile(
    contraction: Contraction, vectors: int, is_a_k_major: bool, lowering: LoweringContext
) -> tuple[int, int]:
    """Return the rows and vectors of the register tile that waste the least on edges and on load and FMA latency."""
    m, registers = lowering.sizes(contraction.a.axes.count), 32 if lowering.target.vector_bytes >= 64 else 16

    def choose_rows(tile_vectors: int) -> int:
        max_rows = min(12, registers * 3 // 4 // tile_vectors)
        return next(
            rows
            for rows in range(ceildiv(m, ceildiv(m, max_rows)), max_rows + 1)
            if not is_a_k_major or SLAB_ROWS % rows == 0
        )

    def estimate_time(tile_vectors: int) -> float:
        rows = choose_rows(tile_vectors)
        loads = rows + tile_vectors
        return (
            ceildiv(m, rows) * ceildiv(vectors, tile_vectors) * (max(rows * tile_vectors, 10, 1.25 * loads) + loads / 4)
        )

    candidates = range(1, 5 if registers > 16 else 4)
    tile_vectors = lowering.get_tuning_parameter(
        contraction.stage, "vectors", min(candidates, key=estimate_time), candidates[1:]
    )
    return choose_rows(tile_vectors), tile_vectors
