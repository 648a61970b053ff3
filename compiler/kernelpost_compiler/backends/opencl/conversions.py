"""float16 conversions and arithmetic through OpenCL's built-in functions. Other narrow floats use integer code."""

from dataclasses import dataclass
from typing import override

from kernelpost_compiler.backends.opencl.clang import AVX512, emit_preprocessor_branch
from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.values import Value, Var, format_lane_suffix
from kernelpost_compiler.legalize.narrow_floats import FloatConversions
from kernelpost_schemas.dtypes import DType

# If LLVM sees that floats are widened halves, it compares the halves instead, one by one and ten times slower.
# It cannot see through the maximum of a value with itself, or through the conversion that suppresses exceptions.
_OPAQUE_WIDENINGS = {
    4: ("defined(__F16C__)", "__builtin_ia32_maxps({0}, {0})"),
    8: ("defined(__F16C__)", "__builtin_ia32_maxps256({0}, {0})"),
    16: (AVX512, "__builtin_ia32_vcvtph2ps512_mask(as_short16(bits), (float16)(0.0f), -1, 8)"),
}


@dataclass(frozen=True)
class OpenCLConversions(FloatConversions):
    is_native: bool
    """Whether to use the `half` type of `cl_khr_fp16`, instead of `vload_half` and `vstore_half`."""
    is_pocl: bool

    @override
    def _make_widening_body(self, narrow: DType, bits: Var) -> Value | str:
        if narrow is not DType.FLOAT16:
            return super()._make_widening_body(narrow, bits)
        width = format_lane_suffix(bits.lanes)
        if self.is_native:
            return f"return convert_float{width}(as_half{width}(bits));"
        loaded = f"vload_half{width}(0, (const half *)&bits)"
        if self.is_pocl and bits.lanes in _OPAQUE_WIDENINGS:
            condition, expression = _OPAQUE_WIDENINGS[bits.lanes]
            return emit_preprocessor_branch(condition, expression.format(loaded), f"return {loaded};")
        return f"return {loaded};"

    @override
    def _make_narrowing_body(self, narrow: DType, x: Var) -> Value | str:
        if narrow is not DType.FLOAT16:
            return super()._make_narrowing_body(narrow, x)
        width = format_lane_suffix(x.lanes)
        if self.is_native:
            return f"return as_ushort{width}(convert_half{width}_rte(x));"
        body = f"ushort{width} bits;\nvstore_half{width}_rte(x, 0, (half *)&bits);\nreturn bits;"
        if self.is_pocl and x.lanes == 16:  # PoCL's own converts eight lanes at a time
            return emit_preprocessor_branch(
                AVX512, "as_ushort16(__builtin_ia32_vcvtps2ph512_mask(x, 0, (short16)(0), -1))", body
            )
        return body

    @override
    def _make_half_arithmetic_body(self, op: str, lanes: int) -> str:
        width = format_lane_suffix(lanes)
        result = f"as_half{width}(a) {OPS[op].c_name} as_half{width}(b)"
        return f"half{width} result = {result};\nreturn as_ushort{width}(result);"
