"""Type promotion, the typing of literals, and implicit and explicit casts.

Invariant: every change of type is a `Cast` or `Bitcast` node, or is folded into a constant. A conversion to a declared
type may round a float, but never truncates or wraps.
"""

import math
from collections.abc import Sequence

import numpy as np

from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.statements import AUTO
from kernelpost_compiler.frontend.values import Number, Position, Term, Trait, Value, derive_term, make_constant_element
from kernelpost_compiler.ir.tensor import Bitcast, Cast, Const, Expr, Read
from kernelpost_schemas.diagnostics import Span, make_error
from kernelpost_schemas.dtypes import DTYPES_BY_NAME, DType
from kernelpost_schemas.tensors.convert import round_to_dtype

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def promote_types(a: DType, b: DType) -> DType | None:
    """Return the common type of `a` and `b`, or None for uint64 and a signed integer."""
    if a is b or b is DType.BOOL or (a.is_float and not b.is_float):
        return a
    if a is DType.BOOL or (b.is_float and not a.is_float):
        return b
    if a.is_narrow and b.is_narrow:
        return DType.FLOAT32
    if a.kind == b.kind:
        return a if a.bits > b.bits else b
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    return None if unsigned is DType.UINT64 else DTYPES_BY_NAME[f"int{max(signed.bits, 2 * unsigned.bits)}"]


def get_common_type(builder: ProgramBuilder, values: Sequence[Value]) -> DType:
    """Return the type to which all `values` are promoted. Literals count only if they raise the kind."""
    terms = [value for value in values if isinstance(value, Term)]
    literal_types = {type(value.value) for value in values if isinstance(value, Number)}
    dtype = DType.BOOL
    for term in [term for term in terms if term.dtype.is_float] or terms:
        promoted = promote_types(dtype, term.dtype)
        if promoted is None:
            message = f"no integer type holds both {dtype} and the {term.dtype} `{builder.quote_value(term)}`"
            hint = "cast the uint64 to int64 if it is below 2^63, or the signed value to uint64 if it is not negative"
            raise make_error("type-mismatch", message, term.span, hint)
        dtype = promoted
    if float in literal_types and not dtype.is_float:
        return DType.FLOAT32
    return DType.INT64 if int in literal_types and dtype is DType.BOOL else dtype


def get_accumulator_type(dtype: DType) -> DType:
    """Return the type in which values of `dtype` are summed."""
    if dtype.is_float:
        return dtype.widened
    return DType.UINT64 if dtype.kind == "uint" else DType.INT64


def as_term(builder: ProgramBuilder, value: Value) -> Term:
    """Return `value` as a term. A literal gets its default type: bool, int64 or float32."""
    return value if isinstance(value, Term) else convert_value(value, get_common_type(builder, [value]))


def convert_value(value: Value, dtype: DType, span: Span | None = None) -> Term:
    """Convert `value` to `dtype` implicitly, which is not a rounding point for a narrow float."""
    if isinstance(value, Number):
        return _make_literal_term(value, dtype)
    if value.dtype is dtype:
        return value
    result = _make_cast_term(value, dtype, span or value.span, explicit=False)
    if dtype.is_integer:
        result.factors = value.factors
    return result


def cast_value(value: Value, dtype: DType, span: Span) -> Term:
    """Convert `value` to `dtype` explicitly, as `dtype(value)` in a spec does."""
    if isinstance(value, Number):
        if dtype is DType.BOOL:
            value = Number(bool(value.value), span)
        elif dtype.is_integer and isinstance(value.value, float):
            low, high = dtype.limits
            value = Number(0 if math.isnan(value.value) else int(min(max(value.value, low), high)), span)
        elif dtype.is_narrow and not value.from_sizes:
            # Round now, because going through float32 would round twice. A value that overflows or underflows is
            # left unrounded, so that `verify` can report it.
            rounded = float(round_to_dtype(np.array([float(value.value)]), dtype)[0])
            value = Number(rounded if rounded and math.isfinite(rounded) else float(value.value), value.span)
        value = _make_literal_term(value, dtype if _is_in_range(value.value, dtype) or dtype.is_float else DType.INT64)
    if value.dtype is dtype and not dtype.is_narrow:
        unchanged = derive_term(dtype, value.shape, value.get_element, span, [value])
        unchanged.poly = value.poly
        return unchanged
    return _make_cast_term(value, dtype, span, explicit=True)


def coerce_literal(value: Value, dtype: DType) -> Value:
    """Give `dtype` to a literal or a conditional of literals. Any other value is returned unchanged."""
    if isinstance(value, Number):
        return _make_literal_term(value, dtype)
    return value.coerce_literals(dtype) if value.coerce_literals else value


def convert_to_declared_type(builder: ProgramBuilder, value: Value, dtype: DType, name: str) -> Term:
    """Convert `value` to the declared `dtype` of the tensor `name`, or raise `type-mismatch` if that needs a cast."""
    value_type = get_common_type(builder, [value])
    if not value_type.is_float or (dtype.is_float and isinstance(value, Term)):
        value = coerce_literal(value, dtype)
        value_type = get_common_type(builder, [value])
    if not dtype.is_float and (value_type.is_float or promote_types(value_type, dtype) is not dtype):
        text = builder.quote_value(value)
        message = f"`{name}` is declared {dtype}, which cannot hold the {value_type} value of `{text}`"
        # Declaring a narrow float would add a rounding.
        alternative = AUTO if value_type.is_narrow else value_type
        hint = f"{builder.source.suggest_cast(dtype, value.span)}, or declare `{name}` as {alternative}"
        raise make_error("type-mismatch", message, value.span, hint)
    return cast_value(value, dtype, value.span)


def bitcast_value(builder: ProgramBuilder, value: Term, dtype: DType, span: Span) -> Term:
    """Reinterpret the bits of `value` as `dtype`. A narrow float that is held in float32 is rounded first."""
    text = builder.quote_value(value)
    if dtype is DType.BOOL:
        message = "most bit patterns are no bool"
        raise make_error("type-mismatch", message, span, builder.source.suggest_cast(dtype, value.span))
    if value.dtype.bits != dtype.bits:
        message = f"`bitcast` needs equal widths: `{text}` is {value.dtype}, and {dtype} has {dtype.bits} bits"
        cast_hint = builder.source.suggest_cast(dtype, value.span)
        hint = f"to convert the value, {cast_hint}; its bits fit {value.dtype.unsigned}"
        raise make_error("type-mismatch", message, span, hint)
    operand = convert_value(value, DType.UINT8) if value.dtype is DType.BOOL else value

    def get_element(position: Position) -> Expr:
        bits = operand.get_element(position)
        is_rounded = isinstance(bits, Bitcast) or (isinstance(bits, Read) and bits.tensor in builder.rounded_tensors)
        if bits.dtype.is_narrow and not is_rounded and not (isinstance(bits, Cast) and bits.explicit):
            bits = Cast(bits.dtype, bits, explicit=True, span=span)
        return bits if bits.dtype is dtype else Bitcast(dtype, bits, span=span)

    return derive_term(dtype, value.shape, get_element, span, [value], Trait.COMPUTED)


def _make_cast_term(term: Term, dtype: DType, span: Span, explicit: bool) -> Term:
    def get_element(position: Position) -> Expr:
        return Cast(dtype, term.get_element(position), explicit, span=span)

    return derive_term(dtype, term.shape, get_element, span, [term], Trait.COMPUTED if explicit else Trait.NONE)


def _is_in_range(value: float, dtype: DType) -> bool:
    """Return whether the literal `value` is in the range of `dtype`. A float literal may overflow to infinity."""
    if dtype.is_float:
        return isinstance(value, float) or dtype is DType.FLOAT64 or abs(value) <= _FLOAT32_MAX
    return dtype.limits[0] <= value <= dtype.limits[1]


def _make_literal_term(number: Number, dtype: DType) -> Term:
    """Return `number` as a constant of `dtype`, or raise `type-mismatch` if it is out of range."""
    value = number.value
    if not _is_in_range(value, dtype):
        range_text = "" if dtype.is_float else ", which holds {} to {}".format(*dtype.limits)
        # The widest types, because a result can wrap in one that merely holds the literal.
        widest_types = (DType.INT64, DType.UINT64, DType.FLOAT64)
        wider = next(
            wider
            for wider in widest_types
            if _is_in_range(value, wider) and (wider.is_float or promote_types(wider, dtype))
        )
        digits = str(value) if abs(value) < 10**30 else f"{value:.6g}"
        hint = f"to compute in a wider type, write `{wider}({value if abs(value) < 10**30 else float(value)})`"
        raise make_error("type-mismatch", f"{digits} does not fit {dtype}{range_text}", number.span, hint)
    value = float(value) if dtype.is_float else bool(value) if dtype is DType.BOOL else int(value)
    return Term(dtype, (), make_constant_element(Const(dtype, value, number.from_sizes, span=number.span)), number.span)
