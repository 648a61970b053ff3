"""Conversions between float32 and the bits of a narrow float, in portable integer code. Backends override them.

Invariant: every implementation rounds to nearest even, and keeps subnormals, infinities and NaN.
"""

from dataclasses import dataclass
from functools import cache

import ml_dtypes

from kernelpost_compiler.ir.values import Function, Value, Var, call, constant, format_lane_suffix, where
from kernelpost_compiler.legalize.approximation import F32, I32, U32
from kernelpost_schemas.dtypes import DType

F32_INFINITY, F32_MANTISSA, F32_BIAS = 0x7F800000, 23, 127


class _FloatFormat:
    """The bit layout of a narrow float, relative to float32."""

    def __init__(self, dtype: DType) -> None:
        info = ml_dtypes.finfo(dtype.numpy)
        self.mantissa, self.min_exponent = int(info.nmant), int(info.minexp)
        self.shift = F32_MANTISSA - self.mantissa
        self.rebias = F32_BIAS - 1 + self.min_exponent << F32_MANTISSA
        self.sign = 1 << dtype.bits - 1
        self.overflow = int(info.max.view(dtype.unsigned.numpy)) + 1
        """Infinity, or NaN in a format that has none."""
        self.has_infinity = self.overflow != self.sign - 1


@dataclass(frozen=True)
class FloatConversions:
    """Makes the helper functions for narrow floats. Instances compare by value, and key the cache of helpers."""

    def make_widening(self, narrow: DType, lanes: int) -> Function:
        """Return the function from `bits` of the type `narrow` to float32."""
        bits = Var(narrow.unsigned, lanes, "bits")
        name = f"from_{narrow}{format_lane_suffix(lanes, 'x')}"
        return Function(name, (bits,), F32, lanes, self._make_widening_body(narrow, bits))

    def make_narrowing(self, narrow: DType, lanes: int) -> Function:
        """Return the function from a float32 `x` to the bits of the type `narrow`."""
        x = Var(F32, lanes, "x")
        name = f"to_{narrow}{format_lane_suffix(lanes, 'x')}"
        return Function(name, (x,), narrow.unsigned, lanes, self._make_narrowing_body(narrow, x))

    def make_half_arithmetic(self, op: str, lanes: int) -> Function:
        """Return the function that applies `op` to the float16 bits `a` and `b`. Only `native` float16 needs it."""
        params = Var(DType.UINT16, lanes, "a"), Var(DType.UINT16, lanes, "b")
        name = f"{op}_float16{format_lane_suffix(lanes, 'x')}"
        return Function(name, params, DType.UINT16, lanes, self._make_half_arithmetic_body(op, lanes))

    def _make_widening_body(self, narrow: DType, bits: Var) -> Value | str:
        return widen_bits(bits.cast(U32), narrow)

    def _make_narrowing_body(self, narrow: DType, x: Var) -> Value | str:
        return narrow_to_bits(x, narrow).cast(narrow.unsigned)

    def _make_half_arithmetic_body(self, op: str, lanes: int) -> str:
        raise NotImplementedError(f"{type(self).__name__} has no native float16 {op}")


def widen_bits(bits: Value, narrow: DType) -> Value:
    """Return the float32 value of `bits`, a uint32 that holds a value of the type `narrow`."""
    float_format = _FloatFormat(narrow)
    if not float_format.rebias:
        return (bits << float_format.shift).bitcast(F32)
    magnitude = bits & float_format.sign - 1
    shifted = magnitude << float_format.shift
    subnormal = (magnitude.cast(I32).cast(F32) * 2.0 ** (float_format.min_exponent - float_format.mantissa)).bitcast(
        U32
    )
    finite = where(magnitude < 1 << float_format.mantissa, subnormal, shifted + float_format.rebias)
    sign = (bits & float_format.sign) << 32 - narrow.bits
    return (where(magnitude >= float_format.overflow, shifted | F32_INFINITY, finite) | sign).bitcast(F32)


def narrow_to_bits(x: Value, narrow: DType) -> Value:
    """Return the bits of the float32 `x` rounded to the type `narrow`, in a uint32."""
    float_format, bits = _FloatFormat(narrow), x.bitcast(U32)
    nan = float_format.overflow | float_format.has_infinity << float_format.mantissa - 1

    def round_to_even(value: Value) -> Value:
        return value + ((1 << float_format.shift - 1) - 1) + (value >> float_format.shift & 1) >> float_format.shift

    if not float_format.rebias:
        return where(x.eq(x), round_to_even(bits), nan)
    magnitude = bits & 0x7FFFFFFF
    normal = call("minimum", round_to_even(magnitude - float_format.rebias), float_format.overflow)
    # Adding a number whose ULP is the subnormal spacing makes the FPU round to that spacing.
    anchor = constant(2.0 ** (float_format.min_exponent + float_format.shift), F32, x.lanes)
    subnormal = (magnitude.bitcast(F32) + anchor).bitcast(U32) - anchor.bitcast(U32)
    finite = where(magnitude < float_format.rebias + (1 << F32_MANTISSA), subnormal, normal)
    return where(magnitude > F32_INFINITY, nan, finite) | bits >> 32 - narrow.bits & float_format.sign


@cache
def make_round_to_odd(source: DType, lanes: int) -> Function:
    """Return a function that converts to float32 with round-to-odd, so that a second rounding equals a single one."""
    x = Var(source, lanes, "x")
    nearest = x.cast(F32)
    round_trip = nearest.cast(source) if source.is_float else call("saturate", nearest, dtype=source)
    rounded_up = where(x > 0, round_trip > x, round_trip < x)
    odd = (nearest.bitcast(U32) - rounded_up.cast(U32) | 1).bitcast(F32)
    return Function(
        f"odd_from_{source}{format_lane_suffix(lanes, 'x')}",
        (x,),
        F32,
        lanes,
        where((round_trip < x) | (round_trip > x), odd, nearest),
    )
