"""Reductions over loops and axes, and the operations built on them: matmul, cumsum and scatter_add.

Invariant: sums and products accumulate in at least float32, or in 64-bit integers.
"""

from collections.abc import Sequence
from typing import cast

from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.conversions import convert_value, get_accumulator_type, get_common_type
from kernelpost_compiler.frontend.elementwise import apply_typed_operation, broadcast_to, get_broadcast_shape
from kernelpost_compiler.frontend.values import Position, Term, Trait, derive_term, make_index
from kernelpost_compiler.frontend.views import flatten_term
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly
from kernelpost_compiler.ir.tensor import Apply, Cast, Const, Expr, Index, Loop, Reduce, ReduceKind, Scan, Scatter
from kernelpost_schemas.diagnostics import Span, make_error
from kernelpost_schemas.dtypes import DType

REDUCTIONS = ("sum", "prod", "max", "min", "mean", "any", "all", "argmax", "argmin")
INDEX_REDUCTIONS = ("argmax", "argmin")
_REDUCTIONS_WITHOUT_IDENTITY = ("max", "min", *INDEX_REDUCTIONS)


def convert_reduction_operand(builder: ProgramBuilder, kind: str, term: Term, span: Span) -> tuple[Term, DType]:
    """Return `term` converted to the accumulator type of the reduction `kind`, and the result's type."""
    if kind in ("any", "all"):
        return convert_value(term, DType.BOOL), DType.BOOL
    if kind in _REDUCTIONS_WITHOUT_IDENTITY:
        return term, DType.INT64 if kind in INDEX_REDUCTIONS else term.dtype
    accumulator_type = get_accumulator_type(term.dtype)
    body = (
        _widen_product(builder, term, accumulator_type)
        if kind in ("sum", "mean")
        else convert_value(term, accumulator_type)
    )
    if term.dtype.is_float:
        return body, term.dtype
    if kind == "mean":
        builder.add_promotion_note(kind, term, span)
        return convert_value(body if term.factors else term, DType.FLOAT32), DType.FLOAT32
    return body, accumulator_type


def _widen_product(builder: ProgramBuilder, term: Term, dtype: DType) -> Term:
    """Convert `term` to `dtype`. The factors of a product are converted first, so that no partial product wraps."""
    if not term.factors or (dtype.is_float and term.dtype is dtype):
        return convert_value(term, dtype)
    factors = [convert_value(x, dtype) if dtype.is_float else _widen_product(builder, x, dtype) for x in term.factors]
    return apply_typed_operation(builder, "mul", factors, term.span)


def make_reduction_expr(
    builder: ProgramBuilder,
    kind: str,
    loops: tuple[Loop, ...],
    body: Expr,
    dtype: DType,
    span: Span,
    default: Expr | None,
) -> Expr:
    """Return the IR of a reduction over `loops`. `body` and `dtype` come from `convert_reduction_operand`."""
    reduce_kind = cast(ReduceKind, "sum" if kind == "mean" else kind)
    result: Expr = Reduce(
        dtype if kind in INDEX_REDUCTIONS else body.dtype, reduce_kind, loops, body, default, span=span
    )
    if kind == "mean":
        term_count = Cast(body.dtype, _count_terms(builder, loops, span), span=span)
        result = Apply(body.dtype, "div", (result, term_count), span=span)
    return result if result.dtype is dtype else Cast(dtype, result, span=span)


def _count_terms(builder: ProgramBuilder, loops: tuple[Loop, ...], span: Span) -> Expr:
    """Return the iteration count of `loops`: a product of extents if those are known, else a sum of ones."""
    lengths = []
    for loop in loops:
        if isinstance(loop.start, Index) and isinstance(loop.stop, Index) and loop.step == 1 and not loop.condition:
            length = loop.stop.poly - loop.start.poly
            if all(name in builder.sizes.values for name in length.symbols):
                lengths.append(builder.sizes.clamp_to_zero(length))
    if len(lengths) == len(loops):
        return make_index(builder.sizes.multiply_extents(lengths))
    return Reduce(DType.INT64, "sum", loops, Const(DType.INT64, 1), span=span)


def reduce_axes(
    builder: ProgramBuilder,
    kind: str,
    term: Term,
    axes: Sequence[int],
    span: Span,
    *,
    keepdims: bool = False,
    default: Term | None = None,
    role: str | None = None,
) -> Term:
    """Reduce `term` over `axes`. `default` is the result for no terms, and `role` names the generated stage."""
    if not axes:
        source, axes = broadcast_to(builder, term, (ONE, *term.shape)), [0]
        return reduce_axes(builder, kind, source, axes, span, default=default, role=role)
    body, dtype = convert_reduction_operand(builder, kind, term, span)
    kept_axes = [axis for axis in range(term.rank) if axis not in axes]
    axes = sorted(axes)
    if kind in INDEX_REDUCTIONS and len(axes) > 1:
        body, axes = flatten_term(builder, body), [0]

    def get_element(position: Position) -> Expr:
        loop_names = {axis: builder.create_loop_variable() for axis in axes}
        loops = tuple(Loop(name, make_index(ZERO), make_index(body.shape[axis])) for axis, name in loop_names.items())
        kept_indices = iter(position)
        operand_position = tuple(
            Poly.of(loop_names[axis]) if axis in loop_names else next(kept_indices) for axis in range(body.rank)
        )
        element = body.get_element(operand_position)
        default_expr = default.get_element(()) if default else None
        return make_reduction_expr(builder, kind, loops, element, dtype, span, default_expr)

    is_empty = kind in _REDUCTIONS_WITHOUT_IDENTITY and any(
        builder.sizes.evaluate(body.shape[axis]) == 0 for axis in axes
    )
    traits = Trait.COMPUTED | Trait.CAN_FAIL if is_empty else Trait.COMPUTED
    sources = [body, default] if default else [body]
    result = derive_term(dtype, tuple(term.shape[axis] for axis in kept_axes), get_element, span, sources, traits)
    result = _materialize_reduction(builder, result, role or kind)
    if not keepdims:
        return result
    shape = tuple(extent if axis in kept_axes else ONE for axis, extent in enumerate(term.shape))
    return derive_term(
        dtype, shape, lambda position: result.get_element(tuple(position[axis] for axis in kept_axes)), span, [result]
    )


def _materialize_reduction(builder: ProgramBuilder, term: Term, role: str) -> Term:
    """Materialize `term`, unless it depends on an index variable or could fail in a branch that is not taken."""
    if term.variables or (builder.is_guarded and Trait.CAN_FAIL in term.traits):
        return term
    return builder.materialize_term(term, role)


def build_matmul(builder: ProgramBuilder, a: Term, b: Term, span: Span) -> Term:
    """Return `a @ b`, with NumPy's rules for vectors and batch axes."""
    shapes_text = f"{builder.describe_shape(a)} and {builder.describe_shape(b)}"
    if not a.shape or not b.shape:
        raise make_error("shape-mismatch", f"`@` takes no scalar: {shapes_text}", span, "scale with `*`")
    inner_extent, right_inner_extent = a.shape[-1], b.shape[-min(b.rank, 2)]
    if not builder.sizes.may_be_equal(inner_extent, right_inner_extent):
        transpose_matches = b.rank == 2 and builder.sizes.may_be_equal(inner_extent, b.shape[1])
        hint = (
            "transpose the right side with `.T`"
            if transpose_matches
            else "the left's columns must match the right's rows"
        )
        raise make_error("shape-mismatch", f"the inner extents of `@` differ: {shapes_text}", span, hint)
    batch = get_broadcast_shape(builder.sizes, a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise make_error("shape-mismatch", f"the batch axes of `@` do not broadcast: {shapes_text}", span)
    operand_type = get_common_type(builder, [a, b])
    accumulator_type = get_accumulator_type(operand_type)
    dtype = operand_type if operand_type.is_float else accumulator_type
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()

    def prepare_operand(term: Term, role: str, matrix_shape: tuple[Poly, ...]) -> Term:
        shared = term if term.variables else builder.materialize_if_computed(term, role)
        return convert_value(
            convert_value(broadcast_to(builder, shared, batch + matrix_shape), operand_type), accumulator_type
        )

    left, right = prepare_operand(a, "left", a.shape[-2:]), prepare_operand(b, "right", b.shape[-2:])

    def get_element(position: Position) -> Expr:
        k = builder.create_loop_variable()
        column_axis = len(batch) + len(rows)
        x = left.get_element((*position[:column_axis], Poly.of(k)))
        y = right.get_element((*position[: len(batch)], Poly.of(k), *position[column_axis:]))
        loops = (Loop(k, make_index(ZERO), make_index(inner_extent)),)
        return make_reduction_expr(
            builder, "sum", loops, Apply(accumulator_type, "mul", (x, y), span=span), dtype, span, None
        )

    return _materialize_reduction(
        builder, derive_term(dtype, batch + rows + columns, get_element, span, [left, right], Trait.COMPUTED), "matmul"
    )


def build_cumsum(builder: ProgramBuilder, term: Term, axis: int, span: Span) -> Term:
    """Return the inclusive prefix sums of `term` along `axis`."""
    builder.require_whole_tensor(term)
    body, dtype = convert_reduction_operand(builder, "cumsum", term, span)
    element = body.get_element(builder.get_axis_position(term.rank))
    scan = Scan(body.dtype, builder.get_axis_names(term.rank)[axis], element, span=span)
    return convert_value(builder.add_stage("cumsum", term.shape, scan, span), dtype)


def build_scatter_add(builder: ProgramBuilder, values: Term, keys: Term, row_count: Poly, span: Span) -> Term:
    """Return `row_count` rows, where row `r` is the sum of all `values[k]` with `keys[k] == r`."""
    builder.require_whole_tensor(values)
    builder.require_whole_tensor(keys)
    text = builder.quote_value(keys)
    if not keys.dtype.is_integer:
        message = f"keys are integers, and `{text}` is {keys.dtype}"
        raise make_error("type-mismatch", message, keys.span, builder.suggest_integer(keys))
    if keys.rank != 1:
        message = f"the keys of `scatter_add` have one axis, and {builder.describe_shape(keys)}"
        raise make_error(
            "shape-mismatch", message, keys.span, "flatten the keys, and the values to match, with `reshape`"
        )
    if not values.shape:
        values = broadcast_to(builder, values, keys.shape)
    if not builder.sizes.may_be_equal(values.shape[0], keys.shape[0]):
        message = f"each row needs one key, but {builder.describe_shape(values)} and {builder.describe_shape(keys)}"
        raise make_error("shape-mismatch", message, span)
    body, dtype = convert_reduction_operand(builder, "scatter_add", values, span)
    k = builder.create_loop_variable()
    element = body.get_element((Poly.of(k), *builder.get_axis_position(values.rank)[1:]))
    scatter = Scatter(body.dtype, k, keys.shape[0], keys.get_element((Poly.of(k),)), element, span=span)
    return convert_value(builder.add_stage("scatter_add", (row_count, *values.shape[1:]), scatter, span), dtype)
