"""Emits tensor IR expressions as kernel IR. A template chooses the indices; the emitter evaluates stages at them.

This is how producers, masks and epilogues fuse into any template.

Invariant: a masked-off lane or a branch that is not taken reports no fault and touches no memory outside its tensors.
An expression is emitted once per point and scope.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from kernelpost_compiler.emit.accumulators import Combiner, State, apply_operation
from kernelpost_compiler.emit.kernel_builder import KernelBuilder
from kernelpost_compiler.emit.prefetch import prefetch_later_row
from kernelpost_compiler.ir.access import get_out_of_bounds_distance, get_read_offset
from kernelpost_compiler.ir.exprs import has_loops, is_index_condition, strip_names
from kernelpost_compiler.ir.lanes import LANE_NAME
from kernelpost_compiler.ir.poly import Poly, flatten_index, multiply_polys
from kernelpost_compiler.ir.tensor import (
    Apply,
    Bitcast,
    Branch,
    Cast,
    Const,
    Expr,
    Index,
    Loop,
    Named,
    Read,
    Reduce,
    Require,
    Stage,
    Tensor,
)
from kernelpost_compiler.ir.values import Buffer, Call, Constant, Value, Var, call, constant, fma, reduce_lanes, where
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads
from kernelpost_compiler.schedule.context import FAULT_FLAG, LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_schemas.dtypes import DType


@dataclass(frozen=True, slots=True, eq=False)
class Point:
    """The indices at which a stage is evaluated."""

    stage: Stage
    values: Mapping[str, Poly]
    """The value of each variable of the stage, as a polynomial of the kernel's variables."""
    lanes: int = 1
    mask: Value | None = None
    """The lanes that satisfy every enclosing lazy condition. The others are computed without effect."""
    outer: Point | None = None
    """The enclosing point, whose cached values are valid here too."""

    def with_variable(self, var: str, value: Poly) -> Point:
        """Return a nested point in which the loop variable `var` has `value`."""
        return replace(self, values={**self.values, var: value}, outer=self)

    def with_mask(self, condition: Value) -> Point:
        """Return a nested point in which only the lanes that satisfy `condition` are active."""
        return replace(self, mask=condition if self.mask is None else self.mask & condition, outer=self)


class ExpressionEmitter(KernelBuilder, ABC):
    """Emits the stages of one group. A subclass decides how the loops of a nested reduction are emitted."""

    def __init__(
        self, lowering: LoweringContext, template_name: str, group: Group, temporaries: Sequence[Stage] = ()
    ) -> None:
        """`temporaries` are the stages that the template added and will read."""
        super().__init__(lowering, template_name, (*temporaries, *group.producers, *group.stages))
        self.group = group
        self.overrides: dict[Expr, Value] = {}
        """Values that the template has computed itself, which replace these expressions."""
        self.in_bounds_reads: Collection[Read] = ()
        """Reads that the template has proven in bounds in all lanes, masked-off ones included."""
        self.row_buffers: dict[str, tuple[Buffer, Poly]] = {}
        """For stages whose current row is cached in an array: that array, and the offset of the row's start."""
        self.redirected_stores: dict[str, Callable[[Value], None]] = {}
        """For stages that the template stores itself: the function that receives each value."""
        self._members = {stage.name: stage for stage in (*group.producers, *group.stages)}
        self._free_symbols = FreeSymbols()
        self._fault_variables: dict[int, Var] = {}

    @abstractmethod
    def emit_reduction(self, expr: Reduce, points: Sequence[Point]) -> list[Value]:
        """Return the value of `expr` at each of `points`, which differ only in their lanes."""

    @contextmanager
    def assume_uniform(self, scalars: Mapping[Expr, Value]) -> Iterator[None]:
        """Inside the context, each expression in `scalars` has the given value in every lane."""
        saved = self.overrides, self._free_symbols
        overrides = {**self.overrides, **scalars}
        self.overrides, self._free_symbols = overrides, FreeSymbols(dict.fromkeys(overrides, frozenset()))
        yield
        self.overrides, self._free_symbols = saved

    def emit_stage(self, point: Point) -> Value:
        """Evaluate the stage of `point`, and record its value for the later stages of the group."""
        return self.record_stage_value(point, self.emit_expr(point.stage.body, point))

    def emit_stage_vectors(self, points: Sequence[Point]) -> list[Value]:
        """As `emit_stage`, for several vectors of one row. They share a reduction's loops, which hides latency."""
        body = points[0].stage.body
        if not isinstance(body, Reduce):
            return list(map(self.emit_stage, points))
        return list(map(self.record_stage_value, points, self.emit_reduction(body, points), strict=True))

    def record_stage_value(self, point: Point, value: Value) -> Value:
        """Record `value` as the value of the stage at `point`, so that later stages of the group reuse it."""
        stage, offset = point.stage, self._get_stage_offset(point)
        value = self.value_cache[self._make_element_key(stage, offset, point.lanes)] = self.let(stage.name, value)
        if stage.name in self.row_buffers:
            buffer, start = self.row_buffers[stage.name]
            self.store_vector(buffer, offset - start, value, point.lanes)
        return value

    def store_stage(self, point: Point, value: Value) -> None:
        """Store `value` to global memory, if the stage is an output or another kernel reads it."""
        stage = point.stage
        if stage.name in self.redirected_stores:
            self.redirected_stores[stage.name](value)
        elif stage.name in self.group.stored:
            buffer, base = self.get_buffer(stage, written=True)
            self.store_vector(
                buffer, self._get_stage_offset(point) + base, value, point.lanes, streaming=self._should_stream(stage)
            )

    def _should_stream(self, stage: Stage) -> bool:
        """Return whether `stage` is large and the kernel's data exceeds the cache, so that stores should bypass it."""
        read_tensors = {access.tensor for member in self.group.stages for access in self.lowering.get_accesses(member)}
        transferred = {tensor for tensor in read_tensors if tensor and tensor.name not in self._members}
        transferred.update(self._members[name] for name in self.group.stored)
        count_bytes, cache_bytes = self.sizes.count_bytes, self.target.cache_bytes
        return min(4 * count_bytes(stage), sum(map(count_bytes, transferred))) >= cache_bytes > 0

    def _get_stage_offset(self, point: Point) -> Poly:
        return self.sizes.recombine_divmod(
            flatten_index((point.values[axis] for axis in point.stage.axes), point.stage.shape)
        )

    def _make_element_key(self, tensor: Tensor, offset: Poly, lanes: int) -> tuple[str, Poly, int]:
        return tensor.name, self.sizes.substitute_values(offset), lanes if LANE_NAME in offset.symbols else 1

    def get_lane_count(self, expr: Expr, point: Point) -> int:
        """Return `point.lanes` if `expr` depends on the lane, and otherwise 1."""
        varies = any(
            LANE_NAME in point.values[name].symbols for name in self._free_symbols[expr] if name in point.values
        )
        return point.lanes if varies else 1

    def emit_expr(self, expr: Expr, point: Point) -> Value:
        """Return the value of `expr` at `point`, emitting any statements that it needs."""
        enclosing: Point | None = point
        while enclosing:
            if (expr, enclosing) in self.value_cache:
                return self.value_cache[expr, enclosing]
            enclosing = enclosing.outer
        value = self.value_cache[expr, point] = self._emit_uncached(expr, point)
        return value

    def _emit_uncached(self, expr: Expr, point: Point) -> Value:
        if expr in self.overrides:
            return self.overrides[expr]
        match expr:
            case Apply(op="where", args=(condition, then, otherwise)):
                return where(
                    self.emit_expr(condition, point), self.emit_expr(then, point), self.emit_expr(otherwise, point)
                )
            case Apply():
                args = [self.emit_expr(arg, point) for arg in expr.args]
                if expr.dtype is DType.BOOL and any(isinstance(arg, Index) for arg in expr.args):
                    args = self._narrow_comparison(args)
                return apply_operation(expr.op, *args, dtype=expr.dtype)
            case Read():
                return self._emit_read(expr, point)
            case Const(from_sizes=True):
                return self.get_scalar_argument("constant", expr.value, expr.dtype, repr(expr.value))
            case Const():
                return constant(expr.value, expr.dtype)
            case Index():
                return self.emit_index(expr.poly.substitute(point.values), point.lanes).cast(DType.INT64)
            case Cast():
                value = _narrow_index(self.emit_expr(expr.value, point), self.index_type)
                saturates = value.dtype.is_float and expr.dtype.is_integer
                return call("saturate", value, dtype=expr.dtype) if saturates else value.cast(expr.dtype)
            case Bitcast():
                return self.emit_expr(expr.value, point).bitcast(expr.dtype)
            case Named():
                return self.let(expr.name, self.emit_expr(expr.value, point))
            case Require() if (
                expr.fast_path and self.intrinsics.speculation_barrier and self.get_lane_count(expr, point) == 1
            ):
                return self._emit_check_with_fast_path(expr, point)
            case Require():
                self._emit_check(expr, point)
                return self.emit_expr(expr.value, point)
            case Branch():
                return self._emit_branch(expr, point)
        assert isinstance(expr, Reduce), f"{type(expr).__name__} is a whole stage's body"
        return self.emit_reduction(expr, [point])[0]

    def _narrow_comparison(self, operands: list[Value]) -> list[Value]:
        """Convert the operands of an int64 comparison with an index to the index type, where that keeps the result."""
        narrowed = [_narrow_index(operand, self.index_type) for operand in operands]
        if any(
            operand.dtype is not self.index_type and (operand.lanes > 1 or not self.has_simd) for operand in narrowed
        ):
            return operands
        low, high = self.index_type.limits
        return [
            operand if operand.dtype is self.index_type else call("clip", operand, low, high).cast(self.index_type)
            for operand in narrowed
        ]

    def _emit_read(self, expr: Read, point: Point) -> Value:
        tensor = self.lowering.tensors[expr.tensor]
        offset = self.sizes.recombine_divmod(get_read_offset(expr, tensor).substitute(point.values))
        gathered = [
            (
                _narrow_index(self.emit_expr(index, point), self.index_type).cast(self.index_type),
                multiply_polys(tensor.shape[axis + 1 :]),
            )
            for axis, index in enumerate(expr.indices)
            if not isinstance(index, Index)
        ]
        key = (expr, point) if gathered else self._make_element_key(tensor, offset, point.lanes)
        if key in self.value_cache:
            return self.value_cache[key]
        if tensor.name in self.row_buffers:
            buffer, start = self.row_buffers[tensor.name]
            value = self.load_vector(buffer, offset - start, point.lanes)
        elif member := self._members.get(tensor.name):
            position = [index.poly.substitute(point.values) for index in expr.indices if isinstance(index, Index)]
            value = self.emit_expr(
                member.body, Point(member, dict(zip(member.axes, position, strict=True)), point.lanes)
            )
        else:
            buffer, base = self.get_buffer(tensor)
            may_be_out_of_bounds = (
                point.mask
                and expr not in self.in_bounds_reads
                and get_out_of_bounds_distance(expr, tensor, self.sizes.get_bounds(point.stage), self.sizes)
            )
            clamp_range = (Poly.of(base), multiply_polys(tensor.shape) + base) if may_be_out_of_bounds else None
            value = self.load_vector(buffer, offset + base, point.lanes, gathered, clamp_range)
            gathers_row = [index.lanes for index, _ in gathered] == [1] and value.lanes > 1
            if gathers_row and not any(key.tensor in self._members for key in find_reads(*expr.indices)):
                prefetch_later_row(self, expr, point.values, offset + base, gathered[0][1], value.lanes)
        self.value_cache[key] = self.let(tensor.name, value)
        return self.value_cache[key]

    def emit_any_lane(self, mask: Value) -> Value:
        """Return whether any lane of `mask` is true."""
        mask = self.let("mask", mask)
        return self.intrinsics.reduce_any(mask)

    def _emit_check(self, expr: Require, point: Point) -> None:
        """Record a failed check in a variable. `finish_kernel` reports it once, so that loops have no branch for it."""
        is_valid = self.value_cache[expr.condition, point] = self.let("valid", self.emit_expr(expr.condition, point))
        is_valid = is_valid if point.mask is None else is_valid | ~point.mask
        if is_valid.lanes not in self._fault_variables:
            self._fault_variables[is_valid.lanes] = self.declare_variable(
                "fault", constant(0, DType.INT32, is_valid.lanes), at_top=True
            )
        faults, fault = self.lowering.faults, self._fault_variables[is_valid.lanes]
        self.assign(fault, where(is_valid, fault, faults.setdefault(expr.fault, len(faults) + 1)))

    def _emit_check_with_fast_path(self, expr: Require, point: Point) -> Value:
        """Emit a scalar check as a branch around its slow path, once for all vectors that share the index."""
        key = expr, point.mask, *[point.values.get(name) for name in sorted(self._free_symbols[expr])]
        if key not in self.value_cache:
            fast_condition, fast_value = expr.fast_path
            result = self.declare_variable("checked", self.emit_expr(fast_value, point))
            with self.emit_if(~self.emit_expr(fast_condition, point)):
                assert self.intrinsics.speculation_barrier
                self.add(self.intrinsics.speculation_barrier)
                self._emit_check(expr, point)
                self.assign(result, self.emit_expr(expr.value, point))
            self.value_cache[key] = result
        return self.value_cache[key]

    def _emit_branch(self, expr: Branch, point: Point) -> Value:
        condition = self.let("taken", self.emit_expr(expr.condition, point))
        if is_index_condition(expr):  # evaluating both sides is cheaper than a jump
            then = condition & self.emit_expr(expr.then, point)
            is_and = isinstance(expr.otherwise, Const) and not expr.otherwise.value
            return then if is_and else then | ~condition & self.emit_expr(expr.otherwise, point)
        if condition.lanes > 1:
            then = self._emit_masked_branch(expr.then, point.with_mask(condition))
            return where(condition, then, self._emit_masked_branch(expr.otherwise, point.with_mask(~condition)))
        result = self.declare_variable("chosen", constant(0, expr.dtype, self.get_lane_count(expr, point)))
        with self.emit_if(condition):
            self.assign(result, self.emit_expr(expr.then, point))
        with self.emit_else():
            self.assign(result, self.emit_expr(expr.otherwise, point))
        return result

    def _emit_masked_branch(self, expr: Expr, point: Point) -> Value:
        """Emit one side of a vector branch. One with loops is skipped if no lane takes it, since its bounds are then
        arbitrary.
        """
        if point.mask is None or not has_loops(expr):
            return self.emit_expr(expr, point)
        result = self.declare_variable("side", constant(0, expr.dtype, self.get_lane_count(expr, point)))
        with self.emit_if(self.emit_any_lane(point.mask)):
            self.assign(result, self.emit_expr(expr, point))
        return result

    def emit_filter(self, loop: Loop, *points: Point) -> Iterator[Sequence[Point]]:
        """Yield `points` once, under the filter of `loop`: inside a guard, or with masks. The points differ only in
        their lanes.
        """
        first = self.let("passes", self.emit_expr(loop.condition, points[0])) if loop.condition else None
        if loop.condition and first and first.lanes > 1:
            others = [self.let("passes", self.emit_expr(loop.condition, point)) for point in points[1:]]
            yield list(map(Point.with_mask, points, [first, *others], strict=True))
        else:
            with self.emit_if(first):
                yield points

    def emit_loop_bounds(self, loop: Loop, point: Point) -> tuple[Value, Value]:
        start, stop = (
            _narrow_index(self.emit_expr(bound, point), self.index_type) for bound in (loop.start, loop.stop)
        )
        return self.let("start", start.cast(self.index_type)), self.let("stop", stop.cast(self.index_type))

    def accumulate_term(
        self, combiner: Combiner, state: State, expr: Reduce, point: Point, is_active: Value | None = None
    ) -> State:
        """Return `state` plus the term of `expr` at `point`, in the lanes that pass the filters and `is_active`."""
        body = strip_names(expr.body)
        if expr.kind == "sum" and expr.dtype.is_float and isinstance(body, Apply) and body.op == "mul":
            result: State = (fma(self.emit_expr(body.args[0], point), self.emit_expr(body.args[1], point), state[0]),)
        else:
            position = self.emit_index(point.values[expr.loops[0].var] if combiner.tracks_index else 0, point.lanes)
            result = combiner.extend(state, self.emit_expr(expr.body, point), position)
        filters = (
            point.mask
            if any(loop.condition and self.get_lane_count(loop.condition, point) > 1 for loop in expr.loops)
            else None
        )
        for condition in (filters, is_active):
            if condition is not None:
                result = tuple(where(condition, a, b) for a, b in zip(result, state, strict=True))
        return result

    def finish_kernel(self, grid: int | Sequence[int], block: int | Sequence[int] = 1, shared_bytes: int = 0) -> None:
        for fault in self._fault_variables.values():
            worst = self.let("fault", reduce_lanes(fault, lambda a, b: call("maximum", a, b)))
            buffer, base = self.get_buffer(FAULT_FLAG, written=True)
            with self.emit_if(worst.ne(0)):
                self.store(buffer, self.emit_index(base), worst)
        super().finish_kernel(grid, block, shared_bytes)


def _narrow_index(value: Value, index_type: DType) -> Value:
    """Return an int64 `value` as the narrower index that it was converted from, if it was."""
    match value:
        case Call(dtype=DType.INT64, op="cast", args=(inner,)) if inner.dtype is index_type:
            return inner
        case Constant(dtype=DType.INT64) if index_type.limits[0] <= value.value <= index_type.limits[1]:
            return value.cast(index_type)
    return value
