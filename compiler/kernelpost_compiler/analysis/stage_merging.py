"""Merges a set of stages into one expression, so that a pattern can be matched however it was divided into stages.

Invariant: two subexpressions of the result are the same object exactly if they have the same structure.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache

from kernelpost_compiler.ir.exprs import index, substitute_variables
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Apply, Const, Expr, Index, Named, Read, Reduce, Stage
from kernelpost_compiler.ir.walk import get_children, rewrite_bottom_up


def merge_stages(root: Stage, producers: Mapping[str, Stage], loop_names: Mapping[Stage, str]) -> Expr:
    """Return the body of `root` with its reads of `producers` inlined.

    Each stage in `loop_names` is a reduction with one loop, whose variable gets that name. A read stays if it has a
    gathered index, or an index that the renamed loop would capture.
    """

    @cache
    def instantiate(stage: Stage, position: tuple[Poly, ...]) -> Expr:
        body, values = stage.body, dict(zip(stage.axes, position, strict=True))
        if isinstance(body, Reduce):
            (loop,) = body.loops
            values[loop.var] = Poly.of(loop_names[stage])
            body = replace(body, loops=(replace(loop, var=loop_names[stage]),))
        return rewrite_bottom_up(substitute_variables(body, values), inline_read)

    def inline_read(expr: Expr) -> Expr:
        if not isinstance(expr, Read) or expr.tensor not in producers:
            return expr
        stage = producers[expr.tensor]
        position = tuple(item.poly for item in expr.indices if isinstance(item, Index))
        is_captured = any(loop_names.get(stage) in poly.symbols for poly in position)
        return expr if is_captured or len(position) < len(expr.indices) else instantiate(stage, position)

    return intern_nodes(instantiate(root, tuple(map(Poly.of, root.axes))))


def intern_nodes(root: Expr) -> Expr:
    """Return `root` without `Named` nodes, and with one object for all subexpressions of the same structure."""
    nodes: dict[tuple[object, ...], Expr] = {}

    def intern_node(expr: Expr) -> Expr:
        if isinstance(expr, Named):
            return expr.value
        return nodes.setdefault((type(expr), expr.dtype, _get_attributes(expr), get_children(expr)), expr)

    return rewrite_bottom_up(root, intern_node)


def _get_attributes(expr: Expr) -> Hashable:
    """Return what identifies `expr`, apart from its class, its dtype and its children."""
    match expr:
        case Const():
            return repr(expr.value), expr.from_sizes
        case Index():
            return expr.poly
        case Read():
            return expr.tensor
        case Apply():
            return expr.op
        case Reduce():
            return expr.kind, tuple((loop.var, loop.condition is None) for loop in expr.loops)
    return None


def split_axis(stage: Stage, axis: str, divisor: Poly) -> tuple[Stage, Poly]:
    """Replace `axis` by its quotient and remainder by `divisor`, a factor of its extent. Also return its value."""
    whole, high, low = Poly.of(axis), f"{axis}.high", f"{axis}.low"
    value = Poly.of(high) * divisor + Poly.of(low)
    parts = {whole // divisor: Poly.of(high), whole % divisor: Poly.of(low)}

    def rewrite_index(expr: Expr) -> Expr:
        if not isinstance(expr, Index):
            return expr
        poly = expr.poly.map_atoms(lambda atom: parts.get(Poly.of(atom), Poly.of(atom)))
        return index(poly.substitute({axis: value}))

    position = stage.axes.index(axis)
    split = replace(
        stage,
        axes=(*stage.axes[:position], high, low, *stage.axes[position + 1 :]),
        shape=(*stage.shape[:position], stage.shape[position] // divisor, divisor, *stage.shape[position + 1 :]),
        body=intern_nodes(rewrite_bottom_up(stage.body, rewrite_index)),
    )
    return split, value
