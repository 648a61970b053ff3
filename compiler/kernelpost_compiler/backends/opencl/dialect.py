"""The OpenCL C 1.2 dialect.

Invariant: floating-point contraction is off, and a vector of bools is a vector of ints with all bits set or none.
"""

import re
from collections.abc import Sequence

from kernelpost_compiler.codegen.dialect import C_TYPES, Dialect
from kernelpost_compiler.ir.kernel import Kernel
from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.values import Buffer, Call, format_lane_suffix
from kernelpost_schemas.dtypes import DType

_SPACES = {"global": "global ", "shared": "local ", "private": ""}
_INDEX_FUNCTIONS = {"blockIdx": "get_group_id", "threadIdx": "get_local_id"}


class OpenCLDialect(Dialect):
    is_c = True
    helper_prefix = "static inline "
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"

    def __init__(self, *, is_pocl: bool, array_alignment: int) -> None:
        self.is_pocl, self.array_alignment = is_pocl, array_alignment
        self._unaligned_types: set[str] = set()

    def format_prelude(self, body: str) -> str:
        lines = ["#pragma OPENCL FP_CONTRACT OFF"]
        if self.is_pocl:  # it warns of each call with a vector that is wider than a register
            lines.append('#pragma clang diagnostic ignored "-Wpsabi"')
        if re.search(r"\bdouble\d*\b", body):
            lines.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        if re.search(r"\bas_half\d*\(|\bconvert_half\d*_rte\(", body):
            lines.append("#pragma OPENCL EXTENSION cl_khr_fp16 : enable")
        lines += [
            f"typedef {name} __attribute__((aligned(1))) unaligned_{name};" for name in sorted(self._unaligned_types)
        ]
        return "\n".join(lines) + "\n"

    def format_type(self, dtype: DType, lanes: int = 1) -> str:
        return f"int{lanes}" if dtype is DType.BOOL and lanes > 1 else C_TYPES[dtype] + format_lane_suffix(lanes)

    def format_kernel_head(self, kernel: Kernel) -> str:
        return f"kernel __attribute__((reqd_work_group_size({', '.join(map(str, kernel.block))}))) void {kernel.name}"

    def format_pointer(self, buffer: Buffer, written: bool) -> str:
        return f"global {'' if written else 'const '}{self.format_type(buffer.dtype)} *restrict {buffer.name}"

    def format_array(self, buffer: Buffer) -> str:
        declared = f"{_SPACES[buffer.space]}{self.format_type(buffer.dtype)} {buffer.name}[{buffer.length}]"
        return f"{declared} __attribute__((aligned({self.array_alignment})));"

    def format_call(self, value: Call, args: Sequence[str]) -> str:
        result, arguments = self.format_type(value.dtype, value.lanes), ", ".join(args)
        match value.op.split("."):
            case ["shuffle", *chosen]:
                return self._format_shuffle(value, arguments, ", ".join(chosen))
            case [level, dimension]:
                return f"(uint){_INDEX_FUNCTIONS[level]}({'xyz'.index(dimension)})"
            case ["cast"] if value.lanes > 1:
                return self._format_conversion(arguments, value.args[0].dtype, value.dtype, value.lanes)
            case ["broadcast" | "join"] if value.dtype is DType.BOOL:
                masks = [
                    text if arg.lanes > 1 else f"-(int)({text})" for arg, text in zip(value.args, args, strict=True)
                ]
                return f"({result})({', '.join(masks)})"
            case ["cast" | "broadcast" | "join"]:
                return f"({result})({arguments})"
            case ["ramp"]:
                return f"({result})({', '.join(map(str, range(value.lanes)))})"
            case ["bitcast"]:
                return f"as_{result}({arguments})"
            case ["count_bits"]:
                return f"popcount({arguments})"
        return f"{OPS[value.op].c_name if value.op in OPS else value.op}({arguments})"

    def _format_shuffle(self, value: Call, operands: str, chosen: str) -> str:
        if self.is_pocl:
            return f"__builtin_shufflevector({operands}, {chosen})"
        mask = DType.UINT32 if value.dtype is DType.BOOL else value.dtype.unsigned
        return f"shuffle2({operands}, ({self.format_type(mask, value.lanes)})({chosen}))"

    def _format_conversion(self, text: str, source: DType, target: DType, lanes: int) -> str:
        result = self.format_type(target, lanes)
        if source.is_integer and target.is_integer and source.bits == target.bits:
            return f"as_{result}({text})"
        return f"__builtin_convertvector({text}, {result})" if self.is_pocl else f"convert_{result}({text})"

    def format_mask(self, text: str, source: DType, target: DType, lanes: int) -> str:
        source, target = (DType.INT32 if dtype is DType.BOOL else dtype.signed for dtype in (source, target))
        return text if source is target else self._format_conversion(text, source, target, lanes)

    def _format_vector_pointer(self, buffer: Buffer, address: str, lanes: int, aligned: bool, const: str = "") -> str:
        name = self.format_type(buffer.dtype, lanes)
        if not aligned:
            self._unaligned_types.add(name)
        return f"({_SPACES[buffer.space]}{const}{'' if aligned else 'unaligned_'}{name} *)({address})"

    def format_vector_load(self, buffer: Buffer, address: str, lanes: int, aligned: bool) -> str:
        if aligned or self.is_pocl:  # PoCL's vload and vstore move narrow elements one by one
            return f"(*{self._format_vector_pointer(buffer, address, lanes, aligned, 'const ')})"
        return f"vload{lanes}(0, {address})"

    def format_vector_store(
        self, buffer: Buffer, address: str, value: str, lanes: int, aligned: bool, streaming: bool
    ) -> str:
        if streaming and self.is_pocl:
            # LLVM drops the hint where it merges two branches' stores, and a line that gets both kinds is very slow.
            pointer = self._format_vector_pointer(buffer, address, lanes, aligned)
            return f'__builtin_nontemporal_store({value}, {pointer}); __asm__ volatile("");'
        if aligned or self.is_pocl:
            return f"*{self._format_vector_pointer(buffer, address, lanes, aligned)} = {value};"
        return f"vstore{lanes}({value}, 0, {address});"

    def format_copy(self, target: Buffer, target_address: str, source: Buffer, source_address: str, length: int) -> str:
        return self.format_vector_store(
            target, target_address, self.format_vector_load(source, source_address, length, True), length, True, False
        )
