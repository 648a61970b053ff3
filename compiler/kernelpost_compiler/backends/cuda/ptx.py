"""The inline PTX of the tensor-core matmul. Every instruction here needs sm_80."""

from collections.abc import Sequence

from kernelpost_compiler.ir.kernel import InlineCode
from kernelpost_compiler.ir.values import Function, Value, Var, call_verbatim
from kernelpost_schemas.dtypes import DType

_CONSTRAINTS = {DType.FLOAT32: "f", DType.INT32: "r", DType.UINT32: "r", DType.UINT16: "h", DType.UINT64: "l"}
MMA_SHAPES = {
    (DType.FLOAT16, DType.FLOAT16): "m16n8k16.row.col.f32.f16.f16.f32",
    (DType.BFLOAT16, DType.BFLOAT16): "m16n8k16.row.col.f32.bf16.bf16.f32",
    (DType.INT8, DType.INT8): "m16n8k32.row.col.s32.s8.s8.s32",
    (DType.INT8, DType.UINT8): "m16n8k32.row.col.s32.s8.u8.s32",
    (DType.UINT8, DType.INT8): "m16n8k32.row.col.s32.u8.s8.s32",
    (DType.UINT8, DType.UINT8): "m16n8k32.row.col.s32.u8.u8.s32",
}
"""The shape and types of `mma.sync` for each pair of operand types. All have the same fragments, counted in bytes."""
MMA_DEPTH_BYTES = 32


def make_instruction(
    text: str, *, updated: Sequence[Value] = (), addressed: Sequence[Var] = (), inputs: Sequence[Value] = ()
) -> InlineCode:
    """Return the PTX `text` as a statement that may access memory. Each operand's register class follows its type.

    `%0`, `%1`, ... count the `updated` variables, then the addresses of the `addressed` ones, then the `inputs`.
    """
    operands = [f'"+{_CONSTRAINTS[value.dtype]}"(' for value in updated]
    operands += ['"l"(&'] * len(addressed) + [f'"{_CONSTRAINTS[value.dtype]}"(' for value in inputs]
    operands = [f"{prefix}{{{index}}})" for index, prefix in enumerate(operands)]
    sections = ", ".join(operands[: len(updated)]), ", ".join(operands[len(updated) :])
    escaped = text.replace("{", "{{").replace("}", "}}")
    template = f'asm volatile("{escaped}" : {sections[0]} : {sections[1]} : "memory");'
    return InlineCode(template, (*updated, *addressed, *inputs))


COMMIT_COPIES = InlineCode('asm volatile("cp.async.commit_group;" ::: "memory");', ())


def make_shared_address(result: Var, pointer: Value) -> InlineCode:
    """Assign the 32-bit shared-memory address of `pointer` to `result`."""
    return InlineCode("{0} = (int)__cvta_generic_to_shared({1});", (result, pointer))


def make_opaque_value(variable: Var) -> InlineCode:
    """Hide how the integer `variable` was computed, so that the compiler does not recompute it in a loop."""
    return InlineCode(f'asm volatile("" : "+{"l" if variable.dtype.bits == 64 else "r"}"({{0}}));', (variable,))


def make_async_copy(target: Value, source: Value, size: Value) -> InlineCode:
    """Start filling 16 bytes of shared memory with `size` bytes of global memory, followed by zeros."""
    text = 'asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"({0}), "l"({1}), "r"({2}));'
    return InlineCode(text, (target, source, size))


def make_copy_wait(pending: int) -> InlineCode:
    """Wait until at most `pending` committed groups of copies are in flight."""
    return InlineCode(f'asm volatile("cp.async.wait_group {pending};" ::: "memory");', ())


def make_ldmatrix(registers: Sequence[Var], address: Value, transposed: bool) -> InlineCode:
    """Load four 8 by 8 matrices of 16-bit elements. Each lane supplies the address of one row."""
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 " + "{{%0, %1, %2, %3}}, [%4];"
    operands = '"=r"({0}), "=r"({1}), "=r"({2}), "=r"({3}) : "r"({4})'
    return InlineCode(f'asm volatile("{instruction}" : {operands});', (*registers, address))


def make_mma(
    totals: Sequence[Var], a: Sequence[Var], b: Sequence[Var], dtype: DType, b_dtype: DType | None = None
) -> InlineCode:
    """Add the product of a 16-row and an 8-column fragment to `totals`. `b_dtype` is `dtype` unless it is given."""
    shape = MMA_SHAPES[dtype, b_dtype or dtype]
    registers = "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}}"
    outputs = ", ".join(f'"+{_CONSTRAINTS[total.dtype]}"({{{number}}})' for number, total in enumerate(totals))
    inputs = ", ".join(f'"r"({{{number}}})' for number in range(4, 10))
    instruction = f"mma.sync.aligned.{shape} {registers};"
    return InlineCode(f'asm volatile("{instruction}"\n    : {outputs} : {inputs});', (*totals, *a, *b))


def approximate_exp2(x: Value) -> Value:
    """Return 2 to the float32 `x` within 2 ULP, and 0 in place of a subnormal."""
    return call_verbatim("approximate_exp2", 'asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));\nreturn x;', x=x)


def pack_pair(low: Value, high: Value, dtype: DType) -> Value:
    """Round two float32 values to `dtype`, which is float16 or bfloat16, and return them as one register."""
    kind = "f16" if dtype is DType.FLOAT16 else "bf16"
    body = f'uint pair;\nasm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));\nreturn pair;'
    params = (Var(DType.FLOAT32, 1, "low"), Var(DType.FLOAT32, 1, "high"))
    return Function(f"pack_{dtype}_pair", params, DType.UINT32, 1, body)(low, high)


def unpack_pair(pair: Value, position: int, dtype: DType) -> Value:
    """Return the element at `position`, 0 or 1, of a result of `pack_pair`, as a float32."""
    if dtype is DType.BFLOAT16:
        return (pair & 0xFFFF0000 if position else pair << 16).bitcast(DType.FLOAT32)
    return (pair >> 16 if position else pair).cast(DType.UINT16).bitcast(dtype).cast(DType.FLOAT32)
