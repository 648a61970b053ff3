"""The statements of kernel IR: variables, arrays, loops, guards and barriers.

Invariant: statements are immutable, each variable is declared once, and all side effects are statements.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kernelpost_compiler.ir.values import Buffer, Value, Var

MAX_SCALARS = 48
"""The limit on scalar arguments per kernel."""

type Block = tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Let:
    """Declares `var` and initializes it."""

    var: Var
    value: Value


@dataclass(frozen=True, slots=True)
class Assign:
    var: Var
    value: Value


@dataclass(frozen=True, slots=True)
class Allocate:
    """Declares a private or shared array."""

    buffer: Buffer


@dataclass(frozen=True, slots=True)
class Store:
    """Stores consecutive elements from a scalar `offset`, or one for each lane of a vector of offsets."""

    buffer: Buffer
    offset: Value
    value: Value
    aligned: bool = False
    streaming: bool = False
    """A hint, for an aligned store, that the data will not be read soon."""


@dataclass(frozen=True, slots=True)
class Copy:
    """One aligned access that moves consecutive elements between a private array and memory."""

    target: Buffer
    target_offset: Value
    source: Buffer
    source_offset: Value
    length: int


@dataclass(frozen=True, slots=True)
class For:
    var: Var
    start: Value
    stop: Value
    step: int
    """Positive."""
    body: Block
    unroll: int | None = None
    """The unroll factor, 0 to unroll completely, or None to leave it to the device's compiler."""


@dataclass(frozen=True, slots=True)
class If:
    condition: Value
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for the whole block, and makes its shared memory visible."""


@dataclass(frozen=True, slots=True)
class InlineCode:
    """A statement in the target language, such as inline PTX. `{0}`, `{1}`, ... in `template` stand
    for scalar `args`.
    """

    template: str
    args: tuple[Value, ...]


type Statement = Let | Assign | Allocate | Store | Copy | For | If | Barrier | InlineCode


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    buffers: tuple[Buffer, ...]
    written: frozenset[str]
    """The names of the buffers that it stores to."""
    scalars: tuple[Var, ...]
    block: tuple[int, int, int]
    body: Block
    resident_blocks: int = 0
    """How many blocks must fit on a CUDA multiprocessor at once, which limits the registers."""
    tensor_maps: tuple[Var, ...] = ()
    """The parameters that describe tensors to Hopper's copy engine. Only their addresses are used."""
    cluster_size: int = 1
    """How many consecutive blocks run together and can reach each other's shared memory."""


def get_statement_values(statement: Statement) -> tuple[Value, ...]:
    """Return the values that `statement` evaluates itself, excluding those of its nested blocks."""
    match statement:
        case Let() | Assign():
            return (statement.value,)
        case Store():
            return statement.offset, statement.value
        case Copy():
            return statement.target_offset, statement.source_offset
        case For():
            return statement.start, statement.stop
        case If():
            return (statement.condition,)
        case InlineCode():
            return statement.args
    return ()


def iter_statements(block: Block) -> Iterator[Statement]:
    """Yield every statement of `block`, nested ones included, in source order."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from iter_statements(statement.body)
        elif isinstance(statement, If):
            yield from iter_statements(statement.then + statement.otherwise)


def map_block(
    block: Block, rewrite: Callable[[Value], Value], retype: Callable[[Buffer], Buffer] = lambda buffer: buffer
) -> Block:
    """Apply `rewrite` to every value and declared variable of `block`, and `retype` to every buffer of a statement."""

    def rewrite_variable(old: Var) -> Var:
        var = rewrite(old)
        assert isinstance(var, Var)
        return var

    def map_statement(old: Statement) -> Statement:
        match old:
            case Let() | Assign():
                return type(old)(rewrite_variable(old.var), rewrite(old.value))
            case Allocate():
                return Allocate(retype(old.buffer))
            case Store():
                return Store(retype(old.buffer), rewrite(old.offset), rewrite(old.value), old.aligned, old.streaming)
            case Copy():
                target, source = retype(old.target), retype(old.source)
                return Copy(target, rewrite(old.target_offset), source, rewrite(old.source_offset), old.length)
            case For():
                var, start, stop = rewrite_variable(old.var), rewrite(old.start), rewrite(old.stop)
                return For(var, start, stop, old.step, tuple(map(map_statement, old.body)), old.unroll)
            case If():
                return If(
                    rewrite(old.condition),
                    tuple(map(map_statement, old.then)),
                    tuple(map(map_statement, old.otherwise)),
                )
            case InlineCode():
                return InlineCode(old.template, tuple(map(rewrite, old.args)))
        return old

    return tuple(map(map_statement, block))
