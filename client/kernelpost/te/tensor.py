"""Traced tensors: placeholders, indexed definitions and elementwise operators.

Invariant: an operator on whole tensors defines a new tensor with NumPy's broadcasting, and never modifies an operand.
"""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

from kernelpost.client import Client
from kernelpost.errors import UsageError
from kernelpost.te.definition import TensorDefinition
from kernelpost.te.expr import Expr, Fragment, IterVar, Operand, as_expr, get_dtype_name, join_fragments
from kernelpost.te.shape import as_shape, is_unit_extent
from kernelpost.te.usage import make_unsupported_error, validate_call
from kernelpost.te.writer import write_spec


class Tensor(Operand, TensorDefinition):
    """A tensor. It also serves as the TVM operation that produces it: `T.op` is `T`."""

    @property
    def op(self) -> Self:
        return self

    @functools.cached_property
    def dtype(self) -> str:
        """The element type. For a computed tensor, the first access asks the service to infer it."""
        if self.placeholder_dtype is not None:
            return self.placeholder_dtype
        spec = write_spec([self])
        with Client() as client:
            return str(client.check(spec.text).outputs[spec.names[self]].dtype)

    def __call__(self, *indices: Any) -> TensorElement:  # type: ignore[override]
        return TensorElement(self, indices)

    def __getitem__(self, indices: Any) -> TensorElement:  # type: ignore[override]
        return self()[indices]

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"`{self.name}` is symbolic, and has no data; a built function fills the arrays passed to it")

    def apply_elementwise(self, function: Callable[..., Expr], *operands: Any) -> Any:
        return map_elements(function, *operands)

    def as_scalar(self) -> Expr:
        return super().as_scalar() if self.shape else self()

    def __repr__(self) -> str:
        return f"Tensor(name={self.name!r}, shape={list(self.shape)})"


class TensorElement(Expr):
    """A read of one element: `A[i, j]` or `A[i][j]`."""

    def __init__(self, tensor: Tensor, indices: Sequence[Any]) -> None:
        if any(isinstance(index, slice | list | None) or index is ... for index in indices):
            raise make_unsupported_error("slices, lists, `None` and `...` as te indices", "use te.compute or topi.take")
        if len(indices) > tensor.ndim:
            raise UsageError(f"`{tensor.name}` has {tensor.ndim} axes, but is read with {len(indices)} indices")
        fragments: list[Fragment] = [tensor, "[", *join_fragments(", ", indices), "]"] if indices else [tensor]
        super().__init__(fragments)
        self.tensor = tensor
        self.indices = tuple(indices)

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    def __getitem__(self, indices: Any) -> TensorElement:  # type: ignore[override]
        return TensorElement(self.tensor, self.indices + (indices if isinstance(indices, tuple) else (indices,)))


@validate_call
def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> Tensor:
    """Declare an input tensor, of float32 by default."""
    return Tensor(name, as_shape(shape), placeholder_dtype=get_dtype_name("float32" if dtype is None else dtype))


@validate_call
def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Any = None,
    varargs_names: Sequence[str] | None = None,
) -> Tensor:
    """Define the tensor whose element at each index is `fcompute(*index)`.

    `varargs_names` names the indices that `fcompute` takes as `*args`. TVM's labels `tag` and `attrs` are ignored.
    """
    extents = as_shape(shape)
    index_names = _get_index_names(name, fcompute, len(extents), varargs_names or ())
    axis = [IterVar(index_name, extent) for index_name, extent in zip(index_names, extents, strict=True)]
    body = fcompute(*axis)
    if isinstance(body, tuple | list):
        if len(body) != 1:
            raise make_unsupported_error(f"several values in one compute (`{name}`)", "give each its own te.compute")
        body = body[0]
    return Tensor(name, extents, axis=axis, body=as_expr(body))


def _get_index_names(tensor_name: str, fcompute: Any, rank: int, varargs_names: Sequence[str]) -> list[str]:
    """Return a name for each of the `rank` indices, after checking that `fcompute` accepts that many."""
    if isinstance(fcompute, Operand) or not callable(fcompute):
        raise UsageError(f"`{tensor_name}` needs a function of its indices, such as lambda i: A[i], not {fcompute!r}")
    signature = inspect.signature(fcompute, annotation_format=Format.FORWARDREF)
    names = [name for name, parameter in signature.parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
    try:
        signature.bind(*range(rank))
    except TypeError:
        raise UsageError(f"`{tensor_name}` has {rank} axes, but its function takes {len(names)} indices") from None
    names += map(str, varargs_names)
    return [*names, *(f"i{axis}" for axis in range(len(names), rank))][:rank]


def read_broadcast(operand: Any, indices: Sequence[IterVar]) -> Any:
    """Return the element of `operand` that NumPy's broadcasting maps to `indices`. A scalar is returned unchanged."""
    if not isinstance(operand, Tensor):
        return operand
    if operand.ndim > len(indices):
        raise UsageError(f"`{operand.name}` has {operand.ndim} axes, and cannot be broadcast to {len(indices)}")
    pairs = zip(operand.shape, indices[len(indices) - operand.ndim :], strict=True)
    return operand(*(0 if is_unit_extent(extent) and index.constant_extent != 1 else index for extent, index in pairs))


def map_elements(function: Callable[..., Expr], *operands: Any, name: str = "elementwise") -> Tensor | Expr:
    """Trace the scalar `function` on each element of the broadcast `operands`.

    The result is a scalar expression if no operand is a tensor, or if rank-0 tensors are combined with an expression
    of loop variables, as in `A[i] * scale` inside `compute`.
    """
    shapes = [operand.shape for operand in operands if isinstance(operand, Tensor)]
    uses_loops = any(isinstance(operand, Expr) and operand.find_references(IterVar) for operand in operands)
    if not shapes or (uses_loops and not any(shapes)):
        return function(*map(as_expr, operands))
    result_shape = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = [shape[axis] for shape in shapes if len(shape) >= -axis]
        result_shape.append(next((extent for extent in extents if not is_unit_extent(extent)), 1))

    def compute_element(*indices: IterVar) -> Expr:
        return function(*(read_broadcast(operand, indices) for operand in operands))

    result = compute(result_shape, compute_element, f"T_{name}")
    result.declares_shape = False
    return result
