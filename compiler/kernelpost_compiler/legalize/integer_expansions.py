"""Portable expansions of integer and bool operations.

Invariant: each has NumPy's result for all operands, and none has undefined behaviour in C.
"""

import operator
from collections.abc import Callable

from kernelpost_compiler.ir.values import Value, call, constant, where
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_bool, is_integer, is_signed, is_unsigned
from kernelpost_schemas.dtypes import DType

RULES = ExpansionRegistry()


def _to_unsigned(x: Value) -> Value:
    """Convert `x` to an unsigned type of at least 32 bits, since C promotes narrower ones to signed int."""
    return x.cast(DType.UINT64 if x.dtype.bits == 64 else DType.UINT32)


def _make_wrapping(operation: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: operation(*map(_to_unsigned, args)).cast(args[0].dtype)


def _make_int32_comparison(operation: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: operation(*(arg.cast(DType.INT32) for arg in args))


for _name in ("add", "sub", "mul", "neg"):
    RULES.register(f"wrapping_{_name}", when=is_integer, inline=True)(_make_wrapping(getattr(operator, _name)))
for _name in ("lt", "le", "gt", "ge"):
    RULES.register(_name, when=is_bool, inline=True)(_make_int32_comparison(getattr(operator, _name)))
RULES.register("eq", when=is_bool, inline=True)(lambda a, b: ~(a ^ b))
RULES.register("ne", when=is_bool, inline=True)(operator.xor)
RULES.register("maximum", when=is_bool, inline=True)(operator.or_)
RULES.register("minimum", when=is_bool, inline=True)(operator.and_)
RULES.register("floor", "ceil", "trunc", "round", when=is_integer, inline=True)(lambda x: x)
RULES.register("abs", "relu", when=is_unsigned, inline=True)(lambda x: x)
RULES.register("maximum", when=is_integer, inline=True)(lambda a, b: call("max", a, b))
RULES.register("minimum", when=is_integer, inline=True)(lambda a, b: call("min", a, b))
RULES.register("relu", when=is_signed, inline=True)(lambda x: call("max", x, 0))


@RULES.register("abs", when=is_signed)
def _abs(x: Value) -> Value:
    return where(x < 0, call("wrapping_neg", x), x)


@RULES.register("sign", when=is_integer)
def _sign(x: Value) -> Value:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype) if x.dtype.kind == "int" else x.ne(0).cast(x.dtype)


@RULES.register("popcount", when=is_integer, inline=True)
def _popcount(x: Value) -> Value:
    return call("count_bits", _to_unsigned(x.cast(x.dtype.unsigned))).cast(x.dtype)


def _replace_trapping_divisor(divisor: Value) -> Value:
    """Return 1 where `divisor` is 0 or -1, since processors trap on division by 0 and on INT_MIN / -1."""
    traps = divisor.eq(0) | divisor.eq(-1) if divisor.dtype.kind == "int" else divisor.eq(0)
    return where(traps, 1, divisor)


@RULES.register("fmod", when=is_integer)
@RULES.register("mod", when=is_unsigned)
def _truncated_remainder(a: Value, b: Value) -> Value:
    return a.remainder(_replace_trapping_divisor(b))


@RULES.register("mod", when=is_signed)
def _floored_remainder(a: Value, b: Value) -> Value:
    remainder = a.remainder(_replace_trapping_divisor(b))
    return remainder + where(remainder.ne(0) & ((remainder ^ b) < 0), b, 0)


@RULES.register("floordiv", when=is_integer)
def _floored_quotient(a: Value, b: Value) -> Value:
    divisor = _replace_trapping_divisor(b)
    quotient = a.quotient(divisor)
    if a.dtype.kind == "uint":
        return quotient
    remainder = a - quotient * divisor
    return where(b.eq(-1), call("wrapping_neg", a), quotient - (remainder.ne(0) & ((remainder ^ b) < 0)).cast(a.dtype))


@RULES.register("divide", when=is_signed)
def _divide(index: Value, reciprocal: Value, shift: Value) -> Value:
    """Divide `index` by a size, given `reciprocal = ceil(2**shift / size)` in 32 bits. Exact for every 31-bit index."""
    wide = [x.cast(DType.UINT32).cast(DType.UINT64) for x in (index & 0x7FFFFFFF, reciprocal, shift)]
    return (wide[0] * wide[1] >> wide[2]).cast(index.dtype)


def _is_shift_in_range(count: Value) -> Value:
    return count.cast(count.dtype.unsigned) < count.dtype.bits


@RULES.register("lshift", when=is_integer)
def _shift_left(x: Value, count: Value) -> Value:
    return where(
        _is_shift_in_range(count), (_to_unsigned(x) << _to_unsigned(count & x.dtype.bits - 1)).cast(x.dtype), 0
    )


@RULES.register("rshift", when=is_integer)
def _shift_right(x: Value, count: Value) -> Value:
    shifted = x >> where(_is_shift_in_range(count), count, x.dtype.bits - 1)
    return shifted if x.dtype.kind == "int" else where(_is_shift_in_range(count), shifted, 0)


@RULES.register("pow", when=is_integer)
def _power(base: Value, exponent: Value) -> Value:
    result: Value = constant(1, base.dtype, base.lanes)
    square = base
    for bit in range(base.dtype.limits[1].bit_length()):
        result = where((exponent & 1 << bit).ne(0), call("wrapping_mul", result, square), result)
        square = call("wrapping_mul", square, square)
    if base.dtype.kind == "uint":
        return result
    return where((exponent < 0) & base.ne(1) & base.ne(-1), 0, result)


def cast_saturating(x: Value, dtype: DType) -> Value:
    """Convert a float to an integer: truncate toward zero, clamp to the limits of `dtype`, and map NaN to 0."""
    low, high = dtype.limits
    if dtype.bits < x.dtype.bits:  # the float holds both ends
        clamped = where(x.eq(x), x, 0)
        clamped = where(clamped > float(low), clamped, float(low))
        clamped = where(clamped < float(high), clamped, float(high))
        return clamped.cast(DType.INT32 if dtype.bits < 32 else dtype).cast(dtype)
    is_in_range = (x > float(low)) & (x < float(high + 1))
    limits = where(x > 0, constant(high, dtype), where(x < 0, constant(low, dtype), 0))
    return where(is_in_range, where(is_in_range, x, 0).cast(dtype), limits)
