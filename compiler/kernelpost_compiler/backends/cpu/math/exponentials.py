"""Vectorizable exponentials: a power of two times a polynomial of the reduced argument.

Invariant: results underflow gradually, and stay within the error bounds in `ir.ops`.
"""

import math

from kernelpost_compiler.ir.values import Value, call, fma, where
from kernelpost_compiler.legalize.approximation import (
    BIAS,
    FRACTION_BITS,
    LOG2_E,
    clamp_above,
    clamp_below,
    evaluate_polynomial,
    get_rounding_constant,
    round_product,
    select_by_width,
)
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32, is_wide_float

RULES = ExpansionRegistry()

LN2_HIGH = 0.693145751953125
"""It has few significant bits, so that its product with an exponent is exact."""
LN2_LOW = math.log(2) - LN2_HIGH
_LN2_PARTS_64 = math.log(2), 2.3190468138462996e-17

# exp(r) for |r| <= ln(2) / 2, to 1.4 ULP
_EXP = (1.0, 1.0, 0.499993, 0.16667248, 0.04188385, 0.008300758)
# 2**r for |r| <= 1 / 2, to 1.1 ULP
_EXP2 = (1.0, 0.6931468, 0.24022236, 0.055508975, 0.00967179, 0.0013223911)
# (expm1(r) - r) / r**2 for |r| <= ln(2) / 2, to 0.3 ULP of expm1(r)
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870648)
_TAYLOR = tuple(1 / math.factorial(power) for power in range(14))


def _reduce_argument(x: Value) -> tuple[Value, Value]:
    """Return the integer `n` and the remainder `r` with `x = n * ln(2) + r`."""
    n = round_product(x, LOG2_E)
    high, low = select_by_width(x, (LN2_HIGH, LN2_LOW), _LN2_PARTS_64)
    return n, fma(n, -low, fma(n, -high, x))


def compute_exp_in_range(x: Value, factor: float = 1) -> Value:
    """`exp(x) * factor`, for `|x|` below 170 (in float64, 1,400) and a factor that is a small power of two."""
    n, r = _reduce_argument(x)
    return call(
        "scale", evaluate_polynomial(r, [coefficient * factor for coefficient in select_by_width(x, _EXP, _TAYLOR)]), n
    )


def _clamp_to_underflow(x: Value) -> Value:
    return clamp_below(x, select_by_width(x, -110, -760))


@RULES.register("exp", when=is_wide_float)
def _exp(x: Value) -> Value:
    return compute_exp_in_range(clamp_above(_clamp_to_underflow(x), select_by_width(x, 90, 711)))


@RULES.register("exp2", when=is_float32)
def _exp2(x: Value) -> Value:
    x = clamp_above(clamp_below(x, -160), 130)
    n = x + get_rounding_constant(x) - get_rounding_constant(x)
    return call("scale", evaluate_polynomial(x - n, _EXP2), n)


# exp(-|x|)
RULES.register("decay", when=is_wide_float)(lambda x: compute_exp_in_range(_clamp_to_underflow(-abs(x))))


@RULES.register("exp2_product", when=is_float32)
def _exp2_product(a: Value, b: Value) -> Value:
    """`2 ** (a * b)`, for a product within 250 of 0."""
    n = round_product(a, b)
    return call("scale", evaluate_polynomial(fma(a, b, -n), _EXP2), n)


def compute_expm1_in_range(x: Value, exponent: int = 0) -> Value:
    """`expm1(x) * 2**exponent`, where `exp(x) * 2**exponent` is well inside the normal numbers."""
    n, r = _reduce_argument(x)
    biased = (n + (get_rounding_constant(x) + BIAS[x.dtype] + exponent)).bitcast(x.dtype.unsigned)
    power = (biased << FRACTION_BITS[x.dtype]).bitcast(x.dtype)
    return fma(
        power, fma(r * r, evaluate_polynomial(r, select_by_width(x, _EXPM1, _TAYLOR[2:])), r), power - 2.0**exponent
    )


@RULES.register("expm1", when=is_float32)
def _expm1(x: Value) -> Value:
    return where(abs(x) < 2.0**-24, x, compute_expm1_in_range(clamp_above(clamp_below(x, -20), 89), -1) * 2)


@RULES.register("scale", when=is_wide_float)
def scale_by_power_of_two(x: Value, power: Value) -> Value:
    """Return `x * 2**power`, for `x` near 1 and an integer `power` within twice the exponent range, by two factors."""
    biased_sum, shift = (
        (power + (get_rounding_constant(x) + 2 * BIAS[x.dtype])).bitcast(x.dtype.unsigned),
        FRACTION_BITS[x.dtype],
    )
    first = biased_sum >> 1 << shift
    return x * first.bitcast(x.dtype) * ((biased_sum << shift) - first).bitcast(x.dtype)
