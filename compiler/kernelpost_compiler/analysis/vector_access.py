"""Analyses of how an expression varies within one aligned vector: its indices, and the conditions that guard it.

Invariant: every result holds for all values of the variables, given that `LANE` is below the lane count.
"""

from dataclasses import replace
from typing import NamedTuple

from kernelpost_compiler.ir.exprs import apply, is_index_condition, strip_names
from kernelpost_compiler.ir.lanes import LANE, LANE_NAME, depends_on_lane
from kernelpost_compiler.ir.poly import Opaque, Poly, make_opaque
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Apply, Branch, Cast, Const, Expr, Index
from kernelpost_compiler.ir.walk import get_children, iter_nodes

_THRESHOLD_SHIFTS = {"lt": 0, "ge": 0, "le": 1, "gt": 1}
"""Each of these comparisons changes its result where `left - right` reaches this value."""


class GuardedValue(NamedTuple):
    """A value that is `core` where all `conditions` hold, and zero elsewhere. The conditions only compare indices."""

    conditions: tuple[Expr, ...]
    core: Expr


def split_guards(value: Expr) -> GuardedValue:
    """Separate the zero padding and the filters of `value` from what they guard."""
    match stripped := strip_names(value):
        case Cast(value=inner):
            conditions, core = split_guards(inner)
            return GuardedValue(conditions, replace(stripped, value=core))
        case Branch(condition=condition, then=inner, otherwise=Const(value=0)) if is_index_condition(condition):
            conditions, core = split_guards(inner)
            return GuardedValue((condition, *conditions), core)
        case Branch(condition=condition, then=Const(value=0), otherwise=inner) if is_index_condition(condition):
            conditions, core = split_guards(inner)
            return GuardedValue((apply("invert", condition), *conditions), core)
    return GuardedValue((), stripped)


def separate_lane(poly: Poly, lanes: int, sizes: Sizes) -> Poly:
    """Move `LANE` out of the divisions of `poly` where alignment allows: `(8 * i + LANE) // 32` is `8 * i // 32`."""

    def separate_atom(atom: str) -> Poly:
        if not isinstance(atom, Opaque) or not depends_on_lane(atom):
            return Poly.of(atom)
        left, divisor = atom.left.map_atoms(separate_atom), sizes.try_evaluate(atom.right)
        if atom.op in ("//", "%") and divisor and divisor > 0 and is_aligned_vector(left, lanes, sizes):
            first = left - LANE
            if divisor % lanes == 0:
                return first // atom.right if atom.op == "//" else first % atom.right + LANE
            if lanes % divisor == 0:
                return first // lanes * (lanes // divisor) + LANE // divisor if atom.op == "//" else LANE % divisor
        return make_opaque(atom.op, left, atom.right)

    return sizes.recombine_divmod(poly).map_atoms(separate_atom)


def is_aligned_vector(poly: Poly, lanes: int, sizes: Sizes) -> bool:
    """Return whether the lanes of `poly` are consecutive, and start at a multiple of `lanes`."""
    stride = sizes.try_evaluate(poly.get_coefficient(LANE_NAME))
    return stride == 1 and sizes.get_known_divisor(poly.substitute({LANE_NAME: Poly.of(0)})) % lanes == 0


def is_uniform_condition(condition: Expr, lanes: int, sizes: Sizes) -> bool:
    """Return whether the index `condition`, in terms of `LANE`, has the same value in all lanes."""

    def is_uniform(node: Expr) -> bool:
        polys = [child.poly for child in get_children(node) if isinstance(child, Index)]
        if all(LANE_NAME not in poly.symbols for poly in polys):
            return True
        if not isinstance(node, Apply) or node.op not in _THRESHOLD_SHIFTS or len(polys) != 2:
            return False
        margin = polys[0] - polys[1] - _THRESHOLD_SHIFTS[node.op]
        return is_aligned_vector(margin, lanes, sizes) or is_aligned_vector(-margin - 1, lanes, sizes)

    return all(map(is_uniform, iter_nodes(condition)))
