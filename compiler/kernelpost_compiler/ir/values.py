"""The expressions of kernel IR: pure values of `(dtype, lanes)`, built with Python's operators.

Arithmetic here is C's: signed integers must not overflow, and `quotient`, `remainder`, `<<` and `>>` are defined only
where C's are. Operations of `ops.OPS` keep the spec language's meaning until `legalize.expand` replaces them.

Invariant: values are immutable and compare by identity, and the operands of an operation have one type.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kernelpost_schemas.dtypes import DType

type ValueLike = Value | bool | int | float
MAX_LANES = 16
"""OpenCL's widest vector."""
type Space = Literal["global", "shared", "private"]


def _make_binary_operator(op: str, *, reflected: bool = False) -> Callable[[Value, ValueLike], Value]:
    return lambda self, other: call(op, other, self) if reflected else call(op, self, other)


def _make_comparison_operator(op: str) -> Callable[[Value, ValueLike], Value]:
    return lambda self, other: call(op, self, other, dtype=DType.BOOL)


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    dtype: DType
    lanes: int

    __add__, __radd__ = _make_binary_operator("add"), _make_binary_operator("add", reflected=True)
    __sub__, __rsub__ = _make_binary_operator("sub"), _make_binary_operator("sub", reflected=True)
    __mul__, __rmul__ = _make_binary_operator("mul"), _make_binary_operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _make_binary_operator("div"), _make_binary_operator("div", reflected=True)
    __and__, __or__, __xor__ = _make_binary_operator("and"), _make_binary_operator("or"), _make_binary_operator("xor")
    __lshift__, __rshift__ = _make_binary_operator("shl"), _make_binary_operator("shr")
    __lt__, __le__, __gt__, __ge__ = (
        _make_comparison_operator("lt"),
        _make_comparison_operator("le"),
        _make_comparison_operator("gt"),
        _make_comparison_operator("ge"),
    )
    eq, ne = _make_comparison_operator("eq"), _make_comparison_operator("ne")
    quotient, remainder = _make_binary_operator("quotient"), _make_binary_operator("remainder")

    def __neg__(self) -> Value:
        return call("neg", self)

    def __invert__(self) -> Value:
        return call("invert", self)

    def __abs__(self) -> Value:
        return call("abs", self)

    def cast(self, dtype: DType) -> Value:
        """Convert as C does. A float that is converted to an integer must be in its range."""
        if dtype is self.dtype:
            return self
        if isinstance(self, Constant) and self.dtype.is_integer and dtype.is_integer:
            low, high = dtype.limits
            return Constant(dtype, self.lanes, (int(self.value) - low) % (high - low + 1) + low)
        if isinstance(self, Constant) and self.dtype.is_narrow and dtype is DType.FLOAT32:
            return Constant(dtype, self.lanes, self.value)
        if dtype is DType.BOOL:
            return self.ne(0)
        if self.dtype is DType.BOOL:
            return where(self, constant(1, dtype), 0)
        return Call(dtype, self.lanes, "cast", (self,))

    def bitcast(self, dtype: DType) -> Value:
        if dtype.is_integer and self.dtype.is_integer:
            return self.cast(dtype)
        return self if dtype is self.dtype else Call(dtype, self.lanes, "bitcast", (self,))

    def broadcast(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"cannot broadcast {self.lanes} lanes to {lanes}"
        if isinstance(self, Constant):
            return Constant(self.dtype, lanes, self.value)
        return Call(self.dtype, lanes, "broadcast", (self,))

    def extract_lanes(self, *lanes: int) -> Value:
        """Return a vector of the given lanes, in that order."""
        return self if lanes == tuple(range(self.lanes)) else ExtractLanes(self.dtype, len(lanes), self, lanes)


@dataclass(frozen=True, slots=True, eq=False)
class Constant(Value):
    value: bool | int | float


@dataclass(frozen=True, slots=True, eq=False)
class Var(Value):
    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Call(Value):
    """An operation of `ops.OPS`, or a primitive that `codegen` spells.

    The arguments have the lanes of the result, except those of `broadcast` and `join`, and the condition of `where`.
    With a scalar condition, `where` is lazy.
    """

    op: str
    args: tuple[Value, ...]


@dataclass(frozen=True, slots=True, eq=False)
class ExtractLanes(Value):
    vector: Value
    lane_indices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Buffer:
    name: str
    dtype: DType
    space: Space = "global"
    length: int = 0
    """Of a shared or private array. A shared one of length 0 is CUDA's dynamic shared memory."""


@dataclass(frozen=True, slots=True, eq=False)
class Load(Value):
    """Consecutive elements from a scalar offset, or one for each lane of a vector of offsets."""

    buffer: Buffer
    offset: Value
    aligned: bool = False
    """The offset is a multiple of the lanes."""


@dataclass(frozen=True, slots=True, eq=False)
class Address(Value):
    """A pointer to an element, as an argument of a function that is written in the target's language."""

    buffer: Buffer
    offset: Value


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    """A helper function in the generated source. Functions with the same name must be identical."""

    name: str
    params: tuple[Var, ...]
    dtype: DType
    lanes: int
    body: Value | str
    """An expression, or statements in the target's language."""

    def __call__(self, *args: Value) -> Value:
        return Invoke(self.dtype, self.lanes, self, args)


@dataclass(frozen=True, slots=True, eq=False)
class Invoke(Value):
    function: Function
    args: tuple[Value, ...]


def constant(value: bool | int | float, dtype: DType, lanes: int = 1) -> Value:
    return Constant(dtype, lanes, float(value) if dtype.is_float else value)


def _unify_operands(operands: Sequence[ValueLike], lanes: int = 1) -> tuple[Value, ...]:
    """Convert Python numbers to the type of the other operands, and broadcast all to the same lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype, lanes = values[0].dtype, max(lanes, *[value.lanes for value in values])
    assert all(value.dtype is dtype for value in values), (
        f"expected operands of one type, got {[value.dtype for value in values]}"
    )
    return tuple([x.broadcast(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands])


def call(op: str, *operands: ValueLike, dtype: DType | None = None) -> Value:
    args = _unify_operands(operands)
    return Call(dtype or args[0].dtype, args[0].lanes, op, args)


def where(condition: Value, then: ValueLike, otherwise: ValueLike) -> Value:
    sides = _unify_operands((then, otherwise), condition.lanes)
    return Call(sides[0].dtype, sides[0].lanes, "where", (condition, *sides))


def fma(a: ValueLike, b: ValueLike, c: ValueLike) -> Value:
    return call("fma", a, b, c)


def join(parts: Sequence[Value]) -> Value:
    """Return the concatenation of `parts`."""
    if len(parts) == 1:
        return parts[0]
    return Call(parts[0].dtype, sum(part.lanes for part in parts), "join", tuple(parts))


def shuffle(first: Value, second: Value, lane_indices: Sequence[int]) -> Value:
    """Return the given lanes of the concatenation of two vectors. Only SIMD backends can print it."""
    return call(f"shuffle.{'.'.join(map(str, lane_indices))}", first, second)


def ramp(dtype: DType, lanes: int) -> Value:
    """Return the vector 0, 1, ..., `lanes` - 1."""
    return Call(dtype, lanes, "ramp", ()) if lanes > 1 else constant(0, dtype)


def load(buffer: Buffer, offset: Value, lanes: int = 1, *, aligned: bool = False) -> Value:
    return Load(buffer.dtype, max(lanes, offset.lanes), buffer, offset, aligned)


def get_operands(value: Value) -> tuple[Value, ...]:
    match value:
        case Call() | Invoke():
            return value.args
        case Load() | Address():
            return (value.offset,)
        case ExtractLanes():
            return (value.vector,)
    return ()


def replace_operands(value: Value, new: tuple[Value, ...]) -> Value:
    if new == get_operands(value):
        return value
    match value:
        case Call():
            return Call(value.dtype, value.lanes, value.op, new)
        case Invoke():
            return Invoke(value.dtype, value.lanes, value.function, new)
        case Load() | Address():
            return replace(value, offset=new[0])
    assert isinstance(value, ExtractLanes)
    return ExtractLanes(value.dtype, value.lanes, new[0], value.lane_indices)


def iter_subvalues(*roots: Value) -> Iterator[Value]:
    """Yield every distinct node of `roots`."""
    seen: set[Value] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            yield value
            pending.extend(get_operands(value))


def make_rewriter(
    rule: Callable[[Value, tuple[Value, ...]], Value], finished: Container[Value] = ()
) -> Callable[[Value], Value]:
    """Return a memoized bottom-up rewrite. `rule` receives each node that is not in `finished`, and
    its new operands.
    """
    results: dict[Value, Value] = {}

    def rewrite(value: Value) -> Value:
        if value in finished:
            return value
        if value not in results:
            results[value] = rule(value, tuple([rewrite(operand) for operand in get_operands(value)]))
        return results[value]

    return rewrite


def reduce_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce the lanes of `value` to a scalar by combining halves."""
    while value.lanes > 1:
        value = combine(*split_lanes(value))
    return value


def split_lanes(value: Value) -> tuple[Value, Value]:
    half = value.lanes // 2
    return value.extract_lanes(*range(half)), value.extract_lanes(*range(half, value.lanes))


def format_lane_suffix(lanes: int, separator: str = "") -> str:
    """Return the end of a vector's type or helper name, as in `float4` or `exp_float32x4`; "" for a scalar."""
    return f"{separator}{lanes}" if lanes > 1 else ""


def call_verbatim(name: str, body: str, /, **args: Value) -> Value:
    """Call a helper whose `body` is in the target language. The result has the type of the first argument."""
    params = tuple(Var(arg.dtype, arg.lanes, param) for param, arg in args.items())
    first = params[0]
    function = Function(
        f"{name}_{first.dtype}{format_lane_suffix(first.lanes, 'x')}", params, first.dtype, first.lanes, body
    )
    return function(*args.values())
