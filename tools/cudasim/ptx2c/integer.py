"""Integer arithmetic and bit manipulation."""

from .op import INTEGERS, UNTYPED, Op, handles
from .parse import BITS, PtxError

WORDS = ("s32", "s64", "u32", "u64")
PAIRS = ("s16x2", "u16x2")
PERMUTE_MODES = {  # the selectors each mode uses, by the low two bits of its operand
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def emit_add_or_subtract(op: Op, type_: str, a: str, sign: str, b: str) -> str:
    """Return C that writes `a sign b` to operand 0, with .sat, a carry in (addc, subc, madc) or a carry out (.cc)."""
    bits = BITS[type_]
    if type_ == "s32" and op.take_modifier("sat"):
        return op.write_operand(0, type_, f"clamp((s64)(s32)({a}) {sign} {b}, -0x80000000l, 0x7fffffff)")
    carry = f" {sign} carry" if op.name.endswith("c") else ""
    if op.take_modifier("cc"):
        total = f"u128 r = (u128)(u{bits})({a}) {sign} (u{bits})({b}){carry};"
        return f"{total} carry = r >> {bits} & 1; {op.write_operand(0, type_, 'r')}"
    return op.write_operand(0, type_, f"{a} {sign} {b}{carry}")


def emit_pairwise(op: Op, type_: str, template: str) -> str:
    """Return a C statement that applies `template` to each half of two .s16x2 or .u16x2 operands."""
    op.require_sm(90)
    a, b = op.read_sources("b32", "b32")
    low, high = (template.format(*(f"({type_[:3]})({x} >> {shift})" for x in (a, b))) for shift in (0, 16))
    return op.write_operand(0, "b32", f"(u16)({low}) | (u32)({high}) << 16")


@handles("add", "sub", "addc", "subc", floats=False)
def translate_add_or_subtract(op: Op) -> str:
    if op.name == "add" and (pair := op.take_modifier(*PAIRS)):
        return emit_pairwise(op, pair, "{} + {}")
    type_ = op.require_modifier(*INTEGERS)
    a, b = op.read_sources(type_, type_)
    return emit_add_or_subtract(op, type_, a, "+" if op.name.startswith("add") else "-", b)


@handles("mul", "mad", "madc", "mul24", "mad24", floats=False)
def translate_multiply(op: Op) -> str:
    type_, part = op.require_modifier(*INTEGERS), op.require_modifier("lo", "hi", "wide")
    a, b = op.read_sources(type_, type_)
    bits = shift = BITS[type_]
    double = f"{type_[0]}{2 * bits}"
    if op.name.endswith("24"):
        a, b, shift = f"(({type_})({a} << 8) >> 8)", f"(({type_})({b} << 8) >> 8)", 16
    product = f"({a} * {b})" if part == "lo" else f"(({double}){a} * {b} >> {shift if part == 'hi' else 0})"
    result = double if part == "wide" else type_
    if result not in BITS:
        raise PtxError("unsupported modifier .wide")
    if op.name.startswith("mul"):
        return op.write_operand(0, result, product)
    return emit_add_or_subtract(op, result, product, "+", op.read_operand(3, result))


@handles("div", "rem", floats=False)
def translate_divide(op: Op) -> str:
    type_ = op.require_modifier(*INTEGERS)
    a, b = op.read_sources(type_, type_)
    return op.write_operand(0, type_, f"{op.name}_{type_[0]}({a}, {b})")


@handles("abs", "neg", floats=False)
def translate_abs_neg(op: Op) -> str:
    type_ = op.require_modifier("s16", "s32", "s64")
    a = op.read_operand(1, type_)
    return op.write_operand(0, type_, f"-{a}" if op.name == "neg" else f"{a} < 0 ? -{a} : {a}")


@handles("min", "max", floats=False)
def translate_min_max(op: Op) -> str:
    type_ = op.require_modifier(*INTEGERS, *PAIRS)
    template = "({0} < {1} ? {0} : {1})" if op.name == "min" else "({0} > {1} ? {0} : {1})"
    if type_ in ("s32", "s16x2") and op.take_modifier("relu"):
        op.require_sm(90)
        template = f"{template} < 0 ? 0 : {template}"
    if type_ in PAIRS:
        return emit_pairwise(op, type_, template)
    return op.write_operand(0, type_, template.format(*op.read_sources(type_, type_)))


@handles("sad")
def translate_absolute_difference(op: Op) -> str:
    type_ = op.require_modifier(*INTEGERS)
    a, b, c = op.read_sources(type_, type_, type_)
    return op.write_operand(0, type_, f"{c} + ({a} < {b} ? {b} - {a} : {a} - {b})")


@handles("dp4a", "dp2a")
def translate_dot_product(op: Op) -> str:
    op.require_sm(61)
    count = int(op.name[2])
    skip = 16 if count == 2 and op.require_modifier("lo", "hi") == "hi" else 0
    a_sign, b_sign = op.require_modifier("s32", "u32")[0], op.require_modifier("s32", "u32")[0]
    a, b, c = op.read_sources("u32", "u32", "u32")
    width = 32 // count
    terms = (f"({a_sign}{width})({a} >> {width * i}) * ({b_sign}8)({b} >> {skip + 8 * i})" for i in range(count))
    return op.write_operand(0, "u32", " + ".join([c, *terms]))


@handles("and", "or", "xor")
def translate_bitwise(op: Op) -> str:
    type_ = op.require_modifier("pred", *UNTYPED)
    return op.write_operand(
        0, type_, {"and": " & ", "or": " | ", "xor": " ^ "}[op.name].join(op.read_sources(type_, type_))
    )


@handles("not", "cnot")
def translate_not(op: Op) -> str:
    type_ = op.require_modifier("pred", *UNTYPED)
    return op.write_operand(
        0, type_, ("!" if type_ == "pred" or op.name == "cnot" else "~") + op.read_operand(1, type_)
    )


@handles("lop3")
def translate_truth_table(op: Op) -> str:
    type_ = op.require_modifier("b32")
    inputs, table = op.read_sources(type_, type_, type_), op.read_constant(4)
    rows = [row for row in range(8) if table >> row & 1]
    terms = [" & ".join("~" * (~row >> (2 - i) & 1) + x for i, x in enumerate(inputs)) for row in rows]
    return op.write_operand(0, type_, " | ".join(f"({term})" for term in terms) or "0")


@handles("shl", "shr")
def translate_shift(op: Op) -> str:
    type_ = op.require_modifier(*UNTYPED, *(INTEGERS if op.name == "shr" else ()))
    function = "shift_left" if op.name == "shl" else "shift_right_s" if type_[0] == "s" else "shift_right_u"
    return op.write_operand(0, type_, f"{function}({', '.join(op.read_sources(type_, 'u32'))})")


def limit_bit_counts(op: Op, *counts: str) -> list[str]:
    """Return C expressions that reduce `counts` modulo 32 for .wrap, or limit them to 32 for .clamp."""
    wrap = op.require_modifier("clamp", "wrap") == "wrap"
    return [f"({count} & 31)" if wrap else f"min_u32({count}, 32)" for count in counts]


@handles("shf")
def translate_funnel_shift(op: Op) -> str:
    type_ = op.require_modifier("b32")
    low, high, amount = op.read_sources(type_, type_, "u32")
    (count,) = limit_bit_counts(op, amount)
    both = f"((u64){high} << 32 | {low})"
    return op.write_operand(
        0, type_, f"{both} << {count} >> 32" if op.require_modifier("l", "r") == "l" else f"{both} >> {count}"
    )


@handles("bmsk")
def translate_bit_mask(op: Op) -> str:
    op.require_sm(70)
    position, length = limit_bit_counts(op, *op.read_sources("u32", "u32"))
    return op.write_operand(0, op.require_modifier("b32"), f"low_bits({length}) << {position}")


@handles("szext")
def extend_bit_field(op: Op) -> str:
    op.require_sm(70)
    type_ = op.require_modifier("s32", "u32")
    (length,) = limit_bit_counts(op, op.read_operand(2, "u32"))
    return op.write_operand(
        0, type_, f"bit_extract({op.read_operand(1, 'u32')}, 0, {length}, 32, {int(type_ == 's32')})"
    )


@handles("popc", "clz", "brev")
def scan_bits(op: Op) -> str:
    type_ = op.require_modifier("b32", "b64")
    a, bits = op.read_operand(1, type_), BITS[type_]
    if op.name == "brev":
        return op.write_operand(0, type_, f"bit_reverse({a}, {bits})")
    return op.write_operand(0, "u32", f"__builtin_popcountl({a})" if op.name == "popc" else f"{bits} - bit_length({a})")


@handles("bfind")
def find_bit(op: Op) -> str:
    type_ = op.require_modifier(*WORDS)
    a = op.read_operand(1, type_)
    length = f"bit_length({a} < 0 ? ~{a} : {a})"
    return op.write_operand(
        0, "u32", f"{length} ? {BITS[type_]} - {length} : ~0u" if op.take_modifier("shiftamt") else f"{length} - 1"
    )


@handles("bfe")
def extract_bit_field(op: Op) -> str:
    type_ = op.require_modifier(*WORDS)
    arguments = ", ".join(op.read_sources(type_, "u32", "u32"))
    return op.write_operand(0, type_, f"bit_extract({arguments}, {BITS[type_]}, {int(type_[0] == 's')})")


@handles("bfi")
def insert_bit_field(op: Op) -> str:
    type_ = op.require_modifier("b32", "b64")
    return op.write_operand(0, type_, f"bit_insert({', '.join(op.read_sources(type_, type_, 'u32', 'u32'))})")


@handles("prmt")
def permute_bytes(op: Op) -> str:
    type_ = op.require_modifier("b32")
    a, b, selectors = op.read_sources(type_, type_, type_)
    if mode := op.take_modifier(*PERMUTE_MODES):
        selectors = f"(u32[]){{{', '.join(map(hex, PERMUTE_MODES[mode]))}}}[{selectors} & 3]"
    return op.write_operand(0, type_, f"permute_bytes({a}, {b}, {selectors})")
