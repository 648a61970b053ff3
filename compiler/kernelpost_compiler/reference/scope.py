"""Blocks of a stage's iteration space, sized so that temporary arrays stay in the cache."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kernelpost_compiler.ir.tensor import Expr
from kernelpost_compiler.reference.value import TRUE, Array, Value, logical_and

BLOCK_SIZE = 1 << 16
"""The approximate maximum element count of a temporary array."""

type Box = tuple[slice, ...]
type TileLimit = tuple[Sequence[int], int]
"""Some axes of a shape, and the maximum product of a tile's extents along them."""


@dataclass(frozen=True, slots=True)
class Scope:
    """The values of the index variables in one block, as arrays that broadcast. A loop adds an axis in front."""

    shape: tuple[int, ...]
    variables: Mapping[str, Array]
    guards: tuple[Value, ...] = ()
    """The conditions under which an expression in this scope is evaluated."""
    revisited: frozenset[str] = frozenset()
    """Variables past their first block. An expression that lacks one of them has already reported its warnings."""
    quiet: bool = False
    """True if every expression in this scope has already reported its warnings."""
    cache: dict[Expr, Value] = field(default_factory=dict)
    """The values of subexpressions that are used more than once."""

    def add_guard(self, condition: Value) -> Scope:
        return replace(self, guards=(*self.guards, condition), cache=dict(self.cache))

    def enter_loop(self, variable: str, values: Array, *, is_first_block: bool) -> Scope:
        """The scope inside a loop. `values` has one more axis than this scope."""
        return replace(
            self,
            shape=(len(values), *self.shape),
            variables={**self.variables, variable: values},
            revisited=self.revisited if is_first_block else self.revisited | {variable},
            cache=dict(self.cache),
        )

    def to_loop_axis(self, vector: Array) -> Array:
        """Reshapes `vector` to lie along the axis that the next loop adds."""
        return vector.reshape(-1, *[1] * len(self.shape))

    def get_shape(self, symbols: Iterable[str]) -> tuple[int, ...]:
        """The shape of an expression that depends on `symbols`."""
        return np.broadcast_shapes((1,), *[self.variables[name].shape for name in symbols if name in self.variables])

    def find_reached(self, shape: tuple[int, ...]) -> Value:
        """For each element of an array of `shape`, whether the guards hold at some point that uses it."""
        reached = TRUE
        for guard in self.guards:
            reached = logical_and(reached, guard.map(lambda mask: _project_mask(mask, shape)))
        return reached

    def select_points(self, symbols: Iterable[str], shape: tuple[int, ...], positions: tuple[Array, ...]) -> Scope:
        """A one-dimensional scope of the points at `positions`, for an expression of `symbols` with `shape`."""

        def gather_points(array: Array) -> Array:
            points: Array = np.broadcast_to(array, shape)[positions]
            return points

        variables = {name: gather_points(self.variables[name]) for name in symbols if name in self.variables}
        guard = self.find_reached(shape).map(gather_points)
        return Scope(positions[0].shape, variables, (guard,), self.revisited, self.quiet)


def pad_rank(array: Array, rank: int) -> Array:
    """`array` with leading axes of extent 1, up to `rank`."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _project_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Reduces `mask` with `any` over the axes along which an array of `shape` is broadcast."""
    rank = max(mask.ndim, len(shape))
    extents = (1,) * (rank - len(shape)) + shape
    reduced = pad_rank(mask, rank).any(tuple(axis for axis in range(rank) if extents[axis] == 1), keepdims=True)
    return np.reshape(reduced, np.shape(reduced)[rank - len(shape) :])


def iter_boxes(shape: Sequence[int], limits: Sequence[TileLimit] = (), innermost: int | None = None) -> Iterator[Box]:
    """Near-square tiles that cover `shape`, within `limits`. Those along the axis `innermost` are consecutive."""
    if 0 in shape:
        return
    tile = list(shape)
    for axes, max_size in (*limits, (range(len(shape)), BLOCK_SIZE)):
        while math.prod(tile[axis] for axis in axes) > max(max_size, 1):
            longest = max(axes, key=tile.__getitem__)
            tile[longest] = -(-tile[longest] // 2)
    order = sorted(range(len(shape)), key=lambda axis: axis == innermost)
    for tile_index in np.ndindex(*[-(-shape[axis] // tile[axis]) for axis in order]):
        starts = [tile_index[order.index(axis)] * tile[axis] for axis in range(len(shape))]
        yield tuple(slice(start, min(start + step, end)) for start, step, end in zip(starts, tile, shape, strict=True))


def get_box_shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def make_box_scope(axes: Sequence[str], box: Box) -> Scope:
    """The scope in which the variables `axes` run over `box`."""
    grids = np.ix_(*[np.arange(part.start, part.stop) for part in box])
    revisited = frozenset(axis for axis, part in zip(axes, box, strict=True) if part.start)
    return Scope(get_box_shape(box) or (1,), dict(zip(axes, grids, strict=True)), revisited=revisited)
