"""Vectorizable `pow` and `hypot`. Neither overflows or underflows before its result does."""

import math

from kernelpost_compiler.backends.cpu.math.logarithms import decompose_float
from kernelpost_compiler.ir.values import Value, call, constant, fma, where
from kernelpost_compiler.legalize.approximation import F32, clamp_above, clamp_below, evaluate_polynomial
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32
from kernelpost_schemas.dtypes import DType

RULES = ExpansionRegistry()
POCL_RULES = ExpansionRegistry()
"""These need float64, which PoCL always has on a CPU."""

# Taylor's series: of log2((1 + z) / (1 - z)) / z in z**2, and of 2**r
_LOG2 = [2 / math.log(2) / odd for odd in range(1, 15, 2)]
_EXP2 = [math.log(2) ** k / math.factorial(k) for k in range(9)]


def _compute_positive_power(a: Value, y: Value) -> Value:
    """`2 ** (y * log2(a))`, in float64: the product magnifies errors, and `pow(3, 2)` should be 9."""
    e, f, y = (value.cast(DType.FLOAT64) for value in (*decompose_float(a), y))
    z = f / (f + 2)
    power = clamp_above(clamp_below(y * fma(z, evaluate_polynomial(z * z, _LOG2), e), -200), 200)
    n = call("round", power)
    return call("scale", evaluate_polynomial(power - n, _EXP2).cast(F32), n.cast(F32))


@RULES.register("hypot", when=is_float32)
def _hypot(x: Value, y: Value) -> Value:
    """Scaled by a power of two where a square would leave the range."""
    a, b = abs(x), abs(y)
    larger = where(a > b, a, b)
    scale, inverse_scale = (
        where(larger > 2.0**50, 2.0**-shift, where(larger < 2.0**-50, constant(2.0**shift, F32), 1))
        for shift in (100, -100)
    )
    root = call("sqrt", fma(a * scale, a * scale, b * scale * (b * scale))) * inverse_scale
    return where(a.eq(math.inf), a, where(b.eq(math.inf), b, root))


@POCL_RULES.register("pow", when=is_float32)
def _pow(x: Value, y: Value) -> Value:
    a, half = abs(x), y * 0.5
    magnitude = where(y.eq(0) | a.eq(1) & ((x > 0) | y.eq(y)), 1, _compute_positive_power(a, y))
    is_integer, is_even = call("trunc", y).eq(y), call("trunc", half).eq(half)
    signed = where(is_even, magnitude, call("copysign", magnitude, x))
    return where(is_integer, signed, where((x < 0) & (a < math.inf), math.nan, magnitude))
