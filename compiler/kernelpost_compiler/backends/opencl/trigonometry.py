"""`sin`, `cos` and `tan` for PoCL, whose own vector versions are wrong in the lanes beside a huge argument.

Invariant: an argument too large for the three-part range reduction goes to the runtime's scalar function.
"""

import math
from collections.abc import Callable
from functools import partial

from kernelpost_compiler.backends.opencl.clang import call_any_lane, call_per_lane
from kernelpost_compiler.ir.values import Value, fma, where
from kernelpost_compiler.legalize.approximation import evaluate_polynomial, get_rounding_constant, select_by_width
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float

RULES = ExpansionRegistry()

_HALF_PI_PARTS = (1.5707964, -4.371139e-08, -1.7151245e-15)
_HALF_PI_PARTS_64 = (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33)
_MAX_REDUCIBLE = 2.0**17
# In s = r**2: (sin(r) / r - 1) / s and (cos(r) - 1) / s for |r| <= 0.796, to 0.1 ULP
_SIN = (-0.16666654, 0.008332102, -0.00019506796)
_COS = (-0.5, 0.041666646, -0.0013887298, 2.4429983e-05)
_SIN_64, _COS_64 = (tuple((-1) ** k / math.factorial(2 * k + odd) for k in range(1, 9)) for odd in (1, 0))


def _reduce_to_quadrant(x: Value) -> tuple[Value, Value, Value]:
    """Return the quarter turns in `abs(x)`, in an integer's low bits, and the sine and cosine of the remainder."""
    r = abs(x)
    turns = fma(r, 2 / math.pi, get_rounding_constant(x))
    count = turns - get_rounding_constant(x)
    for part in select_by_width(x, _HALF_PI_PARTS, _HALF_PI_PARTS_64):
        r = fma(count, -part, r)
    s = r * r
    sine, cosine = (evaluate_polynomial(s, series) for series in select_by_width(x, (_SIN, _COS), (_SIN_64, _COS_64)))
    return _get_bits(turns), fma(r * s, sine, r), fma(s, cosine, 1)


def _get_bits(x: Value) -> Value:
    return x.bitcast(x.dtype.unsigned)


def _flip_sign(x: Value, top_bit: Value) -> Value:
    """Negate `x` where the top bit of `top_bit` is set."""
    return (_get_bits(x) ^ top_bit & 1 << x.dtype.bits - 1).bitcast(x.dtype)


def _sin(x: Value) -> Value:
    turns, sine, cosine = _reduce_to_quadrant(x)
    return _flip_sign(where((turns & 1).eq(0), sine, cosine), turns << x.dtype.bits - 2 ^ _get_bits(x))


def _cos(x: Value) -> Value:
    turns, sine, cosine = _reduce_to_quadrant(x)
    return _flip_sign(where((turns & 1).eq(0), cosine, sine), turns + 1 << x.dtype.bits - 2)


def _tan(x: Value) -> Value:
    turns, sine, cosine = _reduce_to_quadrant(x)
    even = (turns & 1).eq(0)
    return _flip_sign(where(even, sine, cosine) / where(even, cosine, sine), turns << x.dtype.bits - 1 ^ _get_bits(x))


def _expand_with_fallback(name: str, approximate: Callable[[Value], Value], x: Value) -> Value:
    huge, result = abs(x) > _MAX_REDUCIBLE, approximate(x)
    return where(call_any_lane(huge), where(huge, call_per_lane(name, x=x), result), result)


for _name, _approximate in {"sin": _sin, "cos": _cos, "tan": _tan}.items():
    RULES.register(_name, when=is_float)(partial(_expand_with_fallback, _name, _approximate))
