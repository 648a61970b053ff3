"""The combiners of the reductions that compute several results in one pass: `softmax_statistics` and `moments`.

Invariant: as for any combiner, merging is commutative. See `ir.tensor.STATISTICS_PARTS` for the meaning of each part.
"""

import math
from typing import override

import numpy as np

from kernelpost_compiler.emit.accumulators import Combiner, State
from kernelpost_compiler.emit.kernel_builder import KernelBuilder
from kernelpost_compiler.ir.tensor import Reduce
from kernelpost_compiler.ir.values import Value, call, constant, fma, where


def make_combiner(builder: KernelBuilder, reduction: Reduce, hint: str) -> Combiner:
    """Return the combiner for a `reduction` of any kind."""
    classes: dict[str, type[Combiner]] = {"softmax_statistics": SoftmaxCombiner, "moments": MomentsCombiner}
    return classes.get(reduction.kind, Combiner)(builder, reduction, hint)


class SoftmaxCombiner(Combiner):
    """The online softmax: the state is the maximum, and the sum of `exp(term - maximum)`."""

    @override
    def make_identity(self, lanes: int) -> State:
        return constant(-math.inf, self.dtype, lanes), constant(0, self.dtype, lanes)

    @override
    def combine(self, first: State, second: State) -> State:
        (maximum_a, sum_a), (maximum_b, sum_b), let = first, second, self.builder.let
        is_b_greater = let("greater", maximum_b > maximum_a)
        maximum = let("maximum", call("maximum", maximum_a, maximum_b))
        finite_floor = float(np.finfo(self.dtype.numpy).min)  # so that two maxima of -inf scale by 0, and not by NaN
        exponent = where(is_b_greater, maximum_a, maximum_b) - call("maximum", maximum, finite_floor)
        scaled, unscaled = where(is_b_greater, sum_a, sum_b), where(is_b_greater, sum_b, sum_a)
        return maximum, let("total", fma(scaled, call("exp", exponent), unscaled))

    @override
    def extend(self, state: State, value: Value, position: Value) -> State:
        return self.combine(state, (self.builder.let("term", value), constant(1, self.dtype)))


class MomentsCombiner(Combiner):
    """The state is the sum, a centre, the sums of `term - centre` and of its square, and the count.

    A merge keeps whichever centre is nearer to the merged mean, and shifts the other state's sums to it, as in Chan's
    formula. So the sum of squares stays near its minimum and does not cancel. The centre is a term, or 0, and not a
    computed mean: that needs no division, and keeps sums of whole numbers exact.
    """

    @override
    def make_identity(self, lanes: int) -> State:
        return (constant(0, self.dtype, lanes),) * 5

    @override
    def combine(self, first: State, second: State) -> State:
        sum_a, centre_a, deviations_a, squares_a, count_a = first
        sum_b, centre_b, deviations_b, squares_b, count_b = second
        let = self.builder.let
        distance, deviations = let("distance", centre_b - centre_a), let("deviations", deviations_a + deviations_b)
        about_a = let("deviations", fma(count_b, distance, deviations))
        about_b = let("deviations", fma(-count_a, distance, deviations))
        keeps_b = let("nearer", (abs(about_b) < abs(about_a)) | abs(about_b).eq(abs(about_a)) & (distance < 0))
        shift = where(keeps_b, fma(count_a, distance, deviations_a * -2), fma(count_b, distance, deviations_b * 2))
        centre = where(distance.ne(distance), distance, where(keeps_b, centre_b, centre_a))
        squares = fma(distance, shift, squares_a + squares_b)
        return self.bind_state((sum_a + sum_b, centre, where(keeps_b, about_b, about_a), squares, count_a + count_b))

    @override
    def extend(self, state: State, value: Value, position: Value) -> State:
        total, centre, deviations, squares, count = state
        let = self.builder.let
        value = let("term", value)
        distance = let("distance", value - centre)
        about_centre, about_value = (
            let("deviations", deviations + distance),
            let("deviations", fma(-count, distance, deviations)),
        )
        moves = let("nearer", abs(about_value) <= abs(about_centre))
        new_centre = fma(value, 0, where(moves, value, centre))  # NaN from the first term that is not finite
        squares = fma(distance, where(moves, -(about_value + deviations), distance), squares)
        return self.bind_state((total + value, new_centre, where(moves, about_value, about_centre), squares, count + 1))
