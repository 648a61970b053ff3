"""Carries a float32 operand as a sum of bfloat16 terms that keeps all 24 bits, for the tensor cores.

Operands are first scaled by `OPERAND_SCALE`, so that the terms of even a subnormal are exact.

Invariant: a result that the scaling, an infinity or a NaN makes non-finite is recomputed as the spec wrote it.
"""

from dataclasses import replace

from kernelpost_compiler.analysis.contraction import Contraction, Scaling
from kernelpost_compiler.backends.cuda.operand_types import get_source
from kernelpost_compiler.ir.exprs import apply, cast
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Const, Expr
from kernelpost_schemas.dtypes import DType

OPERAND_SCALE = 2.0**24
MAX_TERMS = 3
MIN_EXTENTS = (128, 128, 256)
"""Of m, n and k. In a smaller product, splitting the operands costs more than the tensor cores save."""
MIN_MULTIPLICATIONS = 2**29


def is_worth_splitting(contraction: Contraction, sizes: Sizes) -> bool:
    extents = [sizes(group.count) for group in (contraction.a.axes, contraction.b.axes, contraction.k)]
    is_large = sizes(contraction.batch.count) * extents[0] * extents[1] * extents[2] >= MIN_MULTIPLICATIONS
    is_thick = all(extent >= minimum for extent, minimum in zip(extents, MIN_EXTENTS, strict=True))
    return is_large and is_thick


def require_finite_results(contraction: Contraction) -> Contraction:
    """Return `contraction` with a scaling, which makes the epilogue recompute every result that is not finite."""
    return replace(contraction, scaling=contraction.scaling or Scaling("mul", Const(DType.FLOAT32, 1.0)))


def split_into_terms(value: Expr) -> list[Expr]:
    """Return bfloat16 values, the largest first, whose sum is exactly the float32 `value` times `OPERAND_SCALE`."""
    source_type = get_source(value).dtype
    term_count = {DType.FLOAT32: MAX_TERMS, DType.FLOAT16: 2}.get(source_type, 1)
    remainder: Expr = apply("mul", value, Const(DType.FLOAT32, OPERAND_SCALE))
    terms = []
    for _ in range(term_count):
        terms.append(cast(remainder, DType.BFLOAT16))
        remainder = apply("sub", remainder, cast(terms[-1], DType.FLOAT32))
    return terms


def get_term_pairs(a_count: int, b_count: int) -> list[tuple[int, int]]:
    """Return the indices of the terms to multiply, the smallest products first. The omitted ones are below an ULP."""
    pairs = [(a, b) for a in range(a_count) for b in range(b_count) if a + b < MAX_TERMS]
    return sorted(pairs, key=sum, reverse=True)
