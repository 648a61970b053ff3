"""Builds a block of kernel IR, statement by statement in execution order.

Invariant: every name that a builder makes is unique in its kernel and cannot collide with a C keyword or built-in.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from kernelpost_compiler.ir.kernel import Allocate, Assign, Block, For, If, Let, Statement, Store
from kernelpost_compiler.ir.values import Buffer, Constant, Space, Value, Var, constant
from kernelpost_schemas.dtypes import DType

type InsertionPoint = tuple[list[Statement], int]


def sanitize_identifier(hint: str) -> str:
    """Return the ASCII letters and digits of `hint` as a valid C identifier."""
    text = "_".join(re.findall("[A-Za-z0-9]+", hint))[:40].rstrip("_")
    return text if text[:1].isalpha() else f"v{text}"


class Builder:
    """Appends statements to the current block. Control flow is opened with `with` statements."""

    def __init__(self) -> None:
        self._block: list[Statement] = []
        self._prologue: list[Statement] = []
        self._names: set[str] = set()
        self._uses: Counter[str] = Counter()
        self.value_cache: dict[Hashable, Value] = {}
        """Values that are in scope, by any key. The entries that a block adds are removed when it ends."""

    def make_name(self, hint: str) -> str:
        """Return an unused name like `hint`. It ends in one underscore, which no keyword, built-in or helper function
        does.
        """
        stem = sanitize_identifier(hint)
        name = f"{stem}_"
        while name in self._names:
            self._uses[stem] += 1
            name = f"{stem}{self._uses[stem]}_"
        self._names.add(name)
        return name

    def add(self, statement: Statement) -> None:
        self._block.append(statement)

    def let(self, hint: str, value: Value) -> Value:
        """Bind `value` to a new variable and return that, unless `value` is already a variable or a constant."""
        return value if isinstance(value, Var | Constant) else self.declare_variable(hint, value)

    def declare_variable(self, hint: str, initial: Value, *, at_top: bool = False) -> Var:
        """Declare a mutable variable, at the start of the kernel if `at_top`."""
        var = Var(initial.dtype, initial.lanes, self.make_name(hint))
        (self._prologue if at_top else self._block).append(Let(var, initial))
        return var

    def assign(self, var: Var, value: Value) -> None:
        self.add(Assign(var, value.broadcast(var.lanes)))

    def declare_array(self, hint: str, dtype: DType, length: int, space: Space = "private") -> Buffer:
        """Declare an array with the lifetime of the kernel, aligned for any vector access."""
        buffer = Buffer(self.make_name(hint), dtype, space, length)
        self._prologue.append(Allocate(buffer))
        return buffer

    def store(self, buffer: Buffer, offset: Value, value: Value, *, aligned: bool = False) -> None:
        self.add(Store(buffer, offset, value, aligned))

    @contextmanager
    def capture_block(self) -> Iterator[list[Statement]]:
        """Collect the statements that are emitted inside the context, for the caller to insert."""
        outer_block, self._block, cached_count = self._block, [], len(self.value_cache)
        yield self._block
        self._block = outer_block
        while len(self.value_cache) > cached_count:
            self.value_cache.popitem()

    def get_insertion_point(self) -> InsertionPoint:
        return self._block, len(self._block)

    @contextmanager
    def insert_at(self, point: InsertionPoint) -> Iterator[None]:
        """Emit at an earlier `point`, for example to declare a variable before the loop that first needs it."""
        with self.capture_block() as statements:
            yield
        block, position = point
        block[position:position] = statements

    @contextmanager
    def emit_for(
        self, hint: str, start: Value | int, stop: Value | int, step: int = 1, unroll: int | None = None
    ) -> Iterator[Var]:
        """Emit a loop around the context's statements, and yield its variable. See `For` for `unroll`."""
        dtype = next((bound.dtype for bound in (start, stop) if isinstance(bound, Value)), DType.INT32)
        first, end = (bound if isinstance(bound, Value) else constant(bound, dtype) for bound in (start, stop))
        var = Var(dtype, 1, self.make_name(hint))
        with self.capture_block() as body:
            yield var
        self.add(For(var, first, end, step, tuple(body), unroll))

    @contextmanager
    def emit_if(self, condition: Value | None) -> Iterator[None]:
        """Guard the context's statements by `condition`. With None, they are unconditional."""
        if condition is None:
            yield
            return
        with self.capture_block() as body:
            yield
        self.add(If(condition, tuple(body)))

    @contextmanager
    def emit_else(self) -> Iterator[None]:
        """Emit the else branch of the `emit_if` that has just ended."""
        guard = self._block.pop()
        assert isinstance(guard, If)
        with self.capture_block() as body:
            yield
        self.add(If(guard.condition, guard.then, tuple(body)))

    def build_block(self) -> Block:
        return (*self._prologue, *self._block)
