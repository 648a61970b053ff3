"""Inlines elementwise stages into their readers, where that repeats almost no work.

Invariant: inlining hides no run-time error. A stage that can fault is inlined only where all its elements are
evaluated.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelpost_compiler.ir.exprs import apply, can_fault, get_trip_count, substitute_in_poly, zero
from kernelpost_compiler.ir.ops import CHEAP_OPS
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import (
    Apply,
    Branch,
    Expr,
    Index,
    Named,
    Program,
    Read,
    Reduce,
    Require,
    Scan,
    Scatter,
    Stage,
)
from kernelpost_compiler.ir.walk import find_unconditional_nodes, get_children, iter_nodes, map_children
from kernelpost_compiler.passes.prune import prune_stages

MAX_DEPTH = 150
"""The limit on expression depth. Each branch opens a brace, and Clang rejects more than 256 nested ones."""
MAX_INDEX_TEXT = 400
"""The limit on the printed length of an index. Chained reshapes nest their divisions unless a stage is kept."""
MAX_VIEW_COPIES = 32
MAX_REPEATED_COST = 4


type _Key = tuple[Hashable, tuple[Poly, ...]]
"""The reading stage or its lazy branch, and the indices. Uses with the same key share one value."""


class _Use(NamedTuple):
    """One evaluation of a stage from within a stage that is not inlined."""

    indices: tuple[Poly, ...]
    evaluation_count: int
    depth: int
    repeated_cost: int
    covers: bool
    """Whether every element is evaluated, so that inlining hides no fault."""


class _ReadSite(NamedTuple):
    read: Read
    branch: Hashable
    """The lazy branch or filtered loop that contains the read, or None."""
    evaluation_count: int
    depth: int


def inline_stages(program: Program) -> Program:
    chosen = _choose_inlined_stages(program)
    remaining = [
        replace(stage, body=inline_into(stage.body, chosen)) for stage in program.stages if stage.name not in chosen
    ]
    return prune_stages(
        replace(program, stages=tuple(remaining)), (stage.name for stage in remaining if can_fault(stage.body))
    )


def _choose_inlined_stages(program: Program) -> dict[str, Stage]:
    """Return the stages to inline. Readers are visited first, so each stage's uses in the remaining
    stages are known.
    """
    sizes, stages, outputs = Sizes(program), {stage.name: stage for stage in program.stages}, set(program.outputs)
    uses: dict[str, dict[_Key, _Use]] = defaultdict(dict)
    context_ids: dict[
        Hashable, int
    ] = {}  # numbers for nested lazy branches and gathered indices, to keep the keys flat
    chosen = {}
    for stage in reversed(program.stages):
        size, cost = sizes.count_elements(stage.shape), _estimate_cost(stage.body)
        stage_uses = uses.pop(stage.name, {})
        if (
            stage.name not in outputs
            and not stage.schedule
            and cost is not None
            and _is_inlining_profitable(stage, size, cost, stage_uses)
        ):
            chosen[stage.name] = stage
        else:
            axes = tuple(map(Poly.of, stage.axes))
            stage_uses, cost = {(stage.name, axes): _Use(axes, size, 0, 0, size > 0)}, 0
        extents = dict(zip(stage.axes, map(sizes, stage.shape), strict=True))
        for site in _iter_read_sites(stage, sizes, extents):
            if site.read.tensor not in stages:
                continue
            is_complete = site.branch is None and _reads_every_element(
                site.read, stages[site.read.tensor], sizes, extents
            )
            for key, use in stage_uses.items():
                values = dict(zip(stage.axes, use.indices, strict=True))
                indices = tuple(
                    sizes.recombine_divmod(index.poly.substitute(values))
                    if isinstance(index, Index)
                    else Poly.of(f"?{context_ids.setdefault((index, key), len(context_ids))}")
                    for index in site.read.indices
                )
                context = (
                    key[0] if site.branch is None else context_ids.setdefault((key[0], site.branch), len(context_ids))
                )
                repeated = use.repeated_cost + (cost if use.evaluation_count > size else 0)
                new_use = _Use(
                    indices,
                    use.evaluation_count * site.evaluation_count,
                    use.depth + site.depth,
                    repeated,
                    use.covers and is_complete,
                )
                earlier = uses[site.read.tensor].get((context, indices), new_use)
                uses[site.read.tensor][context, indices] = max(earlier, new_use, key=lambda use: use.depth)
    return chosen


def _estimate_cost(body: Expr) -> int | None:
    """Return the cost of evaluating `body` once: 0 for a view, and None if it must not be inlined."""
    cost = 0
    for node in iter_nodes(body):
        if isinstance(node, Reduce | Scan | Scatter):
            return None
        if isinstance(node, Apply | Branch):
            cost += 1 if isinstance(node, Branch) or node.op in CHEAP_OPS else 2 * MAX_REPEATED_COST
    return cost


def _get_height(body: Expr) -> int:
    level, height = {body}, 0
    while level := {child for node in level for child in get_children(node)}:
        height += 1
    return height


def _is_inlining_profitable(stage: Stage, size: int, cost: int, uses: Mapping[_Key, _Use]) -> bool:
    if not uses or len(uses) > (1 if cost else MAX_VIEW_COPIES):
        return False
    faults, height = can_fault(stage.body), _get_height(stage.body)
    return all(
        use.depth + height <= MAX_DEPTH
        and (use.covers or not faults)
        and (use.evaluation_count <= size or use.repeated_cost + cost <= MAX_REPEATED_COST)
        and sum(len(atom) for index in use.indices for atoms, _ in index.terms for atom in atoms) <= MAX_INDEX_TEXT
        for use in uses.values()
    )


def _reads_every_element(read: Read, tensor: Stage, sizes: Sizes, extents: Mapping[str, int]) -> bool:
    """Return whether `read` visits every element of `tensor` as its variables run over `extents`."""
    subscripts = [
        (index, sizes(extent)) for index, extent in zip(read.indices, tensor.shape, strict=True) if sizes(extent) != 1
    ]
    names = {
        index.poly.name
        for index, extent in subscripts
        if isinstance(index, Index) and extents.get(index.poly.name or "") == extent
    }
    return len(names) == len(subscripts)


def _iter_read_sites(stage: Stage, sizes: Sizes, extents: dict[str, int]) -> Iterator[_ReadSite]:
    """Yield the reads of `stage`. As a side effect, add the extents of its static loops to `extents`."""
    seen: set[tuple[Expr, Hashable]] = set()
    pending: list[tuple[Expr, Hashable, int, int]] = [(stage.body, None, 1, 1)]
    while pending:
        expr, branch, evaluation_count, depth = pending.pop()
        if (expr, branch) in seen:
            continue
        seen.add((expr, branch))
        if isinstance(expr, Read):
            yield _ReadSite(expr, branch, evaluation_count, depth)
        if isinstance(expr, Scatter):
            extents[expr.var] = sizes(expr.extent)
            branch = expr
        for loop in expr.loops if isinstance(expr, Reduce) else ():
            count = sizes.try_evaluate(get_trip_count(loop))
            evaluation_count *= 64 if count is None else max(count, 1)
            if count is None or count <= 0 or loop.condition:
                branch = expr
            else:
                extents[loop.var] = count
        for position, child in enumerate(get_children(expr)):
            pending.append(
                (
                    child,
                    (expr, position) if isinstance(expr, Branch) and position else branch,
                    evaluation_count,
                    depth + 1,
                )
            )


def inline_into(body: Expr, chosen: Mapping[str, Stage]) -> Expr:
    """Return `body` with each read of a `chosen` stage replaced by that stage's value."""
    inlined: dict[Hashable, Expr] = {}

    def expand(root: Expr, values: Mapping[str, Expr]) -> Expr:
        results: dict[Expr, Expr] = {}

        def visit(expr: Expr) -> Expr:
            if expr not in results:
                new = (
                    substitute_in_poly(expr.poly, values)
                    if isinstance(expr, Index) and values
                    else map_children(expr, visit)
                )
                results[expr] = inline_read(new) if isinstance(expr, Read) and expr.tensor in chosen else new
            return results[expr]

        return visit(root)

    def inline_read(read: Expr) -> Expr:
        assert isinstance(read, Read)
        stage = chosen[read.tensor]
        key = stage.name, tuple(index.poly if isinstance(index, Index) else index for index in read.indices)
        if key not in inlined:
            value = expand(stage.body, dict(zip(stage.axes, read.indices, strict=True)))
            for index in read.indices:  # the body need not use an index, but its check must still run
                check = next((node for node in iter_nodes(index) if isinstance(node, Require)), None)
                if check and index not in find_unconditional_nodes(value):
                    value = Require(value.dtype, apply("ge", index, zero(index.dtype)), value, check.fault)
            inlined[key] = Named(value.dtype, stage.name, value) if _estimate_cost(stage.body) else value
        return inlined[key]

    return expand(body, {})
