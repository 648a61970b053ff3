"""Scalar expressions, held as fragments of spec text.

Invariant: an expression's text parses to the tree that was traced, and refers to tensors and variables by object.
Their identifiers are chosen only when the spec is written.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, Self

import numpy as np

from kernelpost.errors import UsageError
from kernelpost.te.protocols import Symbolic
from kernelpost.te.usage import make_unsupported_error, validate_call
from kernelpost_schemas.diagnostics import suggest_name
from kernelpost_schemas.dtypes import DTYPES_BY_NAME, DType


class Precedence(IntEnum):
    """Python's operator precedence, lowest first."""

    CONDITIONAL = 0
    OR = 1
    AND = 2
    NOT = 3
    COMPARISON = 4
    BIT_OR = 5
    BIT_XOR = 6
    BIT_AND = 7
    SHIFT = 8
    SUM = 9
    PRODUCT = 10
    UNARY = 11
    ATOM = 12


class Named:
    """An object with an identifier in the spec. `name` is the preferred one: it need not be unique or valid."""

    name: str


type Fragment = str | Named
type BinaryMethod = Callable[[Any, Any], Any]

_OPERATOR_BY_UFUNC: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.divmod: divmod,
    np.power: operator.pow,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_,
    np.bitwise_xor: operator.xor,
    np.bitwise_or: operator.or_,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}
"""The ufuncs that NumPy calls when one of its scalars is the left operand of an operator."""


def _make_infix_methods(symbol: str, precedence: Precedence) -> tuple[BinaryMethod, BinaryMethod]:
    """Return the special method of a binary operator and its reflected method."""
    # Comparisons do not associate: `(a < b) < c` keeps its parentheses.
    left_precedence = precedence + (precedence == Precedence.COMPARISON)

    def combine(left: Any, right: Any) -> Expr:
        left_fragments = as_expr(left).parenthesize(left_precedence)
        return Expr([*left_fragments, f" {symbol} ", *as_expr(right).parenthesize(precedence + 1)], precedence)

    def apply_forward(self: Operand, other: Any) -> Any:
        return self.apply_elementwise(combine, self, other)

    def apply_reflected(self: Operand, other: Any) -> Any:
        return self.apply_elementwise(combine, other, self)

    return apply_forward, apply_reflected


def _make_prefix_method(symbol: str) -> Callable[[Any], Any]:
    """Return the special method of a unary operator."""

    def combine(value: Expr) -> Expr:
        return Expr([symbol, *value.parenthesize(Precedence.UNARY)], Precedence.UNARY)

    return lambda self: self.apply_elementwise(combine, self)


def _make_function_method(function_name: str) -> Callable[[Any], Any]:
    """Return a special method that applies the spec's unary function `function_name`."""
    return lambda self: self.apply_elementwise(functools.partial(make_call, function_name), self)


class Operand(Symbolic):
    """The operators that scalar expressions and whole tensors share."""

    def apply_elementwise(self, function: Callable[..., Expr], *operands: Any) -> Any:
        """Trace the scalar `function` on `operands`, one of which is `self`."""
        raise NotImplementedError

    def as_scalar(self) -> Expr:
        """Return this operand as a scalar expression, or raise `UsageError` if it is not one."""
        raise UsageError(f"expected a number or an expression such as A[i], not {self!r}")

    __add__, __radd__ = _make_infix_methods("+", Precedence.SUM)
    __sub__, __rsub__ = _make_infix_methods("-", Precedence.SUM)
    __mul__, __rmul__ = _make_infix_methods("*", Precedence.PRODUCT)
    __truediv__, __rtruediv__ = _make_infix_methods("/", Precedence.PRODUCT)
    __floordiv__, __rfloordiv__ = _make_infix_methods("//", Precedence.PRODUCT)
    __mod__, __rmod__ = _make_infix_methods("%", Precedence.PRODUCT)
    __lshift__, __rlshift__ = _make_infix_methods("<<", Precedence.SHIFT)
    __rshift__, __rrshift__ = _make_infix_methods(">>", Precedence.SHIFT)
    __and__, __rand__ = _make_infix_methods("&", Precedence.BIT_AND)
    __xor__, __rxor__ = _make_infix_methods("^", Precedence.BIT_XOR)
    __or__, __ror__ = _make_infix_methods("|", Precedence.BIT_OR)
    __lt__, __gt__ = (_make_infix_methods(symbol, Precedence.COMPARISON)[0] for symbol in ("<", ">"))
    __le__, __ge__ = (_make_infix_methods(symbol, Precedence.COMPARISON)[0] for symbol in ("<=", ">="))
    __eq__ = _make_infix_methods("==", Precedence.COMPARISON)[0]
    __ne__ = _make_infix_methods("!=", Precedence.COMPARISON)[0]
    __hash__ = object.__hash__
    __pos__ = _make_prefix_method("+")
    __neg__ = _make_prefix_method("-")
    __invert__ = _make_prefix_method("~")
    __abs__ = _make_function_method("abs")
    __floor__ = _make_function_method("floor")
    __ceil__ = _make_function_method("ceil")
    __trunc__ = _make_function_method("trunc")

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is not None:
            raise make_unsupported_error("rounding to decimal places", "scale the value, round it and scale it back")
        return self.apply_elementwise(functools.partial(make_call, "round"), self)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        return self._trace_power(self, exponent, modulus)

    def __rpow__(self, base: Any, modulus: Any = None) -> Any:
        return self._trace_power(base, self, modulus)

    def _trace_power(self, base: Any, exponent: Any, modulus: Any) -> Any:
        if modulus is not None:
            raise make_unsupported_error("`pow` with a modulus")
        return self.apply_elementwise(functools.partial(make_call, "pow"), base, exponent)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Any) -> tuple[Any, Any]:
        return dividend // self, dividend % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc not in _OPERATOR_BY_UFUNC or method != "__call__" or options:
            self.__array_function__(ufunc)
        operands = [value if isinstance(value, Operand) else as_number(value) for value in inputs]
        return _OPERATOR_BY_UFUNC[ufunc](*operands)

    @validate_call
    def equal(self, other: Any) -> Any:
        """Trace `self == other`."""
        return self == other

    @validate_call
    def astype(self, dtype: Any) -> Any:
        """Trace a cast to `dtype`."""
        return self.apply_elementwise(functools.partial(make_call, get_dtype_name(dtype)), self)


class Expr(Operand):
    """A scalar expression: its text fragments, and the precedence of its outermost operator."""

    def __init__(self, fragments: Iterable[Fragment], precedence: Precedence = Precedence.ATOM) -> None:
        self.fragments = tuple(fragments)
        self.precedence = precedence

    def parenthesize(self, min_precedence: int) -> tuple[Fragment, ...]:
        """Return the fragments, in parentheses if the precedence is below `min_precedence`."""
        return self.fragments if self.precedence >= min_precedence else ("(", *self.fragments, ")")

    def find_references[Kind](self, kind: type[Kind]) -> list[Kind]:
        """Return the distinct named objects of class `kind` in this expression, in order of appearance."""
        return list(dict.fromkeys(fragment for fragment in self.fragments if isinstance(fragment, kind)))

    def apply_elementwise(self, function: Callable[..., Expr], *operands: Any) -> Any:
        """Trace `function` on scalars, or delegate to an operand that is a whole tensor."""
        for operand in operands:
            if isinstance(operand, Operand) and not isinstance(operand, Expr):
                return operand.apply_elementwise(function, *operands)
        return function(*operands)

    def as_scalar(self) -> Self:
        return self

    def __repr__(self) -> str:
        return "".join(fragment if isinstance(fragment, str) else fragment.name for fragment in self.fragments)


class IntegerConstant(Expr):
    """An integer from `te.const`. Its value is known while tracing, so it can be an extent or a split factor."""

    def __init__(self, expression: Expr, value: int) -> None:
        super().__init__(expression.fragments, expression.precedence)
        self.value = value

    def __index__(self) -> int:  # type: ignore[override]
        return self.value

    __int__ = __index__  # type: ignore[assignment]


class _SelfComparison(Expr):
    """`n == n` or `n != n` for one integer variable, as in `assert A.shape[1] == B.shape[0]`."""

    def __init__(self, comparison: Expr, truth_value: bool) -> None:
        super().__init__(comparison.fragments, comparison.precedence)
        self._truth_value = truth_value

    def __bool__(self) -> bool:
        return self._truth_value


class Var(Expr, Named):
    """A symbolic size, or a scalar argument."""

    @validate_call
    def __init__(self, name: str = "n", dtype: Any = "int32") -> None:
        super().__init__([self])
        self.name = str(name)
        self.dtype = get_dtype_name(dtype)

    def _compare(self, comparison: Any, other: Any, truth_value: bool) -> Any:
        """Attach `truth_value` to `comparison` if `other` is this variable and it cannot be NaN."""
        is_known = other is self and not DTYPES_BY_NAME[self.dtype].is_float
        return _SelfComparison(comparison, truth_value) if is_known else comparison

    def __eq__(self, other: Any) -> Any:
        return self._compare(super().__eq__(other), other, True)

    def __ne__(self, other: Any) -> Any:
        return self._compare(super().__ne__(other), other, False)

    __hash__ = object.__hash__


class IterVar(Expr, Named):
    """A loop: an axis of a tensor or of a reduction, or the result of a split or a fuse."""

    def __init__(self, name: str, *bounds: Expr | int) -> None:
        """`bounds` are the arguments of `range`. A split or fused loop has none unless its extent is constant."""
        super().__init__([self])
        self.name = name
        self.bounds = bounds

    @property
    def constant_extent(self) -> int | None:
        """The iteration count, if all bounds are constant."""
        constants = [bound for bound in self.bounds if isinstance(bound, int)]
        return len(range(*constants)) if constants and len(constants) == len(self.bounds) else None

    @property
    def var(self) -> Expr:
        """The loop variable as a value."""
        return self


class _LoopValue(Expr):
    """The value of a reduction's loop variable. Unlike the axis itself, `te.max(x, k.var)` does not reduce over it."""

    def __init__(self, loop: IterVar) -> None:
        super().__init__([loop])
        self.name = loop.name


class ReduceAxis(IterVar):
    """The loop of a reduction."""

    @property
    def var(self) -> Expr:
        return _LoopValue(self)


def get_dtype_name(dtype: Any) -> str:
    """Return the spec's name for a dtype given as a string or as a NumPy type."""
    try:
        name = str(dtype) if isinstance(dtype, str | Symbolic | None) else np.dtype(dtype).name
    except TypeError, ValueError:
        name = str(dtype)
    if name.lower() not in DTYPES_BY_NAME:
        raise UsageError(
            f"`{name}` is not a dtype; {suggest_name(name, DTYPES_BY_NAME) or 'use one of ' + ', '.join(DType)}"
        )
    return DTYPES_BY_NAME[name.lower()].value


def as_number(value: Any) -> bool | int | float:
    """Convert a Python or NumPy scalar to a built-in number, or raise `UsageError`."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, int):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, float):
        return float(value)
    raise UsageError(f"expected a number or an expression such as A[i], not {value!r}")


def as_expr(value: Any) -> Expr:
    """Convert a number, an expression or a rank-0 tensor to an expression, or raise `UsageError`."""
    if isinstance(value, Operand):
        return value.as_scalar()
    text = repr(as_number(value))
    return Expr([text], Precedence.UNARY if text.startswith("-") else Precedence.ATOM)


def join_fragments(
    separator: str, values: Iterable[Any], min_precedence: int = Precedence.CONDITIONAL
) -> list[Fragment]:
    """Return the fragments of `values` with `separator` between them, each parenthesized for `min_precedence`."""
    fragments = [item for value in values for item in (separator, *as_expr(value).parenthesize(min_precedence))]
    return fragments[1:]


def make_call(function_name: str, *arguments: Any) -> Expr:
    """Return a call of the spec's function `function_name`."""
    return Expr([function_name, "(", *join_fragments(", ", arguments), ")"])
