"""Warpgroup matrix instructions; driver/wgmma.c executes them."""

import re

from .layout import Frame
from .op import Op, handles
from .parse import BITS, Function, Group, Instruction, Name, Operand, PtxError, Variable
from .warp import ALL_LANES, emit_collective, require_sync_aligned

INPUT_TYPES = {  # K, the types that B may have, and the accumulator types
    "f16": (16, ("f16",), ("f16", "f32")),
    "bf16": (16, ("bf16",), ("f32",)),
    "tf32": (8, ("tf32",), ("f32",)),
    **dict.fromkeys(("e4m3", "e5m2"), (32, ("e4m3", "e5m2"), ("f16", "f32"))),
    **dict.fromkeys(("s8", "u8"), (32, ("s8", "u8"), ("s32",))),
}
FLOAT_WIDTHS = range(8, 257, 8)
INTEGER_WIDTHS = (8, 24, *range(16, 257, 16))


def find_registers(instruction: Instruction, operands: list[Operand]) -> list[Variable]:
    """Return the 32-bit registers among `operands` and their elements."""
    items = [item for operand in operands for item in (operand.items if isinstance(operand, Group) else (operand,))]
    symbols = [instruction.scope.find_symbol(item.text) for item in items if isinstance(item, Name)]
    return [s for s in symbols if isinstance(s, Variable) and s.space == "reg" and BITS[s.type] == 32]


def find_accumulators(function: Function) -> dict[Variable, int]:
    """Number the registers that may hold a pending result: wgmma destinations, and copies of those.

    They are kept in one C array, which wgmma.wait_group searches for placeholders.
    """
    instructions = [s for s in function.body if isinstance(s, Instruction)]
    products = [i for i in instructions if i.mnemonic.startswith("wgmma.mma_async")]
    unvisited = [register for i in products for register in find_registers(i, i.operands[:1])]
    copies: dict[Variable, list[Variable]] = {}
    for instruction in instructions if unvisited else ():
        if instruction.mnemonic.startswith(("mov.", "selp.")):
            for source in find_registers(instruction, instruction.operands[1:]):
                copies.setdefault(source, []).extend(find_registers(instruction, instruction.operands[:1]))
    indices: dict[Variable, int] = {}
    for register in unvisited:
        if register not in indices:
            indices[register] = len(indices)
            unvisited.extend(copies.get(register, ()))
    return indices


def has_spills(frame: Frame) -> bool:
    """Return whether an accumulator may be stored to local memory, as when its array is indexed at run time."""
    stores = (s for s in frame.function.body if isinstance(s, Instruction) and s.mnemonic.startswith("st."))
    return any(
        register in frame.accumulators
        for store in stores
        if not re.search(r"\.(global|shared|param)", store.mnemonic)
        for register in find_registers(store, store.operands[1:])
    )


def take_shape(op: Op) -> tuple[int, str, str, str]:
    """Consume the shape and type modifiers, and return N and the types of D, A and B."""
    shape = next(filter(None, (re.fullmatch(r"m64n(\d+)k(\d+)", modifier) for modifier in op.modifiers)), None)
    if shape is None:
        raise PtxError("unsupported form: expected a shape .m64nNkK")
    op.take_modifier(shape[0])
    d, a, b = (
        op.require_modifier("f16", "f32", "s32"),
        op.require_modifier(*INPUT_TYPES),
        op.require_modifier(*INPUT_TYPES),
    )
    n, (k, b_types, d_types) = int(shape[1]), INPUT_TYPES[a]
    widths = INTEGER_WIDTHS if d == "s32" else FLOAT_WIDTHS
    if int(shape[2]) != k or n not in widths or b not in b_types or d not in d_types:
        raise PtxError("unsupported combination of shape and types")
    return n, d, a, b


def take_immediate(op: Op, name: str, *choices: int) -> int:
    """Return the first unread operand, which must be an immediate among `choices`. `name` is for the error."""
    value = op.read_constant(len(op.used_operand_indices))
    if value not in choices:
        raise PtxError(f"{name} is {value}, but must be {choices[0]} or {choices[1]}")
    return value


def translate_product(op: Op) -> str:
    n, d, a, b = take_shape(op)
    saturate = d == "s32" and bool(op.take_modifier("satfinite"))
    destinations = op.get_elements(0, n // (4 if d == "f16" else 2))
    indices = [op.frame.accumulators[register] for register in find_registers(op.instruction, [*destinations])]
    if len(set(indices)) != len(destinations):
        raise PtxError("the accumulators must be distinct 32-bit registers")
    a_in_registers = isinstance(op.get_operand(1), Group)
    a_values = (
        [op.read_operand(item, "b32") for item in op.get_elements(1, 4)]
        if a_in_registers
        else [op.read_operand(1, "b64")]
    )
    inputs = dict(enumerate(a_values)) | {
        4: op.read_operand(2, "b64"),
        5: op.read_operand(3, "pred"),
        6: "(u64)accumulators",
    }
    negate = d != "s32" and take_immediate(op, "imm-scale-a", 1, -1) != take_immediate(op, "imm-scale-b", 1, -1)
    can_transpose = a in ("f16", "bf16")
    transpose_a = can_transpose and not a_in_registers and take_immediate(op, "imm-trans-a", 0, 1)
    transpose_b = can_transpose and take_immediate(op, "imm-trans-b", 0, 1)
    flags = ", ".join(f"{flag:d}" for flag in (saturate, negate, a_in_registers, transpose_a, transpose_b))
    return (
        f"static const u16 indices[] = {{{', '.join(map(str, indices))}}}; "
        f"static const WgmmaShape shape = {{{n}, {f'{a}, {b}, {d}'.upper()}, {flags}, indices}}; "
        + emit_collective(op, "wgmma_issue", ALL_LANES, inputs, "&shape")
    )


@handles("wgmma")
def translate_wgmma(op: Op) -> str:
    op.require_sm_90a()
    op.frame.cooperative = op.frame.compact_shared = True
    form = op.require_modifier("mma_async", "fence", "commit_group", "wait_group")
    require_sync_aligned(op)
    if form == "mma_async":
        return translate_product(op)
    if form == "wait_group":
        count = len(op.frame.accumulators)
        storage = f"{'accumulators' if count else 0}, {count}, {has_spills(op.frame):d}"
        return f"sim_wait_wgmma(t, {storage}, {op.read_constant(0)}, {op.allocate_site()});"
    return emit_collective(op, f"wgmma_{form.removesuffix('_group')}", ALL_LANES, {})
