"""The extra rounding that a kernel may apply to an operand of a matrix product.

Attention may keep fewer bits of each probability, or round it before the division by its row's sum. Under
`precision: "fast"`, any operand may be rounded to its partner's narrow type or to TF32.

Invariant: an operand that no such rule covers keeps its interval.
"""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kernelpost_compiler.ir.tensor import Apply, Cast, Expr, Program, Read
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_compiler.reference.factors import flatten_product
from kernelpost_compiler.reference.sampling import ROUNDING_SIGMA, Sampler
from kernelpost_compiler.reference.value import Rules, Value, make_interval, unbound_where
from kernelpost_schemas.dtypes import DType

TF32_EPSILON = 2.0**-10
PROBABILITY_EXTRA_BITS = 8
"""Attention keeps this many more bits of each probability than the widest float output has."""


class OperandRounding(NamedTuple):
    """The largest error of an operand `x` is `relative * abs(x) + absolute`. Past `limit`, it may overflow."""

    relative: float
    absolute: float = 0
    limit: float = np.inf

    def widen_interval(self, value: Value, sampler: Sampler | None) -> Value:
        magnitude = np.maximum(np.abs(value.low), np.abs(value.high))
        error = np.where(np.isfinite(magnitude) & (magnitude > 0), self.relative * magnitude + self.absolute, 0)
        widened = make_interval(value.best, value.low - error, value.high + error, value.maybe_nan)
        if sampler is not None:
            deviations = () if value.is_exact else sampler.get_deviations(value)
            widened = widened.with_deviations(sampler.add_noise(deviations, ROUNDING_SIGMA * error, value.best))
        return unbound_where(np.isfinite(magnitude) & (magnitude > self.limit), widened)


class OperandRules:
    """Decides how the factors of a program's sums may be rounded."""

    def __init__(self, program: Program, rules: Rules, free: FreeSymbols) -> None:
        self._rules, self._free, self._sizes = rules, free, program.sizes.keys()
        self._bodies = {stage.name: stage.body for stage in program.stages}
        output_types = [program.tensors[name].dtype for name in program.outputs]
        epsilons = [_get_epsilon(dtype) for dtype in output_types if dtype.is_float]
        self._probability_epsilon = min(epsilons, default=0) / 2**PROBABILITY_EXTRA_BITS

    def resolve_reads(self, expr: Expr) -> Expr:
        """`expr`, or the body of the stage that it merely reads. That body has the stage's own variables."""
        while isinstance(expr, Read) and expr.tensor in self._bodies:
            expr = self._bodies[expr.tensor]
        return expr

    def get_roundings(self, term: Expr, factors: Sequence[Expr]) -> list[OperandRounding | None]:
        """The permitted rounding of each of `factors`, whose product is the `term` of a sum."""
        if not self._rules.bounds or term.dtype is not DType.FLOAT32:
            return [None] * len(factors)
        # Inlining turns a sum over a stage of products into a matrix product too.
        leaves = flatten_product(self.resolve_reads(term), strict=False)
        symbols = [self._free[leaf] - self._sizes for leaf in leaves]
        if not any(a - b and b - a for a in symbols for b in symbols):
            return [None] * len(factors)
        half_types = {dtype for leaf in leaves if (dtype := _get_nominal_type(leaf)).bits == 16 and dtype.is_float}
        return [self._get_rounding(factor, half_types, 2 // len(factors)) for factor in factors]

    def _get_rounding(self, factor: Expr, half_types: set[DType], operand_count: int) -> OperandRounding | None:
        rounded_type = self._get_rounded_type(factor)
        is_probability = bool(half_types) and not self._rules.strict and self._is_probability(factor)
        if rounded_type is not None:
            # The reference rounds the quotient and a kernel its numerator, each by up to half an ULP.
            return _make_rounding(_get_epsilon(rounded_type), {rounded_type}) if is_probability else None
        if self._rules.fast:
            epsilon = max([TF32_EPSILON, *(_get_epsilon(dtype) / 2 for dtype in half_types)])
            return _make_rounding(operand_count * epsilon, half_types)
        return OperandRounding(self._probability_epsilon) if is_probability else None

    def _get_rounded_type(self, expr: Expr) -> DType | None:
        """The narrow float type whose values `expr` has: that of an input or of an explicit cast."""
        match self.resolve_reads(expr):
            case Read(dtype=dtype) | Cast(dtype=dtype, explicit=True) if dtype.is_narrow:
                return dtype
            case Cast(value=value):
                return self._get_rounded_type(value)
        return None

    def _is_probability(self, expr: Expr, depth: int = 0) -> bool:
        """Whether `expr` is an exponential, perhaps scaled or cast."""
        match self.resolve_reads(expr):
            case Cast(value=value):
                return self._is_probability(value, depth)
            case Apply(op="mul" | "div" as op, args=args) if depth < 2:
                return any(self._is_probability(arg, depth + 1) for arg in args[: 1 if op == "div" else 2])
            case Apply(op="exp"):
                return True
        return False


def _make_rounding(relative: float, types: set[DType]) -> OperandRounding:
    """A rounding that also allows for the subnormals and the overflow of `types`."""
    infos = [ml_dtypes.finfo(dtype.numpy) for dtype in types | {DType.BFLOAT16}]
    return OperandRounding(
        relative, max(float(info.smallest_subnormal) for info in infos), min(float(info.max) for info in infos)
    )


def _get_nominal_type(expr: Expr) -> DType:
    """The type of `expr` before any widening."""
    return _get_nominal_type(expr.value) if isinstance(expr, Cast) and not expr.dtype.is_narrow else expr.dtype


def _get_epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps)
