"""Memory access analysis: the element offset of each read of a stage, as a polynomial of its variables.

Tensors are dense and row-major, so strides and alignment can be read off the offset polynomials.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelpost_compiler.ir.poly import ZERO, Poly, flatten_index, multiply_polys, unflatten_index
from kernelpost_compiler.ir.sizes import Bounds, Sizes
from kernelpost_compiler.ir.tensor import Index, Read, Stage, Tensor
from kernelpost_compiler.ir.walk import FreeSymbols, get_children, iter_nodes
from kernelpost_schemas.dtypes import DType


class Access(NamedTuple):
    """One read of `tensor`, or an index expression that is used as a value if `tensor` is None."""

    tensor: Tensor | None
    offset: Poly
    """In elements. A gathered index, which is one that is read from a tensor, counts as 0."""
    indirect: bool = False
    """Whether any index is gathered."""
    gathered: frozenset[str] = frozenset()
    """The variables on which the gathered indices depend."""

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype if self.tensor else DType.INT32

    def substitute(self, values: Mapping[str, Poly], sizes: Sizes) -> Access:
        """Return this access with its variables replaced by `values`."""
        gather_variables = [values[name].symbols if name in values else {name} for name in self.gathered]
        offset = sizes.recombine_divmod(self.offset.substitute(values))
        return Access(self.tensor, offset, self.indirect, frozenset[str]().union(*gather_variables))

    def get_stride(self, var: str, sizes: Sizes) -> int | None:
        """Return the offset's increase per unit of `var`, or None if that is not constant."""
        return None if var in self.gathered else sizes.try_evaluate(self.offset.get_coefficient(var))


@dataclass(frozen=True, slots=True)
class CollapsedAxes:
    """A shape that is collapsed to two dimensions: `outer` axes form the rows and `inner` axes the columns."""

    outer: tuple[Poly, ...]
    inner: tuple[Poly, ...]

    @property
    def height(self) -> Poly:
        return multiply_polys(self.outer)

    @property
    def width(self) -> Poly:
        return multiply_polys(self.inner)

    def get_position(self, row: Poly, column: Poly) -> tuple[Poly, ...]:
        """Return the index along each original axis of the element at `row` and `column`."""
        return (*unflatten_index(row, self.outer), *unflatten_index(column, self.inner))


def get_read_offset(read: Read, tensor: Tensor) -> Poly:
    """Return the element offset of `read`, counting gathered indices as 0."""
    return flatten_index((index.poly if isinstance(index, Index) else ZERO for index in read.indices), tensor.shape)


def get_out_of_bounds_distance(read: Read, tensor: Tensor, bounds: Bounds, sizes: Sizes) -> float:
    """Return how many elements beyond either end of `tensor` the read may go if its guarding conditions are ignored."""
    if not all(
        isinstance(index, Index) and not sizes.may_divide_negative(index.poly, bounds) for index in read.indices
    ):
        return math.inf
    low, high = sizes.get_interval(get_read_offset(read, tensor), bounds)
    return max(0, -low, high + 1 - sizes.count_elements(tensor.shape))


def get_write_access(stage: Stage) -> Access:
    """Return the access with which `stage` stores its own elements."""
    return Access(stage, flatten_index(map(Poly.of, stage.axes), stage.shape))


def find_accesses(stage: Stage, tensors: Mapping[str, Tensor], sizes: Sizes) -> list[Access]:
    """Return every read in the body of `stage`, and every index expression that it uses as a value."""
    free_symbols, accesses = FreeSymbols(), []
    for node in iter_nodes(stage.body):
        if isinstance(node, Read):
            gathered = [free_symbols[index] for index in node.indices if not isinstance(index, Index)]
            tensor = tensors[node.tensor]
            offset = sizes.recombine_divmod(get_read_offset(node, tensor))
            accesses.append(Access(tensor, offset, bool(gathered), frozenset[str]().union(*gathered)))
        else:
            accesses += [Access(None, child.poly) for child in get_children(node) if isinstance(child, Index)]
    return [Access(None, stage.body.poly)] if isinstance(stage.body, Index) else accesses


def get_non_unit_axes(stage: Stage, sizes: Sizes) -> dict[str, Poly]:
    """Return the axes of `stage` whose extent is not 1, with their extents."""
    return {axis: extent for axis, extent in zip(stage.axes, stage.shape, strict=True) if sizes(extent) != 1}


def bind_axes(stage: Stage, position: Iterable[Poly], sizes: Sizes) -> dict[str, Poly]:
    """Map the non-unit axes of `stage` to the indices in `position`, and its unit axes to 0."""
    return dict.fromkeys(stage.axes, ZERO) | dict(zip(get_non_unit_axes(stage, sizes), position, strict=True))


def can_collapse_loops(
    accesses: Iterable[Access], loops: Sequence[tuple[str, Poly]], sizes: Sizes, strict: bool = False
) -> bool:
    """Return whether collapsing the nested `loops` keeps a constant stride for each access that has one in the
    innermost.

    If `strict`, an access without a constant stride must also stay free of divisions.
    """
    names, extents = zip(*loops, strict=True)
    merged = dict(zip(names, unflatten_index(Poly.of("%merged"), extents), strict=True))

    def stays_regular(access: Access) -> bool:
        if access.get_stride(names[-1], sizes) is None:
            return not strict or access.substitute(merged, sizes).offset.get_coefficient("%merged") is not None
        return access.substitute(merged, sizes).get_stride("%merged", sizes) is not None

    return all(map(stays_regular, accesses))
