"""Chooses the element type in which tensor cores read the operands of a contraction.

Invariant: every operand value is exactly representable in that type, so all products are exact.
"""

from dataclasses import replace

from kernelpost_compiler.analysis.contraction import Contraction, Operand
from kernelpost_compiler.ir.exprs import cast, strip_names, zero
from kernelpost_compiler.ir.tensor import Branch, Cast, Const, Expr
from kernelpost_schemas.dtypes import DType

HALF_TYPES = (DType.FLOAT16, DType.BFLOAT16)


def get_source(value: Expr) -> Expr:
    """Return `value` before it was widened, with zero wherever `value` is zero because of a filter."""
    match strip_names(value):
        case Cast(dtype=dtype, value=inner) if _is_exact_widening(inner.dtype, dtype):
            return get_source(inner)
        case Branch(condition=condition, then=then, otherwise=Const(value=0)):
            source = get_source(then)
            return Branch(source.dtype, condition, source, zero(source.dtype))
        case stripped:
            return stripped


def _is_exact_widening(source: DType, dtype: DType) -> bool:
    if source.bits == 8:
        return dtype in (*HALF_TYPES, DType.FLOAT32) or (dtype is DType.INT32 and source.is_integer)
    return source in HALF_TYPES and dtype is DType.FLOAT32


def convert_to_halves(contraction: Contraction) -> Contraction | None:
    """Return a float32 `contraction` with both operands widened from one 16-bit float type, if that is exact.

    Both of those types hold every 8-bit value. fp8 is multiplied that way because the tensor cores' own fp8
    instructions accumulate with too few bits.
    """
    sources = [get_source(operand.value) for operand in (contraction.a, contraction.b)]
    wider_types = {source.dtype for source in sources if source.dtype.bits > 8} or {DType.FLOAT16}
    dtype = wider_types.pop()
    if contraction.dtype is not DType.FLOAT32 or wider_types or dtype not in HALF_TYPES:
        return None

    def convert(operand: Operand, source: Expr) -> Operand:
        half = source if source.dtype is dtype else cast(cast(source, DType.FLOAT32), dtype)
        return replace(operand, value=cast(half, DType.FLOAT32))

    return replace(contraction, a=convert(contraction.a, sources[0]), b=convert(contraction.b, sources[1]))
