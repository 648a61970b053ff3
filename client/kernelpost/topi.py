"""TVM's elementwise, broadcast and reduction operators on whole tensors, defined with `te.compute`.

Invariant: each operator has TVM's name and parameter names, and NumPy's broadcasting.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from kernelpost.errors import UsageError
from kernelpost.te import intrinsics
from kernelpost.te.expr import Expr, as_expr, get_dtype_name, make_call
from kernelpost.te.intrinsics import MATH_FUNCTIONS, make_spec_function
from kernelpost.te.reductions import make_reduction, reduce_axis
from kernelpost.te.shape import as_shape, as_tuple, get_constant_integer, is_same_extent, is_unit_extent
from kernelpost.te.tensor import Tensor, compute, map_elements, read_broadcast
from kernelpost.te.usage import define_function, make_missing_name_error, make_unsupported_error, validate_call

_BINARY_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: function for name, (parameters, function) in MATH_FUNCTIONS.items() if parameters != "x"},
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "floor_mod": operator.mod,
    "maximum": make_spec_function("maximum"),
    "minimum": make_spec_function("minimum"),
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "logical_and": intrinsics.all,
    "logical_or": intrinsics.any,
    "logical_xor": lambda lhs, rhs: intrinsics.logical_not(lhs) != intrinsics.logical_not(rhs),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_ELEMENTWISE_OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {
    **MATH_FUNCTIONS,
    **{name: ("lhs rhs", function) for name, function in _BINARY_OPERATORS.items()},
    "identity": ("x", as_expr),
    "negative": ("x", operator.neg),
    "bitwise_not": ("data", operator.invert),
    "logical_not": ("data", intrinsics.logical_not),
    "where": ("condition x y", make_spec_function("where")),
    "clip": ("x a_min a_max", make_spec_function("clip")),
}
"""For each operator: its parameter names, and its scalar implementation."""


def _check_tensor(operator_name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"topi.{operator_name} takes a whole tensor, not {value!r}")


def _normalize_axes(tensor: Tensor, axes: Any, rank: int) -> list[int]:
    """Return one axis or a sequence of axes as distinct indices in `range(rank)`. Negative axes count from the end."""
    requested = [get_constant_integer(axis) for axis in as_tuple(axes)]
    normalized = [axis % rank for axis in requested if axis is not None and -rank <= axis < rank]
    if len(set(normalized)) != len(requested):
        raise UsageError(f"axis {axes} is repeated or out of range for `{tensor.name}`, which has {tensor.ndim} axes")
    return normalized


def _normalize_axis(tensor: Tensor, axis: Any, rank: int) -> int:
    """Return a single `axis` as an index in `range(rank)`."""
    return _normalize_axes(tensor, [axis] if len(as_tuple(axis)) != 1 else axis, rank)[0]


def _unravel_index(flat_index: Any, extents: Sequence[Any]) -> list[Any]:
    """Convert a row-major `flat_index` into one index for each of `extents`."""
    indices = []
    for extent in reversed(extents[1:]):
        flat_index, index = divmod(flat_index, extent)
        indices.append(index)
    return [flat_index, *reversed(indices)] if extents else []


def _count_elements(extents: Sequence[Any]) -> Any:
    return functools.reduce(operator.mul, extents or [1])


type _ElementReader = Callable[[Sequence[Any]], Expr]


def _reduce_axes(
    name: str, data: Tensor, axis: Any, keepdims: bool, reduce_element: Callable[[_ElementReader, list[Any]], Expr]
) -> Tensor:
    """Define the reduction of `data` over `axis`.

    `reduce_element` traces one result from a function that reads `data` by reduced indices, and the reduced extents.
    """
    _check_tensor(name, data)
    all_axes = range(data.ndim)
    reduced_axes = list(all_axes) if axis is None else sorted(_normalize_axes(data, axis, data.ndim))
    result_axes = [data_axis for data_axis in all_axes if keepdims or data_axis not in reduced_axes]

    def compute_element(*result_indices: Any) -> Expr:
        def read_element(reduced_indices: Sequence[Any]) -> Expr:
            index_by_axis = dict(zip(result_axes, result_indices, strict=True))
            index_by_axis.update(zip(reduced_axes, reduced_indices, strict=True))
            return data(*(index_by_axis[data_axis] for data_axis in all_axes))

        return reduce_element(read_element, [data.shape[data_axis] for data_axis in reduced_axes])

    shape = [1 if data_axis in reduced_axes else data.shape[data_axis] for data_axis in result_axes]
    return compute(shape, compute_element, f"{data.name}_red")


def _make_value_reduction(name: str) -> Callable[..., Tensor]:
    """Return the operator `name`, such as `sum`, whose result is a combination of the elements."""

    def reduce_element(read_element: _ElementReader, extents: list[Any]) -> Expr:
        loops = [reduce_axis((0, extent), f"k{axis}") for axis, extent in enumerate(extents)]
        return make_reduction(name, read_element(loops), loops)

    def reduce(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return _reduce_axes(name, data, axis, keepdims, reduce_element)

    reduce.__name__ = f"topi.{name}"
    return validate_call(reduce)


def _make_index_reduction(name: str) -> Callable[..., Tensor]:
    """Return `argmax` or `argmin`. As in TVM, the result is an int32 row-major index into all the reduced axes."""

    def reduce(data: Tensor, axis: Any = None, keepdims: bool = False, select_last_index: bool = False) -> Tensor:
        def reduce_element(read_element: _ElementReader, extents: list[Any]) -> Expr:
            count = _count_elements(extents)
            loop = reduce_axis((0, count), "k")

            def orient_index(index: Expr) -> Any:
                """The spec's reduction selects the first index on ties, so the last needs a reversed search."""
                return count - 1 - index if select_last_index else index

            index = make_reduction(name, read_element(_unravel_index(orient_index(loop), extents)), [loop])
            return make_call("int32", orient_index(index))

        return _reduce_axes(name, data, axis, keepdims, reduce_element)

    reduce.__name__ = f"topi.{name}"
    return validate_call(reduce)


@validate_call
def cast(x: Any, dtype: Any) -> Tensor | Expr:
    """Convert each element of `x` to `dtype`."""
    return map_elements(make_spec_function(get_dtype_name(dtype)), x, name="cast")


@validate_call
def reinterpret(x: Any, dtype: Any) -> Tensor | Expr:
    """Reinterpret the bits of each element of `x` as `dtype`, which has the same width."""
    return map_elements(lambda value: make_call("bitcast", value, Expr([get_dtype_name(dtype)])), x, name="reinterpret")


@validate_call
def broadcast_to(data: Tensor, shape: Any) -> Tensor:
    """Broadcast `data` to `shape`."""
    _check_tensor("broadcast_to", data)
    extents = as_shape(shape)
    for source_extent, target_extent in zip(reversed(data.shape), reversed(extents), strict=False):
        if not is_unit_extent(source_extent) and not is_same_extent(source_extent, target_extent):
            raise UsageError(f"`{data.name}` of shape {list(data.shape)} cannot be broadcast to {list(extents)}")
    return compute(extents, lambda *indices: read_broadcast(data, indices), "T_broadcast_to")


@validate_call
def expand_dims(a: Tensor, axis: int, num_newaxis: int = 1) -> Tensor:
    """Insert `num_newaxis` axes of extent 1 before `axis`."""
    _check_tensor("expand_dims", a)
    start, count = _normalize_axis(a, axis, a.ndim + 1), get_constant_integer(num_newaxis)
    if count is None or count < 0:
        raise UsageError(f"num_newaxis is a non-negative integer, not {num_newaxis!r}")
    shape = [*a.shape[:start], *[1] * count, *a.shape[start:]]
    return compute(shape, lambda *indices: a(*indices[:start], *indices[start + count :]), "T_expand_dims")


@validate_call
def take(a: Tensor, indices: Any, axis: int | None = None, batch_dims: int = 0, mode: str = "clip") -> Tensor:
    """Gather along `axis`, or from the flattened tensor. By default an index out of range is clipped.

    The first `batch_dims` axes of `indices` are matched with those of `a` instead of being added to the result.
    """
    _check_tensor("take", a)
    keys = indices if isinstance(indices, Tensor) else compute((), lambda: indices, "T_take_index")
    start = 0 if axis is None else _normalize_axis(a, axis, a.ndim)
    stop = a.ndim if axis is None else start + 1
    gathered_extents = a.shape[start:stop]
    batch_rank = get_constant_integer(batch_dims)
    if batch_rank is not None and batch_rank < 0:
        batch_rank += keys.ndim
    if batch_rank is None or not 0 <= batch_rank <= min(start, keys.ndim):
        raise UsageError(f"batch_dims={batch_dims!r} is not between 0 and both `axis` and the rank of `{keys.name}`")
    if not all(map(is_same_extent, a.shape[:batch_rank], keys.shape[:batch_rank], strict=True)):
        raise UsageError(f"the first {batch_rank} extents of `{a.name}` and `{keys.name}` differ")
    index_rules: dict[str, Callable[[Any], Any]] = {
        "clip": lambda key: make_call("clip", key, 0, _count_elements(gathered_extents) - 1),
        "wrap": lambda key: key % _count_elements(gathered_extents),
        "fast": lambda key: key,
    }
    if not isinstance(mode, str) or mode not in index_rules:
        raise make_unsupported_error(f"the take mode {mode!r}", f"the modes are {', '.join(index_rules)}")
    key_shape = keys.shape[batch_rank:]
    key_stop = start + len(key_shape)

    def compute_element(*result_indices: Any) -> Expr:
        key = index_rules[mode](keys(*result_indices[:batch_rank], *result_indices[start:key_stop]))
        return a(*result_indices[:start], *_unravel_index(key, gathered_extents), *result_indices[key_stop:])

    return compute([*a.shape[:start], *key_shape, *a.shape[stop:]], compute_element, "T_take")


@validate_call
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    """Permute the axes of `a`, or reverse them if `axes` is None."""
    _check_tensor("transpose", a)
    permutation = list(reversed(range(a.ndim))) if axes is None else _normalize_axes(a, axes, a.ndim)
    if len(permutation) != a.ndim:
        raise UsageError(f"transpose needs all {a.ndim} axes of `{a.name}`, not {axes}")

    def compute_element(*indices: Any) -> Expr:
        return a(*(indices[permutation.index(axis)] for axis in range(a.ndim)))

    return compute([a.shape[axis] for axis in permutation], compute_element, "T_transpose")


_GENERATED_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: define_function(f"topi.{name}", parameters, functools.partial(map_elements, function, name=name))
        for name, (parameters, function) in _ELEMENTWISE_OPERATORS.items()
    },
    **{name: _make_value_reduction(name) for name in ("sum", "prod", "max", "min", "all", "any")},
    **{name: _make_index_reduction(name) for name in ("argmax", "argmin")},
}


def __dir__() -> list[str]:
    return [*_GENERATED_OPERATORS, "broadcast_to", "cast", "expand_dims", "reinterpret", "take", "transpose"]


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _GENERATED_OPERATORS:
        raise make_missing_name_error("the topi operator", name, __dir__())
    return _GENERATED_OPERATORS[name]
