"""Vectorizable `erf` and `erfc`. `erfc` is computed directly, so that its tail does not cancel."""

import math

from kernelpost_compiler.ir.values import Value, call, fma, where
from kernelpost_compiler.legalize.activation_expansions import evaluate_rational
from kernelpost_compiler.legalize.approximation import F32, clamp_above, evaluate_polynomial, select_by_width
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_wide_float

RULES = ExpansionRegistry()

# erfc(a) / exp(-a**2) for a <= 10.1, to 0.2 ULP
_ERFC = (
    (1.0, 1.2364547, 0.72953165, 0.22822364, 0.032584306),
    (1.0, 2.3648343, 2.3979533, 1.3214974, 0.40454298, 0.05775346),
)
# The same for a <= 27.3, to 0.7 ULP of float64
_ERFC_64 = (
    (1.0, 2.1902137265291035, 2.3731662206875233, 1.6336390229583193, 0.7796280295054454, 0.2663999808878881,
     0.06516896817840277, 0.011043080555072, 0.001185125786807509, 6.226002609982082e-05),
    (1.0, 3.318592893624607, 5.117797305925252, 4.842114768811336, 3.121992876976981, 1.4385588390960014,
     0.4819131743285997, 0.11655927885865335, 0.01962852717052407, 0.0021005807645838497, 0.00011035302301845276),
)  # fmt: skip
# In s = a**2: erf(a) / a for a <= 4, to 1.2 ULP; and Taylor's series, for float64 up to 1/2
_ERF = (
    (1.1283792, 0.19208086, 0.052905872, 0.0038204119, 0.00028312491, 1.9973693e-06),
    (1.0, 0.5035601, 0.114742786, 0.015080681, 0.0011702994, 3.7455247e-05),
)
_ERF_64 = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12)]


def _compute_erfc_of_magnitude(x: Value) -> Value:
    a = clamp_above(abs(x), select_by_width(x, 10.1, 27.3))
    square = a * a
    scaled = evaluate_rational(a, select_by_width(x, _ERFC, _ERFC_64))
    return call("decay", square) * fma(scaled, fma(-a, a, square), scaled)  # makes up for the square's rounding


@RULES.register("erfc", when=is_wide_float)
def _erfc(x: Value) -> Value:
    tail = _compute_erfc_of_magnitude(x)
    return where(x < 0, 2 - tail, tail)


@RULES.register("erf", when=is_wide_float)
def _erf(x: Value) -> Value:
    a = clamp_above(abs(x), select_by_width(x, 4, 6))
    if x.dtype is F32:
        return call("copysign", clamp_above(a * evaluate_rational(a * a, _ERF), 1), x)
    return call(
        "copysign", where(a < 0.5, a * evaluate_polynomial(a * a, _ERF_64), 1 - _compute_erfc_of_magnitude(a)), x
    )
