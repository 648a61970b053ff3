"""The base of the column templates: reductions whose results are contiguous, such as a sum over the first axis.

Invariant: lanes run along the results, so each lane combines the terms of its own column.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from kernelpost_compiler.emit.accumulators import Accumulator, State
from kernelpost_compiler.emit.blocked_sum import is_float_sum, plan_block_lengths
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.serial_reduction import add_inner_loops
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue
from kernelpost_compiler.emit.statistics import make_combiner
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.exprs import are_parts_of_one_reduction, get_trip_count
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.tensor import Reduce
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.domain import Domain


class ColumnTemplate(ABC):
    """The state and the steps that both devices' templates use. A subclass distributes the columns and the terms."""

    def __init__(self, group: Group, lowering: LoweringContext, domain: Domain) -> None:
        self.emitter, self.domain = Emitter(lowering, "columns", group), domain
        self.lowering, self.sizes, self.stage = lowering, lowering.sizes, group.stages[0]
        assert isinstance(self.stage.body, Reduce)
        self.reduction = self.stage.body
        self.combiner = make_combiner(self.emitter, self.reduction, self.stage.name)
        self.extent = get_trip_count(self.reduction.loops[0]) or ZERO

    @abstractmethod
    def emit(self) -> None: ...

    def _make_point(self, row: Poly, column: Poly, lanes: int) -> Point:
        position = self.domain.get_position(row, column + get_lane_index(lanes))
        return Point(self.stage, self.domain.rows.bind_axes(self.stage, position), lanes)

    def _add_terms(
        self, point: Point, term: Poly, load_state: Callable[[], State], store_state: Callable[[State], None]
    ) -> None:
        """Add the terms at index `term` of the outermost loop to the state that `load_state` and `store_state`
        access.
        """
        outer_loop, *inner_loops = self.reduction.loops
        for (inner,) in self.emitter.emit_filter(outer_loop, point.with_variable(outer_loop.var, term)):
            if inner_loops:
                partial_sum = Accumulator(self.combiner, point.lanes)
                add_inner_loops(self.emitter, self.combiner, self.reduction, partial_sum, inner)
                store_state(self.combiner.combine(load_state(), partial_sum.state))
            else:
                store_state(self.emitter.accumulate_term(self.combiner, load_state(), self.reduction, inner))

    def _plan_block_lengths(self, step: int) -> list[int]:
        """Return the block lengths for an outermost loop that advances by `step`."""
        max_extent = self.sizes.get_interval(self.extent, self.sizes.get_bounds(self.stage))[1]
        return plan_block_lengths(ceildiv(max_extent, step)) if is_float_sum(self.reduction) else []

    def _emit_results(self, row: Poly, column: Poly, lanes: int, state: State) -> None:
        position = self.domain.get_position(row, column + get_lane_index(lanes))
        values = [
            self.combiner.get_result(state, stage.body.part)
            for stage in self.emitter.group.stages
            if isinstance(stage.body, Reduce) and (stage is self.stage or are_parts_of_one_reduction(self.stage, stage))
        ]
        emit_epilogue(self.emitter, self.domain.rows, position, lanes, *values)
