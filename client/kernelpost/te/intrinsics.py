"""Constants, conditions and math functions on scalar expressions.

Invariant: each function has TVM's name and parameter names, and leaves typing to the compiler.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes

from kernelpost.te.expr import (
    Expr,
    IntegerConstant,
    Operand,
    Precedence,
    as_expr,
    as_number,
    get_dtype_name,
    join_fragments,
    make_call,
)
from kernelpost.te.shape import get_constant_integer
from kernelpost.te.usage import validate_call
from kernelpost_schemas.dtypes import DTYPES_BY_NAME


@validate_call
def const(value: Any, dtype: Any = None) -> Expr:
    """Return a constant. Without `dtype` it is a literal, which takes the type of the other operand."""
    expression = as_expr(value) if dtype is None else make_call(get_dtype_name(dtype), value)
    integer = get_constant_integer(value)
    target = DTYPES_BY_NAME[get_dtype_name("int64" if dtype is None else dtype)]
    if integer is not None and target.is_integer and target.limits[0] <= integer <= target.limits[1]:
        return IntegerConstant(expression, integer)
    return expression


def _get_finite_limits(dtype: Any) -> tuple[float, float]:
    """Return the minimum and maximum finite values of `dtype`."""
    element_type = DTYPES_BY_NAME[get_dtype_name(dtype)]
    if not element_type.is_float:
        return element_type.limits
    maximum = float(ml_dtypes.finfo(element_type.numpy).max)
    return -maximum, maximum


@validate_call
def min_value(dtype: Any) -> Expr:
    """Return the minimum finite value of `dtype`."""
    return const(_get_finite_limits(dtype)[0], dtype)


@validate_call
def max_value(dtype: Any) -> Expr:
    """Return the maximum finite value of `dtype`."""
    return const(_get_finite_limits(dtype)[1], dtype)


@validate_call
def if_then_else(cond: Any, t: Any, f: Any) -> Expr:
    """Return `t` if `cond` holds, else `f`. Only the selected operand is evaluated."""
    fragments = [*join_fragments(" if ", [t, cond], Precedence.OR), " else ", *as_expr(f).fragments]
    return Expr(fragments, Precedence.CONDITIONAL)


@validate_call
def all(*conditions: Any) -> Expr:
    """Return the short-circuit conjunction of `conditions`."""
    return Expr(join_fragments(" and ", conditions or [True], Precedence.NOT), Precedence.AND)


@validate_call
def any(*conditions: Any) -> Expr:
    """Return the short-circuit disjunction of `conditions`."""
    return Expr(join_fragments(" or ", conditions or [False], Precedence.AND), Precedence.OR)


@validate_call
def logical_not(condition: Any) -> Expr:
    """Return the negation of `condition`."""
    return Expr(["not ", *as_expr(condition).parenthesize(Precedence.NOT)], Precedence.NOT)


def make_spec_function(function_name: str) -> Callable[..., Expr]:
    """Return a Python function that traces a call of the spec's function `function_name`."""
    return functools.partial(make_call, function_name)


def _make_operator_function(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Return `operation` with its operands validated. Two numbers give a number, which can be an extent."""
    return lambda *operands: operation(*(item if isinstance(item, Operand) else as_number(item) for item in operands))


_UNARY_FUNCTION_NAMES = """
    abs sign floor ceil trunc round sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc sigmoid isnan isinf isfinite popcount
"""

MATH_FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    **{name: ("x", make_spec_function(name)) for name in _UNARY_FUNCTION_NAMES.split()},
    **{name: ("x1 x2", make_spec_function(name)) for name in ("atan2", "hypot", "copysign")},
    **dict.fromkeys(["pow", "power"], ("x y", make_spec_function("pow"))),
    "fmod": ("x y", make_spec_function("fmod")),
    "nearbyint": ("x", make_spec_function("round")),
    "add": ("lhs rhs", _make_operator_function(operator.add)),
    "subtract": ("lhs rhs", _make_operator_function(operator.sub)),
    "multiply": ("lhs rhs", _make_operator_function(operator.mul)),
    **dict.fromkeys(["floordiv", "indexdiv"], ("a b", _make_operator_function(operator.floordiv))),
    **dict.fromkeys(["floormod", "indexmod"], ("a b", _make_operator_function(operator.mod))),
}
"""For each math function of both te and topi: its parameter names in te, and its scalar implementation."""
