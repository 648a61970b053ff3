"""What the CPU templates gain on PoCL: Clang's intrinsics, and faster conversions of narrow floats.

Invariant: results are the same as with plain OpenCL.
"""

from dataclasses import dataclass
from typing import override

from kernelpost_compiler.backends.cpu.avx512 import round_to_bfloat16
from kernelpost_compiler.backends.opencl.clang import call_any_lane
from kernelpost_compiler.backends.opencl.conversions import OpenCLConversions
from kernelpost_compiler.backends.opencl.language import OpenCLIntrinsics
from kernelpost_compiler.ir.kernel import InlineCode
from kernelpost_compiler.ir.values import Function, Value, Var, join
from kernelpost_schemas.dtypes import DType


class PoclCpuIntrinsics(OpenCLIntrinsics):
    has_prefetch = True
    speculation_barrier = InlineCode('__asm__ volatile("");', ())

    @override
    def make_prefetch(self, address: Value, *, to_l1: bool) -> InlineCode:
        locality = 3 if to_l1 else 2
        return InlineCode(f"__builtin_prefetch((const void *)(size_t)({{0}}), 0, {locality});", (address,))

    @override
    def reduce_any(self, mask: Value) -> Value:
        return call_any_lane(mask)


@dataclass(frozen=True)
class PoclCpuConversions(OpenCLConversions):
    has_avx512_bfloat16_conversion: bool = False

    @override
    def _make_widening_body(self, narrow: DType, bits: Var) -> Value | str:
        if narrow is DType.FLOAT16 and not self.is_native and bits.lanes < 4:
            return _convert_in_four_lanes(self.make_widening(narrow, 4), bits)
        return super()._make_widening_body(narrow, bits)

    @override
    def _make_narrowing_body(self, narrow: DType, x: Var) -> Value | str:
        if narrow is DType.BFLOAT16 and x.lanes == 16 and self.has_avx512_bfloat16_conversion:
            return round_to_bfloat16(x)
        if narrow is DType.FLOAT16 and not self.is_native and x.lanes < 4:
            return _convert_in_four_lanes(self.make_narrowing(narrow, 4), x)
        return super()._make_narrowing_body(narrow, x)


def _convert_in_four_lanes(conversion: Function, value: Value) -> Value:
    """Apply a 4-lane `conversion` to fewer lanes. PoCL converts fewer with integer code, which is ten times slower."""
    return conversion(join([value] * (4 // value.lanes))).extract_lanes(*range(value.lanes))
