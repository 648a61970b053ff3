"""Broadcasting, and the type rules of the elementwise operations.

Invariant: the operands of each `Apply` node have been converted to one type and broadcast to one shape.
"""

from collections.abc import Callable, Sequence

from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.constant_folding import fold_constants
from kernelpost_compiler.frontend.conversions import as_term, cast_value, coerce_literal, convert_value, get_common_type
from kernelpost_compiler.frontend.sizes import Shape, Sizes
from kernelpost_compiler.frontend.values import Number, Position, Term, Trait, Value, derive_term
from kernelpost_compiler.ir.ops import OPS, Op, TypeRule
from kernelpost_compiler.ir.poly import ONE, ZERO
from kernelpost_compiler.ir.tensor import Apply, Branch, Expr
from kernelpost_schemas.diagnostics import Span, make_error
from kernelpost_schemas.dtypes import DType

_LOGICAL_EQUIVALENTS = {"add": "or", "mul": "and"}
_IDENTITIES_ON_BOOLS = ("abs", "sign", "floor", "ceil", "trunc", "round", "relu")
"""Other arithmetic converts bools to int8, as NumPy does."""
_DIVISIONS = ("floordiv", "mod", "fmod")


def get_broadcast_shape(sizes: Sizes, a: Shape, b: Shape) -> Shape | None:
    """Return the shape to which `a` and `b` broadcast, or None if they are incompatible."""
    if a == b or not b:
        return a
    rank = max(len(a), len(b))
    shape = []
    for x, y in zip((ONE,) * (rank - len(a)) + a, (ONE,) * (rank - len(b)) + b, strict=True):
        if ONE in (x, y):
            shape.append(y if x == ONE else x)
        elif 1 in (sizes.evaluate(x), sizes.evaluate(y)):
            shape.append(x if sizes.evaluate(y) == 1 else y)
        elif sizes.may_be_equal(x, y):
            shape.append(x if y.constant is None else y)
        else:
            return None
    return tuple(shape)


def broadcast_to(builder: ProgramBuilder, term: Term, shape: Shape) -> Term:
    """Broadcast `term` to a compatible `shape`."""
    if term.shape == shape:
        return term
    added_rank = len(shape) - term.rank
    broadcast_flags = [
        source_extent != extent
        and (source_extent == ONE or builder.sizes.evaluate(source_extent) == 1 != builder.sizes.evaluate(extent))
        for source_extent, extent in zip(term.shape, shape[added_rank:], strict=True)
    ]
    source = builder.materialize_if_faulting(term) if added_rank or any(broadcast_flags) else term

    def get_element(position: Position) -> Expr:
        return source.get_element(
            tuple(
                ZERO if is_broadcast else i
                for is_broadcast, i in zip(broadcast_flags, position[added_rank:], strict=True)
            )
        )

    result = derive_term(term.dtype, shape, get_element, term.span, [source])
    if term.factors and term.dtype.is_integer:
        result.factors = broadcast_to(builder, term.factors[0], shape), broadcast_to(builder, term.factors[1], shape)
    return result


def broadcast_terms(builder: ProgramBuilder, terms: Sequence[Term], span: Span) -> list[Term]:
    """Broadcast `terms` to their common shape, or raise `shape-mismatch`."""
    shape = terms[0].shape
    for term_index, term in enumerate(terms[1:], 1):
        broadcast_shape = get_broadcast_shape(builder.sizes, shape, term.shape)
        if broadcast_shape is None:
            incompatible = (
                other
                for other in terms[:term_index]
                if get_broadcast_shape(builder.sizes, other.shape, term.shape) is None
            )
            other = next(incompatible, terms[0])
            message = f"{builder.describe_shape(other)} and {builder.describe_shape(term)}, which do not broadcast"
            raise make_error("shape-mismatch", message, span, _suggest_axis_alignment(builder, other, term))
        shape = broadcast_shape
    return [broadcast_to(builder, term, shape) for term in terms]


def _suggest_axis_alignment(builder: ProgramBuilder, a: Term, b: Term) -> str:
    """Return a hint for shapes that do not broadcast, recognizing a forgotten `keepdims`."""
    lower_rank, higher_rank = sorted((a, b), key=lambda term: term.rank)
    rank_difference = higher_rank.rank - lower_rank.rank
    if rank_difference and get_broadcast_shape(
        builder.sizes, higher_rank.shape, lower_rank.shape + (ONE,) * rank_difference
    ):
        text = builder.quote_value(lower_rank)
        text = text if text.isidentifier() else f"({text})"
        return f"axes are matched from the last; to match the first, use `{text}[...{', None' * rank_difference}]`"
    return "axes are matched from the last, and each pair must be equal or have a 1"


def apply_operation(builder: ProgramBuilder, name: str, args: Sequence[Value], span: Span) -> Value:
    """Apply the operation `OPS[name]` to `args`, with constant folding, promotion and broadcasting."""
    op = OPS[name]
    if op.type_rule is TypeRule.WHERE:
        return select_value(builder, args[0], args[1], args[2], span, lazy=False)
    if folded := fold_constants(op, args, builder.sizes, span):
        return folded
    dtype = get_common_type(builder, args)
    if dtype is DType.BOOL and op.type_rule in (TypeRule.NUMBER, TypeRule.INTEGER):
        if name in _IDENTITIES_ON_BOOLS:
            return cast_value(args[0], dtype, span)
        if name == "clip":
            return apply_operation(
                builder, "minimum", [apply_operation(builder, "maximum", args[:2], span), args[2]], span
            )
        op = OPS[_LOGICAL_EQUIVALENTS.get(name, name)]
    dtype = _get_operand_type(builder, op, args, dtype, span)
    result = apply_typed_operation(builder, op.name, [convert_value(arg, dtype) for arg in args], span)
    if name in _DIVISIONS and dtype.is_integer and not (isinstance(args[1], Number) and args[1].value):
        result.traits |= Trait.CAN_FAIL
    return result


def apply_typed_operation(builder: ProgramBuilder, name: str, operands: Sequence[Term], span: Span) -> Term:
    """Apply the operation `OPS[name]` to `operands` that already have the required type."""
    terms = broadcast_terms(builder, operands, span)
    dtype = DType.BOOL if OPS[name].type_rule in (TypeRule.COMPARE, TypeRule.CLASSIFY) else terms[-1].dtype

    def get_element(position: Position) -> Expr:
        return Apply(dtype, name, tuple([term.get_element(position) for term in terms]), span=span)

    result = derive_term(dtype, terms[0].shape, get_element, span, terms, Trait.COMPUTED)
    if name == "mul":
        result.factors = terms[0], terms[1]
    return result


def _get_operand_type(builder: ProgramBuilder, op: Op, args: Sequence[Value], dtype: DType, span: Span) -> DType:
    """Return the type in which `op` is computed, given the common `dtype` of `args`, or raise `type-mismatch`."""
    spelling = op.symbol or op.name
    if op.type_rule in (TypeRule.FLOAT, TypeRule.CLASSIFY):
        terms = [arg for arg in args if isinstance(arg, Term)]
        if op.type_rule is TypeRule.FLOAT and not any(term.dtype.is_float for term in terms):
            builder.add_promotion_note(spelling, terms[0], span)
        return dtype if dtype.is_float else DType.FLOAT32
    if dtype.is_float and op.type_rule in (TypeRule.BITS, TypeRule.INTEGER):
        float_operand = next(arg for arg in args if get_common_type(builder, [arg]).is_float)
        text = builder.quote_value(float_operand)
        cast_hint = builder.source.suggest_cast(DType.INT64, float_operand.span)
        hint = {
            "xor": "a power is written with `**`",
            "and": "put each comparison in parentheses, or use `and`",
            "or": "put each comparison in parentheses, or use `or`",
        }.get(op.name, f"{cast_hint}, or `bitcast` it to reach its bits")
        raise make_error(
            "type-mismatch", f"`{spelling}` takes integers, and `{text}` is {dtype}", float_operand.span, hint
        )
    if dtype is DType.BOOL and op.type_rule in (TypeRule.NUMBER, TypeRule.INTEGER):
        if op.name in ("sub", "neg"):
            cast_hint = builder.source.suggest_cast(DType.INT32, args[0].span)
            hint = f"{cast_hint}, or use `{'^' if op.name == 'sub' else 'not'}`"
            raise make_error("type-mismatch", "`-` is not defined on bools", args[0].span, hint)
        return DType.INT8
    return dtype


def convert_to_bool(value: Value) -> Value:
    return Number(bool(value.value), value.span) if isinstance(value, Number) else convert_value(value, DType.BOOL)


def select_value(
    builder: ProgramBuilder, condition: Value, then: Value, otherwise: Value, span: Span, lazy: bool
) -> Value:
    """Return `then` where `condition` holds, else `otherwise`. If `lazy`, only the selected operand is evaluated."""
    if isinstance(condition, Number) and isinstance(then, Number) and isinstance(otherwise, Number):
        chosen = then if condition.value else otherwise
        return Number(chosen.value, span, chosen.from_sizes)
    dtype = get_common_type(builder, [then, otherwise])
    operands = [
        as_term(builder, convert_to_bool(condition)),
        convert_value(then, dtype),
        convert_value(otherwise, dtype),
    ]
    result = (
        _make_branch_term(builder, operands, span) if lazy else apply_typed_operation(builder, "where", operands, span)
    )
    if all(isinstance(side, Number) or side.coerce_literals for side in (then, otherwise)):
        result.coerce_literals = lambda target: select_value(
            builder, condition, coerce_literal(then, target), coerce_literal(otherwise, target), span, lazy
        )
    return result


def _make_branch_term(builder: ProgramBuilder, operands: Sequence[Term], span: Span) -> Term:
    condition, then, otherwise = terms = broadcast_terms(builder, operands, span)

    def get_element(position: Position) -> Expr:
        return Branch(
            then.dtype,
            condition.get_element(position),
            then.get_element(position),
            otherwise.get_element(position),
            span=span,
        )

    return derive_term(then.dtype, then.shape, get_element, span, terms, Trait.COMPUTED)


def apply_logical_operator(
    builder: ProgramBuilder, name: str, values: Sequence[Value], span: Span, lazy: bool
) -> Value:
    """Combine `values` with the operator `name`, which is `and` or `or`. If `lazy`, it short-circuits."""

    def combine(a: Value, b: Value) -> Value:
        if not lazy:
            return apply_operation(builder, name, [a, b], span)
        then, otherwise = (b, Number(False, span)) if name == "and" else (Number(True, span), b)
        return select_value(builder, a, then, otherwise, span, lazy=True)

    return reduce_balanced(combine, [convert_to_bool(value) for value in values])


def reduce_balanced(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Combine `values` with an associative operation, as a tree of logarithmic depth."""
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return combine(reduce_balanced(combine, values[:middle]), reduce_balanced(combine, values[middle:]))
