"""Shapes and other integer arguments.

Invariant: an extent is a Python integer whenever its value is known while tracing, and an expression otherwise.
"""

from typing import Any

import numpy as np

from kernelpost.errors import UsageError
from kernelpost.te.expr import Expr, IntegerConstant, as_expr
from kernelpost.te.usage import make_missing_name_error

type Extent = Expr | int


class ConstantExtent(int):
    """An `int` that also has the `value` and `astype` of the constants in a TVM shape."""

    @property
    def value(self) -> int:
        return int(self)

    def astype(self, dtype: Any) -> Any:
        """Trace a cast of this extent to `dtype`."""
        return as_expr(self).astype(dtype)

    def __getattr__(self, name: str) -> Any:
        raise make_missing_name_error("the extent attribute", name, ["value", "astype"])


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the items of a list, tuple, range or NumPy vector. Any other value becomes a single item."""
    is_sequence = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return tuple(value) if is_sequence else (value,)


def get_constant_integer(value: Any) -> int | None:
    """Return the value of a Python, NumPy or `te.const` integer, or None for anything else."""
    return int(value) if isinstance(value, int | np.integer | IntegerConstant) else None


def as_shape(shape: Any) -> tuple[Extent, ...]:
    """Convert one extent or a sequence of extents to a shape. As in TVM, a float such as `8 / 2` is accepted."""
    extents: list[Extent] = []
    for extent in as_tuple(shape):
        if get_constant_integer(extent) is not None or (isinstance(extent, float) and extent.is_integer()):
            extents.append(ConstantExtent(extent))
        elif isinstance(extent, Expr):
            extents.append(extent)
        else:
            raise UsageError(f"a shape is made of integers and te.var sizes, not {shape!r}")
    return tuple(extents)


def is_unit_extent(extent: Extent) -> bool:
    """Return whether `extent` is the constant 1."""
    return isinstance(extent, int) and extent == 1


def is_same_extent(left: Extent, right: Extent) -> bool:
    """Return whether two extents are the same expression of the same variables, whatever their names."""

    def get_key(extent: Extent) -> list[str | int]:
        return [fragment if isinstance(fragment, str) else id(fragment) for fragment in as_expr(extent).fragments]

    return get_key(left) == get_key(right)
