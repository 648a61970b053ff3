"""cvt in all its forms. Every conversion rounds once."""

from .floating import emit_encode, emit_flush_to_zero, get_scalar_type, join_lanes
from .op import FLOATS, INTEGERS, ROUNDINGS, Op, handles
from .parse import BITS

INTEGER_TYPES = ("s8", "u8", *INTEGERS)
FP8 = ("e4m3x2", "e5m2x2")
TO_INTEGRAL = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def emit_clamp(value: str, type_: str) -> str:
    """Return a C expression that saturates `value` to the range of the integer type `type_`."""
    signed = type_[0] == "s"
    high = f"{(1 << (int(type_[1:]) - signed)) - 1:#x}ul"
    return f"clamp({value}, {f'(s64)~{high}' if signed else 0}, {high})"


def read_float_sources(op: Op, to_type: str, from_type: str, ftz: str) -> list[str]:
    """Return C expressions for the values of the float source operands, lowest lane first."""
    scalar = get_scalar_type(from_type)
    if from_type.endswith("x2"):
        bits, width = op.read_operand(1, from_type), BITS[from_type] // 2
        return [f"sim_widen((u{width})({bits} >> {width * i}), {scalar.upper()})" for i in range(2)]
    operands = [op.read_operand(i, from_type, wider=True) for i in ((2, 1) if to_type.endswith("x2") else (1,))]
    return [
        f"(double)dec_{scalar}({emit_flush_to_zero(scalar, bits, ftz if scalar == 'f32' else '')})" for bits in operands
    ]


def check_target(op: Op, to_type: str, from_type: str) -> None:
    """Raise PtxError if the module's .target lacks the conversion from `from_type` to `to_type`."""
    pair = {get_scalar_type(to_type), get_scalar_type(from_type)}
    if to_type in FP8 or from_type in FP8:
        op.require_sm(89)
    elif "bf16" in pair:
        op.require_sm(80 if "f32" in pair else 90)
    elif to_type in ("tf32", "f16x2") or "relu" in op.modifiers:
        op.require_sm(80)


def pack_integers(op: Op) -> str:
    """Translate cvt.pack, which saturates two integers and packs them into one register."""
    op.require_sm(72)
    op.require_modifier("sat")
    type_ = op.require_modifier("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")
    source, width = op.require_modifier("s32"), int(type_[1:])
    lanes = [f"{emit_clamp(op.read_operand(i, source), type_)} & {(1 << width) - 1}" for i in (2, 1)]
    return op.write_operand(
        0, "u32", join_lanes(lanes + ([op.read_operand(3, op.require_modifier("b32"))] if width < 16 else []), width)
    )


@handles("cvt")
def translate_conversion(op: Op) -> str:
    if op.take_modifier("pack"):
        return pack_integers(op)
    to_type, from_type = (
        op.require_modifier(*INTEGER_TYPES, *FLOATS, *FP8, "tf32"),
        op.require_modifier(*INTEGER_TYPES, *FLOATS, *FP8),
    )
    check_target(op, to_type, from_type)
    saturate = op.take_modifier("sat")
    if to_type in INTEGER_TYPES and from_type in INTEGER_TYPES:
        value = op.read_operand(1, from_type, wider=True)
        return op.write_operand(0, to_type, emit_clamp(value, to_type) if saturate else value, wider=True)

    ftz = op.take_modifier("ftz")
    if to_type in INTEGER_TYPES:
        (value,) = read_float_sources(op, to_type, from_type, ftz)
        if_nan = 1 << (BITS[to_type] - 1) if from_type == "f64" or BITS[to_type] == 64 else 0
        integral = f"__builtin_{TO_INTEGRAL[op.require_modifier(*TO_INTEGRAL)]}({value})"
        return op.write_operand(
            0, to_type, f"to_integer({integral}, {BITS[to_type]}, {int(to_type[0] == 's')}, {if_nan:#x}ul)", wider=True
        )

    scalar = get_scalar_type(to_type)
    narrows = (
        from_type in INTEGER_TYPES or to_type.endswith("x2") or to_type == "tf32" or BITS[to_type] < BITS[from_type]
    )
    rounding = (op.require_modifier if narrows else op.take_modifier)(
        *ROUNDINGS, *(("rna",) if to_type == "tf32" else ())
    ) or "rn"
    if from_type not in INTEGER_TYPES:
        values = read_float_sources(op, to_type, from_type, ftz)
        if to_type == from_type and (mode := op.take_modifier(*TO_INTEGRAL)):
            values = [f"__builtin_{TO_INTEGRAL[mode]}({values[0]})"]
    elif BITS[from_type] < 64:
        values = [f"(double){op.read_operand(1, from_type, wider=True)}"]
    else:
        mode = rounding.upper() if to_type == "f64" else "ROUND_ODD"
        values = [f"sim_from_integer({op.read_operand(1, from_type)}, {int(from_type[0] == 's')}, {mode})"]
    limit = "saturate" if saturate else op.take_modifier("relu")
    finite = bool(
        op.require_modifier("satfinite")
        if to_type in FP8
        else scalar not in ("f32", "f64") and op.take_modifier("satfinite")
    )
    lanes = [
        emit_flush_to_zero(scalar, emit_encode(scalar, f"{limit}({v})", rounding, finite), ftz * (to_type == "f32"))
        for v in values
    ]
    return op.write_operand(0, to_type, join_lanes(lanes, BITS[to_type] // 2), wider=True)
