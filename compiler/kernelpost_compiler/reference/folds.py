"""The three ways to combine a block of terms: a reduction, a scan and a scatter.

Sums and the other reducers are written once against `Fold`, and so serve all three.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from kernelpost_compiler.reference.scope import pad_rank
from kernelpost_compiler.reference.value import Array

LIMB_BITS = 16
"""Products of two limbs of this width sum exactly in float64, for more terms than a block has."""


@dataclass(frozen=True)
class Fold:
    """Reduces a block of terms of `shape` over `axes`, which are its leading axes."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def expand(self, array: Array) -> Array:
        """`array` at the block's rank, broadcast along `axes` only."""
        array = pad_rank(array, len(self.shape))
        shape = tuple(self.shape[axis] if axis in self.axes else extent for axis, extent in enumerate(array.shape))
        return array if shape == array.shape else np.broadcast_to(array, shape)

    def combine(self, operation: np.ufunc, terms: Array) -> Array:
        result: Array = operation.reduce(self.expand(terms), self.axes)
        return result

    def to_result_rank(self, array: Array) -> Array:
        """`array`, whose extents along `axes` are 1, in a shape that broadcasts against this fold's results."""
        return array.squeeze(self.axes)

    def compute_running_maximum(self, totals: Array) -> Array:
        """For each of this fold's `totals`, the maximum over it and those that it continues."""
        return totals

    def is_matrix_product(self, factors: list[Array]) -> bool:
        """Whether `sum_products` takes these factors through BLAS, without forming their terms."""
        if len(factors) != 2:
            return False
        a, b = (pad_rank(factor, len(self.shape)) for factor in factors)
        return a.shape[len(self.axes) :] != b.shape[len(self.axes) :]

    def sum_products(self, *factors: Array) -> Array:
        """Sums the product of one or two `factors`."""
        if self.is_matrix_product([*factors]):
            return _multiply_matrices(self.expand(factors[0]), self.expand(factors[1]), len(self.axes))
        return self.combine(np.add, reduce(np.multiply, factors))

    def sum_each_product(self, factors: Sequence[Array], others: Sequence[Array]) -> list[Array]:
        """`sum_products` of each of `factors`, which have one shape, with `others`. BLAS reads `others` only once."""
        if not self.is_matrix_product([factors[0], *others]) or factors[0].size >= others[0].size:
            return [self.sum_products(factor, *others) for factor in factors]
        rank = len(self.axes)
        stacked = np.stack([self.expand(factor) for factor in factors], rank)
        return [*_multiply_matrices(stacked, np.expand_dims(self.expand(others[0]), rank), rank)]


class ScanFold(Fold):
    """Gives the running totals along its one axis, which may be any."""

    def combine(self, operation: np.ufunc, terms: Array) -> Array:
        return operation.accumulate(self.expand(terms), self.axes[0])

    def to_result_rank(self, array: Array) -> Array:
        return array

    def compute_running_maximum(self, totals: Array) -> Array:
        return self.combine(np.maximum, totals)


@dataclass(frozen=True)
class ScatterFold(Fold):
    """Adds term `t` of the first axis into row `rows[t]` of `row_count`. `rows` is sorted."""

    rows: Array
    row_count: int

    def combine(self, operation: np.ufunc, terms: Array) -> Array:
        assert operation is np.add, f"a scatter only adds; got {operation}"
        terms, starts = self.expand(terms), np.flatnonzero(np.diff(self.rows, prepend=-1))
        result = np.zeros((self.row_count, *terms.shape[1:]), terms.dtype)
        result[self.rows[starts]] = np.add.reduceat(terms, starts)
        return result


def _multiply_matrices(a: Array, b: Array, summed_rank: int) -> Array:
    """Sums `a * b` over the first `summed_rank` axes as a batched matrix product."""
    summed, kept = list(range(summed_rank)), range(summed_rank, a.ndim)
    rows = [axis for axis in kept if a.shape[axis] > b.shape[axis]]
    columns = [axis for axis in kept if a.shape[axis] < b.shape[axis]]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    order = batch + rows + columns
    batch_count, depth = math.prod(a.shape[axis] for axis in batch), math.prod(a.shape[:summed_rank])
    left = a.transpose(batch + summed + rows + columns).reshape(batch_count, depth, -1).swapaxes(1, 2)
    right = b.transpose(batch + summed + rows + columns).reshape(batch_count, depth, -1)
    product = left @ right if a.dtype.kind == "f" else _multiply_integer_matrices(left, right)
    return product.reshape([max(a.shape[axis], b.shape[axis]) for axis in order]).transpose(np.argsort(order).tolist())


def _multiply_integer_matrices(left: Array, right: Array) -> Array:
    """A wrapping product. BLAS has no integers, so the operands are split into limbs that it multiplies exactly."""
    total = np.zeros((len(left), left.shape[1], right.shape[2]), np.int64)
    right_limbs = _split_limbs(right)
    for left_shift, left_limb in _split_limbs(left):
        for right_shift, right_limb in right_limbs:
            if left_shift + right_shift < 64:
                total += (left_limb @ right_limb).astype(np.int64) << left_shift + right_shift
    return total.astype(left.dtype)


def _split_limbs(array: Array) -> list[tuple[int, Array]]:
    """Pairs of a shift and a float64 limb, such that `array` is the sum of the shifted limbs."""
    rest, limbs = array.astype(np.int64), list[tuple[int, Array]]()
    while max(-int(rest.min()), int(rest.max())) >> LIMB_BITS:
        limbs.append((LIMB_BITS * len(limbs), (rest & (1 << LIMB_BITS) - 1).astype(np.float64)))
        rest >>= LIMB_BITS
    return [*limbs, (LIMB_BITS * len(limbs), rest.astype(np.float64))]


class Totals(dict[str, Array]):
    """Named totals of a reduction, accumulated over its blocks. One that has no term yet reads as 0."""

    def __missing__(self, name: str) -> Array:
        return np.zeros(1)

    def accumulate(self, name: str, operation: np.ufunc, block_total: Array) -> None:
        self[name] = operation(self[name], block_total) if name in self else block_total

    def keep_last(self, axis: int, rank: int) -> None:
        """Keeps each total's last entry along a scan's `axis`, from which the scan's next block continues."""
        for name, array in self.items():
            self[name] = pad_rank(array, rank).take([-1], axis)
