"""Vectorizable logarithms: the exponent of a float plus a polynomial of its mantissa.

Invariant: subnormal arguments are normalized first, and results stay within the error bounds in `ir.ops`.
"""

import math

from kernelpost_compiler.ir.values import Value, call, constant, fma, where
from kernelpost_compiler.legalize.approximation import F32, I32, evaluate_polynomial
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32

RULES = ExpansionRegistry()

# (log1p(f) - f) / f**2 for -1/4 <= f <= 1/2, to 0.4 ULP of log1p(f)
_LOG1P = (-0.5000005, 0.33333546, -0.24993983, 0.19977717, -0.16816297, 0.14970513, -0.12075197, 0.05435971)
_THREE_QUARTERS = 0x3F400000
_LOG10_2_HIGH = 0.301025390625


def _get_normalized_bits(x: Value) -> Value:
    return abs(where(x < 2.0**-126, x * 2.0**23, x)).bitcast(I32)


@RULES.register("mantissa", when=is_float32)
def get_mantissa(x: Value) -> Value:
    """Return the mantissa of `x` in [3/4, 3/2): NaN for negative `x`, and finite for zero and infinity."""
    return where(
        x >= 0, ((_get_normalized_bits(x) - _THREE_QUARTERS & 0x7FFFFF) + _THREE_QUARTERS).bitcast(F32), math.nan
    )


@RULES.register("exponent", when=is_float32)
def get_exponent(x: Value) -> Value:
    """`floor(log2(x))`, infinite for zero and infinity."""
    bias = where(x < 2.0**-126, constant(127 + 23, F32), 127)
    return where(x.eq(0), -math.inf, where(x < math.inf, (_get_normalized_bits(x) >> 23).cast(F32) - bias, x))


def decompose_float(x: Value) -> tuple[Value, Value]:
    """`e` and `f` with `x = 2**e * (1 + f)`."""
    mantissa, exponent = call("mantissa", x), call("exponent", x)
    return where(mantissa < 1, exponent + 1, exponent), mantissa - 1


def _evaluate_nonlinear_part(f: Value, base: float) -> Value:
    """Return the logarithm of `1 + f` in this `base`, minus its linear term."""
    return f * f * evaluate_polynomial(f, [coefficient / math.log(base) for coefficient in _LOG1P])


@RULES.register("log", when=is_float32)
def _log(x: Value) -> Value:
    e, f = decompose_float(x)
    return fma(e, math.log(2), fma(f * f, evaluate_polynomial(f, _LOG1P), f))


@RULES.register("log2", when=is_float32)
def _log2(x: Value) -> Value:
    e, f = decompose_float(x)
    return e + fma(f, 1 / math.log(2), _evaluate_nonlinear_part(f, 2))


@RULES.register("log10", when=is_float32)
def _log10(x: Value) -> Value:
    """With `log10(2)` in two parts, so that powers of ten give whole numbers."""
    e, f = decompose_float(x)
    small = fma(e, math.log10(2) - _LOG10_2_HIGH, _evaluate_nonlinear_part(f, 10))
    return fma(e, _LOG10_2_HIGH, fma(f, 1 / math.log(10), small))


@RULES.register("log1p", when=is_float32)
def _log1p(x: Value) -> Value:
    total = x + 1
    e, f = decompose_float(total)
    correction = where(abs(e) < 24, (x - (total - 1)) / total, 0)
    result = fma(e, math.log(2), f + fma(f * f, evaluate_polynomial(f, _LOG1P), correction))
    return where(x.eq(0), x, result)
