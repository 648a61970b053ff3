"""The error bounds of the functions that are not correctly rounded."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelpost_compiler.ir.ops import GELU_TANH_CUBIC, GELU_TANH_SCALE, Op
from kernelpost_compiler.reference.value import Array, Rules

LIBRARY_ULPS = 4
"""The error of NumPy's own functions. It counts where they are no more precise than the kernel's."""

_EXPONENT_MASK = np.uint64(0x7FF << 52)
_ARGUMENT_ROUNDING_ULPS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: 2 * np.minimum(x, 0) ** 2,
    "gelu_tanh": lambda x: -4 * GELU_TANH_SCALE * np.minimum(x + GELU_TANH_CUBIC * x * x * x, 0),
}
"""The ULPs that a stable formula loses by rounding the argument of its exponential."""


def compute_error_bound(op: Op, args: Sequence[Array], exact: Array, dtype: np.dtype[Any], rules: Rules) -> Array:
    """The largest absolute error of `op` on `args` in `dtype`. `exact` is its true result; all arrays are float64."""
    info, x = np.finfo(dtype), args[0]
    epsilon, is_double = float(info.eps), dtype == np.float64
    magnitude = np.abs(exact)
    ulps: Any = op.ulps + LIBRARY_ULPS * (is_double or rules.expectation)
    if op.name in _ARGUMENT_ROUNDING_ULPS:
        ulps = ulps + np.minimum(_ARGUMENT_ROUNDING_ULPS[op.name](x), 1e4) * (1 + is_double)
    elif op.name == "erfc" and is_double:  # SciPy's erfc rounds x * x.
        ulps = ulps + np.clip(x, 0, 30) ** 2
    elif op.name == "logaddexp":  # It is the larger operand plus a correction, which may cancel that operand.
        gap = np.fmin(np.abs(x - args[1]), 1e3)
        magnitude = magnitude + np.exp(-gap) * (1 + gap)
    power_of_two = (magnitude.view(np.uint64) & _EXPONENT_MASK).view(np.float64)
    error: Array = ulps * np.maximum(power_of_two * epsilon, float(info.smallest_subnormal))
    if op.name in ("sigmoid", "silu", "gelu", "gelu_tanh"):  # The gate may underflow before the product does.
        gate_error = float(info.smallest_normal) * (1 if op.name == "sigmoid" else np.minimum(-x, 1e3))
        error = error + (x < -1) * gate_error
    if rules.expectation and op.name in _ARGUMENT_ROUNDING_ULPS:  # PyTorch's `1 + erf` and `1 + tanh` cancel.
        error = error + 2 * epsilon * np.abs(x)
    if rules.expectation and op.name == "softplus":  # `log(1 + exp(x))` rounds the sum.
        error = error + epsilon
    return error if np.isfinite(error).all() else np.where(np.isfinite(exact), error, 0)
