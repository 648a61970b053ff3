"""The table of elementwise operations: type rule, NumPy meaning, error bound and spelling.

Invariant: the front end, the reference evaluator and the code generator all take an operation from its one row here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np


class TypeRule(Enum):
    """How an operation is typed. Its operands are first promoted to one type."""

    ANY = auto()  # any type; the result has that type
    NUMBER = auto()  # integers and floats; the result has that type
    FLOAT = auto()  # integers and bools become float32
    BITS = auto()  # integers and bools
    INTEGER = auto()  # integers
    COMPARE = auto()  # any type; the result is bool
    CLASSIFY = auto()  # a float; the result is bool
    WHERE = auto()  # a bool, then two of any type


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    arity: int
    type_rule: TypeRule
    numpy: Callable[..., Any]
    """The meaning, on arrays of one type. For floats that is float32 or float64."""
    ulps: float = 0
    """The bound on a float32 result's error, after the OpenCL specification; 0 means correctly rounded."""
    symbol: str | None = None
    """Python's operator, for one that is not called by name."""
    c_name: str | None = None
    """C's operator, or its function of floats. An operation without one needs an expansion rule."""


def _make_scipy_function(name: str) -> Callable[..., Any]:
    """Return a wrapper for the function `name` of `scipy.special`, which imports SciPy on its first call."""

    def call(x: Any) -> Any:
        import scipy.special  # takes 0.2 s, and only verification needs it

        return getattr(scipy.special, name)(x)

    return call


def _erfc(x: Any) -> Any:
    clipped = np.clip(x, 26, 30)  # SciPy's erfc flushes subnormal results to zero
    return np.where(
        x > 26, _make_scipy_function("erfcx")(clipped) * np.exp(-clipped * clipped), _make_scipy_function("erfc")(x)
    )


def _make_rounding(round_floats: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that applies `round_floats` to floats and leaves integers unchanged."""
    return lambda x: round_floats(x) if x.dtype.kind == "f" else x


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":  # `np.power` takes a lone exponent of 0.5 for `sqrt`, which differs at -inf and -0
        return np.float_power(base, exponent).astype(base.dtype)
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0))).astype(base.dtype)


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the rounded sum of `a` and `b`, and its rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _fma(a: Any, b: Any, c_name: Any) -> Any:
    """Sum the exact partial products in a wider type, and round that to odd, so that narrowing rounds only once."""
    dtype = a.dtype
    a, b = (x.astype(np.float64 if dtype == np.float32 else np.longdouble) for x in (a, b))
    product = a * b
    a_high, b_high = (x * (2**32 + 1) - (x * (2**32 + 1) - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    product_error = (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
    total, sum_error = _two_sum(product, c_name)
    result, error = _two_sum(total, sum_error + product_error)
    is_even = np.ldexp(np.frexp(result)[0], np.finfo(result.dtype).nmant + 1) % 2 == 0
    result = np.where(is_even & (error != 0), np.nextafter(result, error * np.inf), result)
    return np.where(np.isfinite(total) & (result != 0), result, total * (result != 0)).astype(dtype)


def _popcount(x: Any) -> Any:
    return np.bitwise_count(x.astype(f"u{x.itemsize}")).astype(x.dtype)


_erf, _sigmoid = _make_scipy_function("erf"), _make_scipy_function("expit")
GELU_TANH_SCALE, GELU_TANH_CUBIC = 1.5957691216057308, 0.044715  # the scale is 2 * sqrt(2 / pi)


def _make_libm_op(name: str, ulps: float, numpy: Callable[..., Any] | None = None, arity: int = 1) -> Op:
    """Return the row of a float function that C has under the same name."""
    return Op(name, arity, TypeRule.FLOAT, numpy or getattr(np, name), ulps, c_name=name)


_OP_TABLE = (
    Op("add", 2, TypeRule.NUMBER, np.add, symbol="+", c_name="+"),
    Op("sub", 2, TypeRule.NUMBER, np.subtract, symbol="-", c_name="-"),
    Op("mul", 2, TypeRule.NUMBER, np.multiply, symbol="*", c_name="*"),
    Op("div", 2, TypeRule.FLOAT, np.divide, symbol="/", c_name="/"),
    Op("floordiv", 2, TypeRule.NUMBER, np.floor_divide, symbol="//"),
    Op("mod", 2, TypeRule.NUMBER, np.mod, symbol="%"),
    Op("neg", 1, TypeRule.NUMBER, np.negative, symbol="-", c_name="-"),
    Op("and", 2, TypeRule.BITS, np.bitwise_and, symbol="&", c_name="&"),
    Op("or", 2, TypeRule.BITS, np.bitwise_or, symbol="|", c_name="|"),
    Op("xor", 2, TypeRule.BITS, np.bitwise_xor, symbol="^", c_name="^"),
    Op("invert", 1, TypeRule.BITS, np.invert, symbol="~", c_name="~"),
    Op("lshift", 2, TypeRule.INTEGER, np.left_shift, symbol="<<"),
    Op("rshift", 2, TypeRule.INTEGER, np.right_shift, symbol=">>"),
    Op("eq", 2, TypeRule.COMPARE, np.equal, symbol="==", c_name="=="),
    Op("ne", 2, TypeRule.COMPARE, np.not_equal, symbol="!=", c_name="!="),
    Op("lt", 2, TypeRule.COMPARE, np.less, symbol="<", c_name="<"),
    Op("le", 2, TypeRule.COMPARE, np.less_equal, symbol="<=", c_name="<="),
    Op("gt", 2, TypeRule.COMPARE, np.greater, symbol=">", c_name=">"),
    Op("ge", 2, TypeRule.COMPARE, np.greater_equal, symbol=">=", c_name=">="),
    Op("where", 3, TypeRule.WHERE, np.where),
    Op("maximum", 2, TypeRule.ANY, np.maximum),
    Op("minimum", 2, TypeRule.ANY, np.minimum),
    Op("clip", 3, TypeRule.NUMBER, lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    Op("relu", 1, TypeRule.NUMBER, lambda x: np.maximum(x, x.dtype.type(0))),
    Op("abs", 1, TypeRule.NUMBER, np.abs, c_name="fabs"),
    Op("sign", 1, TypeRule.NUMBER, np.sign),
    Op("floor", 1, TypeRule.NUMBER, _make_rounding(np.floor), c_name="floor"),
    Op("ceil", 1, TypeRule.NUMBER, _make_rounding(np.ceil), c_name="ceil"),
    Op("trunc", 1, TypeRule.NUMBER, _make_rounding(np.trunc), c_name="trunc"),
    Op("round", 1, TypeRule.NUMBER, _make_rounding(np.rint), c_name="rint"),
    Op("pow", 2, TypeRule.NUMBER, _power, 16, c_name="pow"),
    Op("fmod", 2, TypeRule.NUMBER, np.fmod, c_name="fmod"),
    Op("popcount", 1, TypeRule.INTEGER, _popcount),
    Op("isnan", 1, TypeRule.CLASSIFY, np.isnan),
    Op("isinf", 1, TypeRule.CLASSIFY, np.isinf),
    Op("isfinite", 1, TypeRule.CLASSIFY, np.isfinite),
    _make_libm_op("fma", 0, _fma, arity=3),
    _make_libm_op("copysign", 0, arity=2),
    _make_libm_op("sqrt", 0),
    _make_libm_op("rsqrt", 2, lambda x: 1 / np.sqrt(x)),
    _make_libm_op("cbrt", 2),
    _make_libm_op("exp", 3),
    _make_libm_op("exp2", 3),
    _make_libm_op("expm1", 3),
    _make_libm_op("log", 3),
    _make_libm_op("log2", 3),
    _make_libm_op("log10", 3),
    _make_libm_op("log1p", 2),
    _make_libm_op("sin", 4),
    _make_libm_op("cos", 4),
    _make_libm_op("tan", 5),
    _make_libm_op("asin", 4),
    _make_libm_op("acos", 4),
    _make_libm_op("atan", 5),
    _make_libm_op("sinh", 4),
    _make_libm_op("cosh", 4),
    _make_libm_op("tanh", 5),
    _make_libm_op("asinh", 4),
    _make_libm_op("acosh", 4),
    _make_libm_op("atanh", 5),
    _make_libm_op("erf", 16, _erf),
    _make_libm_op("erfc", 16, _erfc),
    _make_libm_op("atan2", 6, arity=2),
    _make_libm_op("hypot", 4, arity=2),
    Op("sigmoid", 1, TypeRule.FLOAT, _sigmoid, 6),
    Op("silu", 1, TypeRule.FLOAT, lambda x: x * _sigmoid(x), 8),
    Op("gelu", 1, TypeRule.FLOAT, lambda x: 0.5 * x * _erfc(x * -(0.5**0.5)), 18),
    Op("gelu_tanh", 1, TypeRule.FLOAT, lambda x: x * _sigmoid(GELU_TANH_SCALE * (x + GELU_TANH_CUBIC * x * x * x)), 8),
    Op("softplus", 1, TypeRule.FLOAT, lambda x: np.logaddexp(x, x.dtype.type(0)), 6),
    Op("logaddexp", 2, TypeRule.FLOAT, np.logaddexp, 6),
)
OPS = {op.name: op for op in _OP_TABLE}
FUNCTIONS = {op.name: op for op in _OP_TABLE if op.symbol is None}
"""The operations that a spec calls by name."""

CHEAP_OPS = frozenset({"add", "sub", "mul", "neg", "abs", "relu", "where", "and", "or", "xor", "lt", "le", "gt", "ge"})
"""The operations that take about one instruction."""
