"""Expands variance, softmax and the norms into their numerically stable formulas.

Invariant: each is computed in at least float32, and converted to its result type once, at the end.
"""

import math
from collections.abc import Sequence

from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.conversions import convert_value, get_common_type
from kernelpost_compiler.frontend.elementwise import apply_typed_operation
from kernelpost_compiler.frontend.reductions import reduce_axes
from kernelpost_compiler.frontend.values import Number, Position, Term, Value, derive_term
from kernelpost_compiler.ir.poly import ONE
from kernelpost_compiler.ir.tensor import Apply, Expr
from kernelpost_schemas.diagnostics import Span, make_error
from kernelpost_schemas.dtypes import DType


def build_variance(builder: ProgramBuilder, term: Term, axes: Sequence[int], keepdims: bool, span: Span) -> Term:
    """Return the population variance of `term` over `axes`, computed in two passes."""
    x, dtype = _widen_operand(builder, "var", term, [], span)
    squares = _square_elements(_subtract_mean(builder, x, axes, span))
    return convert_value(reduce_axes(builder, "mean", squares, axes, span, keepdims=keepdims, role="var"), dtype)


def build_softmax(builder: ProgramBuilder, term: Term, axes: Sequence[int], span: Span, *, log: bool) -> Term:
    """Return the softmax of `term` over `axes`, or its logarithm if `log`. The maximum is subtracted first."""
    x, dtype = _widen_operand(builder, "log_softmax" if log else "softmax", term, [], span)
    is_empty = any(builder.sizes.evaluate(x.shape[axis]) == 0 for axis in axes)
    default = convert_value(Number(-math.inf, span), x.dtype) if is_empty else None
    maximum = reduce_axes(builder, "max", x, axes, span, keepdims=True, default=default)
    shifted = apply_typed_operation(builder, "sub", [x, maximum], span)
    exponentials = builder.materialize_term(apply_typed_operation(builder, "exp", [shifted], span), "exp")
    total = reduce_axes(builder, "sum", exponentials, axes, span, keepdims=True)
    if log:
        log_total = apply_typed_operation(builder, "log", [total], span)
        return convert_value(apply_typed_operation(builder, "sub", [shifted, log_total], span), dtype)
    scale = _materialize_reciprocal(builder, total, span)
    return convert_value(apply_typed_operation(builder, "mul", [exponentials, scale], span), dtype)


def build_normalization(
    builder: ProgramBuilder, name: str, term: Term, gain: Value | None, bias: Value | None, eps: Value, span: Span
) -> Term:
    """Return `layer_norm` or `rms_norm`, as `name` says, over the last axis of `term`."""
    if not term.shape:
        message = f"`{name}` works along the last axis, and {builder.describe_shape(term)}"
        raise make_error("shape-mismatch", message, term.span)
    x, dtype = _widen_operand(builder, name, term, [value for value in (gain, bias) if value], span)
    last_axis = [x.rank - 1]
    if name == "layer_norm":
        x = _subtract_mean(builder, x, last_axis, span)
    mean_square = reduce_axes(
        builder, "mean", _square_elements(x), last_axis, span, role="var" if name == "layer_norm" else "square"
    )
    regularized = apply_typed_operation(builder, "add", [mean_square, convert_value(eps, x.dtype)], span)
    root = apply_typed_operation(builder, "sqrt", [regularized], span)
    scale = _materialize_reciprocal(builder, root, span)
    row_scale = derive_term(
        x.dtype, (*scale.shape, ONE), lambda position: scale.get_element(position[:-1]), span, [scale]
    )
    result = apply_typed_operation(builder, "mul", [x, row_scale], span)
    for op, value in (("mul", gain), ("add", bias)):
        if value:
            result.span = term.span  # a message about shapes should name the operand, not the call
            result = apply_typed_operation(builder, op, [result, convert_value(value, x.dtype)], span)
    result.factors = None
    return convert_value(result, dtype)


def _widen_operand(
    builder: ProgramBuilder, name: str, term: Term, others: Sequence[Value], span: Span
) -> tuple[Term, DType]:
    """Return `term` in the computation's type, materialized for repeated reads, and the result's type."""
    dtype = get_common_type(builder, [term, *others])
    if not dtype.is_float:
        builder.add_promotion_note(name, term, span)
        dtype = DType.FLOAT32
    return convert_value(builder.materialize_if_computed(term), dtype.widened), dtype


def _materialize_reciprocal(builder: ProgramBuilder, divisor: Term, span: Span) -> Term:
    """Store `1 / divisor`, so that a row needs one division and each element only a multiplication."""
    return builder.materialize_term(
        apply_typed_operation(builder, "div", [convert_value(Number(1.0, span), divisor.dtype), divisor], span), "scale"
    )


def _subtract_mean(builder: ProgramBuilder, x: Term, axes: Sequence[int], span: Span) -> Term:
    return apply_typed_operation(builder, "sub", [x, reduce_axes(builder, "mean", x, axes, span, keepdims=True)], span)


def _square_elements(x: Term) -> Term:
    """Return `x * x`, with both factors sharing one IR node."""

    def get_element(position: Position) -> Expr:
        element = x.get_element(position)
        return Apply(x.dtype, "mul", (element, element), span=x.span)

    return derive_term(x.dtype, x.shape, get_element, x.span, [x])
