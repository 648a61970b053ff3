"""Constructors, predicates and substitution for tensor IR expressions. Every constructor returns a well-typed node."""

import math
from collections.abc import Container, Iterable, Mapping
from functools import reduce
from itertools import chain, count

from kernelpost_compiler.ir.ops import OPS, TypeRule
from kernelpost_compiler.ir.poly import Opaque, OpaqueOp, Poly
from kernelpost_compiler.ir.tensor import (
    STATISTICS_PARTS,
    Apply,
    Branch,
    Cast,
    Const,
    Expr,
    Index,
    Loop,
    Named,
    Read,
    Reduce,
    ReduceKind,
    Require,
    Stage,
    Tensor,
)
from kernelpost_compiler.ir.walk import iter_nodes, rewrite_bottom_up
from kernelpost_schemas.dtypes import DType

TRUE, FALSE = Const(DType.BOOL, True), Const(DType.BOOL, False)
OPAQUE_OPS: dict[OpaqueOp, str] = {"//": "floordiv", "%": "mod", "min": "minimum", "max": "maximum"}


def index(poly: Poly | int | str) -> Index:
    return Index(DType.INT64, Poly.of(poly))


def zero(dtype: DType) -> Const:
    return Const(dtype, dtype.widened.numpy.type(0).item())


def make_identity(kind: ReduceKind, dtype: DType) -> Const:
    """Return the identity element of a reduction of this `kind`."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    value = {"prod": 1, "all": 1, "max": low, "argmax": low, "min": high, "argmin": high}.get(kind, 0)
    return Const(dtype, float(value) if dtype.is_float else value)


def apply(op: str, *args: Expr) -> Apply:
    return Apply(DType.BOOL if OPS[op].type_rule in (TypeRule.COMPARE, TypeRule.CLASSIFY) else args[-1].dtype, op, args)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Cast(dtype, value, explicit=dtype.is_narrow)


def read(tensor: Tensor, indices: Iterable[Expr | Poly | str]) -> Read:
    exprs = tuple(index_value if isinstance(index_value, Expr) else index(index_value) for index_value in indices)
    return Read(tensor.dtype, tensor.name, exprs, (False,) * len(exprs))


def make_counted_loop(var: str, extent: Poly, condition: Expr | None = None) -> Loop:
    """Return the loop `for var in range(extent)`, with an optional filter."""
    return Loop(var, index(0), index(extent), 1, condition)


def get_trip_count(loop: Loop) -> Poly | None:
    """Return the trip count of a simplified loop, or None if tensor values bound it. A negative count means no
    trips.
    """
    return loop.stop.poly if isinstance(loop.start, Index) and isinstance(loop.stop, Index) else None


def has_loops(*roots: Expr) -> bool:
    return any(isinstance(node, Reduce) for node in iter_nodes(*roots))


def are_parts_of_one_reduction(first: Stage, second: Stage) -> bool:
    """Return whether two stages are results of the same statistics reduction."""
    a, b = first.body, second.body
    if not (isinstance(a, Reduce) and isinstance(b, Reduce) and a.kind in STATISTICS_PARTS):
        return False
    return (a.kind, a.loops, a.body, first.axes, first.shape) == (b.kind, b.loops, b.body, second.axes, second.shape)


def has_data_bounds(*roots: Expr) -> bool:
    """Return whether tensor values decide the trip count of any loop in `roots`."""
    return any(
        get_trip_count(loop) is None for node in iter_nodes(*roots) if isinstance(node, Reduce) for loop in node.loops
    )


def strip_names(expr: Expr) -> Expr:
    while isinstance(expr, Named):
        expr = expr.value
    return expr


def make_unique_name(requested: str, taken: Container[str]) -> str:
    """Return `requested`, with a number appended if that is needed to avoid the names in `taken`."""
    numbered = (f"{requested}{number}" for number in count(2))
    return next(name for name in chain([requested], numbered) if name not in taken)


def can_fault(expr: Expr) -> bool:
    return any(isinstance(node, Require) for node in iter_nodes(expr))


def has_slow_function(*roots: Expr) -> bool:
    """Return whether `roots` call a function such as `exp`, which takes many instructions."""
    return any(isinstance(node, Apply) and OPS[node.op].ulps for node in iter_nodes(*roots))


def is_index_condition(condition: Expr) -> bool:
    """Return whether `condition` only compares indices, so that evaluating it anywhere is safe."""
    return all(
        isinstance(node, Index) or (node.dtype is DType.BOOL and isinstance(node, Const | Apply | Branch))
        for node in iter_nodes(condition)
    )


def substitute_variables(root: Expr, values: Mapping[str, Expr | Poly]) -> Expr:
    """Replace the index variables of `root` by `values`, simultaneously."""

    def replace_index(expr: Expr) -> Expr:
        return (
            substitute_in_poly(expr.poly, values)
            if isinstance(expr, Index) and expr.poly.symbols & values.keys()
            else expr
        )

    return rewrite_bottom_up(root, replace_index)


def substitute_in_poly(poly: Poly, values: Mapping[str, Expr | Poly]) -> Expr:
    """Return `poly` as an expression with its variables replaced by `values`, which may be read from tensors."""
    used = {name: values[name] for name in poly.symbols if name in values}
    polys = {name: x.poly if isinstance(x, Index) else x for name, x in used.items() if isinstance(x, Index | Poly)}
    if len(polys) == len(used):
        return index(poly.substitute(polys))

    def make_atom_expr(atom: str) -> Expr:
        if isinstance(atom, Opaque):
            return apply(OPAQUE_OPS[atom.op], substitute_in_poly(atom.left, used), substitute_in_poly(atom.right, used))
        value = used.get(atom, Poly.of(atom))
        return index(value) if isinstance(value, Poly) else cast(value, DType.INT64)

    terms = []
    for atoms, factor in poly.terms:
        factors = [*map(make_atom_expr, atoms), *([] if factor == 1 and atoms else [index(factor)])]
        terms.append(reduce(lambda a, b: apply("mul", a, b), factors))
    return reduce(lambda a, b: apply("add", a, b), terms)
