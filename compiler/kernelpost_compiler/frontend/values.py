"""The values of spec expressions: an untyped literal (`Number`) or a typed, lazily indexed tensor (`Term`).

Invariant: a term's `traits` and `variables` include those of every term that it is derived from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto

from kernelpost_compiler.frontend.sizes import Shape
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Expr, Index, Read, Tensor
from kernelpost_schemas.diagnostics import Span, make_error
from kernelpost_schemas.dtypes import DType

MAX_RANK = 8
type Position = tuple[Poly, ...]
type ElementFunction = Callable[[Position], Expr]


class Trait(Flag):
    """Properties of a term or of any of its subexpressions."""

    NONE = 0
    READS_DATA = auto()  # depends on a tensor's values
    COMPUTED = auto()  # does arithmetic, unlike a plain view
    CAN_FAIL = auto()  # can raise a run-time error, so every element must be evaluated
    RESHAPED = auto()  # contains a reshape; nesting reshapes would multiply the size of their index expressions


@dataclass(slots=True)
class Number:
    """A literal, or arithmetic on literals. It takes its type from the context."""

    value: bool | int | float
    span: Span
    from_sizes: bool = False
    """Whether this is a float computed from sizes, such as `rsqrt(d)`. Its value is NaN while a size is unbound."""


@dataclass(slots=True)
class Term:
    """A typed tensor, represented by a function from a position to that element's IR. A scalar has rank 0."""

    dtype: DType
    shape: Shape
    get_element: ElementFunction
    span: Span
    traits: Trait = Trait.NONE
    variables: frozenset[str] = frozenset()
    """The index variables that it depends on."""
    poly: Poly | None = None
    """Its value, if that is a polynomial of sizes and index variables."""
    plain_variable: str | None = None
    """The index variable's name, if the expression is only that variable."""
    stored_tensor: Tensor | None = None
    """The input or stage, if the expression is only that tensor."""
    factors: tuple[Term, Term] | None = None
    """The operands, if this is a product. An enclosing sum converts them to its accumulator type before multiplying."""
    coerce_literals: Callable[[DType], Value] | None = None
    """For a conditional of literals: rebuilds it with the literals coerced to a declared type."""

    @property
    def rank(self) -> int:
        return len(self.shape)


type Value = Number | Term


def derive_term(
    dtype: DType,
    shape: Shape,
    get_element: ElementFunction,
    span: Span,
    sources: Sequence[Term],
    traits: Trait = Trait.NONE,
) -> Term:
    """Return a term that is computed from `sources`, and inherits their traits and index variables."""
    check_rank(len(shape), span)
    variables: frozenset[str] = frozenset()
    for source in sources:
        traits |= source.traits
        variables |= source.variables
    return Term(dtype, shape, get_element if shape else make_constant_element(get_element(())), span, traits, variables)


def make_constant_element(expr: Expr) -> ElementFunction:
    """Return an element function that gives `expr` at every position."""
    return lambda _: expr


def make_index(poly: Poly) -> Index:
    """Return `poly` as an int64 IR expression."""
    return Index(DType.INT64, poly)


def make_index_term(
    poly: Poly, span: Span, variables: frozenset[str] = frozenset(), traits: Trait = Trait.NONE
) -> Term:
    """Return `poly` as an int64 scalar term."""
    return Term(DType.INT64, (), make_constant_element(make_index(poly)), span, traits, variables, poly)


def make_read_term(tensor: Tensor, span: Span) -> Term:
    """Return a term that reads the input or stage `tensor`."""
    wraps = (False,) * len(tensor.shape)

    def get_element(position: Position) -> Expr:
        return Read(tensor.dtype, tensor.name, tuple(map(make_index, position)), wraps, span=span)

    return Term(tensor.dtype, tensor.shape, get_element, span, Trait.READS_DATA, stored_tensor=tensor)


def as_poly(value: Value) -> Poly | None:
    """Return `value` as a polynomial of sizes and index variables, or None if it is not one."""
    if isinstance(value, Term):
        return value.poly
    return None if isinstance(value.value, float) else Poly.of(int(value.value))


def is_constant(value: Value) -> bool:
    """Return whether `value` consists only of literals and sizes."""
    return isinstance(value, Number) or (value.poly is not None and not value.variables)


def check_rank(rank: int, span: Span) -> None:
    """Raise `limit-exceeded` if `rank` is above `MAX_RANK`."""
    if rank > MAX_RANK:
        message = f"a tensor has at most {MAX_RANK} axes, and this has {rank}"
        raise make_error("limit-exceeded", message, span, "merge neighbouring axes")
