"""The state of a reduction, and the operations that initialize, extend and merge states.

Invariant: merging is commutative, ties and NaN included, so every thread that merges the same states gets the same
result.
"""

from kernelpost_compiler.emit.kernel_builder import KernelBuilder
from kernelpost_compiler.ir.exprs import make_identity
from kernelpost_compiler.ir.tensor import Reduce
from kernelpost_compiler.ir.values import Value, call, constant, split_lanes, where
from kernelpost_schemas.dtypes import DType

type State = tuple[Value, ...]
"""The value so far, and for `argmax` and `argmin` also its index. See also `emit.statistics`."""

COMBINER_OPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "any": "or", "all": "and"}
_WRAPPING_OPS = {"add", "sub", "mul", "neg"}


def apply_operation(op: str, *args: Value, dtype: DType | None = None) -> Value:
    """Apply an operation of the spec language. Its integer arithmetic wraps, unlike C's signed arithmetic."""
    return call(f"wrapping_{op}" if op in _WRAPPING_OPS and args[0].dtype.is_integer else op, *args, dtype=dtype)


class Combiner:
    """The operations on the states of one reduction."""

    def __init__(self, builder: KernelBuilder, reduction: Reduce, hint: str) -> None:
        self.builder, self.kind, self.dtype, self.hint = builder, reduction.kind, reduction.body.dtype, hint
        self.tracks_index = self.kind in ("argmax", "argmin")
        self.no_index, self.part = builder.index_type.limits[1], reduction.part

    def make_identity(self, lanes: int) -> State:
        start = constant(make_identity(self.kind, self.dtype).value, self.dtype, lanes)
        return (start, constant(self.no_index, self.builder.index_type, lanes)) if self.tracks_index else (start,)

    def combine(self, first: State, second: State) -> State:
        """Merge two states. The result does not depend on their order."""
        if not self.tracks_index:
            return (apply_operation(COMBINER_OPS[self.kind], first[0], second[0]),)
        (a, index_a), (b, index_b) = first, second
        better = self._is_better(b, a) | (~self._is_better(a, b) & (index_b < index_a))
        return self._select_state(better, second, first)

    def extend(self, state: State, value: Value, position: Value) -> State:
        """Return `state` with one more term, whose `position` is greater than all earlier ones."""
        if not self.tracks_index:
            return self.combine(state, (value,))
        return self._select_state(
            self._is_better(value, state[0]) | state[1].eq(self.no_index), (value, position), state
        )

    def _is_better(self, a: Value, b: Value) -> Value:
        """Return whether the value `a` strictly beats `b` in an `argmax` or `argmin`."""
        if self.dtype is DType.BOOL:
            a, b = a.cast(DType.INT32), b.cast(DType.INT32)
        if not self.dtype.is_float:
            return a > b if self.kind == "argmax" else a < b
        return ~(a <= b if self.kind == "argmax" else a >= b) & b.eq(b)  # NaN is better than everything except NaN

    def _select_state(self, condition: Value, then: State, otherwise: State) -> State:
        condition = self.builder.let("better", condition)
        return tuple(where(condition, a, b) for a, b in zip(then, otherwise, strict=True))

    def bind_state(self, state: State) -> State:
        """Bind each part of `state` to a variable."""
        return tuple(self.builder.let(self.hint, part) for part in state)

    def get_result(self, state: State, part: int | None = None) -> Value:
        """Return the value of the reduction, or that of another `part` of it."""
        return state[1].cast(DType.INT64) if self.tracks_index else state[self.part if part is None else part]

    def merge_states(self, states: list[State]) -> State:
        """Merge all lanes of all `states` pairwise into one scalar state."""
        while len(states) > 1 or states[0][0].lanes > 1:
            widest, *states = sorted(states, key=lambda state: -state[0].lanes)
            if states and states[0][0].lanes == widest[0].lanes:
                low, high = widest, states.pop(0)
            else:
                low, high = zip(*map(split_lanes, widest), strict=True)
            states.append(self.bind_state(self.combine(low, high)))
        return states[0]


class Accumulator:
    """A reduction state in mutable variables, initialized to the identity."""

    def __init__(self, combiner: Combiner, lanes: int) -> None:
        self.builder = combiner.builder
        self.state = tuple(self.builder.declare_variable(combiner.hint, part) for part in combiner.make_identity(lanes))

    def assign(self, state: State, mask: Value | None = None) -> None:
        """Assign `state`, only in the lanes of `mask` if that is given."""
        for var, part in zip(self.state, state, strict=True):
            self.builder.assign(var, where(mask, part, var) if mask else part)
