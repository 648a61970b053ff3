"""Finds a program's first run-time fault, evaluating only the expressions that faults depend on."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.poly import Opaque
from kernelpost_compiler.ir.tensor import Apply, Branch, Const, Expr, Index, Loop, Program, Read, Reduce, Scatter, Stage
from kernelpost_compiler.ir.walk import find_reads, get_children
from kernelpost_compiler.options import Precision
from kernelpost_compiler.reference.evaluator import Evaluator
from kernelpost_compiler.reference.loops import LoopNest
from kernelpost_compiler.reference.scope import Scope, iter_boxes, make_box_scope
from kernelpost_compiler.reference.stages import find_needed_stages, make_readable
from kernelpost_compiler.reference.value import TRUE, Array, Rules, Value, logical_and
from kernelpost_schemas.diagnostics import Diagnostic, make_diagnostic
from kernelpost_schemas.dtypes import DType

_ZERO, _ONE = Const(DType.INT64, 0), Const(DType.INT64, 1)


@dataclass(frozen=True, slots=True)
class _FaultSite:
    """A node that can fault, inside `loops`. A branch counts as a filtered loop of one iteration."""

    node: Expr
    loops: tuple[Loop, ...]
    operand: Expr
    find_faults: Callable[[Value], Array]
    """A mask of the positions at which every permitted value of `operand` is a fault."""
    code: str
    format_message: Callable[[int], str]
    hint: str | None = None


class _Fault(NamedTuple):
    position: tuple[int, ...]
    operand_value: int


def locate_fault(program: Program, inputs: Mapping[str, Array], precision: Precision = "wide") -> Diagnostic | None:
    """The fault of the first stage that has one, at its first element in row-major order."""
    return find_fault(program, inputs, Rules(strict=precision == "strict"))


def find_fault(program: Program, inputs: Mapping[str, Array], rules: Rules) -> Diagnostic | None:
    """As `locate_fault`. With `rules.bounds`, it finds only a fault that no correct kernel can avoid."""
    evaluator = Evaluator(program, inputs, rules)
    with np.errstate(all="ignore"):
        for stage in find_needed_stages(program, program.outputs):
            sites = _SiteFinder(evaluator, stage)
            if faults := [fault for site in sites if (fault := _search_site(evaluator, stage, site))]:
                return min(faults, key=lambda fault: fault[0])[1]
    return None


class _SiteFinder:
    """Yields a stage's fault sites, an operand's before its user's, except those that are provably safe."""

    def __init__(self, evaluator: Evaluator, stage: Stage) -> None:
        self._evaluator, self._stage = evaluator, stage
        self._visited: set[tuple[Expr, tuple[Loop, ...]]] = set()

    def __iter__(self) -> Iterator[_FaultSite]:
        body = self._stage.body
        if not isinstance(body, Scatter):
            yield from self._visit(body, ())
            return
        loops = (Loop(body.var, _ZERO, Index(DType.INT64, body.extent)),)
        yield from self._visit(body.key, loops)
        yield from self._visit_index(body, loops, body.key, self._stage.name, 0, wraps=True)
        yield from self._visit(body.body, loops)

    def _visit(self, expr: Expr, loops: tuple[Loop, ...]) -> Iterator[_FaultSite]:
        if any((expr, loops[:depth]) in self._visited for depth in range(len(loops) + 1)):
            return
        self._visited.add((expr, loops))
        if isinstance(expr, Branch):
            yield from self._visit(expr.condition, loops)
            yield from self._visit(expr.then, _add_condition(expr.condition, loops))
            yield from self._visit(expr.otherwise, _add_condition(_negate_condition(expr.condition), loops))
        elif isinstance(expr, Reduce):
            yield from self._visit_reduction(expr, loops)
        else:
            for child in get_children(expr):
                yield from self._visit(child, loops)
        if isinstance(expr, Read):
            for axis, (index, wraps) in enumerate(zip(expr.indices, expr.wraps, strict=True)):
                yield from self._visit_index(expr, loops, index, expr.tensor, axis, wraps=wraps)
        elif isinstance(expr, Apply) and expr.op in ("floordiv", "mod") and expr.dtype.is_integer:
            divisor, message = expr.args[1], f"the divisor of `{OPS[expr.op].symbol}` is 0"
            if not self._evaluator.evaluate_constant(divisor):
                yield _FaultSite(expr, loops, divisor, _find_zeros, "division-by-zero", lambda _: message)

    def _visit_reduction(self, expr: Reduce, outer_loops: tuple[Loop, ...]) -> Iterator[_FaultSite]:
        loops = outer_loops
        for loop in expr.loops:
            yield from self._visit(loop.start, loops)
            yield from self._visit(loop.stop, loops)
            if loop.condition is not None:
                yield from self._visit(loop.condition, (*loops, replace(loop, condition=None)))
            loops = (*loops, loop)
        yield from self._visit(expr.body, loops)
        if all(loop.condition is None and self._get_constant_range(loop) for loop in expr.loops):
            return
        term_loops = _shorten_unused_loops(self._evaluator, expr.loops)
        has_terms = Reduce(DType.BOOL, "any", tuple(term_loops), Const(DType.BOOL, True))
        if expr.default is not None:
            yield from self._visit(expr.default, _add_condition(_negate_condition(has_terms), outer_loops))
        elif expr.kind in ("max", "min", "argmax", "argmin"):
            hint = None if "arg" in expr.kind else f"an indexed `{expr.kind}` takes `default=` for this case"
            message = f"`{expr.kind}` has no values to choose from"
            yield _FaultSite(expr, outer_loops, has_terms, _find_zeros, "empty-reduction", lambda _: message, hint)

    def _visit_index(
        self, node: Expr, loops: tuple[Loop, ...], index: Expr, tensor_name: str, axis: int, *, wraps: bool
    ) -> Iterator[_FaultSite]:
        shape = self._evaluator.shapes[tensor_name]
        extent = shape[axis]
        min_index = -extent if wraps else 0
        corner_values = self._evaluate_at_corners(index, self._get_ranges(loops))
        if corner_values and min_index <= min(corner_values) and max(corner_values) < extent:
            return
        subject = "the result of `scatter_add`" if isinstance(node, Scatter) else _format_tensor_name(tensor_name)
        subject = subject if len(shape) == 1 else f"axis {axis} of {subject}"
        yield _FaultSite(
            node,
            loops,
            index,
            lambda value: (value.high < min_index) | (value.low >= extent),
            "index-out-of-bounds",
            lambda value: f"index {value} is out of range for {subject}, whose extent is {extent}",
            f"its indices run from {min_index} to {extent - 1}" if extent else None,
        )

    def _get_constant_range(self, loop: Loop) -> range | None:
        start, stop = self._evaluator.evaluate_constant(loop.start), self._evaluator.evaluate_constant(loop.stop)
        return None if start is None or stop is None else range(start, stop, loop.step)

    def _get_ranges(self, loops: tuple[Loop, ...]) -> dict[str, range]:
        """A range that contains each variable's values; an empty one where none is known."""
        shape = self._evaluator.shapes[self._stage.name]
        ranges = {axis: range(extent) for axis, extent in zip(self._stage.axes, shape, strict=True)}
        for loop in loops:  # A loop with varying bounds stays between their extremes.
            starts, stops = (self._evaluate_at_corners(bound, ranges) for bound in (loop.start, loop.stop))
            hull = range(min(starts), max(stops)) if starts and stops and loop.step > 0 else range(0)
            ranges[loop.var] = self._get_constant_range(loop) or hull
        return ranges

    def _evaluate_at_corners(self, expr: Expr, ranges: Mapping[str, range]) -> list[int]:
        """The values of `expr` at the corners of `ranges`, if its extremes are among them, and otherwise none."""
        if not isinstance(expr, Index):
            return [int(expr.value)] if isinstance(expr, Const) else []
        poly = expr.poly
        names = [name for name in poly.symbols if name in ranges]
        if len(names) > 4 or not all(ranges[name] and poly.get_coefficient(name) is not None for name in names):
            return []
        if any(isinstance(atom, Opaque) for atoms, _ in poly.terms for atom in atoms):
            return []
        corners = itertools.product(*[(ranges[name][0], ranges[name][-1]) for name in names])
        return [poly.evaluate(self._evaluator.sizes | dict(zip(names, corner, strict=True))) for corner in corners]


def _add_condition(condition: Expr, loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
    """`loops`, with `condition` as a filter inside them. A chain of branches shares one loop, and so one axis."""
    if loops and loops[-1].stop is _ONE and loops[-1].condition is not None:
        merged = Branch(DType.BOOL, loops[-1].condition, condition, Const(DType.BOOL, False))
        return (*loops[:-1], replace(loops[-1], condition=merged))
    return (*loops, Loop(f".{len(loops)}", _ZERO, _ONE, 1, condition))


def _negate_condition(condition: Expr) -> Expr:
    return Apply(DType.BOOL, "invert", (condition,))


def _find_zeros(value: Value) -> Array:
    is_zero: Array = (value.low == 0) & (value.high == 0)
    return is_zero


def _format_tensor_name(name: str) -> str:
    """How a message names a tensor. One that the compiler added is named after the user's statement."""
    statement_name, dot, _ = name.partition(".")
    return f"a value inside `{statement_name}`" if dot else f"`{name}`"


def _get_loop_expressions(loops: Sequence[Loop]) -> list[Expr]:
    return [part for loop in loops for part in (loop.start, loop.stop, loop.condition) if part is not None]


def _shorten_unused_loops(evaluator: Evaluator, loops: Sequence[Loop], *operands: Expr) -> list[Loop]:
    """`loops`, cut to their first iteration if neither `operands` nor any bound or filter uses their variable."""

    def shorten_loop(loop: Loop) -> Loop:
        after_start = Apply(DType.INT64, "add", (loop.start, Const(DType.INT64, loop.step)))
        choose = "minimum" if loop.step > 0 else "maximum"
        return replace(loop, stop=Apply(DType.INT64, choose, (loop.stop, after_start)))

    used = frozenset[str]().union(*[evaluator.free[part] for part in (*operands, *_get_loop_expressions(loops))])
    return [loop if loop.var in used or loop.stop is _ONE else shorten_loop(loop) for loop in loops]


def _search_site(evaluator: Evaluator, stage: Stage, site: _FaultSite) -> tuple[tuple[int, ...], Diagnostic] | None:
    """The first fault at `site`, with its position in the stage."""
    dependencies = [site.operand, *_get_loop_expressions(site.loops)]
    used = frozenset[str]().union(*[evaluator.free[part] for part in dependencies])
    extents = zip(stage.axes, evaluator.shapes[stage.name], strict=True)
    axes = {axis: extent if axis in used else min(extent, 1) for axis, extent in extents}
    if isinstance(stage.body, Scatter):  # Its keys are checked even if the result has no row.
        axes = {axis: extent for axis, extent in list(axes.items())[1:] if site.node is not stage.body}
    if 0 in axes.values():
        return None
    make_readable(evaluator, {read.tensor for read in find_reads(*dependencies)})
    loops = _shorten_unused_loops(evaluator, site.loops, site.operand)
    names = [*axes, *[loop.var for loop in loops]]
    first: _Fault | None = None
    for box in iter_boxes(list(axes.values())):
        if first is not None and tuple(part.start for part in box) > first.position:
            continue
        for scope in LoopNest(evaluator, loops, [site.operand]).iter_certain_points(make_box_scope(list(axes), box)):
            fault = _search_block(scope, site, evaluator.evaluate(site.operand, scope), names)
            first = min(filter(None, (first, fault)), default=None)
    if first is None:
        return None
    location = _format_position(stage, dict(zip(names, first.position, strict=True)), used)
    message = site.format_message(first.operand_value) + location
    return first.position[: len(axes)], make_diagnostic(
        "error", site.code, message, site.node.span or stage.span, site.hint
    )


def _search_block(scope: Scope, site: _FaultSite, operand: Value, names: Sequence[str]) -> _Fault | None:
    """The first fault in one block, with its position as the values of the variables `names`."""
    is_fault = site.find_faults(operand)
    if not is_fault.any():
        return None
    is_fault = np.broadcast_to(is_fault & reduce(logical_and, scope.guards, TRUE).low, scope.shape)
    arrays = [operand.best, *[scope.variables[name] for name in reversed(names)]]
    columns = [np.broadcast_to(array, scope.shape)[is_fault] for array in arrays]
    if not columns[0].size:
        return None
    earliest = np.lexsort(columns)[0]
    return _Fault(tuple(int(column[earliest]) for column in reversed(columns[1:])), int(columns[0][earliest]))


def _format_position(stage: Stage, position: Mapping[str, int], used: frozenset[str]) -> str:
    """The end of a fault's message, as in `, at C[2] with k = 5`."""
    if isinstance(stage.body, Scatter):
        return f", at position {position[stage.body.var]} of the keys"
    indices = ", ".join(str(position[axis]) for axis in stage.axes)
    loop_values = [f"{name} = {value}" for name, value in position.items() if name in used and name not in stage.axes]
    suffix = f" with {', '.join(loop_values)}" if loop_values else ""
    if "." in stage.name:
        return f", at position [{indices}]{suffix}" if indices else suffix
    return f", at `{stage.name}[{indices}]`{suffix}" if indices else f", in `{stage.name}`{suffix}"
