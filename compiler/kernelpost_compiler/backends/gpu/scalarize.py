"""Scalarizes kernels for GPUs, whose threads have no vector arithmetic: a vector becomes a private array and a loop.

Invariant: afterwards every value is a scalar. Only aligned loads and stores stay wide, as `Copy` statements.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from kernelpost_compiler.ir.kernel import (
    Allocate,
    Assign,
    Block,
    Copy,
    For,
    If,
    Kernel,
    Let,
    Statement,
    Store,
    map_block,
)
from kernelpost_compiler.ir.values import (
    Buffer,
    Call,
    Constant,
    ExtractLanes,
    Load,
    Value,
    Var,
    constant,
    get_operands,
    iter_subvalues,
    load,
    replace_operands,
)
from kernelpost_schemas.dtypes import DType

LANE_VAR = Var(DType.INT32, 1, "lane")


def scalarize_kernel(kernel: Kernel, access_bytes: int) -> Kernel:
    """`access_bytes` is the size of the widest memory access."""
    return replace(kernel, body=_Scalarizer(access_bytes).scalarize_block(kernel.body))


def _make_int32(value: int) -> Value:
    return constant(value, DType.INT32)


def _get_lane_array(var: Var) -> Buffer:
    return Buffer(var.name, var.dtype, "private", var.lanes)


class _Scalarizer:
    def __init__(self, access_bytes: int) -> None:
        self.access_bytes = access_bytes
        self.numbers = count()
        self.results: dict[tuple[Value, Value | int], Value] = {}

    def scalarize_block(self, scalarize_block: Block) -> Block:
        result: list[Statement] = []
        open_loop: For | None = None
        for statement in scalarize_block:
            *before, last = self._scalarize_statement(statement)
            # Neighbouring elementwise statements share one loop.
            elementwise = (
                isinstance(statement, Let | Assign) and isinstance(last, For) and _is_lanewise(statement.value)
            )
            if elementwise and open_loop and isinstance(last, For) and repr(last.stop) == repr(open_loop.stop):
                last = replace(last, body=open_loop.body + last.body)
                result.pop()
            result += [*before, last]
            open_loop = last if elementwise and isinstance(last, For) else None
        return tuple(result)

    def _scalarize_statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Let(var=var, value=value) | Assign(var=var, value=value) if var.lanes > 1:
                if isinstance(statement, Let):
                    yield Allocate(_get_lane_array(var))
                if isinstance(value, Load) and value.aligned:
                    yield from self._make_copies(
                        _get_lane_array(var),
                        _make_int32(0),
                        value.buffer,
                        self._extract_lane(value.offset, 0),
                        var.lanes,
                    )
                elif isinstance(value, Call) and value.op == "join":
                    yield from (
                        Store(_get_lane_array(var), _make_int32(index), self._extract_lane(part, 0))
                        for index, part in enumerate(value.args)
                    )
                else:
                    yield self._make_lane_loop(
                        var.lanes, Store(_get_lane_array(var), LANE_VAR, self._extract_lane(value, LANE_VAR))
                    )
            case Store(buffer=buffer, offset=offset, value=value, aligned=True) if value.lanes > 1:
                if not isinstance(value, Var):
                    value = Var(value.dtype, value.lanes, f"stored{next(self.numbers)}")
                    yield from self._scalarize_statement(Let(value, statement.value))
                yield from self._make_copies(
                    buffer, self._extract_lane(offset, 0), _get_lane_array(value), _make_int32(0), value.lanes
                )
            case Store(buffer=buffer, offset=offset, value=value) if value.lanes > 1:
                yield self._make_lane_loop(
                    value.lanes,
                    Store(buffer, self._get_lane_offset(offset, LANE_VAR), self._extract_lane(value, LANE_VAR)),
                )
            case For():
                start, stop = self._extract_lane(statement.start, 0), self._extract_lane(statement.stop, 0)
                yield replace(statement, start=start, stop=stop, body=self.scalarize_block(statement.body))
            case If():
                yield If(
                    self._extract_lane(statement.condition, 0),
                    self.scalarize_block(statement.then),
                    self.scalarize_block(statement.otherwise),
                )
            case _:
                yield from map_block((statement,), lambda value: self._extract_lane(value, 0))

    def _make_lane_loop(self, lanes: int, body: Statement) -> For:
        return For(LANE_VAR, _make_int32(0), _make_int32(lanes), 1, (body,), 0)

    def _make_copies(
        self, target: Buffer, target_offset: Value, source: Buffer, source_offset: Value, lanes: int
    ) -> Iterator[Copy]:
        length = min(lanes, self.access_bytes // target.dtype.itemsize)
        for copied in range(0, lanes, length):
            yield Copy(
                target,
                target_offset + copied if copied else target_offset,
                source,
                source_offset + copied if copied else source_offset,
                length,
            )

    def _get_lane_offset(self, offset: Value, lane: Value | int) -> Value:
        if offset.lanes > 1:
            return self._extract_lane(offset, lane)
        return self._extract_lane(offset, 0) + (lane if isinstance(lane, int) else lane.cast(offset.dtype))

    def _extract_lane(self, value: Value, lane: Value | int) -> Value:
        key = value, lane if value.lanes > 1 else 0
        if key not in self.results:
            self.results[key] = self._scalarize_value(*key)
        return self.results[key]

    def _scalarize_value(self, value: Value, lane: Value | int) -> Value:
        match value:
            case ExtractLanes(vector=vector, lane_indices=lane_indices):
                if isinstance(lane, int):
                    return self._extract_lane(vector, lane_indices[lane])
                assert lane_indices == tuple(range(lane_indices[0], lane_indices[0] + len(lane_indices))), (
                    "GPU templates do not shuffle lanes"
                )
                return self._extract_lane(vector, lane + lane_indices[0] if lane_indices[0] else lane)
            case _ if value.lanes == 1:
                return replace_operands(
                    value, tuple([self._extract_lane(operand, 0) for operand in get_operands(value)])
                )
            case Constant():
                return Constant(value.dtype, 1, value.value)
            case Var():
                return load(_get_lane_array(value), _make_int32(lane) if isinstance(lane, int) else lane)
            case Load():
                return load(value.buffer, self._get_lane_offset(value.offset, lane))
            case Call(op="broadcast", args=(scalar,)):
                return self._extract_lane(scalar, 0)
            case Call(op="ramp"):
                return constant(lane, value.dtype) if isinstance(lane, int) else lane.cast(value.dtype)
        assert isinstance(value, Call), "GPU templates call functions on scalars"
        return Call(value.dtype, 1, value.op, tuple([self._extract_lane(arg, lane) for arg in value.args]))


def _is_lanewise(value: Value) -> bool:
    """Return whether each lane of `value` depends only on the same lane of its operands."""
    return not any(isinstance(part, ExtractLanes) for part in iter_subvalues(value))
