"""Workarounds for math functions that an OpenCL runtime computes wrongly or slowly, mostly PoCL's in float64.

Invariant: each workaround stays within the function's error bound in `ir.ops`.
"""

import math
from functools import partial

from kernelpost_compiler.backends.opencl.clang import call_any_lane, call_per_lane, emit_preprocessor_branch
from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.values import Value, call, call_verbatim, fma, where
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float, is_float64

POCL_RULES = ExpansionRegistry()
OTHER_RUNTIME_RULES = ExpansionRegistry()


def _call_builtin(name: str, x: Value) -> Value:
    return call_verbatim(f"device_{name}", f"return {name}(x);", x=x)


@POCL_RULES.register("fmod", when=is_float)
def _fmod_by_fma(a: Value, b: Value) -> Value:
    """PoCL's `fmod` is slow, and may never return for float64 vectors. For a small quotient, one FMA is exact."""
    x, y = abs(a), abs(b)
    quotient = call("trunc", x / y)
    remainder = fma(-quotient, y, x)
    result = call("copysign", where(remainder < 0, remainder + y, remainder), a)  # if the quotient was rounded up
    needs_builtin = ~((quotient < 2.0**23) & (y < math.inf))
    return where(call_any_lane(needs_builtin), where(needs_builtin, call_per_lane("fmod", a=a, b=b), result), result)


# On vectors, it may overflow where it should underflow.
POCL_RULES.register("pow", when=is_float64, inline=True)(lambda a, b: call_per_lane("pow", a=a, b=b))


@OTHER_RUNTIME_RULES.register("fmod", when=is_float)
def _fmod(a: Value, b: Value) -> Value:
    """Intel's `fmod(x, x)` returns `x` for a subnormal."""
    return where(abs(a).eq(abs(b)) & b.ne(0), a * 0, call_verbatim("device_fmod", "return fmod(a, b);", a=a, b=b))


@POCL_RULES.register("exp", when=is_float64)
def _exp(x: Value) -> Value:
    """PoCL's `exp` overflows slightly too early, as do its `sinh` and `cosh`."""
    large = x > 709
    result = _call_builtin("exp", where(large, x - 1, x))
    return where(large, result * math.e, result)


def _compute_half_exp(a: Value) -> Value:
    """Return `exp(a) / 2` without overflowing before the result does."""
    root = _call_builtin("exp", a * 0.5)
    return root * 0.5 * root


@POCL_RULES.register("sinh", when=is_float64)
def _sinh(x: Value) -> Value:
    return where(abs(x) > 709, call("copysign", _compute_half_exp(abs(x)), x), _call_builtin("sinh", x))


@POCL_RULES.register("cosh", when=is_float64)
def _cosh(x: Value) -> Value:
    return where(abs(x) > 709, _compute_half_exp(abs(x)), _call_builtin("cosh", x))


def _round_by_builtin(op: str, builtin: str, x: Value) -> Value:
    name = f"__builtin_elementwise_{builtin}"
    return call_verbatim(
        op, emit_preprocessor_branch(f"__has_builtin({name})", f"{name}(x)", f"return {OPS[op].c_name}(x);"), x=x
    )


for _op, _builtin in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven"}.items():
    POCL_RULES.register(_op, when=is_float, inline=True)(partial(_round_by_builtin, _op, _builtin))
