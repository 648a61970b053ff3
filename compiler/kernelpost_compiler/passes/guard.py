"""Makes run-time errors explicit: bounds checks, division checks and empty-reduction checks become `Require` nodes.

Invariant: an operation that is not proven safe gets a check and a safe fallback value, so a kernel never accesses
memory outside a tensor, even when it reports an error.
"""

from dataclasses import replace
from functools import partial, reduce

from kernelpost_compiler.ir.exprs import FALSE, TRUE, apply, cast, get_trip_count, index, zero
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import (
    Apply,
    Branch,
    Const,
    Expr,
    Index,
    Loop,
    Program,
    Read,
    Reduce,
    Require,
    Scatter,
    Stage,
    Tensor,
)
from kernelpost_compiler.ir.walk import map_children
from kernelpost_schemas.diagnostics import Diagnostic, make_diagnostic
from kernelpost_schemas.dtypes import DType

type Facts = tuple[Poly, ...]
"""Polynomials that are known not to be negative."""

MAX_FACTS = 16
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def insert_guards(program: Program) -> Program:
    sizes, tensors = Sizes(program), program.tensors
    stages = [
        replace(stage, body=_GuardInserter(stage, tensors, sizes).visit(stage.body, ())) for stage in program.stages
    ]
    return replace(program, stages=tuple(stages))


def _derive_facts(condition: Expr, outcome: bool) -> Facts:
    """Return the polynomials that are non-negative if `condition` has this `outcome`."""
    match condition:
        case Apply(op=op, args=(Index(poly=left), Index(poly=right))) if op in _NEGATED:
            difference = left - right
            by_op = {
                "lt": (-difference - 1,),
                "le": (-difference,),
                "gt": (difference - 1,),
                "ge": (difference,),
                "eq": (difference, -difference),
            }
            return by_op.get(op if outcome else _NEGATED[op], ())
        case Apply(op="invert", args=(inner,)):
            return _derive_facts(inner, not outcome)
        case Apply(op="and", args=(a, b)) | Branch(condition=a, then=b, otherwise=Const(value=False)) if outcome:
            return _derive_facts(a, True) + _derive_facts(b, True)
        case Apply(op="or", args=(a, b)) | Branch(condition=a, then=Const(value=True), otherwise=b) if not outcome:
            return _derive_facts(a, False) + _derive_facts(b, False)
    return ()


class _GuardInserter:
    def __init__(self, stage: Stage, tensors: dict[str, Tensor], sizes: Sizes) -> None:
        self.stage, self.tensors, self.sizes = stage, tensors, sizes
        self.bounds = sizes.get_bounds(stage)
        self.results: dict[tuple[Expr, Facts], Expr] = {}

    def visit(self, expr: Expr, facts: Facts) -> Expr:
        key = expr, facts[-MAX_FACTS:]
        if key not in self.results:
            self.results[key] = self._insert_guard(*key)
        return self.results[key]

    def _insert_guard(self, expr: Expr, facts: Facts) -> Expr:
        if isinstance(expr, Reduce):
            return self._guard_reduction(expr, facts)
        if isinstance(expr, Branch):
            then = self.visit(expr.then, facts + _derive_facts(expr.condition, True))
            otherwise = self.visit(expr.otherwise, facts + _derive_facts(expr.condition, False))
            return replace(expr, condition=self.visit(expr.condition, facts), then=then, otherwise=otherwise)
        expr = map_children(expr, lambda child: self.visit(child, facts))
        match expr:
            case Read():
                return self._guard_read(expr, facts)
            case Scatter():
                fault = self._make_fault("index-out-of-bounds", "a row of `scatter_add` is out of range", expr)
                return replace(expr, key=self._guard_index(expr.key, self.stage.shape[0], True, facts, fault))
            case Apply(op="floordiv" | "mod", args=(_, divisor)) if expr.dtype.is_integer:
                if isinstance(divisor, Const) and divisor.value:
                    return expr
                if isinstance(divisor, Index) and (self._is_nonnegative(divisor.poly - 1, facts)):
                    return expr
                fault = self._make_fault("division-by-zero", "an integer is divided by zero", expr)
                return Require(expr.dtype, apply("ne", divisor, zero(divisor.dtype)), expr, fault)
        return expr

    def _make_fault(self, code: str, message: str, expr: Expr) -> Diagnostic:
        return make_diagnostic("error", code, message, expr.span or self.stage.span)

    def _is_nonnegative(self, poly: Poly, facts: Facts) -> bool:
        """Return whether the variables' bounds, with at most one of `facts`, prove `poly >= 0`."""
        return any(
            self.sizes.get_interval(rest, self.bounds)[0] >= 0 for rest in (poly, *[poly - fact for fact in facts])
        )

    def _guard_read(self, expr: Read, facts: Facts) -> Expr:
        shape = self.tensors[expr.tensor].shape
        fault = self._make_fault("index-out-of-bounds", f"an index of `{expr.tensor}` is out of range", expr)
        if self.sizes.count_elements(shape) == 0:
            return Require(expr.dtype, FALSE, zero(expr.dtype), fault)
        indices: list[Expr] = []
        conditions = []
        for subscript, extent, wraps in zip(expr.indices, shape, expr.wraps, strict=True):
            if isinstance(subscript, Index) and not wraps:  # it stays a polynomial, so that its lanes still load as one
                conditions += self._find_unproven_bounds(subscript, extent, facts)
                indices.append(subscript)
            else:
                indices.append(self._guard_index(subscript, extent, wraps, facts, fault))
        read = replace(expr, indices=tuple(indices), wraps=(False,) * len(indices))
        if not conditions:
            return read
        is_in_bounds = reduce(partial(apply, "and"), conditions)
        return Require(expr.dtype, is_in_bounds, Branch(expr.dtype, is_in_bounds, read, zero(expr.dtype)), fault)

    def _find_unproven_bounds(self, subscript: Index, extent: Poly, facts: Facts) -> list[Expr]:
        """Return the bounds conditions on `subscript` that cannot be proven."""
        bounds = (
            (subscript.poly, apply("ge", subscript, index(0))),
            (extent - 1 - subscript.poly, apply("lt", subscript, index(extent))),
        )
        return [condition for margin, condition in bounds if not self._is_nonnegative(margin, facts)]

    def _guard_index(self, subscript: Expr, extent: Poly, wraps: bool, facts: Facts, fault: Diagnostic) -> Expr:
        """Return `subscript`, wrapped if it is negative and `wraps`, checked against `extent`, and
        0 if out of range.
        """
        if isinstance(subscript, Const):
            subscript = index(int(subscript.value))
        if isinstance(subscript, Index):
            if wraps and self.sizes.get_interval(subscript.poly, self.bounds)[1] < 0:
                subscript, wraps = index(subscript.poly + extent), False
            if not self._find_unproven_bounds(subscript, extent, facts):
                return subscript
        dtype = DType.INT32 if self.sizes(extent) < 2**31 else DType.INT64
        position, limit = cast(subscript, dtype), cast(index(extent), dtype)
        widest = max(dtype, subscript.dtype, key=lambda candidate: candidate.bits)
        fast_condition = apply(
            "lt", cast(cast(subscript, widest), widest.unsigned), cast(index(extent), widest.unsigned)
        )
        fast_path, conditions = (fast_condition, position), []
        if subscript.dtype.bits > dtype.bits:  # vector code is much faster on the two 32-bit halves
            high = apply("rshift", subscript, Const(subscript.dtype, dtype.bits))
            sign = (
                apply("rshift", position, Const(dtype, dtype.bits - 1))
                if subscript.dtype.kind == "int"
                else zero(dtype)
            )
            conditions.append(apply("eq", cast(high, dtype), sign))
        if wraps and subscript.dtype.kind == "int":
            position = apply("where", apply("lt", position, zero(dtype)), apply("add", position, limit), position)
        is_in_bounds = apply("lt", cast(position, dtype.unsigned), cast(limit, dtype.unsigned))
        is_valid = reduce(partial(apply, "and"), conditions, is_in_bounds)
        return Require(dtype, is_valid, apply("where", is_in_bounds, position, zero(dtype)), fault, fast_path)

    def _guard_reduction(self, expr: Reduce, outer: Facts) -> Expr:
        facts, loops, has_terms = outer, [], True
        for loop in expr.loops:
            start, stop = self.visit(loop.start, facts), self.visit(loop.stop, facts)
            extent = get_trip_count(loop)
            has_terms = (
                has_terms and extent is not None and not loop.condition and self._is_nonnegative(extent - 1, facts)
            )
            if extent is not None and self.sizes.try_evaluate(extent) is None:
                facts += (extent - 1 - Poly.of(loop.var),)
            loops.append(Loop(loop.var, start, stop, 1, loop.condition and self.visit(loop.condition, facts)))
            facts += _derive_facts(loop.condition, True) if loop.condition else ()
        result = replace(expr, loops=tuple(loops), body=self.visit(expr.body, facts), default=None)
        if has_terms or expr.kind not in ("max", "min", "argmax", "argmin"):
            return result
        any_term: Expr = Reduce(DType.BOOL, "any", result.loops, TRUE)
        if len(loops) == 1 and loops[0].condition is None:
            any_term = apply("lt", loops[0].start, loops[0].stop)
        if expr.default is not None:
            return Branch(expr.dtype, any_term, result, self.visit(expr.default, outer))
        fault = self._make_fault("empty-reduction", f"`{expr.kind}` has nothing to choose from", expr)
        return Require(expr.dtype, any_term, result, fault)
