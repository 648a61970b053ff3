"""Vectorizable hyperbolic functions and their inverses. They use `expm1` and `log1p`, so nothing cancels near zero."""

import math

from kernelpost_compiler.backends.cpu.math.exponentials import compute_exp_in_range, compute_expm1_in_range
from kernelpost_compiler.ir.values import Value, call, fma, where
from kernelpost_compiler.legalize.approximation import clamp_above, select_by_width
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32, is_wide_float

RULES = ExpansionRegistry()

_HUGE = 2.0**26
"""Adding 1 to a larger float32 does not change it."""


@RULES.register("tanh", when=is_wide_float)
def _tanh(x: Value) -> Value:
    expm1 = compute_expm1_in_range(clamp_above(abs(x), select_by_width(x, 10, 20)) * -2)
    return call("copysign", expm1 / (expm1 + 2), x)


@RULES.register("sinh", when=is_float32)
def _sinh(x: Value) -> Value:
    a = clamp_above(abs(x), 90)
    eighth = compute_expm1_in_range(a, -3)
    magnitude = fma(eighth, 4, where(a > 20, 0, eighth / fma(eighth, 2, 0.25)))
    return where(a < 2.0**-12, x, call("copysign", magnitude, x))


@RULES.register("cosh", when=is_float32)
def _cosh(x: Value) -> Value:
    half = compute_exp_in_range(clamp_above(abs(x), 90), 0.5)
    return half + 0.25 / half


@RULES.register("atanh", when=is_float32)
def _atanh(x: Value) -> Value:
    a = abs(x)
    return call("copysign", call("log1p", (a + a) / (1 - a)) * 0.5, x)


def _compute_inverse_log(a: Value, excess: Value) -> Value:
    """`log1p(excess)`, which for a huge `a` is `log(2 * a)`."""
    huge = a > _HUGE
    result = call("log1p", where(huge, a, excess))
    return where(huge, result + math.log(2), result)


@RULES.register("asinh", when=is_float32)
def _asinh(x: Value) -> Value:
    a = abs(x)
    return call("copysign", _compute_inverse_log(a, fma(a, a / (1 + call("sqrt", fma(a, a, 1))), a)), x)


@RULES.register("acosh", when=is_float32)
def _acosh(x: Value) -> Value:
    return where(x < 1, math.nan, _compute_inverse_log(x, x - 1 + call("sqrt", fma(x, x, -1))))
