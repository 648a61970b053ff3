"""The row template for CPUs: a work-item computes whole rows, with several vector accumulators.

  for row in this work-item's rows:
      for each sweep:
          for round in the row: accumulators[slot] += terms, for each slot
          the remaining vectors; the last overlaps, with repeated lanes masked

Invariant: work-items share no row, so there are no barriers.
"""

from collections.abc import Iterator

from kernelpost_compiler.backends.cpu.vectorization import (
    TERMS_PER_WORK_GROUP,
    choose_cpu_lanes,
    count_accumulators_in_registers,
)
from kernelpost_compiler.emit.accumulators import Combiner, State
from kernelpost_compiler.emit.prefetch import prefetch_element
from kernelpost_compiler.integer_math import ceil_power_of_two, ceildiv
from kernelpost_compiler.ir.exprs import has_slow_function
from kernelpost_compiler.ir.lanes import LANE
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Reduce
from kernelpost_compiler.ir.values import Value
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.domain import get_vector_start
from kernelpost_compiler.templates.row_reduction import RowTemplate, Step, Sweep

MAX_UNROLLED_VECTORS = 4
"""A row of at most this many vectors is unrolled, and stays in registers between sweeps."""
PREFETCH_DISTANCE = 4096
MAX_PREFETCHED_ROW = 2**15
MAX_ROW_BUFFER_BYTES = 2**19
"""The stack space for per-column values that later sweeps read. Values that do not fit are recomputed."""


class CpuRowTemplate(RowTemplate):
    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        super().__init__(group, lowering)
        has_few_stages = sum(len(sweep.stages) for sweep in self.sweeps) <= 8 and self.max_row_length >= 128
        reductions = [stage.body for stage in group.stages if isinstance(stage.body, Reduce)]
        slots = (
            count_accumulators_in_registers(
                reductions, choose_cpu_lanes(lowering.target, self.max_row_length, group.stages), lowering.target
            )
            if has_few_stages
            else 1
        )
        self.slots = lowering.get_tuning_parameter(group.stages[0], "accumulators", min(slots, 4), (1, 2, 4))

    def emit(self) -> None:
        emitter, sizes = self.emitter, self.sizes
        band = sizes.define_size(
            "band", max(1, TERMS_PER_WORK_GROUP // max(emitter.estimate_terms_per_element(), self.max_row_length))
        )
        first = emitter.emit_block_index() * band
        with emitter.emit_loop("row", first, (first + band).min(self.row_count)) as row:
            self.row = row
            self._declare_row_buffers(row if self.rows.shape else Poly.of(0))
            self.emit_row(row)
        emitter.finish_kernel(ceildiv(sizes(self.row_count), sizes(band)))

    def _declare_row_buffers(self, row: Poly) -> None:
        """Declare a stack array for each per-column stage that a later sweep reads, while they fit."""
        if self.rows.length is None:
            return
        length, free_bytes = max(1024, ceil_power_of_two(self.sizes(self.rows.length))), MAX_ROW_BUFFER_BYTES
        for sweep_index, sweep in enumerate(self.sweeps):
            later_stages = [stage for other in self.sweeps[sweep_index + 1 :] for stage in other.stages]
            needed = {
                access.tensor.name
                for stage in later_stages
                for access in self.lowering.get_accesses(stage)
                if access.tensor
            }
            for stage in sweep.stages:
                if (
                    stage.name in needed
                    and self.rows.has_columns(stage)
                    and (free_bytes := free_bytes - length * stage.dtype.itemsize) >= 0
                ):
                    buffer = self.emitter.declare_array(f"{stage.name}.row", stage.dtype, length)
                    self.emitter.row_buffers[stage.name] = buffer, row * self.rows.length

    def prefetch_step(self, sweep: Sweep, step: Step) -> None:
        """In the second sweep, prefetch the next row for the first. A single sweep prefetches further along its own
        row.
        """
        sizes, is_only_sweep = self.sizes, len(self.sweeps) == 1
        if not is_only_sweep and (
            sweep is not self.sweeps[1] or not self.rows.shape or self.max_row_length > MAX_PREFETCHED_ROW
        ):
            return
        row, column = (self.row, step.column + PREFETCH_DISTANCE) if is_only_sweep else (self.row + 1, step.column)
        for tensor, offset, indirect, _ in dict.fromkeys(self.get_accesses_at(row, column, self.sweeps[0].stages)):
            if not tensor or indirect or tensor in self.group.stages or not self.emitter.can_emit_index(offset):
                continue
            if is_only_sweep:
                is_worthwhile = 2 * sizes.count_bytes(tensor) >= self.lowering.target.cache_bytes > 0
            else:
                is_worthwhile = sizes.count_elements(tensor.shape) >= self.max_row_length * sizes(self.row_count)
            if is_worthwhile:
                prefetch_element(self.emitter, tensor, offset)

    def iter_steps(self, sweep: Sweep, extent: Poly) -> Iterator[Step]:
        emitter, length, has_reduction = self.emitter, self.sizes.try_evaluate(extent), sweep.has_reduction
        lanes = choose_cpu_lanes(
            self.lowering.target, self.max_row_length if length is None else length, self.group.stages
        )
        if length is not None and 0 < length <= MAX_UNROLLED_VECTORS * lanes:
            *full_vectors, last = map(Poly.of, range(ceildiv(length, lanes)))
            yield from (Step(vector * lanes + LANE, lanes) for vector in full_vectors)
            yield self._make_step(last, extent, lanes, has_reduction)
            return
        is_slow = has_slow_function(*(stage.body for stage in sweep.stages))  # it hides the accumulator's latency
        slots = self.slots if has_reduction and not is_slow else 1
        extent = extent if length is not None else extent.max(0)
        rounds = extent // (lanes * slots) if slots > 1 else Poly.of(0)
        if slots > 1:
            with self.emit_sweep_loop(sweep, "round", 0, rounds, lanes * slots) as round_index:
                for slot in range(slots):
                    yield Step((round_index * slots + slot) * lanes + LANE, lanes, slot=slot)
        if slots > 1 and self.sizes.get_known_divisor(extent) % (lanes * slots) == 0:
            return
        if length is None:
            with self.emit_sweep_loop(sweep, "vector", rounds * slots, extent // lanes, lanes) as vector:
                yield Step(vector * lanes + LANE, lanes)
            if self.sizes.get_known_divisor(extent) % lanes:
                with emitter.emit_loop("column", extent // lanes * lanes, extent) as column:
                    yield Step(column, 1)
            return
        if has_reduction and slots == 1 and length % lanes:
            with self.emit_sweep_loop(sweep, "vector", 0, extent // lanes, lanes) as vector:
                yield Step(vector * lanes + LANE, lanes)
            yield self._make_step(extent // lanes, extent, lanes, has_reduction)
            return
        with self.emit_sweep_loop(sweep, "vector", rounds * slots, extent.ceildiv(lanes), lanes) as vector:
            yield self._make_step(vector, extent, lanes, has_reduction)

    def _make_step(self, vector: Poly, extent: Poly, lanes: int, has_reduction: bool) -> Step:
        """Return the step for a `vector` that may be the last of the row, which overlaps its predecessor."""
        emitter = self.emitter
        column = get_vector_start(emitter, vector, extent, lanes) + LANE
        may_overlap = has_reduction and self.sizes(extent) % lanes != 0
        return Step(
            column,
            lanes,
            emitter.let("live", ~emitter.emit_less_than(column, vector * lanes, lanes)) if may_overlap else None,
        )

    def get_columns_per_step(self) -> int:
        return 1

    def combine_across_threads(self, combiner: Combiner, state: State) -> State:
        return state

    def emit_is_leader(self) -> Value | None:
        return None
