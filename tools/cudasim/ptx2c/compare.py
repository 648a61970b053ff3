"""Comparison and selection."""

from .floating import emit_flush_to_zero, get_scalar_type, join_lanes, split_lanes
from .op import FLOATS, HALVES, INTEGERS, UNTYPED, Op, handles
from .parse import BITS

RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
UNSIGNED_RELATIONS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
FLOAT_TESTS = {
    **{name: f"{{}} {relation} {{}}" for name, relation in RELATIONS.items()},
    "ne": "__builtin_islessgreater({}, {})",
    "equ": "!__builtin_islessgreater({}, {})",
    "neu": "{} != {}",
    "ltu": "!({} >= {})",
    "leu": "!({} > {})",
    "gtu": "!({} <= {})",
    "geu": "!({} < {})",
    "num": "!__builtin_isunordered({}, {})",
    "nan": "__builtin_isunordered({}, {})",
}
ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}
SELECTABLE = (*INTEGERS, *UNTYPED, "f32", "f64")


def emit_comparisons(op: Op) -> list[str]:
    """Return a C condition for each lane of operands 1 and 2: two for a packed type, otherwise one."""
    type_ = op.require_modifier(*INTEGERS, *UNTYPED, *FLOATS)
    a, b = op.read_sources(type_, type_)
    if type_ not in FLOATS:
        relations = RELATIONS | (UNSIGNED_RELATIONS if type_[0] == "u" else {})
        return [f"({a} {relations[op.require_modifier(*relations)]} {b})"]
    if type_ in HALVES:
        op.require_sm(90 if type_.startswith("b") else 53)
    scalar, ftz, test = get_scalar_type(type_), op.take_modifier("ftz"), FLOAT_TESTS[op.require_modifier(*FLOAT_TESTS)]
    left, right = (
        [f"dec_{scalar}({emit_flush_to_zero(scalar, bits, ftz)})" for bits in split_lanes(type_, x)] for x in (a, b)
    )
    return [f"({test.format(x, y)})" for x, y in zip(left, right, strict=True)]


def combine_with_predicate(op: Op, outcomes: list[str]) -> list[str]:
    """Combine each of `outcomes` with operand 3 if the instruction has .and, .or or .xor."""
    if operation := op.take_modifier("and", "or", "xor"):
        operator = {"and": "&", "or": "|", "xor": "^"}[operation]
        return [f"({outcome} {operator} {op.read_operand(3, 'pred')})" for outcome in outcomes]
    return outcomes


@handles("setp")
def set_predicate(op: Op) -> str:
    outcomes = emit_comparisons(op)
    targets = op.get_elements(0, len(outcomes), 2)
    values = combine_with_predicate(op, [*outcomes, f"!{outcomes[0]}"][: len(targets)])
    computed = "".join(f"u8 p{i} = {value}; " for i, value in enumerate(values))
    return computed + " ".join(op.write_operand(target, "pred", f"p{i}") for i, target in enumerate(targets))


@handles("set")
def set_value(op: Op) -> str:
    type_ = op.require_modifier("u16", "s16", "u32", "s32", "f32", *HALVES)
    outcomes = combine_with_predicate(op, emit_comparisons(op))
    true = ONE.get(get_scalar_type(type_), (1 << BITS[type_] // len(outcomes)) - 1)
    return op.write_operand(0, type_, join_lanes([f"{outcome} ? {true:#x}u : 0" for outcome in outcomes]))


@handles("selp")
def select_by_predicate(op: Op) -> str:
    type_ = op.require_modifier(*SELECTABLE)
    a, b, condition = op.read_sources(type_, type_, "pred")
    return op.write_operand(0, type_, f"{condition} ? {a} : {b}")


@handles("slct")
def select_by_sign(op: Op) -> str:
    type_, tested = op.require_modifier(*SELECTABLE), op.require_modifier("s32", "f32")
    a, b, c = op.read_sources(type_, type_, tested)
    if tested == "f32":
        c = f"dec_f32({emit_flush_to_zero(tested, c, op.take_modifier('ftz'))})"
    return op.write_operand(0, type_, f"{c} >= 0 ? {a} : {b}")
