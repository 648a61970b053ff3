"""The iteration domain of an elementwise group: which axes the lanes run along, and how many lanes there are.

Invariant: lanes never run along an axis on which the bounds of a loop depend.
"""

from dataclasses import dataclass
from typing import NamedTuple

from kernelpost_compiler.analysis.classification import find_loop_bound_symbols
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.ir.access import Access, CollapsedAxes, get_write_access
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_compiler.schedule.group import Group


@dataclass(frozen=True, slots=True)
class Domain(CollapsedAxes):
    """The row shape of a group, with its last axes collapsed into the one that is vectorized."""

    rows: RowSpace
    lanes: int
    shares_cache_lines: bool = False
    """Whether adjacent rows read the same cache lines."""
    period: int = 1
    """The number of vectors after which the lanes fall on a short last axis in the same pattern again."""


class GroupAccesses(NamedTuple):
    """The memory accesses of a group, in terms of one variable for each axis of its row shape."""

    axes: list[tuple[str, Poly]]
    """The variable and the extent of each axis."""
    accesses: list[Access]
    loop_bound_axes: set[str]
    """The variables on which the bounds of a loop depend."""

    @staticmethod
    def of(group: Group, rows: RowSpace, lowering: LoweringContext) -> GroupAccesses:
        axes = [(f"%axis{number}", extent) for number, extent in enumerate(rows.shape)]
        accesses: list[Access] = []
        loop_bound_axes: set[str] = set()
        for stage in group.stages:
            values = rows.bind_axes(stage, [Poly.of(name) for name, _ in axes])
            writes = [get_write_access(stage)] if stage.name in group.stored else []
            accesses += [access.substitute(values, rows.sizes) for access in (*writes, *lowering.get_accesses(stage))]
            loop_bound_axes.update(*[values[name].symbols for name in find_loop_bound_symbols(stage) if name in values])
        return GroupAccesses(axes, accesses, loop_bound_axes)

    def can_vectorize(self, axis: int) -> bool:
        """Return whether there is an axis at the index `axis`, and lanes may run along it."""
        return -len(self.axes) <= axis < len(self.axes) and self.axes[axis][0] not in self.loop_bound_axes


def get_vector_start(emitter: Emitter, vector: Poly, width: Poly, lanes: int) -> Poly:
    """Return the first column of a vector. The last of a row overlaps its predecessor, so there is no scalar tail."""
    return (
        vector * lanes if emitter.sizes.get_known_divisor(width) % lanes == 0 else (vector * lanes).min(width - lanes)
    )
