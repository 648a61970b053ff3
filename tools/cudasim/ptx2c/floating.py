"""Floating-point arithmetic. Halves are computed exactly (or rounded to odd) in double and rounded once."""

from collections.abc import Callable

from .op import FLOATS, HALVES, ROUNDINGS, Op, handles
from .parse import BITS

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
APPROXIMATE = {
    "sin": "__builtin_sin({})",
    "cos": "__builtin_cos({})",
    "lg2": "__builtin_log2({})",
    "ex2": "__builtin_exp2({})",
    "tanh": "__builtin_tanh({})",
    "rsqrt": "1 / __builtin_sqrt({})",
}
CLASSES = {
    "finite": "__builtin_isfinite({})",
    "infinite": "__builtin_isinf({}) != 0",
    "number": "!__builtin_isnan({})",
    "notanumber": "__builtin_isnan({}) != 0",
    "normal": "(__builtin_isnormal({0}) || {0} == 0)",
    "subnormal": "(__builtin_isfinite({0}) && !__builtin_isnormal({0}) && {0} != 0)",
}


def get_scalar_type(type_: str) -> str:
    return type_.removesuffix("x2")


def split_lanes(type_: str, bits: str) -> list[str]:
    """Return a C expression for each lane of `bits`, lowest first: two for a packed `type_`, otherwise one."""
    return [f"(u16){bits}", f"(u16)({bits} >> 16)"] if type_.endswith("x2") else [bits]


def join_lanes(lanes: list[str], width: int = 16) -> str:
    """Return a C expression that packs `lanes` of `width` bits each, lowest first."""
    return " | ".join(f"(u64)({lane}) << {width * i}" for i, lane in enumerate(lanes)) if lanes[1:] else lanes[0]


def emit_flush_to_zero(scalar: str, bits: str, ftz: str) -> str:
    """Return the C expression `bits`, with subnormals flushed to zero if the modifier `ftz` is not empty."""
    return f"ftz_{scalar}({bits})" if ftz else bits


def emit_encode(scalar: str, value: str, rounding: str = "rn", finite: bool = False) -> str:
    """Return a C expression for the bits of `value` rounded to `scalar`. `finite` saturates on overflow."""
    if scalar == "f64" or (scalar == "f32" and rounding == "rn"):
        return f"enc_{scalar}({value})"
    return f"sim_narrow({value}, {scalar.upper()}, {rounding.upper()}, {int(finite)})"


def take_float_type(op: Op, f16_min_sm: int = 53, bf16_min_sm: int = 80) -> str:
    """Consume and return the float type, and check that the .target supports it if it is a 16-bit type."""
    type_ = op.require_modifier(*FLOATS)
    if type_ in HALVES:
        op.require_sm(bf16_min_sm if type_.startswith("b") else f16_min_sm)
    return type_


def emit_lanewise(op: Op, type_: str, count: int, compute: Callable[..., str]) -> str:
    """Return a C statement that applies `compute` to each lane of `count` source operands, honouring .ftz."""
    scalar, ftz = get_scalar_type(type_), op.take_modifier("ftz")
    widen = "(double)" if type_ in HALVES else ""
    results = []
    for lane in zip(*(split_lanes(type_, bits) for bits in op.read_sources(*[type_] * count)), strict=True):
        values = [f"{widen}dec_{scalar}({emit_flush_to_zero(scalar, bits, ftz)})" for bits in lane]
        results.append(emit_flush_to_zero(scalar, emit_encode(scalar, compute(*values)), ftz))
    return op.write_operand(0, type_, join_lanes(results))


def emit_rounded_operation(type_: str, name: str, rounding: str, *values: str) -> str:
    """Return a C expression for the arithmetic operation `name` on `values`, in the mode `rounding`."""
    if rounding not in ("", "rn"):
        arguments = ", ".join([*values, "0", "0"][:3])
        return f"sim_directed_{type_}({name.upper()}, {rounding.upper()}, {arguments})"
    if name in OPERATORS:
        return f" {OPERATORS[name]} ".join(values)
    function = "sim_fma_odd" if type_ in HALVES else f"__builtin_{name}{'f' * (type_ == 'f32')}"
    return f"{function}({', '.join(values)})"


@handles("add", "sub", "mul", "fma", "mad", floats=True)
def translate_arithmetic(op: Op) -> str:
    fused = op.name in ("fma", "mad")
    type_ = take_float_type(op, bf16_min_sm=80 if fused else 90)
    rounding = (op.require_modifier if fused else op.take_modifier)(*(("rn",) if type_ in HALVES else ROUNDINGS))
    limit = (
        "saturate"
        if type_ != "f64" and op.take_modifier("sat")
        else op.take_modifier("relu")
        if type_ in HALVES
        else ""
    )
    name = "fma" if fused else op.name
    return emit_lanewise(
        op, type_, 2 + fused, lambda *x: f"{limit}({emit_rounded_operation(type_, name, rounding, *x)})"
    )


def emit_upper_word_approximation(op: Op, template: str) -> str:
    """Translate rcp or rsqrt with .approx.ftz.f64, which read and write only the upper 32 bits."""
    op.require_modifier("ftz")
    value = template.format(f"dec_f64(ftz_f64({op.read_operand(1, 'f64')}) >> 32 << 32)")
    return f"double r = {value}; " + op.write_operand(
        0, "f64", "(r != r ? 0x7fffffff : ftz_f64(enc_f64(r)) >> 32) << 32"
    )


@handles("div", "rcp", "sqrt", floats=True)
def translate_divide_or_sqrt(op: Op) -> str:
    type_ = op.require_modifier("f32", "f64")
    mode = op.require_modifier("approx", *ROUNDINGS, *(("full",) if op.name == "div" else ()))
    rounding = mode if mode in ROUNDINGS else "rn"
    if (op.name, mode, type_) == ("rcp", "approx", "f64"):
        return emit_upper_word_approximation(op, "1 / {}")
    if (op.name, mode) == ("div", "approx"):  # a divisor above 2^126 counts as infinite
        return emit_lanewise(
            op, type_, 2, lambda a, b: f"__builtin_fabsf({b}) > 0x1p126f ? {a} * (0 / {b}) : {a} / {b}"
        )
    if op.name == "rcp":
        return emit_lanewise(op, type_, 1, lambda a: emit_rounded_operation(type_, "div", rounding, "1", a))
    return emit_lanewise(
        op, type_, 1 + (op.name == "div"), lambda *x: emit_rounded_operation(type_, op.name, rounding, *x)
    )


@handles(*APPROXIMATE, floats=True)
def translate_approximation(op: Op) -> str:
    op.require_modifier("approx")
    if op.name == "tanh":
        op.require_sm(75)
    if op.name in ("ex2", "tanh"):
        type_ = take_float_type(op, 75, 90)
    else:
        type_ = op.require_modifier("f32", *(("f64",) if op.name == "rsqrt" else ()))
    if type_ == "f64" and "ftz" in op.modifiers:
        return emit_upper_word_approximation(op, APPROXIMATE[op.name])
    return emit_lanewise(op, type_, 1, APPROXIMATE[op.name].format)


@handles("min", "max", floats=True)
def translate_min_max(op: Op) -> str:
    type_, keep_nan = take_float_type(op, 80), op.take_modifier("NaN")
    if keep_nan:
        op.require_sm(80)

    def compute(a: str, b: str) -> str:
        return (f"__builtin_isunordered({a}, {b}) ? {a} + {b} : " if keep_nan else "") + f"float_{op.name}({a}, {b})"

    return emit_lanewise(op, type_, 2, compute)


@handles("abs", "neg", floats=True)
def translate_abs_neg(op: Op) -> str:
    type_, ftz = take_float_type(op), op.take_modifier("ftz")
    scalar = get_scalar_type(type_)
    change = f"{'& ~' if op.name == 'abs' else '^ '}{1 << (BITS[scalar] - 1):#x}ul"
    lanes = [
        f"{emit_flush_to_zero(scalar, bits, ftz)} {change}" for bits in split_lanes(type_, op.read_operand(1, type_))
    ]
    return op.write_operand(0, type_, join_lanes(lanes))


@handles("copysign")
def copy_sign(op: Op) -> str:
    type_ = op.require_modifier("f32", "f64")
    sign_source, magnitude = op.read_sources(type_, type_)
    bit = f"{1 << (BITS[type_] - 1):#x}ul"
    return op.write_operand(0, type_, f"({sign_source} & {bit}) | ({magnitude} & ~{bit})")


@handles("testp")
def classify_float(op: Op) -> str:
    type_ = op.require_modifier("f32", "f64")
    return op.write_operand(
        0, "pred", CLASSES[op.require_modifier(*CLASSES)].format(f"dec_{type_}({op.read_operand(1, type_)})")
    )
