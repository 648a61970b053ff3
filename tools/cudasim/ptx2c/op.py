"""Access to one instruction's modifiers and operands, and the registry of handlers.

A handler returns the C statements for an instruction. It consumes the modifiers and operands that it supports;
any that remain fail the module load.
"""

import struct
from collections.abc import Callable

from .layout import Frame, get_c_type
from .parse import BITS, Address, Group, Instruction, Label, Name, Number, Operand, PtxError, Variable

INTEGERS = ("s16", "s32", "s64", "u16", "u32", "u64")
UNTYPED = ("b16", "b32", "b64")
BYTES = ("b8", "s8", "u8")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
ROUNDINGS = ("rn", "rz", "rm", "rp")

LANE = "(t->index & 31)"
CLUSTER_VECTORS = ("clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
SPECIAL_REGISTERS = {
    **{f"%tid.{axis}": f"t->tid.{axis}" for axis in "xyz"},
    **{f"%{name}.{axis}": f"sim_block.{name}.{axis}" for name in ("ntid", "ctaid", "nctaid") for axis in "xyz"},
    **{f"%{name}.{axis}": f"sim_block.{name}.{axis}" for name in CLUSTER_VECTORS for axis in "xyz"},
    **{f"%{name}": f"sim_block.{name}" for name in ("cluster_ctarank", "cluster_nctarank", "is_explicit_cluster")},
    "%laneid": LANE,
    "%warpid": "(t->index >> 5)",
    "%smid": "0",
    "%lanemask_eq": f"(1u << {LANE})",
    "%lanemask_lt": f"low_bits({LANE})",
    "%lanemask_le": f"low_bits({LANE} + 1)",
    "%lanemask_ge": f"~low_bits({LANE})",
    "%lanemask_gt": f"~low_bits({LANE} + 1)",
    "%dynamic_smem_size": "sim_block.dynamic_shared",
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer"), "sim_clock()"),
    "WARP_SZ": "32",
}


def encode_number(number: Number, type_: str) -> int:
    """Return the bit pattern of the constant `number` as the PTX type `type_`."""
    value = number.value
    if type_ in ("f32", "f64") and number.float_bits != BITS[type_]:
        if number.float_bits:
            raw = int(value).to_bytes(number.float_bits // 8, "little")
            (value,) = struct.unpack("<f" if number.float_bits == 32 else "<d", raw)
        return int.from_bytes(struct.pack("<f" if type_ == "f32" else "<d", value), "little")
    if isinstance(value, float) or type_ in HALVES:
        raise PtxError(f"the constant {value} cannot be used as .{type_}")
    return int(value != 0) if type_ == "pred" else value % (1 << BITS[type_])


class Op:
    """An instruction under translation. It tracks which modifiers and operands its handler has consumed."""

    def __init__(self, frame: Frame, instruction: Instruction) -> None:
        self.frame = frame
        self.instruction = instruction
        parts = instruction.mnemonic.split(".")
        # The name is the longest prefix that has a handler, such as cp.async.bulk.
        length = max((n for n in (2, 3) if (".".join(parts[:n]), False) in HANDLERS), default=1)
        self.name, self.modifiers = ".".join(parts[:length]), parts[length:]
        self.operands = instruction.operands
        self.used_operand_indices: set[int] = set()

    def take_modifier(self, *choices: str) -> str:
        """Remove and return the first modifier that is among `choices`, or ""."""
        for i, modifier in enumerate(self.modifiers):
            if modifier in choices:
                return self.modifiers.pop(i)
        return ""

    def require_modifier(self, *choices: str) -> str:
        """Remove and return the first modifier that is among `choices`; raise PtxError if there is none."""
        if modifier := self.take_modifier(*choices):
            return modifier
        raise PtxError(f"unsupported form: expected one of .{' .'.join(choices)}")

    def require_sm(self, sm: int) -> None:
        """Raise PtxError if the module's .target is older than `sm`."""
        if self.frame.layout.module.sm < sm:
            raise PtxError(f"requires .target sm_{sm} or higher")

    def require_sm_90a(self) -> None:
        if self.frame.layout.module.target != "sm_90a":
            raise PtxError("requires .target sm_90a")

    def allocate_site(self) -> int:
        """Return a new site index, which the driver maps to this instruction's PTX line when it reports a fault."""
        self.frame.layout.site_lines.append(self.instruction.line)
        return len(self.frame.layout.site_lines) - 1

    def get_operand(self, index_or_operand: int | Operand) -> Operand:
        """Return the operand at an index and mark it as used. An Operand is returned unchanged."""
        if not isinstance(index_or_operand, int):
            return index_or_operand
        if index_or_operand >= len(self.operands):
            raise PtxError("too few operands")
        self.used_operand_indices.add(index_or_operand)
        return self.operands[index_or_operand]

    def get_elements(self, index: int, *counts: int) -> tuple[Operand, ...]:
        """Return the elements of operand `index` (a scalar has one). If given, `counts` are the allowed lengths."""
        operand = self.get_operand(index)
        items = operand.items if isinstance(operand, Group) else (operand,)
        if counts and len(items) not in counts:
            raise PtxError(f"operand {index + 1} has {len(items)} elements")
        return items

    def find_symbol(self, index_or_operand: int | Operand) -> Variable | Label | None:
        """Return the variable or label that an operand names, or None."""
        operand = self.get_operand(index_or_operand)
        return self.instruction.scope.find_symbol(operand.text) if isinstance(operand, Name) else None

    def get_register_name(self, operand: Operand, type_: str, wider: bool) -> str:
        """Return the C name of a register that has the width of `type_`, or more if `wider` is true."""
        register = self.find_symbol(operand)
        if not isinstance(register, Variable) or register.space != "reg":
            raise PtxError(f"{getattr(operand, 'text', 'an operand')} is not a known register")
        register_bits, type_bits = BITS[register.type], BITS[type_]
        if register_bits != type_bits and not (wider and register_bits > type_bits > 1):
            raise PtxError(f"{register.name} is .{register.type} but is used as .{type_}")
        return self.frame.get_c_name(register)

    def read_operand(self, index_or_operand: int | Operand, type_: str, wider: bool = False) -> str:
        """Return a C expression for an operand's bits, as the C integer type that matches `type_`."""
        operand = self.get_operand(index_or_operand)
        symbol = self.find_symbol(operand)
        if isinstance(operand, Number):
            value = f"{encode_number(operand, type_):#x}u"
        elif not isinstance(operand, Name):
            raise PtxError("expected a register or a constant")
        elif symbol is None and operand.text in SPECIAL_REGISTERS:
            if "cluster" in operand.text:
                self.require_sm(90)
            value = SPECIAL_REGISTERS[operand.text]
        elif isinstance(symbol, Variable) and symbol.space != "reg":
            value = self.frame.emit_address(symbol)
        else:
            value = "!" * operand.negated + self.get_register_name(operand, type_, wider)
        if isinstance(operand, Name) and operand.offset:
            value = f"({value} + {operand.offset}l)"
        return f"({get_c_type(type_)}){value}"

    def read_sources(self, *types: str) -> list[str]:
        """Return C expressions for operands 1, 2, ..., one for each of `types`."""
        return [self.read_operand(i, type_) for i, type_ in enumerate(types, 1)]

    def write_operand(self, index_or_operand: int | Operand, type_: str, value: str, wider: bool = False) -> str:
        """Return a C statement that assigns the C expression `value` to a register operand."""
        operand = self.get_operand(index_or_operand)
        if operand == Name("_"):
            return f"(void)({value});"
        return f"{self.get_register_name(operand, type_, wider)} = ({get_c_type(type_)})({value});"

    def read_constant(self, index: int) -> int:
        """Return the value of operand `index`, which must be an immediate."""
        operand = self.get_operand(index)
        if not isinstance(operand, Number):
            raise PtxError(f"operand {index + 1} must be a constant")
        return int(operand.value)

    def get_address_base(self, index: int) -> Name | Number:
        """Return the name or number between the brackets of operand `index`."""
        operand = self.get_operand(index)
        if not isinstance(operand, Address) or operand.coordinates:
            raise PtxError(f"operand {index + 1} must be an address")
        return operand.base

    def read_address(self, index: int, space: str) -> str:
        """Return a C expression for the address in operand `index`. An empty `space` means a generic address."""
        base = self.get_address_base(index)
        symbol = self.find_symbol(base)
        narrow = isinstance(symbol, Variable) and symbol.space == "reg" and BITS[symbol.type] == 32
        value = self.read_operand(base, "u32" if narrow and space in ("shared", "cluster", "local") else "u64")
        if not space and isinstance(symbol, Variable) and symbol.space in ("shared", "local"):
            return f"{symbol.space.upper()}_BASE + {value}"
        return value


Handler = Callable[[Op], str]
HANDLERS: dict[tuple[str, bool], Handler] = {}


def handles(*names: str, floats: bool | None = None) -> Callable[[Handler], Handler]:
    """Register a handler for the forms with a float type, those without, or (by default) both."""

    def register_handler(handler: Handler) -> Handler:
        for name in names:
            for is_float in (False, True) if floats is None else (floats,):
                HANDLERS[name, is_float] = handler
        return handler

    return register_handler


def translate_instruction(frame: Frame, instruction: Instruction) -> str:
    """Return the C block for `instruction`, under its guard predicate if it has one."""
    op = Op(frame, instruction)
    try:
        handler = HANDLERS.get((op.name, any(modifier in FLOATS for modifier in op.modifiers)))
        if handler is None:
            raise PtxError("unsupported instruction")
        code = handler(op)
        if op.modifiers:
            raise PtxError(f"unsupported modifier .{op.modifiers[0]}")
        if len(op.used_operand_indices) != len(op.operands):
            raise PtxError("too many operands")
        guard = f"if ({op.read_operand(instruction.guard, 'pred')}) " if instruction.guard else ""
    except PtxError as error:
        raise PtxError(f"PTX line {instruction.line}: `{instruction.mnemonic}`: {error}") from None
    return f"{guard}{{ {code} }}"
