"""Assembles the CUDA language for a target: its intrinsics, and its conversions by PTX.

Invariant: no instruction is newer than `target.arch`. Rounding to fp8 uses integer code, since its `cvt` saturates.
"""

from dataclasses import dataclass
from typing import override

from kernelpost_compiler.backends.base import Language
from kernelpost_compiler.backends.cuda import expansions
from kernelpost_compiler.backends.cuda.dialect import CudaDialect
from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.ir.intrinsics import Intrinsics
from kernelpost_compiler.ir.kernel import InlineCode
from kernelpost_compiler.ir.values import Value, Var
from kernelpost_compiler.legalize.narrow_floats import FloatConversions
from kernelpost_compiler.options import HalfStrategy
from kernelpost_compiler.target import Target
from kernelpost_schemas.dtypes import DType


class CudaIntrinsics(Intrinsics):
    shuffle_width = WARP_SIZE
    can_wait_for_blocks = True

    @override
    def make_atomic_add(self, address: Value, addend: Value, previous: Var) -> InlineCode:
        is_uint32 = addend.dtype.bits == 32
        code = "{2} = atomicAdd((uint *)({0}), {1});" if is_uint32 else "atomicAdd((ulong *)({0}), (ulong){1});"
        return InlineCode(code, (address, addend, previous))

    @override
    def make_publish(self, address: Value, word: Value) -> InlineCode:
        return InlineCode(
            'asm volatile("st.volatile.u64 [%0], %1;" :: "l"({0}), "l"({1}) : "memory");', (address, word)
        )

    @override
    def make_wait_until_published(self, address: Value, word: Var) -> InlineCode:
        code = 'do asm volatile("ld.volatile.u64 %0, [%1];" : "=l"({1}) : "l"({0}) : "memory");\nwhile ({1} == 0);'
        return InlineCode(code, (address, word))


@dataclass(frozen=True)
class CudaConversions(FloatConversions):
    has_bfloat16_conversion: bool
    has_fp8_conversion: bool

    @override
    def _make_widening_body(self, narrow: DType, bits: Var) -> Value | str:
        if narrow is DType.FLOAT16:
            return 'float x;\nasm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));\nreturn x;'
        if narrow is DType.FLOAT8_E5M2:  # it is the high byte of a float16
            return self.make_widening(DType.FLOAT16, 1)(bits.cast(DType.UINT16) << 8)
        if narrow is DType.FLOAT8_E4M3FN and self.has_fp8_conversion:
            instructions = "{ .reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 pair, %1; "
            instructions += "mov.b32 {low, high}, pair; cvt.f32.f16 %0, low; }"
            return f'float x;\nasm("{instructions}" : "=f"(x) : "h"((ushort)bits));\nreturn x;'
        return super()._make_widening_body(narrow, bits)

    @override
    def _make_narrowing_body(self, narrow: DType, x: Var) -> Value | str:
        if narrow is DType.FLOAT16 or (narrow is DType.BFLOAT16 and self.has_bfloat16_conversion):
            ptx_type = "f16" if narrow is DType.FLOAT16 else "bf16"
            return f'ushort bits;\nasm("cvt.rn.{ptx_type}.f32 %0, %1;" : "=h"(bits) : "f"(x));\nreturn bits;'
        return super()._make_narrowing_body(narrow, x)

    @override
    def _make_half_arithmetic_body(self, op: str, lanes: int) -> str:
        return f'ushort bits;\nasm("{op}.rn.f16 %0, %1, %2;" : "=h"(bits) : "h"(a), "h"(b));\nreturn bits;'


def make_cuda_language(target: Target, f16: HalfStrategy) -> Language:
    has_sm80 = target.arch >= 80
    conversions = CudaConversions(has_bfloat16_conversion=has_sm80, has_fp8_conversion=target.arch >= 89)
    return Language(
        make_dialect=CudaDialect,
        intrinsics=CudaIntrinsics(),
        conversions=FloatConversions() if f16 == "software" else conversions,
        expansions=(expansions.SM80_RULES, expansions.RULES) if has_sm80 else (expansions.RULES,),
        allocation_multiple=16,  # NVRTC may widen adjacent loads into one aligned vector load
    )
