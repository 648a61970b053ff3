"""Building blocks for approximations of float functions.

Coefficients go from the constant term up. The float32 ones are weighted minimax fits, by Lawson's iteration on
Chebyshev nodes: the lowest is rounded to float32, the rest are fitted again, and so on. Most float64 ones are Taylor
series.

Invariant: an approximation gives the same bits for any number of lanes, whatever the other lanes hold.
"""

import math
from collections.abc import Sequence

from kernelpost_compiler.ir.values import Value, ValueLike, call, fma, where
from kernelpost_schemas.dtypes import DType

F32, F64, I32, U32 = DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.UINT32
LOG2_E = math.log2(math.e)
FRACTION_BITS, BIAS = {F32: 23, F64: 52}, {F32: 127, F64: 1023}


def select_by_width[Choice](x: Value, single: Choice, double: Choice) -> Choice:
    """Return `single` if `x` is a float32, and otherwise `double`."""
    return single if x.dtype is F32 else double


def get_rounding_constant(x: Value) -> float:
    """Return the constant whose addition rounds a small value of the type of `x` to an integer, held in the low
    bits.
    """
    return math.ldexp(1.5, FRACTION_BITS[x.dtype])


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule. `coefficients` start with the constant term."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def round_product(a: Value, b: ValueLike) -> Value:
    """Return the integer nearest to `a * b`, which must be below 2^22 in magnitude."""
    return fma(a, b, get_rounding_constant(a)) - get_rounding_constant(a)


def clamp_above(x: Value, limit: float) -> Value:
    """Return the minimum of `x` and `limit`, keeping NaN."""
    return where(x > limit, limit, x)


def clamp_below(x: Value, limit: float) -> Value:
    """Return the maximum of `x` and `limit`, keeping NaN."""
    return where(x < limit, limit, x)


def clamp_magnitude(x: Value, limit: float) -> Value:
    """Return the minimum of `abs(x)` and `limit`. For NaN, the result is either."""
    return call("limited", abs(x), limit)
