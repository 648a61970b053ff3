"""Portable expansions of float operations that C lacks or defines differently.

Invariant: each formula is numerically stable, and has NumPy's result for NaN, infinities and signed zeros.
"""

import math

from kernelpost_compiler.ir.ops import GELU_TANH_CUBIC, GELU_TANH_SCALE
from kernelpost_compiler.ir.values import Value, call, where
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float, is_number

RULES = ExpansionRegistry()

RULES.register("isnan", when=is_float, inline=True)(lambda x: x.ne(x))
RULES.register("isinf", when=is_float, inline=True)(lambda x: abs(x).eq(math.inf))
RULES.register("isfinite", when=is_float, inline=True)(lambda x: abs(x) < math.inf)


@RULES.register("maximum", when=is_float)
def _maximum(a: Value, b: Value) -> Value:
    """Propagates NaN. A running maximum, passed as `a`, goes through only one instruction on x86."""
    return where(b.ne(b), math.nan, where(b > a, b, a))


@RULES.register("minimum", when=is_float)
def _minimum(a: Value, b: Value) -> Value:
    return where(b.ne(b), math.nan, where(b < a, b, a))


@RULES.register("clip", when=is_number, inline=True)
def _clip(x: Value, low: Value, high: Value) -> Value:
    return call("minimum", call("maximum", x, low), high)


@RULES.register("relu", when=is_float)
def _relu(x: Value) -> Value:
    return where(x <= 0, 0, x)


@RULES.register("sign", when=is_float)
def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def _has_wrong_sign(remainder: Value, divisor: Value) -> Value:
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


@RULES.register("mod", when=is_float)
def _floored_remainder(a: Value, b: Value) -> Value:
    remainder = call("fmod", a, b)
    return where(
        remainder.eq(0), call("copysign", 0, b), where(_has_wrong_sign(remainder, b), remainder + b, remainder)
    )


@RULES.register("floordiv", when=is_float)
def _floored_quotient(a: Value, b: Value) -> Value:
    """Use the exact remainder, because flooring `a / b` is wrong where that rounds up to an integer."""
    remainder = call("fmod", a, b)
    approximate = (a - remainder) / b - _has_wrong_sign(remainder, b).cast(a.dtype)
    floored = call("floor", approximate)
    floored = where(approximate - floored > 0.5, floored + 1, floored)
    return where(b.eq(0), a / b, where(approximate.eq(0), call("copysign", 0, a / b), floored))


@RULES.register("sigmoid", when=is_float)
def _sigmoid(x: Value) -> Value:
    small = call("exp", -abs(x))
    return where(x < 0, small, 1) / (1 + small)


@RULES.register("silu", when=is_float)
def _silu(x: Value) -> Value:
    return x * call("sigmoid", x)


@RULES.register("gelu", when=is_float)
def _gelu(x: Value) -> Value:
    return 0.5 * x * call("erfc", x * -math.sqrt(0.5))


@RULES.register("gelu_tanh", when=is_float)
def _gelu_tanh(x: Value) -> Value:
    return x * call("sigmoid", GELU_TANH_SCALE * (x + GELU_TANH_CUBIC * x * x * x))


@RULES.register("log1p_decay", when=is_float)
def _log1p_decay(x: Value) -> Value:
    return call("log1p", call("exp", -abs(x)))


@RULES.register("softplus", when=is_float)
def _softplus(x: Value) -> Value:
    return call("relu", x) + call("log1p_decay", x)


@RULES.register("logaddexp", when=is_float)
def _logaddexp(a: Value, b: Value) -> Value:
    gap = where(a.eq(b), 0, abs(a - b))  # equal infinities have no difference
    return call("maximum", a, b) + call("log1p_decay", gap)
