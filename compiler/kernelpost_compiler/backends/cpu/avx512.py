"""AVX-512 instructions for math primitives and for rounding to bfloat16, as PoCL can reach them.

Invariant: each gives the same bits as the portable code that it replaces.
"""

from kernelpost_compiler.backends.cpu.math.exponentials import scale_by_power_of_two
from kernelpost_compiler.backends.cpu.math.logarithms import get_exponent, get_mantissa
from kernelpost_compiler.backends.opencl.clang import AVX512, emit_preprocessor_branch
from kernelpost_compiler.ir.values import Function, Value, Var, call_verbatim, where
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32
from kernelpost_compiler.legalize.narrow_floats import narrow_to_bits
from kernelpost_schemas.dtypes import DType

POCL_RULES = ExpansionRegistry()


def call_avx512(instruction: str, operands: str, portable: Value, **args: Value) -> Value:
    """Apply an AVX-512 `instruction` to 16 lanes where it is available. It must give the same value as `portable`."""
    if portable.lanes != 16:
        return portable
    expression = f"__builtin_ia32_{instruction}512_mask({operands}, (float16)(0.0f), -1, 4)"
    return call_verbatim(
        f"v{instruction}", emit_preprocessor_branch(AVX512, expression, "return portable;"), **args, portable=portable
    )


@POCL_RULES.register("scale", when=is_float32)
def _scale_by_avx512(x: Value, power: Value) -> Value:
    return call_avx512("scalefps", "x, power", scale_by_power_of_two(x, power), x=x, power=power)


@POCL_RULES.register("mantissa", when=is_float32)
def _mantissa_by_avx512(x: Value) -> Value:
    return call_avx512("getmantps", "x, 11", get_mantissa(x), x=x)  # 11 asks for this range, and NaN below zero


@POCL_RULES.register("exponent", when=is_float32)
def _exponent_by_avx512(x: Value) -> Value:
    return call_avx512("getexpps", "x", get_exponent(x), x=x)


def round_to_bfloat16(x: Var) -> Value:
    """Round 16 lanes with `vcvtneps2bf16`. It flushes subnormals, so a vector that has one uses integer code."""

    def call_helper(name: str, dtype: DType, lanes: int, body: Value | str) -> Value:
        return Function(f"{name}x16", (x,), dtype, lanes, body)(x)

    instruction = 'ushort16 bits;\n__asm__("vcvtneps2bf16 %1, %0" : "=v"(bits) : "v"(x));\nreturn bits;'
    return where(
        call_helper("has_subnormal_float32", DType.BOOL, 1, "return __builtin_ia32_fpclassps512_mask(x, 0x20, -1);"),
        call_helper("to_bfloat16_exactly_", DType.UINT16, 16, narrow_to_bits(x, DType.BFLOAT16).cast(DType.UINT16)),
        call_helper("to_bfloat16_flushing_", DType.UINT16, 16, instruction),
    )
