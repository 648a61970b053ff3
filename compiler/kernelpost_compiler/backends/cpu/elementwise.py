"""The elementwise template for CPUs: maps, gathers, and any group that other templates decline.

  for plane, row in this work-item's share:
      keys = the gathered indices that are constant along the row
      for step in this work-item's share of the row:     # one or several vectors
          store(stages(plane, row, step))

Invariant: no vector crosses the end of a row. The last one overlaps its predecessor and stores the same values again.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext

from kernelpost_compiler.backends.cpu.loop_unswitching import emit_unswitched_variants
from kernelpost_compiler.backends.cpu.vectorization import (
    TERMS_PER_WORK_GROUP,
    choose_cpu_domain,
    count_accumulators_in_registers,
)
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.serial_reduction import MAX_UNROLLED
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue, emit_stages
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import has_data_bounds
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.ops import CHEAP_OPS
from kernelpost_compiler.ir.poly import ZERO, Poly, multiply_polys, unflatten_index
from kernelpost_compiler.ir.tensor import Apply, Expr, Read, Reduce, Require, Stage
from kernelpost_compiler.ir.values import MAX_LANES
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads, find_unconditional_nodes, iter_nodes
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.domain import Domain, get_vector_start

MAX_WORK_GROUPS = 2**20
CHEAP_STEP_BYTES = 128
MAX_SMALL_BODY_NODES = 32
ROWS_SHARING_CACHE_LINES = 16


def _find_row_invariant_indices(emitter: Emitter, domain: Domain) -> dict[Expr, Stage]:
    """Return the checked, gathered indices that are constant along a row, each with the stage that uses it."""
    free_symbols, stages, keys = FreeSymbols(), emitter.group.stages, {}
    for stage in stages if domain.outer and not domain.rows.length else ():
        column_axes = list(get_non_unit_axes(stage, emitter.sizes))[len(domain.outer) :]
        for read in find_unconditional_nodes(stage.body):
            for index in read.indices if isinstance(read, Read) else ():
                if isinstance(index, Require) and free_symbols[index].isdisjoint(column_axes):
                    keys[index] = stage
    names = {stage.name for stage in stages}
    return {
        index: stage for index, stage in keys.items() if names.isdisjoint(read.tensor for read in find_reads(index))
    }


def _choose_vectors_per_step(emitter: Emitter, domain: Domain, keys: Iterable[Expr]) -> int:
    """Return the vectors per loop step. Several hide the latency of a reduction, or the loop overhead of a
    cheap body.
    """
    if domain.lanes == 1 or domain.rows.length:
        return 1
    if domain.period > 1:
        return domain.period
    stages, terms_per_element = emitter.group.stages, emitter.estimate_terms_per_element()
    body_nodes = set(iter_nodes(*(stage.body for stage in stages))).difference(iter_nodes(*keys))
    reductions = [stage.body for stage in stages if isinstance(stage.body, Reduce)]
    if reductions and (terms_per_element > MAX_UNROLLED or has_data_bounds(*reductions)):
        max_vectors = count_accumulators_in_registers(reductions, domain.lanes, emitter.target)
    elif (
        terms_per_element == 1
        and len(body_nodes) <= MAX_SMALL_BODY_NODES
        and all(node.op in CHEAP_OPS for node in body_nodes if isinstance(node, Apply))
    ):
        max_vectors = CHEAP_STEP_BYTES // (domain.lanes * max(stage.dtype.itemsize for stage in stages))
    else:
        max_vectors = 1
    max_vectors = emitter.lowering.get_tuning_parameter(stages[-1], "together", min(max(max_vectors, 1), 8), (1, 2, 4))
    vectors = ceildiv(emitter.sizes(domain.width), domain.lanes)
    return ceildiv(vectors, ceildiv(vectors, max_vectors))


def _emit_kernel(emitter: Emitter, domain: Domain) -> None:
    """A step is one vector, or several that are computed together."""
    sizes, lanes, stages, rows = emitter.sizes, domain.lanes, emitter.group.stages, domain.rows
    chunk = emitter.lowering.get_tuning_parameter(
        stages[-1], "chunk", TERMS_PER_WORK_GROUP, (TERMS_PER_WORK_GROUP // 4, TERMS_PER_WORK_GROUP * 8)
    )
    keys = _find_row_invariant_indices(emitter, domain)
    vectors_per_step = _choose_vectors_per_step(emitter, domain, keys)
    step_width = vectors_per_step * lanes
    planes, height, steps = (
        multiply_polys(domain.outer[:-1]),
        multiply_polys(domain.outer[-1:]),
        domain.width.ceildiv(step_width),
    )
    work = MAX_LANES * vectors_per_step * emitter.estimate_terms_per_element()
    budget = max(chunk // work, ceildiv(sizes(planes * height * steps), MAX_WORK_GROUPS))
    span = min(sizes(steps), ceildiv(budget, ROWS_SHARING_CACHE_LINES if domain.shares_cache_lines else 1))
    band = min(sizes(height), budget // span)
    shares = list(map(sizes.define_size, ("stack", "band", "span"), (budget // (span * band), band, span), strict=True))
    counts = [extent.ceildiv(share) for extent, share in zip((planes, height, steps), shares, strict=True)]
    blocks = unflatten_index(emitter.emit_block_index(), tuple(counts[-1 - min(2, len(domain.outer)) :]))

    def emit_share_loop(hint: str, level: int, extent: Poly) -> AbstractContextManager[Poly]:
        """Open the loop over this work-item's share of the planes (`level` -3), rows (-2) or steps (-1)."""
        if -level > len(blocks):
            return nullcontext(ZERO)
        if level == -1 and domain.outer and sizes(steps) <= min(span, 4 // vectors_per_step or 1):
            return emitter.emit_loop(hint, 0, sizes(steps), unroll=0)  # a loop would cost more than its body
        first = blocks[level] * shares[level]
        return emitter.emit_loop(hint, first, (first + shares[level]).min(extent))

    with (
        emit_share_loop("plane", -3, planes) as plane,
        emit_share_loop("row", -2, height) as row,
        ExitStack() as contexts,
    ):
        outer = (*unflatten_index(plane, domain.outer[:-1]), *[row] * bool(domain.outer))
        start = (*outer, *[ZERO] * len(domain.inner))
        values = {
            item: emitter.emit_expr(item, Point(stage, rows.bind_axes(stage, start))) for item, stage in keys.items()
        }
        contexts.enter_context(
            emitter.assume_uniform({item: emitter.let("key", value) for item, value in values.items()})
        )
        step = contexts.enter_context(emit_share_loop("vector", -1, steps))
        if step_width > sizes(domain.width):
            starts = [*(Poly.of(item * lanes) for item in range(vectors_per_step - 1)), domain.width - lanes]
        else:
            starts = [
                get_vector_start(emitter, step, domain.width, step_width) + item * lanes
                for item in range(vectors_per_step)
            ]

        def get_position(column: Poly) -> tuple[Poly, ...]:
            return (*outer, *unflatten_index(column, domain.inner))

        positions = [get_position(start + get_lane_index(lanes)) for start in starts]
        points = [Point(stage, rows.bind_axes(stage, positions[0]), lanes) for stage in stages if not rows.length]
        for is_vectorized in emit_unswitched_variants(emitter, points, step_width, sizes(steps) > 2):
            if not is_vectorized:
                with emitter.emit_loop("column", starts[0], starts[-1] + lanes, unroll=1) as column:
                    emit_epilogue(emitter, rows, get_position(column), 1)
                continue
            with emitter.interleave_stores():
                for point, value in emit_stages(emitter, rows, stages, positions, lanes):
                    emitter.store_stage(point, value)
    emitter.finish_kernel(sizes.count_elements(counts))


def emit_elementwise(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group`. This template accepts every group without a scan or a scatter."""
    _emit_kernel(Emitter(lowering, "map", group), choose_cpu_domain(group, lowering))
    return True
