"""Fast float32 expansions of the activation functions, for every device.

Invariant: each computes its small tail directly, so that nothing cancels.
"""

from kernelpost_compiler.ir.ops import GELU_TANH_CUBIC, GELU_TANH_SCALE
from kernelpost_compiler.ir.values import Value, call, fma, where
from kernelpost_compiler.legalize.approximation import F32, LOG2_E, clamp_magnitude, evaluate_polynomial
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32

RULES = ExpansionRegistry()

# The normal distribution's tail beyond a, over exp(-a**2 / 2), for a <= 14.5; to 3.2 + a**2 / 5 ULP
_TAIL = (0.5, 0.35116893, 0.11328088, 0.015553785), (1.0, 1.500216, 0.92362845, 0.2836614, 0.03899556)
# (log1p(e) - e) / e**2 for 0 <= e <= 1, to 0.6 ULP of log1p(e)
_LOG1P = (-0.49999648, 0.3332133, -0.24857217, 0.19153848, -0.13754188, 0.07920883, -0.0300683, 0.0053654225)


def evaluate_rational(x: Value, parts: tuple[tuple[float, ...], ...]) -> Value:
    """Evaluate the quotient of the two polynomials in `parts`."""
    numerator, denominator = (evaluate_polynomial(x, part) for part in parts)
    return call("ratio", numerator, denominator) if x.dtype is F32 else numerator / denominator


def _compute_sigmoid(x: Value, decay: Value) -> Value:
    """Return the sigmoid of `x`, given `decay = exp(-abs(x))`."""
    return call("ratio", where(x < 0, decay, 1), decay + 1)


@RULES.register("sigmoid", when=is_float32)
def _sigmoid(x: Value) -> Value:
    return _compute_sigmoid(x, call("decay", x))


@RULES.register("gelu_tanh", when=is_float32)
def _gelu_tanh(x: Value) -> Value:
    a, scale = clamp_magnitude(x, 11), -GELU_TANH_SCALE * LOG2_E
    return x * _compute_sigmoid(x, call("exp2_product", a, fma(a * a, scale * GELU_TANH_CUBIC, scale)))


@RULES.register("gelu", when=is_float32)
def _gelu(x: Value) -> Value:
    a = clamp_magnitude(x, 14.5)
    tail = call("exp2_product", a * (-LOG2_E / 2), a) * evaluate_rational(a, _TAIL)
    return x * where(x < 0, tail, 1 - tail)


@RULES.register("log1p_decay", when=is_float32)
def _log1p_decay(x: Value) -> Value:
    decay = call("decay", x)
    return fma(decay * decay, evaluate_polynomial(decay, _LOG1P), decay)


# The primitives of these expansions. A backend may have faster ones.
RULES.register("decay", when=is_float32, inline=True)(lambda x: call("exp", -abs(x)))
RULES.register("exp2_product", when=is_float32, inline=True)(lambda a, b: call("exp2", a * b))
# The minimum of `x` and `limit`; for NaN, either.
RULES.register("limited", when=is_float32, inline=True)(lambda x, limit: where(x < limit, x, limit))
# A quotient within 2 ULP, for a divisor between 2^-126 and 2^126.
RULES.register("ratio", when=is_float32, inline=True)(lambda a, b: a / b)
