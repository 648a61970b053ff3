"""Emits a stage in the loops of its user's schedule. All backends share this template.

  io = blockIdx.x; ii = threadIdx.x      # after split(i, 4) and two binds
  if io * 4 + ii < n:
      B[io * 4 + ii] = body

Invariant: every element is computed exactly once, and a schedule that the device cannot launch raises `bad-schedule`.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

from kernelpost_compiler.analysis.classification import find_loop_bound_symbols
from kernelpost_compiler.emit.expressions import Point
from kernelpost_compiler.emit.kernel_builder import MAX_INT32_INDEX
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.integer_math import floor_power_of_two
from kernelpost_compiler.ir.lanes import LANE, LANE_NAME
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.schedule import Bind, Directive, Fuse, Reorder, Split, Unroll, Vectorize
from kernelpost_compiler.ir.values import MAX_LANES, Value, reduce_lanes
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.dtypes import DType

MAX_UNROLLED_COPIES = 64
"""The limit on copies of the body, over all unrolled loops of a stage."""
MAX_INDEX_TEXT = 20_000
"""The limit on the printed length of the indices, which each round of splitting and fusing doubles."""


@dataclass(slots=True)
class _Loop:
    extent: Poly
    mapping: Bind | Literal["serial", "unrolled", "lanes"] = "serial"


class UserScheduleTemplate:
    """Applies the directives to a symbolic loop nest, and then emits it."""

    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        (self.stage,) = group.stages
        self.emitter, self.sizes, self.target = Emitter(lowering, "scheduled", group), lowering.sizes, lowering.target
        self.loops = {axis: _Loop(extent) for axis, extent in zip(self.stage.axes, self.stage.shape, strict=True)}
        self.axes = {axis: _get_loop_symbol(axis) for axis in self.stage.axes}
        self.guards: list[tuple[Poly, Poly]] = []
        """Pairs of an index and its exclusive upper bound, for splits that do not divide."""

    def emit(self) -> None:
        for directive in self.stage.schedule:
            self._apply_directive(self._clamp_split_factor(directive))
            if sum(len(str(value)) for value in self.axes.values()) > MAX_INDEX_TEXT:
                hint = "split and fuse the same loops less often"
                raise make_error(
                    "bad-schedule", "this schedule makes an index too long to compile", directive.span, hint
                )
        if not any(isinstance(loop.mapping, Bind) for loop in self.loops.values()):
            self._bind_outermost_loop()
        grid, block = self._compute_launch_shape()
        if self.sizes.count_elements(loop.extent for loop in self.loops.values()) >= MAX_INT32_INDEX:
            self.emitter.index_type = DType.INT64
        self._emit_loops(list(self.loops), {}, MAX_UNROLLED_COPIES)
        self.emitter.finish_kernel(grid, block)

    def _clamp_split_factor(self, directive: Directive) -> Directive:
        """Clamp a split factor to the loop's extent, unless the inner loop is bound and so determines the
        launch shape.
        """
        if not isinstance(directive, Split) or self._is_bound(directive.inner):
            return directive
        extent = self.sizes(self.loops[directive.loop].extent)
        return replace(directive, factor=min(directive.factor, extent))

    def _is_bound(self, name: str) -> bool:
        """Return whether the loop `name`, or one that is derived from it, is bound to a block or thread index."""
        derived = {name}
        for directive in self.stage.schedule:
            match directive:
                case Split() if directive.loop in derived:
                    derived |= {directive.outer, directive.inner}
                case Fuse() if derived & {directive.outer, directive.inner}:
                    derived.add(directive.fused)
        return any(isinstance(directive, Bind) and directive.loop in derived for directive in self.stage.schedule)

    def _apply_directive(self, directive: Directive) -> None:
        match directive:
            case Split(loop=name, factor=factor, outer=outer, inner=inner):
                extent, value = self.loops[name].extent, _get_loop_symbol(outer) * factor + _get_loop_symbol(inner)
                self._replace_loops(
                    {name: value}, {outer: _Loop(extent.ceildiv(factor)), inner: _Loop(Poly.of(factor))}
                )
                if self.sizes(extent) % factor:
                    self.guards.append((value, extent))
            case Fuse(outer=outer, inner=inner, fused=fused):
                extent = self.loops[inner].extent
                values = {outer: _get_loop_symbol(fused) // extent, inner: _get_loop_symbol(fused) % extent}
                self._replace_loops(values, {fused: _Loop(self.loops[outer].extent * extent)})
            case Reorder(loops=order):
                moved = iter(order)
                self.loops = {name: self.loops[name] for name in [next(moved) if n in order else n for n in self.loops]}
            case Bind():
                self.loops[directive.loop].mapping = directive
            case Unroll():
                self.loops[directive.loop].mapping = "unrolled"
            case Vectorize(loop=name):
                lanes = min(MAX_LANES, floor_power_of_two(self.sizes(self.loops[name].extent)))
                if lanes > 1 and all(loop.mapping != "lanes" for loop in self.loops.values()):
                    self._apply_directive(Split(name, lanes, name, f"{name}.lane"))
                    self.loops[f"{name}.lane"].mapping = "lanes"

    def _replace_loops(self, values: dict[str, Poly], new_loops: dict[str, _Loop]) -> None:
        """Replace the loops in `values` by `new_loops`, and their variables by the given polynomials."""
        first, symbols = next(iter(values)), {f"%{name}.": value for name, value in values.items()}
        parts = [
            new_loops if name == first else {} if name in values else {name: loop} for name, loop in self.loops.items()
        ]
        self.loops = {name: loop for part in parts for name, loop in part.items()}
        self.axes = {axis: value.substitute(symbols) for axis, value in self.axes.items()}
        self.guards = [(value.substitute(symbols), limit) for value, limit in self.guards]

    def _bind_outermost_loop(self) -> None:
        """Distribute the outermost serial loop over the device, for a schedule that binds nothing."""
        name = next((name for name, loop in self.loops.items() if loop.mapping == "serial"), None)
        if name is not None:
            threads = self.emitter.lowering.heuristics.default_block_threads
            self._apply_directive(Split(name, threads, name, f"{name}.thread"))
            self._apply_directive(Bind(name, "blockIdx", 0))
            self._apply_directive(Bind(f"{name}.thread", "threadIdx", 0))

    def _compute_launch_shape(self) -> tuple[list[int], list[int]]:
        """Return the grid and the block. Raise `bad-schedule` if either exceeds a limit of the device."""
        shapes = {"blockIdx": [1, 1, 1], "threadIdx": [1, 1, 1]}
        for name, loop in self.loops.items():
            if isinstance(bind := loop.mapping, Bind):
                extent = shapes[bind.level][bind.dimension] = self.sizes(loop.extent)
                limit = (self.target.max_grid if bind.level == "blockIdx" else self.target.max_block)[bind.dimension]
                index_name = f"{bind.level}.{'xyz'[bind.dimension]}"
                if extent > limit:
                    message = f"`{name}` runs {extent} times, but `{index_name}` ends at {limit} on this device"
                elif (threads := math.prod(shapes["threadIdx"])) > self.target.max_threads:
                    message = (
                        f"`{name}` makes a block of {threads} threads; this device allows {self.target.max_threads}"
                    )
                else:
                    continue
                hint = f"split it first, as in `outer, inner = {self.stage.name}.split({name}, 16)`, and bind `inner`"
                raise make_error("bad-schedule", message, bind.span, hint)
        return shapes["blockIdx"], shapes["threadIdx"]

    def _emit_loops(self, names: list[str], values: dict[str, Poly], max_copies: int) -> None:
        if not names:
            self._emit_body(values)
            return
        emitter, name, loop = self.emitter, names[0], self.loops[names[0]]
        if isinstance(loop.mapping, Bind):
            index = (emitter.emit_block_index if loop.mapping.level == "blockIdx" else emitter.emit_thread_index)(
                loop.mapping.dimension
            )
            self._emit_loops(names[1:], {**values, f"%{name}.": index}, max_copies)
        elif loop.mapping == "lanes":
            self._emit_loops(names[1:], {**values, f"%{name}.": LANE}, max_copies)
        else:
            unroll = min(self.sizes(loop.extent), max_copies) if loop.mapping == "unrolled" else None
            with emitter.emit_loop(name, 0, loop.extent, unroll=unroll) as index:
                self._emit_loops(names[1:], {**values, f"%{name}.": index}, max_copies // (unroll or 1))

    def _emit_body(self, values: dict[str, Poly]) -> None:
        emitter = self.emitter
        lanes = next((self.sizes(loop.extent) for loop in self.loops.values() if loop.mapping == "lanes"), 1)

        def emit_guards(index: dict[str, Poly], lanes: int) -> Value | None:
            checks = [emitter.emit_less_than(value.substitute(index), limit, lanes) for value, limit in self.guards]
            return reduce_lanes(reduce(Value.__and__, checks), Value.__and__) if checks else None

        def emit_element(index: dict[str, Poly], lanes: int) -> None:
            with emitter.emit_if(emit_guards(index, lanes)):
                point = Point(self.stage, {axis: value.substitute(index) for axis, value in self.axes.items()}, lanes)
                emitter.store_stage(point, emitter.emit_stage(point))

        def emit_each_lane() -> None:
            with emitter.emit_loop("lane", 0, lanes) as lane_index:
                emit_element({name: value.substitute({LANE_NAME: lane_index}) for name, value in values.items()}, 1)

        loop_bound_indices = [
            self.axes[axis].substitute(values) for axis in find_loop_bound_symbols(self.stage) if axis in self.axes
        ]
        if any(LANE_NAME in value.symbols for value in loop_bound_indices):
            emit_each_lane()
            return
        emit_element(values, lanes)
        if lanes > 1 and self.guards:
            with emitter.emit_else():
                emit_each_lane()


def _get_loop_symbol(loop: str) -> Poly:
    return Poly.of(f"%{loop}.")


def try_user_schedule(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group` if its stage has a schedule."""
    if not group.stages[0].schedule:
        return False
    UserScheduleTemplate(group, lowering).emit()
    return True
