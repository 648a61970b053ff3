"""The column template for CPUs. It reads one row of terms at a time, the order that hardware prefetchers follow.

    totals[span] = identity
    for term in the reduction's outermost loop:
        for vector in this work-item's span: totals[vector] += body(term, vector)
    the epilogue of the span

Invariant: each level of a blocked float sum has its own array of totals.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.backends.cpu.vectorization import TERMS_PER_WORK_GROUP, choose_cpu_domain
from kernelpost_compiler.emit.accumulators import State
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.lanes import LANE
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Reduce, Stage
from kernelpost_compiler.ir.values import Buffer
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.column_reduction import ColumnTemplate
from kernelpost_compiler.templates.domain import get_vector_start
from kernelpost_compiler.templates.selection import has_stage_kind

MAX_NEAR_STRIDE_BYTES = 512
MAX_CACHED_BYTES = 2**20
CPU_SPAN = 4096
"""The columns per work-item, whose totals stay in the L1 cache."""


def try_column_reduction(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group` if it starts with a column reduction whose terms are far apart."""
    if not has_stage_kind(group, StageKind.COLUMNS, lowering) or not has_strided_reduction_axis(
        group.stages[0], lowering
    ):
        return False
    CpuColumnTemplate(group, lowering, choose_cpu_domain(group, lowering)).emit()
    return True


def has_strided_reduction_axis(stage: Stage, lowering: LoweringContext) -> bool:
    """Return whether consecutive terms are far apart in a large tensor. Otherwise the elementwise template is
    faster.
    """
    assert isinstance(stage.body, Reduce)
    var = stage.body.loops[0].var
    large_accesses = [
        access
        for access in lowering.get_accesses(stage)
        if access.tensor and lowering.sizes.count_bytes(access.tensor) > MAX_CACHED_BYTES
    ]
    return any(
        abs(access.get_stride(var, lowering.sizes) or 0) * access.dtype.itemsize > MAX_NEAR_STRIDE_BYTES
        for access in large_accesses
    )


class CpuColumnTemplate(ColumnTemplate):
    def emit(self) -> None:
        emitter, domain, sizes, lanes = self.emitter, self.domain, self.sizes, self.domain.lanes
        vectors = domain.width.ceildiv(lanes)
        spans = ceildiv(sizes(vectors) * lanes, CPU_SPAN if lanes > 1 else 1)
        is_worth_parallelizing = sizes(domain.width) * emitter.estimate_terms_per_element() > 4 * TERMS_PER_WORK_GROUP
        if is_worth_parallelizing and sizes(domain.height) * spans < self.lowering.target.compute_units:
            spans = max(spans, min(self.lowering.target.compute_units, sizes(vectors) // 8))
        span, count = sizes.define_size("span", ceildiv(sizes(vectors), spans)), sizes.define_size("spans", spans)
        block = emitter.emit_block_index()
        row, first = block // count, block % count * span
        width = span.min(vectors - first)
        identity = self.combiner.make_identity(lanes)
        scopes: list[list[Buffer]] = []

        def load_state(vector: Poly, depth: int = -1) -> State:
            return self.combiner.bind_state(
                tuple(emitter.load_vector(total, vector * lanes + LANE, lanes) for total in scopes[depth])
            )

        def store_state(vector: Poly, state: State, depth: int = -1) -> None:
            for total, part in zip(scopes[depth], state, strict=True):
                emitter.store_vector(total, vector * lanes + LANE, part, lanes)

        def get_column() -> Poly:
            return get_vector_start(emitter, first + vector, domain.width, lanes)

        def push_scope() -> None:
            scopes.append([emitter.declare_array(self.stage.name, part.dtype, CPU_SPAN) for part in identity])
            with emitter.emit_loop("vector", 0, width) as vector:
                store_state(vector, identity)

        @contextmanager
        def open_scope() -> Iterator[None]:
            push_scope()
            yield
            with emitter.emit_loop("vector", 0, width) as vector:
                store_state(vector, self.combiner.combine(load_state(vector, -2), load_state(vector)), -2)
            scopes.pop()

        push_scope()
        extent = self.extent.substitute(self._make_point(row, first * lanes, 1).values)
        with (
            emitter.emit_blocked_loop("term", 0, extent, self._plan_block_lengths(1), open_scope) as term,
            emitter.emit_loop("vector", 0, width) as vector,
        ):
            self._add_terms(
                self._make_point(row, get_column(), lanes),
                term,
                partial(load_state, vector),
                partial(store_state, vector),
            )
        with emitter.emit_loop("vector", 0, width) as vector:
            self._emit_results(row, get_column(), lanes, load_state(vector))
        emitter.finish_kernel(sizes(domain.height) * spans)
