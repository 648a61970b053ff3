"""The arithmetic of the CPU matmul: one term per lane, or with AVX-512 dot products two 16-bit terms or four bytes.

Invariant: every variant gives the sum that plain FMA would, up to the order of additions, subnormals included.
"""

import operator
from collections.abc import Sequence
from functools import cache, reduce

from kernelpost_compiler.analysis.contraction import Contraction, get_byte_source, get_narrow_source
from kernelpost_compiler.ir.exprs import cast
from kernelpost_compiler.ir.tensor import Expr
from kernelpost_compiler.ir.values import Function, Value, Var, constant, fma, join
from kernelpost_compiler.target import Target
from kernelpost_compiler.templates.matmul import multiply_add
from kernelpost_schemas.dtypes import DType

LANES = 16
U32, F32 = DType.UINT32, DType.FLOAT32


class Arithmetic:
    """Plain FMA. In general, operands are packed as words that each hold `terms_per_word` consecutive terms."""

    terms_per_word = 1
    bias = 0
    """Added bytewise to each word of `a`. The sums must start from minus its contribution."""

    def __init__(self, total: DType) -> None:
        self.total = self.word = total

    def narrow_operand(self, value: Expr) -> Expr:
        """Return the operand in the type in which it is packed."""
        return value

    def interleave_terms(self, terms: Sequence[Value]) -> Value:
        """Return words whose i-th term comes from `terms[i]`."""
        return terms[0]

    def concatenate_terms(self, parts: Sequence[Value]) -> Value:
        """Return words from `parts`, consecutive vectors that run along k."""
        return parts[0]

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return multiply_add(left, right, total)


class _PackedArithmetic(Arithmetic):
    terms_per_word, bits = 2, DType.UINT16
    instruction: str

    def __init__(self, total: DType) -> None:
        self.total, self.word = total, U32

    def interleave_terms(self, terms: Sequence[Value]) -> Value:
        low, *others = (term.bitcast(self.bits).cast(U32) for term in terms)
        return reduce(operator.or_, [term << self.bits.bits * position for position, term in enumerate(others, 1)], low)

    def concatenate_terms(self, parts: Sequence[Value]) -> Value:
        if parts[0].lanes == 1:
            return self.interleave_terms(parts)
        parts = parts if parts[0].lanes >= self.terms_per_word else [join(parts)]
        return join([_make_word_cast(self.bits, part.lanes)(part.bitcast(self.bits)) for part in parts])

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return _make_dot_product(self.instruction, self.total)(left.broadcast(LANES), right, total)


class BytePairs(_PackedArithmetic):
    """Bytes that are widened to int16, for `vpdpwssd`."""

    instruction = "vpdpwssd"

    def narrow_operand(self, value: Expr) -> Expr:
        return cast(get_byte_source(value) or value, DType.INT16)


class ByteQuads(_PackedArithmetic):
    """`vpdpbusd`, which takes unsigned bytes from `a` and signed bytes from `b`."""

    terms_per_word, bits, instruction = 4, DType.UINT8, "vpdpbusd"

    def __init__(self, total: DType, left: DType) -> None:
        super().__init__(total)
        self.bias = 0x80808080 if left is DType.INT8 else 0

    def narrow_operand(self, value: Expr) -> Expr:
        return get_byte_source(value) or value


class BfloatPairs(_PackedArithmetic):
    """`vdpbf16ps`. It flushes subnormals, so blocks with a value small enough to produce one use FMA instead."""

    instruction = "vdpbf16ps"
    SMALLEST_SAFE_BITS = 127 - 56 << 7
    """The bits of 2^-56. A product of two such numbers has its last bit at 2^-126, and so has any sum of those."""
    INITIAL_MINIMUM = constant(2**32 - 1, U32, LANES)

    def narrow_operand(self, value: Expr) -> Expr:
        return get_narrow_source(value) or value

    def update_minimum(self, minimum: Value, words: Value) -> Value:
        """Track the minimum of `2 * magnitude - 1` in each half of a word. Zero wraps to the maximum, and so is
        ignored.
        """
        return _UPDATE_MINIMUM(minimum, join([words] * (LANES // words.lanes)))

    def has_small_magnitude(self, minimum: Value) -> Value:
        return ((minimum & 0xFFFF) < 2 * self.SMALLEST_SAFE_BITS - 1) | (
            minimum >> 16 < 2 * self.SMALLEST_SAFE_BITS - 1
        )

    def multiply_add_exactly(self, left: Value, right: Value, total: Value) -> Value:
        total = fma((left << 16).bitcast(F32), (right << 16).bitcast(F32), total)
        return fma((left & 0xFFFF0000).bitcast(F32), (right & 0xFFFF0000).bitcast(F32), total)


def select_arithmetic(contraction: Contraction, target: Target) -> Arithmetic:
    """Return the fastest arithmetic that `target` has for the operands of `contraction`."""
    if target.has_avx512_dot_product and target.vector_bytes == 4 * LANES:
        operands = contraction.a.value, contraction.b.value
        if all((narrow := get_narrow_source(value)) and narrow.dtype is DType.BFLOAT16 for value in operands):
            return BfloatPairs(contraction.dtype)
        left, right = map(get_byte_source, operands)
        if contraction.dtype is DType.INT32 and left and right:
            return (
                ByteQuads(contraction.dtype, left.dtype) if right.dtype is DType.INT8 else BytePairs(contraction.dtype)
            )
    return Arithmetic(contraction.dtype)


@cache
def _make_word_cast(dtype: DType, lanes: int) -> Function:
    words = lanes * dtype.itemsize // 4
    body = f"return as_uint{words if words > 1 else ''}(terms);"
    return Function(f"words_of_{dtype}x{lanes}", (Var(dtype, lanes, "terms"),), U32, words, body)


@cache
def _make_dot_product(instruction: str, total: DType) -> Function:
    params = Var(U32, LANES, "a"), Var(U32, LANES, "b"), Var(total, LANES, "total")
    body = f'__asm__("{instruction} %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));\nreturn total;'
    return Function(f"add_products_{instruction}", params, total, LANES, body)


_UPDATE_MINIMUM = Function(
    "least_magnitudes",
    (Var(U32, LANES, "least"), Var(U32, LANES, "words")),
    U32,
    LANES,
    '__asm__("vpaddw %1, %1, %1; vpaddw %2, %1, %1; vpminuw %1, %0, %0"\n'
    '    : "+v"(least), "+&v"(words) : "v"((uint16)(-1)));\nreturn least;',
)
