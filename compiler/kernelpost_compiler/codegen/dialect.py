"""The interface through which the printer spells a language. The base class prints kernel IR itself, for traces.

Invariant: the operand texts that a method receives need no further parentheses.
"""

from collections.abc import Sequence

from kernelpost_compiler.ir.kernel import Kernel
from kernelpost_compiler.ir.values import Buffer, Call, Var
from kernelpost_schemas.dtypes import DType

C_TYPES = {
    DType.BOOL: "bool",
    DType.INT8: "char",
    DType.INT16: "short",
    DType.INT32: "int",
    DType.INT64: "long",
    DType.UINT8: "uchar",
    DType.UINT16: "ushort",
    DType.UINT32: "uint",
    DType.UINT64: "ulong",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}


class Dialect:
    """Subclasses override what their language spells differently. One instance prints one source file."""

    is_c = False
    """Whether C's rules hold: literals carry suffixes, and narrow integers are promoted."""
    long_suffix = "l"
    helper_prefix = ""
    barrier = "barrier();"

    def format_prelude(self, body: str) -> str:
        """Return the text that must precede `body`, the helpers and kernels of the file."""
        return ""

    def format_type(self, dtype: DType, lanes: int = 1) -> str:
        return f"{dtype}x{lanes}" if lanes > 1 else dtype

    def format_kernel_head(self, kernel: Kernel) -> str:
        return f"kernel<{', '.join(map(str, kernel.block))}> {kernel.name}"

    def format_pointer(self, buffer: Buffer, written: bool) -> str:
        return f"{self.format_type(buffer.dtype)} *{buffer.name}"

    def format_tensor_map(self, parameter: Var) -> str:
        return f"tensor_map {parameter.name}"

    def format_array(self, buffer: Buffer) -> str:
        return f"{buffer.space} {self.format_type(buffer.dtype)} {buffer.name}[{buffer.length}];"

    def format_call(self, value: Call, args: Sequence[str]) -> str:
        """Spell any operation that is not a C operator."""
        if value.op in ("cast", "bitcast", "saturate", "broadcast", "ramp"):
            return f"{value.op}<{self.format_type(value.dtype, value.lanes)}>({', '.join(args)})"
        return f"{value.op}({', '.join(args)})" if args else value.op

    def format_mask(self, text: str, source: DType, target: DType, lanes: int) -> str:
        """Convert a vector condition that comparing `source` values produced to the form that selects `target`
        values.
        """
        return text

    def format_lanes(self, vector: str, chosen: tuple[int, ...]) -> str:
        return f"{vector}.s{''.join(f'{lane:x}' for lane in chosen)}"

    def format_vector_load(self, buffer: Buffer, address: str, lanes: int, aligned: bool) -> str:
        return f"load<{self.format_type(buffer.dtype, lanes)}>({address})"

    def format_vector_store(
        self, buffer: Buffer, address: str, value: str, lanes: int, aligned: bool, streaming: bool
    ) -> str:
        return f"store({address}, {value});"

    def format_copy(self, target: Buffer, target_address: str, source: Buffer, source_address: str, length: int) -> str:
        return f"copy<{length}>({target_address}, {source_address});"
