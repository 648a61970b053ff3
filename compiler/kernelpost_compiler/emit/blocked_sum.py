"""Blocked summation: loops that are cut into blocks, each of which is summed from zero.

Invariant: no float accumulator receives more than `MAX_ADDENDS` additions, so a small term is never added directly to
a much larger running sum. A term of a sum of n terms passes through at most max(4096, sqrt(n)) additions in all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from kernelpost_compiler.ir.builder import Builder
from kernelpost_compiler.ir.tensor import STATISTICS_PARTS, Reduce, Scan, Scatter
from kernelpost_compiler.ir.values import Value, call

MAX_ADDENDS = 512
UNKNOWN_TRIP_COUNT = 2**27
"""The trip count that blocks are planned for if tensor values bound a loop. The invariant holds up to 2^36 trips."""

type PartialSumScope = Callable[[], AbstractContextManager[object]]
"""Makes a context in which sums start from zero. On exit, it adds them to the sums of the enclosing context."""


def is_float_sum(expr: Reduce | Scan | Scatter) -> bool:
    """Return whether `expr` adds floats, so that its rounding error depends on the order of the additions."""
    return expr.dtype.is_float and (isinstance(expr, Scatter) or expr.kind in ("sum", *STATISTICS_PARTS))


def plan_block_lengths(trip_count: int, addends_per_trip: int = 1) -> list[int]:
    """Return the trips per block at each level of blocking, outermost first. A short loop gets no level."""
    if trip_count * addends_per_trip <= MAX_ADDENDS:
        return []
    lengths = [max(1, MAX_ADDENDS // addends_per_trip)]
    while trip_count > lengths[0] * MAX_ADDENDS:
        lengths.insert(0, lengths[0] * MAX_ADDENDS)
    return lengths


@contextmanager
def emit_block_loops(
    builder: Builder, start: Value, stop: Value, lengths: Sequence[int], open_scope: PartialSumScope
) -> Iterator[tuple[Value, Value]]:
    """Emit one loop over blocks of `[start, stop)` for each of `lengths`, and yield the innermost block's bounds."""
    if not lengths:
        yield start, stop
        return
    with builder.emit_for("block", start, stop, lengths[0]) as first, open_scope():
        end = builder.let("stop", call("minimum", first + lengths[0], stop))
        with emit_block_loops(builder, first, end, lengths[1:], open_scope) as bounds:
            yield bounds
