"""Rewrites a program so that the reference does no more work than the kernels do.

A reduction that does not depend on every variable around it would be repeated in each block, and gets a stage of its
own. One that gains or loses a term from each result to the next would take quadratic time, and becomes a scan. This
is written independently of the compiler's passes for the same two cases, which it checks.

Invariant: the outputs keep their values, and the result has a run-time fault whenever the original has one. It may
also have one at a position that the original skips.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from kernelpost_compiler.ir.exprs import substitute_variables
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Apply, Branch, Const, Expr, Index, Loop, Program, Read, Reduce, Scan, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, map_children
from kernelpost_compiler.reference import scope as blocking
from kernelpost_schemas.dtypes import DType

MAX_HOISTED_SIZE = 1 << 25
"""A reduction with more results than this stays where it is, unless its stage is as large."""


def hoist_reductions(program: Program) -> Program:
    """The rewritten program; `program` itself if nothing in it is large enough to gain."""
    hoister = _Hoister(program)
    for stage in program.stages:
        hoister.add_stage(stage)
    return program if len(hoister.stages) == len(program.stages) else replace(program, stages=tuple(hoister.stages))


class _Hoister:
    def __init__(self, program: Program) -> None:
        self.stages: list[Stage] = []
        self._sizes = {name: size for name, size in program.sizes.items() if size is not None}
        self._free = FreeSymbols()

    def add_stage(self, stage: Stage) -> None:
        """Appends `stage`, after the stages that are hoisted out of it."""
        rewritten: dict[tuple[Expr, bool], Expr] = {}

        def visit(expr: Expr, extents: Mapping[str, int], is_conditional: bool) -> Expr:
            if (expr, is_conditional) not in rewritten:
                rewritten[expr, is_conditional] = rewrite(expr, extents, is_conditional)
            return rewritten[expr, is_conditional]

        def rewrite(expr: Expr, extents: Mapping[str, int], is_conditional: bool) -> Expr:
            """`extents` has the variables around `expr` that run from 0 to a constant."""
            if isinstance(expr, Reduce):
                if self._free[expr] <= extents.keys() | self._sizes.keys():
                    hoisted = self._convert_to_scan(stage, expr, extents)
                    if hoisted := hoisted or (None if is_conditional else self._hoist(stage, expr, extents)):
                        return hoisted
                counted = {loop.var: count for loop in expr.loops if (count := self._get_constant_count(loop))}
                extents, is_conditional = {**extents, **counted}, is_conditional or len(counted) < len(expr.loops)
            return map_children(expr, lambda child: visit(child, extents, is_conditional or isinstance(expr, Branch)))

        shape = [extent.evaluate(self._sizes) for extent in stage.shape]
        body = visit(stage.body, dict(zip(stage.axes, shape, strict=True)), False)
        self.stages.append(stage if body is stage.body else replace(stage, body=body))

    def _hoist(self, parent: Stage, expr: Reduce, extents: Mapping[str, int]) -> Expr | None:
        """A read of a new stage for `expr`, if it would otherwise be evaluated again in other blocks."""
        own_extents = {name: extent for name, extent in extents.items() if name in self._free[expr]}
        size, enclosing_size = math.prod(own_extents.values()), math.prod(extents.values())
        term_count = math.prod(self._get_constant_count(loop) or 1 for loop in expr.loops)
        if size == enclosing_size or size > MAX_HOISTED_SIZE or enclosing_size * term_count <= blocking.BLOCK_SIZE:
            return None
        return self._add_and_read(parent, expr, own_extents, {})

    def _convert_to_scan(self, parent: Stage, expr: Reduce, extents: Mapping[str, int]) -> Expr | None:
        """A read of a new scan, if the terms of each result of `expr` are a prefix of one sequence."""
        loop = expr.loops[0]
        start, stop = _get_poly(loop.start), _get_poly(loop.stop)
        is_plain = len(expr.loops) == 1 and loop.condition is None and abs(loop.step) == 1
        if not is_plain or start is None or stop is None or expr.kind in ("argmax", "argmin"):
            return None
        count = (stop - start) * loop.step
        if len(varying := count.symbols - self._sizes.keys()) != 1:
            return None
        (axis,), step = varying, Poly.of(loop.var) * loop.step
        if axis not in extents or count.get_coefficient(axis) is None:
            return None
        # The sequence may start at either end of the range, as it does at the far end of `range(i, n)`.
        candidates = (
            substitute_variables(expr.body, {loop.var: index}) for index in (start + step, stop - loop.step - step)
        )
        term = next((term for term in candidates if axis not in self._free[term]), None)
        length = max(count.evaluate(self._sizes | {axis: end}) for end in (0, extents[axis] - 1))
        if term is None or length * extents[axis] <= blocking.BLOCK_SIZE:
            return None
        scan_extents = {name: extent for name, extent in extents.items() if name in self._free[term]}
        if length * math.prod(scan_extents.values()) > max(MAX_HOISTED_SIZE, 2 * math.prod(extents.values())):
            return None
        scan = Scan(expr.dtype, loop.var, term, expr.kind, span=expr.span)
        last_total = self._add_and_read(parent, scan, scan_extents | {loop.var: length}, {loop.var: count - 1})
        if min(count.evaluate(self._sizes | {axis: end}) for end in (0, extents[axis] - 1)) > 0:
            return last_total
        # Over no terms, the reduction itself gives the identity, its default or its fault.
        empty = replace(expr, loops=(Loop(loop.var, Const(DType.INT64, 0), Const(DType.INT64, 0)),))
        has_terms = Apply(DType.BOOL, "gt", (Index(DType.INT64, count), Const(DType.INT64, 0)))
        return Branch(expr.dtype, has_terms, last_total, empty)

    def _add_and_read(self, parent: Stage, body: Expr, extents: Mapping[str, int], indices: Mapping[str, Poly]) -> Read:
        """Adds a stage over `extents`, and reads it at its own variables, or at `indices` for those named there."""
        shape = tuple(map(Poly.of, extents.values()))
        self.add_stage(Stage("", body.dtype, shape, tuple(extents), body, span=parent.span))
        self.stages[-1] = replace(self.stages[-1], name=f"{parent.name or 'hoisted'}.{len(self.stages)}")
        position = tuple(Index(DType.INT64, indices.get(name, Poly.of(name))) for name in extents)
        return Read(body.dtype, self.stages[-1].name, position, (False,) * len(position), span=body.span)

    def _get_constant_count(self, loop: Loop) -> int | None:
        """The trip count of an unfiltered loop from 0 to a constant, and None for any other."""
        start, stop = _get_poly(loop.start), _get_poly(loop.stop)
        if start is None or stop is None or start.constant != 0 or loop.step != 1 or loop.condition is not None:
            return None
        return max(stop.evaluate(self._sizes), 0) if stop.symbols <= self._sizes.keys() else None


def _get_poly(bound: Expr) -> Poly | None:
    """A loop bound as a polynomial, unless it depends on a tensor's values."""
    if isinstance(bound, Const):
        return Poly.of(int(bound.value))
    return bound.poly if isinstance(bound, Index) else None
