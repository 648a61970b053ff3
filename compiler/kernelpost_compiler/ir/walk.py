"""Traversal and rewriting of tensor IR expressions.

Invariant: a shared node is visited once, so time is linear in the size of the graph, and sharing is preserved.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kernelpost_compiler.ir.tensor import (
    Apply,
    Bitcast,
    Branch,
    Cast,
    Expr,
    Index,
    Loop,
    Named,
    Read,
    Reduce,
    Require,
    Scan,
    Scatter,
)

type Rewrite = Callable[[Expr], Expr]


def get_children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Apply():
            return expr.args
        case Read():
            return expr.indices
        case Cast() | Bitcast() | Named():
            return (expr.value,)
        case Branch():
            return expr.condition, expr.then, expr.otherwise
        case Require():
            return expr.condition, expr.value, *expr.fast_path
        case Reduce():
            parts = [part for loop in expr.loops for part in (loop.start, loop.stop, loop.condition)]
            return tuple(part for part in (*parts, expr.body, expr.default) if part is not None)
        case Scan():
            return (expr.body,)
        case Scatter():
            return expr.key, expr.body
    return ()


def map_children(expr: Expr, rewrite: Rewrite) -> Expr:
    """Return `expr` with `rewrite` applied to each child, or `expr` itself if none changed."""
    old = get_children(expr)
    new = tuple([rewrite(child) for child in old])
    if new == old:
        return expr
    match expr:
        case Apply():
            return Apply(expr.dtype, expr.op, new, span=expr.span)
        case Read():
            return Read(expr.dtype, expr.tensor, new, expr.wraps, span=expr.span)
        case Cast() | Bitcast() | Named():
            return replace(expr, value=new[0])
        case Branch():
            return replace(expr, condition=new[0], then=new[1], otherwise=new[2])
        case Require():
            return replace(expr, condition=new[0], value=new[1], fast_path=new[2:])
        case Reduce():
            rest = iter(new)
            loops = [
                Loop(old.var, next(rest), next(rest), old.step, old.condition and next(rest)) for old in expr.loops
            ]
            return replace(expr, loops=tuple(loops), body=next(rest), default=next(rest, None))
        case Scatter():
            return replace(expr, key=new[0], body=new[1])
    assert isinstance(expr, Scan)
    return replace(expr, body=new[0])


def iter_nodes(*roots: Expr, get_successors: Callable[[Expr], Sequence[Expr]] = get_children) -> Iterator[Expr]:
    """Yield every distinct node of `roots` in preorder."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            pending.extend(reversed(get_successors(expr)))


def find_unconditional_nodes(root: Expr) -> list[Expr]:
    """Return the nodes that are evaluated whenever `root` is: those outside lazy branches and loops."""

    def get_successors(expr: Expr) -> Sequence[Expr]:
        return [expr.condition] if isinstance(expr, Branch) else () if isinstance(expr, Reduce) else get_children(expr)

    return list(iter_nodes(root, get_successors=get_successors))


def find_reads(*roots: Expr) -> list[Read]:
    return [node for node in iter_nodes(*roots) if isinstance(node, Read)]


def rewrite_bottom_up(root: Expr, rewrite: Rewrite) -> Expr:
    """Apply `rewrite` to each node of `root`, after its children."""
    results: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in results:
            results[expr] = rewrite(map_children(expr, visit))
        return results[expr]

    return visit(root)


class FreeSymbols(dict[Expr, frozenset[str]]):
    """The index variables and sizes that an expression depends on, computed when first looked up."""

    def __missing__(self, expr: Expr) -> frozenset[str]:
        if isinstance(expr, Index):
            return expr.poly.symbols
        symbols = frozenset[str]().union(*[self[child] for child in get_children(expr)])
        if isinstance(expr, Reduce):
            symbols -= {loop.var for loop in expr.loops}
        self[expr] = symbols
        return symbols
