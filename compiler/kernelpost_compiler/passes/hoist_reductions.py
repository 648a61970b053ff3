"""Gives each reduction a stage of its own, over only the variables that it depends on.

A row's maximum is then computed once per row, and templates find reductions as whole stages.

Invariant: a reduction moves out of a branch or a filtered loop only if it cannot fault or read out of bounds.
"""

from dataclasses import replace

from kernelpost_compiler.ir.exprs import can_fault, get_trip_count, make_unique_name, read, substitute_variables
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.sizes import Bounds, Sizes
from kernelpost_compiler.ir.tensor import Branch, Expr, Loop, Program, Reduce, Scan, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, find_reads, iter_nodes, map_children
from kernelpost_compiler.passes.scan_recognition import rewrite_as_scan

MAX_NEW_ELEMENTS = 2**24
"""A reduction is not hoisted if its stage would be larger than both this and the stage that contains it."""


def hoist_reductions(program: Program) -> Program:
    hoister = _Hoister(program)
    for stage in program.stages:
        hoister.add(stage)
    return replace(program, stages=tuple(hoister.stages))


def _find_loops(expr: Expr) -> list[Loop]:
    return [loop for node in iter_nodes(expr) if isinstance(node, Reduce) for loop in node.loops]


class _Hoister:
    def __init__(self, program: Program) -> None:
        self.sizes, self.tensors = Sizes(program), program.tensors
        self.free_symbols = FreeSymbols()
        self.stages: list[Stage] = []

    def add(self, stage: Stage) -> None:
        """Append `stage` to `stages`, after the stages that are hoisted out of it."""
        if not stage.schedule:
            *scans, stage = rewrite_as_scan(stage, make_unique_name(f"{stage.name}.running", self.tensors), self.sizes)
            for scan_stage in scans:
                self.tensors[scan_stage.name] = scan_stage
                self.add(scan_stage)
        reductions = [node for node in iter_nodes(stage.body) if isinstance(node, Reduce)]
        if reductions and not stage.schedule:
            stage = replace(stage, body=self._hoist_from(stage, reductions))
        if isinstance(scan := stage.body, Scan) and _find_loops(scan):  # a scan's lanes cannot run loops of their own
            terms = replace(stage, name=make_unique_name(f"{stage.name}.terms", self.tensors), body=scan.body)
            self.tensors[terms.name] = terms
            self.stages.append(terms)
            stage = replace(stage, body=replace(scan, body=read(terms, stage.axes)))
        self.stages.append(stage)

    def _hoist_from(self, stage: Stage, reductions: list[Reduce]) -> Expr:
        extents = dict(zip(stage.axes, stage.shape, strict=True))
        for loop in (loop for node in reductions for loop in node.loops):
            if (extent := get_trip_count(loop)) is not None and (self.sizes.try_evaluate(extent) or 0) > 0:
                extents[loop.var] = extent
        bounds, limit = self.sizes.get_bounds(stage), max(MAX_NEW_ELEMENTS, self.sizes.count_elements(stage.shape))
        results: dict[tuple[Expr, bool], Expr] = {}

        def visit(expr: Expr, conditional: bool) -> Expr:
            if (expr, conditional) not in results:
                results[expr, conditional] = hoist(expr, conditional)
            return results[expr, conditional]

        def hoist(expr: Expr, conditional: bool) -> Expr:
            if isinstance(expr, Branch):
                then, otherwise = visit(expr.then, True), visit(expr.otherwise, True)
                return replace(expr, condition=visit(expr.condition, conditional), then=then, otherwise=otherwise)
            if not isinstance(expr, Reduce):
                return map_children(expr, lambda child: visit(child, conditional))
            variables = self.free_symbols[expr] - self.sizes.values.keys()
            used_extents = {var: extent for var, extent in extents.items() if var in variables}
            is_whole_stage = expr is stage.body and self.sizes.count_elements(
                used_extents.values()
            ) == self.sizes.count_elements(stage.shape)
            is_movable = (
                len(used_extents) == len(variables) and self.sizes.count_elements(used_extents.values()) <= limit
            )
            if is_movable and not is_whole_stage and (not conditional or self._is_safe_to_speculate(expr, bounds)):
                unit_values = {var: ZERO for var, extent in used_extents.items() if self.sizes(extent) == 1}
                return read(
                    self._add_hoisted_stage(stage, substitute_variables(expr, unit_values), used_extents), used_extents
                )
            guarded = conditional or any(loop.condition or loop.var not in extents for loop in expr.loops)
            return map_children(expr, lambda child: visit(child, guarded))

        return visit(stage.body, False)

    def _is_safe_to_speculate(self, expr: Reduce, bounds: Bounds) -> bool:
        is_in_bounds = all(
            self.sizes.is_in_bounds(read_node, self.tensors[read_node.tensor], bounds) for read_node in find_reads(expr)
        )
        return (
            is_in_bounds and not can_fault(expr) and all(get_trip_count(loop) is not None for loop in _find_loops(expr))
        )

    def _add_hoisted_stage(self, parent: Stage, expr: Expr, extents: dict[str, Poly]) -> Stage:
        assert isinstance(expr, Reduce)
        name = make_unique_name(f"{parent.name}.{expr.kind}", self.tensors)
        stage = Stage(name, expr.dtype, tuple(extents.values()), tuple(extents), expr, span=parent.span)
        self.tensors[name] = stage
        self.add(stage)
        return stage
