"""Constant folding: literals with Python's semantics, and sizes and index variables as polynomials.

Invariant: a folded integer has at most `MAX_BITS` bits, and arithmetic on sizes or indices is folded only where the
result equals the kernel's int64 arithmetic.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelpost_compiler.frontend.sizes import MAX_EXTENT, Sizes, is_small_poly
from kernelpost_compiler.frontend.values import Number, Term, Trait, Value, as_poly, is_constant, make_index_term
from kernelpost_compiler.ir.ops import Op, TypeRule
from kernelpost_compiler.ir.poly import Poly, multiply_polys
from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_error

MAX_BITS = 1023
"""The maximum width of an integer constant, chosen so that every one converts to a finite float."""

type _Scalar = bool | int | float
_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "pow", "xor")},
    **{name: getattr(operator, name) for name in ("lshift", "rshift", "eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "invert": lambda x: not x if isinstance(x, bool) else ~x,
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), int),
    "abs": abs,
    "sign": lambda x: (x > 0) - (x < 0),
    "relu": lambda x: max(x, 0),
    "maximum": max,
    "minimum": min,
    "clip": lambda x, low, high: min(max(x, low), high),
    "fmod": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    "popcount": lambda x: (x % 2**64).bit_count(),
}
_RING_OPERATIONS = ("add", "sub", "mul", "neg")
_POLY_OPERATIONS: dict[str, Callable[..., Poly]] = {
    **{name: _PYTHON_OPERATORS[name] for name in (*_RING_OPERATIONS, "floordiv", "mod")},
    "maximum": Poly.max,
    "minimum": Poly.min,
}


def fold_constants(op: Op, args: Sequence[Value], sizes: Sizes, span: Span) -> Value | None:
    """Return the result of `op` on `args` if it does not depend on tensor data, else None."""
    if not all(map(is_constant, args)):
        return _fold_indices(op, args, span)
    optional_values = [arg.value if isinstance(arg, Number) else sizes.evaluate(arg.poly or Poly.of(0)) for arg in args]
    has_float = any(isinstance(value, float) for value in optional_values)
    if has_float and op.type_rule in (TypeRule.BITS, TypeRule.INTEGER):
        return None
    values = [value for value in optional_values if value is not None]
    if all(isinstance(arg, Number) and not arg.from_sizes for arg in args):
        return Number(_evaluate_literals(op, values, span), span)
    if op.type_rule in (TypeRule.COMPARE, TypeRule.CLASSIFY):
        return None
    has_negative_exponent = op.name == "pow" and isinstance(args[1], Number) and args[1].value < 0
    if has_float or has_negative_exponent or op.type_rule is TypeRule.FLOAT:
        return Number(_evaluate_in_float64(op, values) if len(values) == len(args) else math.nan, span, from_sizes=True)
    return _fold_sizes(op, args, values, sizes, span)


def check_magnitude(value: _Scalar, span: Span) -> _Scalar:
    """Return `value`, or raise `limit-exceeded` if it is an integer of over `MAX_BITS` bits."""
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        raise _make_too_large_error(span)
    return value


def _evaluate_literals(op: Op, values: Sequence[_Scalar], span: Span) -> _Scalar:
    """Apply `op` as Python does. A power or shift that would be too large is rejected before it is computed."""
    all_integers = not any(isinstance(value, float) for value in values)
    function = _PYTHON_OPERATORS.get(op.name) or (_INTEGER_FUNCTIONS.get(op.name) if all_integers else None)
    if function is None:
        return _evaluate_in_float64(op, values)
    if all_integers and op.name in ("pow", "lshift"):
        base, exponent = values
        if exponent > MAX_BITS and abs(base) > (op.name == "pow"):
            raise _make_too_large_error(span)
        if op.name == "pow" and exponent * (int(base).bit_length() - 1) > MAX_BITS and exponent > 0:
            raise _make_too_large_error(span)
    try:
        result = function(*values)
    except ZeroDivisionError:
        hint = "the infinite values are `inf` and `-inf`"
        raise make_error("division-by-zero", "this constant divides by zero", span, hint) from None
    except OverflowError:
        raise _make_too_large_error(span) from None
    except ValueError:
        raise make_error("type-mismatch", f"a constant cannot be shifted by {values[1]} bits", span) from None
    return math.nan if isinstance(result, complex) else check_magnitude(result, span)


def _evaluate_in_float64(op: Op, values: Sequence[_Scalar]) -> _Scalar:
    with np.errstate(all="ignore"):
        result: _Scalar = op.numpy(*map(np.float64, values)).item()
    return result


def _fold_sizes(op: Op, args: Sequence[Value], values: Sequence[_Scalar], sizes: Sizes, span: Span) -> Term | None:
    """Fold integer arithmetic on sizes.

    Returns None on overflow or division by zero: the kernel reports those, and only if it evaluates the expression.
    """
    polys = [poly for poly in map(as_poly, args) if poly is not None]
    if any(abs(value) > MAX_EXTENT for value in values):
        return None
    value = None
    if len(values) == len(args):
        try:
            result = _evaluate_literals(op, values, span)
        except DiagnosedError:
            return None
        if isinstance(result, float) or abs(result) > MAX_EXTENT:
            return None
        value = int(result)
    if op.name in ("floordiv", "mod") and sizes.evaluate(polys[1]) == 0:
        return None
    if op.name in _POLY_OPERATIONS:
        return make_index_term(sizes.limit_expression_size(_POLY_OPERATIONS[op.name](*polys)), span)
    if op.name == "pow" and (exponent := polys[1].constant) in (1, 2, 3):
        return make_index_term(sizes.limit_expression_size(multiply_polys([polys[0]] * exponent)), span)
    return make_index_term(sizes.make_opaque_extent(value), span)


def _fold_indices(op: Op, args: Sequence[Value], span: Span) -> Term | None:
    """Fold `+`, `-` and `*` on index variables into a polynomial, if it is small."""
    if op.name not in _RING_OPERATIONS:
        return None
    polys = [poly for poly in map(as_poly, args) if poly is not None]
    if len(polys) < len(args):
        return None
    poly = _POLY_OPERATIONS[op.name](*polys)
    # A larger product could wrap in the kernel's int64 arithmetic, which a polynomial does not model.
    if not is_small_poly(poly) or any(len(atoms) > 2 or abs(factor) >= 2**31 for atoms, factor in poly.terms):
        return None
    variables, traits = frozenset[str](), Trait.NONE
    for arg in args:
        if isinstance(arg, Term):
            variables, traits = variables | arg.variables, traits | arg.traits
    return make_index_term(poly, span, variables, traits)


def _make_too_large_error(span: Span) -> DiagnosedError:
    return make_error("limit-exceeded", "this constant is too large for any type", span, "infinity is `inf`")
