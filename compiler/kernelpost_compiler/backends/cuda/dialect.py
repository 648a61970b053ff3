"""The CUDA C++ dialect.

Invariant: the source includes no header, so it compiles quickly and with any toolkit.
"""

import math
from collections.abc import Sequence

from kernelpost_compiler.codegen.dialect import C_TYPES, Dialect
from kernelpost_compiler.ir.kernel import Kernel
from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.values import Buffer, Call, Var
from kernelpost_schemas.dtypes import DType

PRELUDE = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long ulong;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
"""
TENSOR_MAP_TYPE = "struct alignas(64) TensorMap { ulong words[16]; };\n"
_TYPES = C_TYPES | {DType.INT8: "signed char", DType.INT64: "long long"}
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}
_FROM_BITS = {DType.FLOAT32: "__uint_as_float", DType.FLOAT64: "__longlong_as_double"}
_TO_BITS = {DType.FLOAT32: "__float_as_uint", DType.FLOAT64: "__double_as_longlong"}


class CudaDialect(Dialect):
    is_c = True
    long_suffix = "ll"
    helper_prefix = "__device__ __forceinline__ "
    barrier = "__syncthreads();"

    def format_prelude(self, body: str) -> str:
        return PRELUDE + TENSOR_MAP_TYPE * ("__grid_constant__" in body)

    def format_type(self, dtype: DType, lanes: int = 1) -> str:
        assert lanes == 1, "vectors are scalarized first"
        return _TYPES[dtype]

    def format_kernel_head(self, kernel: Kernel) -> str:
        bounds = ", ".join(str(bound) for bound in (math.prod(kernel.block), kernel.resident_blocks) if bound)
        cluster = f"__cluster_dims__({kernel.cluster_size}, 1, 1) " * (kernel.cluster_size > 1)
        return f'extern "C" __global__ void __launch_bounds__({bounds}) {cluster}{kernel.name}'

    def format_tensor_map(self, parameter: Var) -> str:
        return f"const __grid_constant__ TensorMap {parameter.name}"

    def format_pointer(self, buffer: Buffer, written: bool) -> str:
        return f"{'' if written else 'const '}{self.format_type(buffer.dtype)} *__restrict__ {buffer.name}"

    def format_array(self, buffer: Buffer) -> str:
        space = "" if buffer.space == "private" else "__shared__ " if buffer.length else "extern __shared__ "
        alignment = 16 if buffer.length else 1024  # TMA's swizzle repeats every 1,024 bytes
        return f"{space}__align__({alignment}) {self.format_type(buffer.dtype)} {buffer.name}[{buffer.length or ''}];"

    def format_call(self, value: Call, args: Sequence[str]) -> str:
        result_cast, arguments = f"({self.format_type(value.dtype)})", ", ".join(args)
        match value.op:
            case "cast":
                return f"{result_cast}({arguments})"
            case "bitcast" if value.dtype.is_float:
                return f"{_FROM_BITS[value.dtype]}({arguments})"
            case "bitcast":
                return f"{result_cast}{_TO_BITS[value.args[0].dtype]}({arguments})"
            case "count_bits":
                return f"{result_cast}{'__popcll' if value.dtype.bits == 64 else '__popc'}({arguments})"
            case "shuffle_xor":
                return f"{result_cast}__shfl_xor_sync(0xffffffff, {arguments})"
            case "min" | "max":
                return f"{result_cast if value.dtype.bits < 32 else ''}{value.op}({arguments})"
        return f"{OPS[value.op].c_name}{'f' * (value.dtype is DType.FLOAT32)}({arguments})" if args else value.op

    def format_copy(self, target: Buffer, target_address: str, source: Buffer, source_address: str, length: int) -> str:
        word = _WORDS[length * target.dtype.itemsize]
        if target.space == "shared" and word == "uint4":  # NVRTC would split it in four, and leave ptxas to join them
            words = ", ".join(f'"r"(((const uint *)({source_address}))[{index}])' for index in range(4))
            address = f'"r"((uint)__cvta_generic_to_shared({target_address}))'
            return f'asm volatile("st.shared.v4.b32 [%0], {{%1, %2, %3, %4}};" :: {address}, {words} : "memory");'
        return f"*({word} *)({target_address}) = *(const {word} *)({source_address});"
