"""Rewrites a product whose weights are chosen per row, `sum(X[t, k] * W[E[t], j, k])`, as a batch of matrix products.

    a counting sort gives each row a position, such that the rows of one tile have the same expert
    sorted[tile, row, j] = sum(X[order[tile, row], k] * W[expert[tile], j, k])
    the result reads each row at its position

Invariant: each row's expert is evaluated and checked as written. Unused positions repeat row 0, and are never read.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from kernelpost_compiler.analysis.contraction import match_contraction
from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.backends.cuda.operand_plans import convert_for_mma
from kernelpost_compiler.integer_math import floor_power_of_two
from kernelpost_compiler.ir.exprs import (
    apply,
    can_fault,
    cast,
    has_loops,
    index,
    make_counted_loop,
    make_unique_name,
    read,
    substitute_in_poly,
    substitute_variables,
)
from kernelpost_compiler.ir.poly import Poly, flatten_index, multiply_polys, unflatten_index
from kernelpost_compiler.ir.tensor import Const, Expr, Index, Program, Read, Reduce, Scan, Scatter, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, find_unconditional_nodes, rewrite_bottom_up
from kernelpost_schemas.dtypes import DType

MIN_ROWS_PER_EXPERT = 4
"""With fewer, one dot product per result reads hardly more weights."""
MIN_TILE_ROWS, MAX_TILE_ROWS = 16, 128
MAX_RANK_ELEMENTS = 2**24
"""The sort keeps a running count for each expert and row."""


class _Routing(NamedTuple):
    expert: Expr
    """The gathered index of the weights."""
    expert_count: Poly
    row_axes: dict[str, Poly]
    """The axes on which `expert` depends, with their extents."""


def sort_rows_by_expert(program: Program, heuristics: Heuristics) -> Program:
    analysis, stages = ProgramAnalysis(program, heuristics), list[Stage]()
    for stage in program.stages:
        routing = _find_routing(stage, analysis)
        stages += _RowSorter(stage, routing, analysis).rewrite_stage() if routing else [stage]
    return replace(program, stages=tuple(stages))


def _find_routing(stage: Stage, analysis: ProgramAnalysis) -> _Routing | None:
    """Return a gathered index that selects a matrix for each row of `stage`, if sorting by it is worthwhile."""
    reduction, sizes = stage.body, analysis.sizes
    if not isinstance(reduction, Reduce) or stage.schedule or any(loop.condition for loop in reduction.loops):
        return None
    if has_loops(reduction.body) or not sizes.count_elements(stage.shape) or match_contraction(stage, analysis):
        return None
    for node in find_unconditional_nodes(reduction.body):
        if not isinstance(node, Read) or FreeSymbols()[node].isdisjoint(stage.axes[-1:]):
            continue
        for subscript, extent in zip(node.indices, analysis.tensors[node.tensor].shape, strict=True):
            variables = FreeSymbols()[subscript] - sizes.values.keys()
            if isinstance(subscript, Index) or not variables <= set(stage.axes[:-1]):
                continue
            row_axes = {axis: size for axis, size in zip(stage.axes, stage.shape, strict=True) if axis in variables}
            row_count, expert_count = sizes.count_elements(row_axes.values()), sizes(extent)
            if expert_count > 1 and MIN_ROWS_PER_EXPERT * expert_count <= row_count <= MAX_RANK_ELEMENTS / expert_count:
                return _Routing(subscript, extent, row_axes)
    return None


def _make_int64(value: int) -> Expr:
    return Const(DType.INT64, value)


class _RowSorter:
    def __init__(self, stage: Stage, routing: _Routing, analysis: ProgramAnalysis) -> None:
        self.stage, self.routing, self.analysis, self.added = stage, routing, analysis, list[Stage]()
        sizes, self.row_shape = analysis.sizes, tuple(routing.row_axes.values())
        taken = sizes.get_used_names(stage)
        self.row, self.tile, self.expert = (make_unique_name(name, taken) for name in ("row", "tile", "expert"))
        self.row_count = multiply_polys(self.row_shape)
        mean_rows = sizes(self.row_count) // sizes(routing.expert_count)
        self.tile_rows = min(MAX_TILE_ROWS, max(MIN_TILE_ROWS, floor_power_of_two(mean_rows)))
        self.tile_count = (self.row_count + routing.expert_count * (self.tile_rows - 1)) // self.tile_rows

    def _add_stage(self, suffix: str, shape: Iterable[Poly], axes: Iterable[str], body: Expr) -> Stage:
        name = make_unique_name(f"{self.stage.name}.{suffix}", self.analysis.tensors)
        stage = self.analysis.tensors[name] = Stage(name, body.dtype, tuple(shape), tuple(axes), body)
        self.added.append(stage)
        return stage

    def rewrite_stage(self) -> list[Stage]:
        """Return the stages that replace the product, or the product alone if tensor cores cannot compute its tiles."""
        stage, routing, tile_rows = self.stage, self.routing, Poly.of(self.tile_rows)
        positions, order, tile_experts = self._add_sort_stages()
        source_row = read(order, [Poly.of(self.tile) * tile_rows + Poly.of(self.row)])
        row_indices = unflatten_index(Poly.of(self.row), self.row_shape)
        values = {
            axis: substitute_in_poly(poly, {self.row: source_row})
            for axis, poly in zip(routing.row_axes, row_indices, strict=True)
        }
        tile_expert = cast(read(tile_experts, [self.tile]), routing.expert.dtype)
        body = rewrite_bottom_up(stage.body, lambda node: tile_expert if node is routing.expert else node)
        columns = {axis: size for axis, size in zip(stage.axes, stage.shape, strict=True) if axis not in values}
        shape, axes = (self.tile_count, tile_rows, *columns.values()), (self.tile, self.row, *columns)
        products = self._add_stage("sorted", shape, axes, substitute_variables(body, values))
        contraction = None if can_fault(products.body) else match_contraction(products, self.analysis)
        if not contraction or self.row not in contraction.a.axes.names or not convert_for_mma(contraction):
            return [stage]
        position = read(positions, [flatten_index(map(Poly.of, routing.row_axes), self.row_shape)])
        tile, row = (apply(op, position, _make_int64(self.tile_rows)) for op in ("floordiv", "mod"))
        return [*self.added, replace(stage, body=read(products, (tile, row, *columns)))]

    def _add_sort_stages(self) -> tuple[Stage, Stage, Stage]:
        """Add the stages of the sort. Return each row's position, each position's row, and each tile's expert."""
        routing, row, expert, tile_rows = self.routing, self.row, self.expert, _make_int64(self.tile_rows)
        row_values = dict(zip(routing.row_axes, unflatten_index(Poly.of(row), self.row_shape), strict=True))
        checked_key = cast(substitute_variables(routing.expert, row_values), DType.INT64)
        key = read(self._add_stage("keys", [self.row_count], [row], checked_key), [row])
        is_member = cast(apply("eq", key, index(expert)), DType.INT64)
        ranks = self._add_stage(
            "ranks", (routing.expert_count, self.row_count), (expert, row), Scan(DType.INT64, row, is_member)
        )

        def count_tiles(expert_index: Expr) -> Expr:
            member_count = read(ranks, (expert_index, self.row_count - 1))
            return apply("floordiv", apply("add", member_count, _make_int64(self.tile_rows - 1)), tile_rows)

        running_tiles = Scan(DType.INT64, expert, count_tiles(index(expert)))
        ends = self._add_stage("ends", [routing.expert_count], [expert], running_tiles)
        first_position = apply("mul", apply("sub", read(ends, [key]), count_tiles(key)), tile_rows)
        position = apply("add", first_position, apply("sub", read(ranks, (key, row)), _make_int64(1)))
        positions = self._add_stage("positions", [self.row_count], [row], position)
        inverse = Scatter(DType.INT64, row, self.row_count, read(positions, [row]), index(row))
        order = self._add_stage("order", [self.tile_count * self.tile_rows], [self.tile], inverse)
        is_before = cast(apply("le", read(ends, [expert]), index(self.tile)), DType.INT64)
        count_before = Reduce(DType.INT64, "sum", (make_counted_loop(expert, routing.expert_count - 1),), is_before)
        return positions, order, self._add_stage("experts", [self.tile_count], [self.tile], count_before)
