"""The base of the row templates: reductions along a row and the stages around them, such as a softmax, in one kernel.

  for each row:
      for each sweep:      # all stages that do not depend on each other's totals
          for step in this thread's share of the columns: compute the stages, accumulate the reductions
          combine the accumulators across lanes and threads

Invariant: a reduction counts each column exactly once, and float sums are blocked as `emit.blocked_sum` requires.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from kernelpost_compiler.analysis.classification import classify_stage
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.emit.accumulators import Accumulator, Combiner, State
from kernelpost_compiler.emit.blocked_sum import emit_block_loops, is_float_sum, plan_block_lengths
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.emit.statistics import make_combiner
from kernelpost_compiler.ir.access import Access, get_write_access
from kernelpost_compiler.ir.builder import InsertionPoint
from kernelpost_compiler.ir.exprs import are_parts_of_one_reduction, get_trip_count
from kernelpost_compiler.ir.poly import ZERO, Poly, multiply_polys, unflatten_index
from kernelpost_compiler.ir.tensor import Loop, Reduce, Stage
from kernelpost_compiler.ir.values import Value
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group


class Step(NamedTuple):
    """The columns that one thread computes at once."""

    column: Poly
    lanes: int
    is_active: Value | None = None
    """False in lanes that repeat other columns, which must not be counted twice."""
    slot: int = 0
    """The index of the accumulator that takes these columns."""


class Sweep(NamedTuple):
    """The stages computed in one pass over a row: elementwise stages and single-loop reductions of length `extent`, or
    exactly one multi-loop reduction.
    """

    stages: list[Stage]
    extent: Poly
    """The trip count of the innermost loop."""

    @property
    def has_reduction(self) -> bool:
        return any(isinstance(stage.body, Reduce) for stage in self.stages)


class _SweepAccumulators:
    """The accumulators of one sweep, in nested scopes. Only float sums use the inner scopes."""

    def __init__(self, emitter: Emitter, reductions: dict[Stage, Reduce]) -> None:
        self.emitter = emitter
        self.combiners = {stage: make_combiner(emitter, body, stage.name) for stage, body in reductions.items()}
        self.float_sums = {stage for stage, body in reductions.items() if is_float_sum(body)}
        self.scopes: list[tuple[InsertionPoint, dict[tuple[Stage, int, int], Accumulator]]] = [
            (emitter.get_insertion_point(), {})
        ]

    def get_accumulator(self, stage: Stage, lanes: int, slot: int) -> Accumulator:
        """Return the innermost scope's accumulator for `stage`, declaring it at the start of that scope on
        first use.
        """
        point, accumulators = self.scopes[-1 if stage in self.float_sums else 0]
        if (stage, lanes, slot) not in accumulators:
            with self.emitter.insert_at(point):
                accumulators[stage, lanes, slot] = Accumulator(self.combiners[stage], lanes)
        return accumulators[stage, lanes, slot]

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Inside the context, float sums start from zero. On exit they are added to those of the enclosing scope."""
        self.scopes.append((self.emitter.get_insertion_point(), {}))
        yield
        for key, partial_sum in self.scopes.pop()[1].items():
            accumulator = self.get_accumulator(*key)
            accumulator.assign(self.combiners[key[0]].combine(accumulator.state, partial_sum.state))


class RowTemplate(ABC):
    """Plans and emits the sweeps. A subclass decides which thread takes which columns."""

    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        self.emitter = Emitter(lowering, "rows", group)
        self.group, self.lowering, self.sizes = group, lowering, lowering.sizes
        self.rows = RowSpace.of(group.stages, self.sizes)
        self.row_count = multiply_polys(self.rows.shape)
        self.first_parts = {
            stage: next((other for other in group.stages if are_parts_of_one_reduction(other, stage)), stage)
            for stage in group.stages
        }
        """For each stage, the one whose accumulators it shares: itself, unless it is a later part of a reduction."""
        self.phases = self._plan_phases()
        self.sweeps = [phase for phase in self.phases if isinstance(phase, Sweep)]
        self.max_row_length = max(self._get_max_extent(sweep) for sweep in self.sweeps)

    def _get_max_extent(self, sweep: Sweep) -> int:
        return self.sizes.get_interval(sweep.extent, self.sizes.get_bounds(sweep.stages[0]))[1]

    def _plan_phases(self) -> list[Stage | Sweep]:
        """Order the stages into sweeps, and the per-row stages between them, by their dependence on finished
        reductions.
        """
        levels: dict[str, int] = {}
        column_stages = {stage.name for stage in self.group.stages if self.rows.has_columns(stage)}
        row_stages: dict[int, list[Stage]] = defaultdict(list)
        sweeps: dict[int, dict[object, Sweep]] = defaultdict(dict)
        for stage in self.group.stages:
            sources = {access.tensor.name for access in self.lowering.get_accesses(stage) if access.tensor}
            level = max([levels.get(name, 0) for name in sources], default=0)
            levels[stage.name] = level
            if self.rows.length and self.rows.has_columns(stage):
                key, extent = self.sizes.substitute_values(self.rows.length), self.rows.length
            elif isinstance(stage.body, Reduce) and classify_stage(stage, self.lowering) is StageKind.ROWS:
                levels[stage.name] += 1
                extent = get_trip_count(stage.body.loops[-1]) or ZERO
                placed = extent.substitute(
                    self.rows.bind_axes(stage, unflatten_index(Poly.of("%row"), self.rows.shape))
                )
                own_sweep = Poly.of(self.first_parts[stage].name)
                key = self.sizes.substitute_values(placed) if len(stage.body.loops) == 1 else own_sweep
            else:  # it runs between sweeps, after those that compute the per-column stages that it reads
                levels[stage.name] = max([level, *(levels[name] + 1 for name in sources & column_stages)])
                row_stages[levels[stage.name]].append(stage)
                continue
            sweeps[level].setdefault(key, Sweep([], extent)).stages.append(stage)
        phases: list[Stage | Sweep] = []
        for level in range(max(levels.values()) + 1):
            phases += row_stages[level]
            phases += sweeps[level].values()
        return phases

    @abstractmethod
    def iter_steps(self, sweep: Sweep, extent: Poly) -> Iterator[Step]:
        """Yield each step of this thread's share of the columns, inside the loops that it needs."""

    @abstractmethod
    def combine_across_threads(self, combiner: Combiner, state: State) -> State:
        """Return the state of the whole row, given this thread's."""

    @abstractmethod
    def emit_is_leader(self) -> Value | None:
        """Return whether this thread stores the per-row values, or None if every thread does."""

    def prefetch_step(self, sweep: Sweep, step: Step) -> None:  # noqa: B027
        """Prefetch what later steps will read. By default, do nothing."""

    def get_accesses_at(self, row: Poly, column: Poly, stages: Iterable[Stage]) -> list[Access]:
        """Return the global memory accesses of `stages` at `row` and `column`."""
        position, accesses = unflatten_index(row, self.rows.shape), []
        for stage in stages:
            values = self.rows.bind_axes(stage, position, column)
            if isinstance(stage.body, Reduce):
                values[stage.body.loops[-1].var] = column
            writes = [get_write_access(stage)] if stage.name in self.group.stored else []
            accesses += [
                access.substitute(values, self.sizes) for access in (*writes, *self.lowering.get_accesses(stage))
            ]
        internal = {stage.name for stage in self.group.stages} - self.group.stored
        return [access for access in accesses if access.tensor and access.tensor.name not in internal]

    def emit_row(self, row: Poly) -> None:
        position = unflatten_index(row, self.rows.shape)
        for phase in self.phases:
            if isinstance(phase, Sweep):
                self._emit_sweep(phase, position)
            else:
                point = Point(phase, self.rows.bind_axes(phase, position))
                self._store_row_value(point, self.emitter.emit_stage(point))

    def _store_row_value(self, point: Point, value: Value) -> None:
        if point.stage.name in self.group.stored:
            with self.emitter.emit_if(self.emit_is_leader()):
                self.emitter.store_stage(point, value)

    def _emit_sweep(self, sweep: Sweep, position: Sequence[Poly]) -> None:
        emitter, first = self.emitter, sweep.stages[0]
        computed_stages = [stage for stage in sweep.stages if self.first_parts[stage] is stage]
        reductions = {stage: stage.body for stage in computed_stages if isinstance(stage.body, Reduce)}
        accumulators = self.accumulators = _SweepAccumulators(emitter, reductions)
        combiners = accumulators.combiners
        outer_loops = reductions[first].loops[:-1] if first in reductions else ()

        for outer in self._iter_outer_loops(sweep, outer_loops, Point(first, self.rows.bind_axes(first, position))):
            for step in self.iter_steps(sweep, sweep.extent.substitute(outer.values)):
                self.prefetch_step(sweep, step)
                for stage in computed_stages:
                    values = outer.values if outer_loops else self.rows.bind_axes(stage, position, step.column)
                    if stage not in reductions:
                        self._emit_column_value(Point(stage, values, step.lanes), step.is_active)
                        continue
                    accumulator, loop = (
                        accumulators.get_accumulator(stage, step.lanes, step.slot),
                        reductions[stage].loops[-1],
                    )
                    for (point,) in emitter.emit_filter(
                        loop, Point(stage, {**values, loop.var: step.column}, step.lanes)
                    ):
                        accumulator.assign(
                            emitter.accumulate_term(
                                combiners[stage], accumulator.state, reductions[stage], point, step.is_active
                            )
                        )

        for stage, combiner in combiners.items():
            states: list[State] = [
                accumulator.state for key, accumulator in accumulators.scopes[0][1].items() if key[0] is stage
            ]
            state = self.combine_across_threads(combiner, combiner.merge_states(states))
            for part in sweep.stages:
                if self.first_parts[part] is stage and isinstance(part.body, Reduce):
                    point = Point(part, self.rows.bind_axes(part, position))
                    value = emitter.record_stage_value(point, combiner.get_result(state, part.body.part))
                    self._store_row_value(point, value)

    def _iter_outer_loops(self, sweep: Sweep, loops: Sequence[Loop], point: Point) -> Iterator[Point]:
        """Yield once inside the outer `loops` of a multi-loop reduction."""
        if not loops:
            yield point
            return
        emitter, loop, bounds = self.emitter, loops[0], self.sizes.get_bounds(point.stage)
        trip_counts = [bounds[item.var][1] + 1 for item in loops]
        addends = math.prod(trip_counts[1:]) * max(1, self._get_max_extent(sweep) // self.get_columns_per_step())
        lengths = plan_block_lengths(trip_counts[0], addends) if self.accumulators.float_sums else []
        with emit_block_loops(
            emitter, *emitter.emit_loop_bounds(loop, point), lengths, self.accumulators.open_scope
        ) as limits:
            with emitter.emit_for(loop.var, *limits) as var:
                for (inner,) in emitter.emit_filter(
                    loop, point.with_variable(loop.var, emitter.bind_symbol(loop.var, var))
                ):
                    yield from self._iter_outer_loops(sweep, loops[1:], inner)

    @abstractmethod
    def get_columns_per_step(self) -> int:
        """Return a lower bound on the distance between consecutive columns of one accumulator lane."""

    def emit_sweep_loop(
        self,
        sweep: Sweep,
        hint: str,
        start: Poly | int,
        stop: Poly,
        columns: int,
        step: int = 1,
        unroll: int | None = None,
    ) -> AbstractContextManager[Poly]:
        """Open a loop over the row, blocked if `sweep` has a float sum. Each trip covers `columns` columns."""
        lengths = plan_block_lengths(self._get_max_extent(sweep) // columns) if self.accumulators.float_sums else []
        return self.emitter.emit_blocked_loop(hint, start, stop, lengths, self.accumulators.open_scope, step, unroll)

    def _emit_column_value(self, point: Point, is_active: Value | None) -> None:
        value = self.emitter.emit_stage(point)
        if point.stage.name in self.group.stored:
            with self.emitter.emit_if(is_active if is_active and is_active.lanes == 1 else None):
                self.emitter.store_stage(point, value)
