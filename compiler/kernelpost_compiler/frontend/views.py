"""Operations that rearrange elements without arithmetic: indexing, slices, transposes, reshapes and concatenation.

Invariant: each has NumPy's result, and a run-time error in an element of the operand is detected even if the view omits
that element.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod
from types import EllipsisType
from typing import NamedTuple

from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.conversions import as_term, convert_value, get_common_type
from kernelpost_compiler.frontend.elementwise import broadcast_terms
from kernelpost_compiler.frontend.errors import format_count
from kernelpost_compiler.frontend.sizes import Shape, Sizes
from kernelpost_compiler.frontend.values import (
    Number,
    Position,
    Term,
    Trait,
    Value,
    derive_term,
    make_index,
    make_index_term,
)
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly, flatten_index, unflatten_index
from kernelpost_compiler.ir.tensor import Apply, Branch, Expr, Read
from kernelpost_schemas.diagnostics import Span, make_error
from kernelpost_schemas.dtypes import DType


class Slice(NamedTuple):
    """`start:stop:step` in a subscript. An omitted bound is None."""

    start: Poly | None = None
    stop: Poly | None = None
    step: int = 1


type SubscriptItem = Value | Slice | EllipsisType | None
"""One comma-separated item of a subscript."""


def expand_ellipsis(
    builder: ProgramBuilder, term: Term, items: Sequence[SubscriptItem], span: Span
) -> list[Value | Slice | None]:
    """Return `items` with a full slice for each axis that `...` stands for or that the subscript omits."""
    indexed_rank = sum(item is not None and item is not ... for item in items)
    if indexed_rank > term.rank:
        axes, indices = format_count(term.rank, "axis", "axes"), format_count(indexed_rank, "index", "indices")
        hint = "give one index for each axis" if term.rank else "remove the subscript: a scalar has no axes"
        raise make_error("shape-mismatch", f"`{builder.quote_value(term)}` has {axes}, but {indices}", span, hint)
    ellipsis_indices = [item_index for item_index, item in enumerate(items) if item is ...]
    if len(ellipsis_indices) > 1:
        raise make_error("syntax", "a subscript has at most one `...`", span)
    ellipsis_index = ellipsis_indices[0] if ellipsis_indices else len(items)
    expanded = [*items[:ellipsis_index], *[Slice()] * (term.rank - indexed_rank), *items[ellipsis_index:]]
    return [item for item in expanded if not isinstance(item, EllipsisType)]


def apply_subscript(builder: ProgramBuilder, term: Term, written_items: Sequence[SubscriptItem], span: Span) -> Term:
    """Index `term` as NumPy does, except for boolean masks. A key is an integer scalar or tensor among the items."""
    items = expand_ellipsis(builder, term, written_items, span)
    key_values = [item for item in items if isinstance(item, Number | Term)]
    source = builder.materialize_term(term) if key_values else builder.materialize_if_faulting(term)
    keys = broadcast_terms(builder, [_make_key_term(builder, key) for key in key_values], span) if key_values else []
    key_wrap_flags = [_may_count_from_end(key) for key in key_values]
    shape: list[Poly] = []
    # For each axis of `term`: the slice's start, step and result axis, or None if a key indexes the axis.
    axis_slices: list[tuple[Poly, int, int] | None] = []
    for item in items:
        if isinstance(item, Slice):
            start, length = _resolve_slice(builder.sizes, item, term.shape[len(axis_slices)])
            axis_slices.append((start, item.step, len(shape)))
            shape.append(length)
        elif item is None:
            shape.append(ONE)
        else:
            axis_slices.append(None)
    # As in NumPy, the keys' axes replace adjacent keys in place, and come first if the keys are not adjacent.
    key_item_indices = [item_index for item_index, item in enumerate(written_items) if isinstance(item, Number | Term)]
    are_keys_adjacent = key_item_indices and key_item_indices[-1] - key_item_indices[0] < len(key_item_indices)
    key_axis = next(index for index, item in enumerate(items) if item is key_values[0]) if are_keys_adjacent else 0
    key_shape = keys[0].shape if keys else ()

    def get_element(position: Position) -> Expr:
        slice_position = position[:key_axis] + position[key_axis + len(key_shape) :]
        slice_indices = [start + slice_position[axis] * step for start, step, axis in filter(None, axis_slices)]
        if not source.stored_tensor or not keys:
            return source.get_element(tuple(slice_indices))
        key_position = position[key_axis : key_axis + len(key_shape)]
        key_reads = zip([key.get_element(key_position) for key in keys], key_wrap_flags, strict=True)
        slice_reads = ((make_index(poly), False) for poly in slice_indices)
        axis_reads = [next(slice_reads if axis_slice else key_reads) for axis_slice in axis_slices]
        indices, wrap_flags = zip(*axis_reads, strict=True)
        return Read(term.dtype, source.stored_tensor.name, indices, wrap_flags, span=span)

    extents = [extent for extent, axis_slice in zip(term.shape, axis_slices, strict=True) if not axis_slice]
    is_in_bounds = all(map(partial(_is_literal_in_bounds, builder.sizes), key_values, extents, strict=True))
    traits = Trait.NONE if is_in_bounds else Trait.CAN_FAIL | Trait.COMPUTED
    result_shape = (*shape[:key_axis], *key_shape, *shape[key_axis:])
    return derive_term(term.dtype, result_shape, get_element, span, [source, *keys], traits)


def _may_count_from_end(key: Value) -> bool:
    """Return whether `key` may be negative: it is a negative literal, or a signed integer read from a tensor."""
    if isinstance(key, Number):
        return key.value < 0
    return Trait.READS_DATA in key.traits and key.dtype.kind == "int"


def _make_key_term(builder: ProgramBuilder, value: Value) -> Term:
    """Return `value` as an index term, or raise `type-mismatch` if it is not an integer."""
    key = as_term(builder, value)
    if not key.dtype.is_integer:
        text = builder.quote_value(key)
        hint = builder.suggest_integer(key)
        if key.dtype is DType.BOOL and key.shape:
            hint = f"a result's shape cannot depend on values; `where({text}, a, b)` selects by a mask"
        raise make_error("type-mismatch", f"an index is an integer, and `{text}` is {key.dtype}", key.span, hint)
    if isinstance(value, Number) and value.value >= 0:
        return make_index_term(Poly.of(int(value.value)), value.span)
    return key


def _is_literal_in_bounds(sizes: Sizes, key: Value, extent: Poly) -> bool:
    length = sizes.evaluate(extent)
    return isinstance(key, Number) and length is not None and -length <= key.value < length


def _resolve_slice(sizes: Sizes, item: Slice, extent: Poly) -> tuple[Poly, Poly]:
    """Return the first index and the length of a slice. An unbound `extent` is assumed to contain both bounds."""
    if item == Slice():
        return ZERO, extent
    low, high = (ZERO, extent) if item.step > 0 else (-ONE, extent - 1)

    def clamp_bound(bound: Poly | None, default: Poly) -> Poly:
        if bound is None:
            return default
        value = sizes.evaluate(bound)
        if all(factor < 0 for _, factor in bound.terms) if value is None else value < 0:
            bound += extent
        if (sizes.evaluate(bound - low) or 0) < 0:
            return low
        return high if (sizes.evaluate(bound - high) or 0) > 0 else bound

    start = clamp_bound(item.start, low if item.step > 0 else high)
    stop = clamp_bound(item.stop, high if item.step > 0 else low)
    distance = sizes.clamp_to_zero(stop - start if item.step > 0 else start - stop)
    return sizes.limit_expression_size(start), sizes.limit_expression_size(distance.ceildiv(abs(item.step)))


def transpose_term(term: Term, axes: Sequence[int], span: Span) -> Term:
    """Return `term` with its axes in the order `axes`."""

    def get_element(position: Position) -> Expr:
        return term.get_element(tuple(position[axes.index(axis)] for axis in range(term.rank)))

    return derive_term(term.dtype, tuple(term.shape[axis] for axis in axes), get_element, span, [term])


def reshape_term(builder: ProgramBuilder, term: Term, requested_shape: Shape, span: Span) -> Term:
    """Return `term` with `requested_shape`, in row-major order. One extent may be -1."""
    sizes = builder.sizes
    shape = _infer_extent(builder, term, requested_shape, span)
    builder.check_shape(shape, span)
    source_count, result_count = sizes.multiply_extents(term.shape), sizes.multiply_extents(shape)
    if not sizes.may_be_equal(source_count, result_count):
        message = f"{builder.describe_shape(term)}, which cannot be reshaped to {sizes.format_shape(requested_shape)}"
        hint = f"the extents must multiply to {sizes.format_extent(source_count)}"
        raise make_error("shape-mismatch", message, span, hint)
    source = builder.materialize_term(term) if Trait.RESHAPED in term.traits else term
    # The common leading and trailing axes of the two shapes need no index arithmetic.
    prefix_rank = _get_common_prefix_length(term.shape, shape)
    suffix_rank = _get_common_prefix_length(term.shape[prefix_rank:][::-1], shape[prefix_rank:][::-1])
    source_extents = _simplify_extents(sizes, term.shape[prefix_rank : term.rank - suffix_rank])
    result_extents = _simplify_extents(sizes, shape[prefix_rank : len(shape) - suffix_rank])
    is_empty = any(sizes.evaluate(extent) == 0 for extent in source_extents)

    def get_element(position: Position) -> Expr:
        suffix_start = prefix_rank + len(result_extents)
        if is_empty:
            middle = (ZERO,) * len(source_extents)
        else:
            middle = unflatten_index(flatten_index(position[prefix_rank:suffix_start], result_extents), source_extents)
        return source.get_element(position[:prefix_rank] + middle + position[suffix_start:])

    return derive_term(term.dtype, shape, get_element, span, [source], Trait.RESHAPED)


def flatten_term(builder: ProgramBuilder, term: Term) -> Term:
    """Return `term` reshaped to one axis."""
    if term.rank == 1:
        return term
    return reshape_term(builder, term, (builder.sizes.multiply_extents(term.shape),), term.span)


def _infer_extent(builder: ProgramBuilder, term: Term, shape: Shape, span: Span) -> Shape:
    """Return `shape` with its -1, if any, replaced by the extent that keeps the element count of `term`."""
    if -ONE not in shape:
        return shape
    others = [extent for extent in shape if extent != -ONE]
    if len(others) < len(shape) - 1 or any(builder.sizes.evaluate(extent) == 0 for extent in others):
        message = "the extent that -1 stands for cannot be told from the others"
        raise make_error("shape-mismatch", message, span, "give it as an expression of sizes")
    source_extents, known_extents = Counter(term.shape), Counter(others)
    # Cancel the extents that both shapes have before dividing.
    dividend = builder.sizes.multiply_extents((source_extents - known_extents).elements())
    inferred = dividend // builder.sizes.multiply_extents((known_extents - source_extents).elements())
    return tuple(builder.sizes.limit_expression_size(inferred) if extent == -ONE else extent for extent in shape)


def _get_common_prefix_length(a: Shape, b: Shape) -> int:
    return next((axis for axis, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _simplify_extents(sizes: Sizes, shape: Shape) -> Shape:
    """Replace the extents by their values if their product would have more than 16 terms."""
    if prod(len(extent.terms) or 1 for extent in shape) <= 16:
        return shape
    return tuple(sizes.make_opaque_extent(sizes.evaluate(extent)) for extent in shape)


def concatenate_terms(builder: ProgramBuilder, parts: Sequence[Term], axis: int, span: Span) -> Term:
    """Join `parts` along `axis`. Each element selects its part by a binary search over the offsets."""
    sizes, first = builder.sizes, parts[0]
    offsets = [ZERO]
    for part in parts:
        other_axes = (other for other in range(first.rank) if other != axis)
        if part.rank != first.rank or not all(sizes.may_be_equal(first.shape[k], part.shape[k]) for k in other_axes):
            message = f"{builder.describe_shape(first)} and {builder.describe_shape(part)}, so they cannot be joined"
            raise make_error("shape-mismatch", message, part.span, f"they may differ on axis {axis} alone")
        offsets.append(sizes.limit_expression_size(offsets[-1] + part.shape[axis]))
    dtype = get_common_type(builder, parts)
    terms = [convert_value(part, dtype) for part in parts]

    def select_part(low: int, high: int, position: Position) -> Expr:
        if high - low == 1:
            return terms[low].get_element((*position[:axis], position[axis] - offsets[low], *position[axis + 1 :]))
        middle = (low + high) // 2
        is_in_first_half = Apply(DType.BOOL, "lt", (make_index(position[axis]), make_index(offsets[middle])), span=span)
        first_half, second_half = select_part(low, middle, position), select_part(middle, high, position)
        return Branch(dtype, is_in_first_half, first_half, second_half, span=span)

    shape = (*first.shape[:axis], offsets[-1], *first.shape[axis + 1 :])
    return derive_term(dtype, shape, lambda position: select_part(0, len(terms), position), span, terms, Trait.COMPUTED)
