"""The emitter that templates use, and the emission of a group's stages at one position.

Invariant: all stages of a position are evaluated before any is stored, so their loads can be in flight together.
"""

from collections.abc import Sequence
from typing import override

from kernelpost_compiler.emit.expressions import ExpressionEmitter, Point
from kernelpost_compiler.emit.serial_reduction import emit_serial_reduction, estimate_term_count
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Reduce, Stage
from kernelpost_compiler.ir.values import Value
from kernelpost_compiler.schedule.fusion import RowSpace


class Emitter(ExpressionEmitter):
    """An expression emitter that computes nested reductions serially."""

    @override
    def emit_reduction(self, expr: Reduce, points: Sequence[Point]) -> list[Value]:
        return emit_serial_reduction(self, expr, points)

    def estimate_terms_per_element(self) -> int:
        """Return the estimated terms per result of the group's most expensive stage, and at least 1."""
        return max(1, *(estimate_term_count(stage, self.lowering) for stage in self.group.stages))


def emit_stages(
    emitter: Emitter, rows: RowSpace, stages: Sequence[Stage], positions: Sequence[Sequence[Poly]], lanes: int
) -> list[tuple[Point, Value]]:
    """Evaluate `stages` at each of `positions`, unrolling their columns. Return the values for `store_stage`."""
    results: list[tuple[Point, Value]] = []
    for stage in stages:
        for column in range(emitter.sizes(rows.length) if rows.length and rows.has_columns(stage) else 1):
            points = [Point(stage, rows.bind_axes(stage, position, Poly.of(column)), lanes) for position in positions]
            results += zip(points, emitter.emit_stage_vectors(points), strict=True)
    return results


def emit_epilogue(emitter: Emitter, rows: RowSpace, position: Sequence[Poly], lanes: int, *first_values: Value) -> None:
    """Compute and store the whole group at `position`. `first_values` are the values of its first stages."""
    stages, results = emitter.group.stages[len(first_values) :], []
    for stage, value in zip(emitter.group.stages, first_values, strict=False):
        point = Point(stage, rows.bind_axes(stage, position), lanes)
        results.append((point, emitter.record_stage_value(point, value)))
    for point, value in results + emit_stages(emitter, rows, stages, [position], lanes):
        emitter.store_stage(point, value)
