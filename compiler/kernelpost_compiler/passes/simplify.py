"""Canonicalizes stages into the form that later passes expect.

Index arithmetic becomes polynomials, small sizes become constants, filters move to the outermost possible loop, and
common literal powers become multiplications.

Invariant: afterwards each loop has a unique variable and a step of 1, and starts at 0 unless tensor values bound it.
"""

import math
from collections import ChainMap
from dataclasses import replace
from functools import partial, reduce

from kernelpost_compiler.ir.exprs import (
    FALSE,
    OPAQUE_OPS,
    TRUE,
    apply,
    get_trip_count,
    index,
    is_index_condition,
    make_unique_name,
    substitute_in_poly,
    zero,
)
from kernelpost_compiler.ir.poly import ZERO, Opaque, Poly, make_opaque
from kernelpost_compiler.ir.sizes import CONSTANT_EXTENT_LIMIT, Interval, Sizes
from kernelpost_compiler.ir.tensor import (
    Apply,
    Branch,
    Const,
    Expr,
    Index,
    Loop,
    Program,
    Reduce,
    Scan,
    Scatter,
    Stage,
)
from kernelpost_compiler.ir.walk import FreeSymbols, map_children
from kernelpost_schemas.dtypes import DType

MAX_POLY_MAGNITUDE = 2**60
"""Polynomials do not wrap as int64 does, so only arithmetic that stays below this becomes one."""
MAX_TERMS = 24

_OPAQUE_OP_BY_NAME = {name: op for op, name in OPAQUE_OPS.items()}


def simplify_program(program: Program) -> Program:
    sizes = Sizes(program)

    def fold_shape(extents: tuple[Poly, ...]) -> tuple[Poly, ...]:
        return tuple(fold_small_sizes(extent, sizes) for extent in extents)

    inputs = tuple(replace(tensor, shape=fold_shape(tensor.shape)) for tensor in program.inputs)
    stages = [replace(stage, shape=fold_shape(stage.shape)) for stage in program.stages]
    return replace(program, inputs=inputs, stages=tuple(_Simplifier(stage, sizes).run() for stage in stages))


def fold_small_sizes(poly: Poly, sizes: Sizes) -> Poly:
    """Replace the sizes and size expressions in `poly` that are below `CONSTANT_EXTENT_LIMIT` by their values."""
    value = sizes.try_evaluate(poly)
    if value is not None and abs(value) < CONSTANT_EXTENT_LIMIT:
        return Poly.of(value)

    def fold_atom(atom: str) -> Poly:
        if isinstance(atom, Opaque):
            return make_opaque(atom.op, fold_small_sizes(atom.left, sizes), fold_small_sizes(atom.right, sizes))
        return Poly.of(
            sizes.values[atom] if sizes.values.get(atom, CONSTANT_EXTENT_LIMIT) < CONSTANT_EXTENT_LIMIT else atom
        )

    return poly if poly.name and value is None else poly.map_atoms(fold_atom)


class _Simplifier:
    def __init__(self, stage: Stage, sizes: Sizes) -> None:
        self.stage, self.sizes = stage, sizes
        extents = dict(zip(stage.axes, map(sizes, stage.shape), strict=True))
        self.bounds: dict[str, Interval] = {axis: (0, extent - 1) for axis, extent in extents.items()}
        self.used_names = dict(extents)
        self.values: dict[str, Expr] = {axis: index(0) for axis, extent in extents.items() if extent == 1}
        self.results: dict[Expr, Expr] = {}

    def run(self) -> Stage:
        body = self.stage.body
        if self.sizes.count_elements(self.stage.shape) == 0 and not isinstance(body, Scatter):
            return replace(self.stage, body=zero(self.stage.dtype))
        if isinstance(body, Scan) and body.axis in self.values:
            body = body.body
        return replace(self.stage, body=self.visit(body))

    def visit(self, expr: Expr) -> Expr:
        if expr not in self.results:
            self.results[expr] = self._simplify(expr)
        return self.results[expr]

    def _simplify(self, expr: Expr) -> Expr:
        match expr:
            case Index():
                return substitute_in_poly(fold_small_sizes(expr.poly, self.sizes), self.values)
            case Const(dtype=DType.INT64, value=int(value)) if abs(value) < MAX_POLY_MAGNITUDE:
                return index(value)
            case Reduce():
                return self._simplify_reduction(expr)
            case Scatter():
                self.used_names[expr.var] = 0
                expr = replace(expr, extent=fold_small_sizes(expr.extent, self.sizes))
                if self.sizes(expr.extent) == 0:
                    return zero(expr.dtype)
                self.bounds[expr.var] = (0, self.sizes(expr.extent) - 1)
                if self.sizes.count_elements(self.stage.shape) == 0:
                    return replace(expr, key=self.visit(expr.key), body=zero(expr.dtype))
            case Branch():
                if isinstance(condition := self.visit(expr.condition), Const):
                    return self.visit(expr.then if condition.value else expr.otherwise)
        expr = map_children(expr, self.visit)
        return self._simplify_operation(expr) if isinstance(expr, Apply) else expr

    def _simplify_operation(self, expr: Apply) -> Expr:
        polys = [arg.poly for arg in expr.args if isinstance(arg, Index)]
        if len(polys) == len(expr.args):
            if expr.dtype is DType.BOOL and len(polys) == 2:
                return self._fold_comparison(expr.op, polys[0] - polys[1]) or expr
            poly = self._fold_arithmetic(expr.op, polys[0], polys[-1])
            if (
                poly is not None
                and len(poly.terms) <= MAX_TERMS
                and self.sizes.get_max_magnitude(poly, self.bounds) < MAX_POLY_MAGNITUDE
            ):
                return index(poly)
        match expr:
            case Apply(op="pow", args=(base, Const(value=exponent, from_sizes=False))):
                return _expand_power(base, exponent) or expr
        return expr

    def _fold_arithmetic(self, op: str, left: Poly, right: Poly) -> Poly | None:
        match op:
            case "add":
                return left + right
            case "sub":
                return left - right
            case "mul":
                return left * right
            case "neg":
                return -left
            case "floordiv" | "mod":
                (low, _), divisor = self.sizes.get_interval(left, self.bounds), self.sizes.try_evaluate(right)
                if divisor is None or divisor <= 0 or (low < 0 and self.sizes.try_evaluate(left) is None):
                    return None
        return make_opaque(_OPAQUE_OP_BY_NAME[op], left, right) if op in _OPAQUE_OP_BY_NAME else None

    def _fold_comparison(self, op: str, difference: Poly) -> Const | None:
        """Return the value of `difference op 0` if the variables' bounds decide it."""
        low, high = self.sizes.get_interval(difference, self.bounds)
        signs = {sign for sign, possible in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if possible}
        true_signs = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}[op]
        return TRUE if signs <= true_signs else FALSE if signs.isdisjoint(true_signs) else None

    def _simplify_reduction(self, expr: Reduce) -> Expr:
        default = expr.default and self.visit(expr.default)
        outer = self.values, self.results
        self.values = dict(self.values)
        loops = []
        for loop in expr.loops:
            loops.append(self._normalize_loop(loop))
        first = loops[0].stop
        never_runs = isinstance(first, Index) and loops[0].var in self.bounds and self.bounds[loops[0].var][1] < 0
        if never_runs:
            result = replace(
                expr, loops=(replace(loops[0], stop=index(0), condition=None),), body=zero(expr.body.dtype)
            )
        else:
            result = replace(expr, loops=_hoist_filters(loops), body=self.visit(expr.body))
        original = self.values[expr.loops[0].var]
        self.values, self.results = outer
        result = replace(result, default=default)
        if expr.kind in ("argmax", "argmin") and not (isinstance(original, Index) and original.poly.name):
            return _restore_loop_variable(original, loops[0].var, result)
        return result

    def _normalize_loop(self, loop: Loop) -> Loop:
        start, stop = self.visit(loop.start), self.visit(loop.stop)
        var = make_unique_name(loop.var, ChainMap(self.used_names, self.sizes.values))
        self.used_names[var] = 0
        value: Expr = index(var)
        step, distance = abs(loop.step), (stop, start) if loop.step > 0 else (start, stop)
        if isinstance(start, Index) and isinstance(stop, Index):
            length = stop.poly - start.poly if loop.step > 0 else start.poly - stop.poly
            count = fold_small_sizes(length if step == 1 else length.max(ZERO).ceildiv(step), self.sizes)
            self.bounds[var] = (0, self.sizes.get_interval(count, self.bounds)[1] - 1)
            value, start, stop = index(start.poly + Poly.of(var) * loop.step), index(0), index(count)
        elif loop.step != 1:
            stop = apply("floordiv", apply("add", apply("sub", *distance), index(step - 1)), index(step))
            value, start = apply("add", start, index(Poly.of(var) * loop.step)), index(0)
        self.values[loop.var], self.results = value, {}
        condition = loop.condition and self.visit(loop.condition)
        return Loop(var, start, stop, 1, None if condition is TRUE else condition)


def _hoist_filters(loops: list[Loop]) -> tuple[Loop, ...]:
    """Move each conjunct of the index filters to the outermost loop in which all its variables are defined."""
    filters = [loop.condition for loop in loops if loop.condition]
    if (
        len(loops) == 1
        or not all(map(is_index_condition, filters))
        or any(get_trip_count(loop) is None for loop in loops)
    ):
        return tuple(loops)
    free_symbols, loop_filters = FreeSymbols(), [list[Expr]() for _ in loops]
    for conjunct in (conjunct for condition in filters for conjunct in _split_conjunction(condition)):
        loop_filters[
            max([depth for depth, loop in enumerate(loops) if loop.var in free_symbols[conjunct]], default=0)
        ].append(conjunct)
    return tuple(
        replace(loop, condition=reduce(partial(apply, "and"), conjuncts) if conjuncts else None)
        for loop, conjuncts in zip(loops, loop_filters, strict=True)
    )


def _split_conjunction(condition: Expr) -> list[Expr]:
    match condition:
        case Apply(op="and", args=(a, b)) | Branch(condition=a, then=b, otherwise=Const(value=False)):
            return _split_conjunction(a) + _split_conjunction(b)
    return [] if condition is TRUE else [condition]


def _expand_power(base: Expr, exponent: float) -> Expr | None:
    """Return `base ** exponent` for a common exponent, by operations that stay within the error bound of `pow`."""
    one, infinity = Const(base.dtype, 1.0), Const(base.dtype, math.inf)
    if exponent in (1, 2, 3, 4):
        return reduce(partial(apply, "mul"), [base] * int(exponent))
    if not base.dtype.is_float or base.dtype.is_narrow:
        return None
    if exponent == 0.5:  # unlike a root, it is positive at -0.0 and -inf
        return apply("where", apply("isinf", base), infinity, apply("abs", apply("sqrt", base)))
    if exponent == -0.5 and (root := _expand_power(base, 0.5)):
        return apply("div", one, root)
    return _expand_power(apply("div", one, base), -exponent) if exponent in (-1, -2, -3, -4) else None


def _restore_loop_variable(original: Expr, var: str, counter: Expr) -> Expr:
    """Return the value of the user's loop variable, given that of the `counter` that replaced it."""
    if isinstance(original, Index):
        return substitute_in_poly(original.poly, {var: counter})
    assert isinstance(original, Apply)
    start, steps = original.args
    return apply("add", start, _restore_loop_variable(steps, var, counter))
