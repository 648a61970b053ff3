"""Recognizes attention from its structure, however its stages are written:

    score[q, k]   = any function of sum(query[q, d] * key[k, d] for d), of the indices and of other tensors
    weight[q, k]  = exp(score[q, k] - max(score[q, k] for k))
    product[q, c] = sum(weight[q, k] * value[k, c] for k), divided by sum(weight[q, k] for k) inside or afterwards

Invariant: nothing in an `Attention` can fault, and its three operands may be read at masked positions too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from kernelpost_compiler.analysis.attention_masks import KEY, MaskAnalysis, Region, split_conjunction, split_masks
from kernelpost_compiler.analysis.contraction import AxisGroup, is_safe_to_speculate
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.analysis.stage_merging import merge_stages, split_axis
from kernelpost_compiler.ir.access import get_non_unit_axes
from kernelpost_compiler.ir.exprs import apply, can_fault, get_trip_count, has_loops, index, read
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Apply, Cast, Const, Expr, Index, Program, Reduce, Scan, Scatter, Stage, Tensor
from kernelpost_compiler.ir.walk import (
    FreeSymbols,
    find_reads,
    find_unconditional_nodes,
    get_children,
    iter_nodes,
    map_children,
)
from kernelpost_schemas.dtypes import DType

DEPTH = "attention.depth"
"""The variable of the loop over the features of a query and a key."""
MAX_STAGES = 16
MAX_NODES = 200
"""The limit on the size of the merged expression. Templates emit the score once per element of a tile."""
MAX_FEATURES = 256
MIN_FEATURES = 8
MIN_KEYS = 16
MIN_SCALE = 2**-30
MIN_QUERY_AXIS = 64
"""If no query axis is this long, all are merged, so that the heads of a group share a tile of keys."""


class Mask(NamedTuple):
    condition: Expr
    region: Region | None
    """Where `condition` holds, if that is known from the indices."""


class Softmax(NamedTuple):
    """The reductions over the keys, as the spec wrote them. `row_sum` and `product` contain `row_max`."""

    row_max: Reduce
    row_sum: Reduce
    product: Reduce
    value: Expr
    is_normalized: bool
    """Whether the terms of `product` are already divided by `row_sum`."""
    probability_type: DType | None
    """The narrow type to which the spec rounds the probabilities."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    producers: tuple[Stage, ...]
    root: Stage
    merged_root: Stage
    """`root` with its producers merged into it."""
    stage: Stage
    """`merged_root`, with each axis split that an operand divides."""
    root_position: dict[str, Poly]
    """The index along each axis of `root`, in terms of the axes of `stage`."""
    batch: AxisGroup
    queries: AxisGroup
    columns: AxisGroup
    """These three partition the non-unit axes of `stage`."""
    key_count: Poly
    depth: Poly
    query: Expr
    key: Expr
    dot: Expr
    """The placeholder in `score` and `masks` for the sum of `query * key` over `DEPTH`."""
    score: Expr
    scale: Const
    """The score as written is `score * scale` where all `masks` hold, and -inf elsewhere. It is in (0, 1]."""
    masks: tuple[Mask, ...]
    mask_analysis: MaskAnalysis
    has_factored_dot: bool
    """Whether a constant was moved out of the terms of `dot`, which may then overflow where the spec's sum does not."""
    softmax: Softmax


def find_attention(program: Program, analysis: ProgramAnalysis) -> Iterator[Attention]:
    """Yield every attention in `program`. Of two that overlap, the one with more stages comes first."""
    if not any(_is_reduction(stage, "max") for stage in program.stages):
        return
    readers: dict[str, list[Stage]] = {name: [] for name in analysis.tensors}
    for stage in program.stages:
        for name in dict.fromkeys(item.tensor for item in find_reads(stage.body)):
            readers[name].append(stage)
    order = {stage: position for position, stage in enumerate(program.stages)}
    for stage in program.stages:
        stages = _collect_stages(stage, readers, order) if _is_reduction(stage, "sum") else None
        if not stages:
            continue
        follower = _find_follower(stages[-1], readers, program, analysis)
        for candidate in ([*stages, follower], stages) if follower else (stages,):
            if attention := _match_stages(candidate, analysis):
                yield attention


def _find_follower(
    root: Stage, readers: dict[str, list[Stage]], program: Program, analysis: ProgramAnalysis
) -> Stage | None:
    """Return the one stage that reads `root`, if it is elementwise. Fusion would not take one that permutes axes."""
    match readers[root.name]:
        case [stage] if root.name not in program.outputs and _is_elementwise(stage) and not stage.schedule:
            count_elements = analysis.sizes.count_elements
            return stage if count_elements(stage.shape) == count_elements(root.shape) else None
    return None


def _is_elementwise(stage: Stage) -> bool:
    return not has_loops(stage.body) and not isinstance(stage.body, Scan | Scatter)


def _is_reduction(stage: Stage, kind: str) -> bool:
    body = stage.body
    return isinstance(body, Reduce) and body.kind == kind and len(body.loops) == 1 and body.dtype is DType.FLOAT32


def _collect_stages(dot: Stage, readers: dict[str, list[Stage]], order: dict[Stage, int]) -> list[Stage] | None:
    """Return `dot` and its dependents, up to the first one that completes a maximum and two sums, and that all feed."""
    stages, pending, reduction_count = [dot], set(readers[dot.name]), 0
    while pending and len(stages) < MAX_STAGES:
        stage = min(pending, key=order.__getitem__)
        pending.remove(stage)
        stages.append(stage)
        if _is_reduction(stage, "sum" if reduction_count else "max"):
            reduction_count += 1
        elif not _is_elementwise(stage):
            return None
        if reduction_count >= 3 and not pending:
            return stages
        pending.update(readers[stage.name])
    return None


def _match_stages(stages: Sequence[Stage], analysis: ProgramAnalysis) -> Attention | None:
    *producers, root = stages
    sizes, free_symbols, by_name = analysis.sizes, FreeSymbols(), {stage.name: stage for stage in producers}
    reductions = [stage for stage in stages if isinstance(stage.body, Reduce)]
    if any(can_fault(stage.body) for stage in stages) or any(has_loops(*get_children(s.body)) for s in reductions):
        return None
    body = merge_stages(root, by_name, dict.fromkeys(reductions, KEY) | {stages[0]: DEPTH})
    if any(item.tensor in by_name for item in find_reads(body)) or len(list(iter_nodes(body))) > MAX_NODES:
        return None
    merged_root = replace(root, body=body)
    stage, root_position = _split_divided_axes(merged_root, analysis)
    softmax = _match_softmax(stage.body)
    dots = [node for node in iter_nodes(stage.body) if isinstance(node, Reduce) and node.loops[0].var == DEPTH]
    if not softmax or len(dots) != 1 or not (operands := _match_dot(dots[0])):
        return None
    (written_dot,), (query, key, constants) = dots, operands
    if any(isinstance(node, Reduce) and node is not written_dot for node in iter_nodes(softmax.row_max.body)):
        return None

    is_safe = partial(is_safe_to_speculate, stage=stage, analysis=analysis)
    score_symbols, axes = free_symbols[softmax.row_max], get_non_unit_axes(stage, sizes)
    column_axes = {axis: extent for axis, extent in axes.items() if axis not in score_symbols}
    query_axes = {
        axis: extent for axis, extent in axes.items() if axis not in free_symbols[key] | free_symbols[softmax.value]
    }
    if not query_axes.keys().isdisjoint(column_axes) or not all(map(is_safe, (query, key, softmax.value))):
        return None
    longest = max(query_axes, key=lambda axis: sizes(axes[axis]), default=None)
    if longest and sizes(axes[longest]) >= MIN_QUERY_AXIS:
        query_axes = {longest: axes[longest]}
    masks = MaskAnalysis(sizes, sizes.get_bounds(stage), tuple(query_axes), is_safe)
    domains = [_get_key_domain(item, stage, analysis) for item in (softmax.row_max, softmax.row_sum, softmax.product)]
    depth = get_trip_count(written_dot.loops[0])
    if depth is None or domains[0] is None or not _are_same_domains(domains, masks, analysis):
        return None
    key_count, filters = domains[0]
    widths = (sizes.try_evaluate(depth) or 0, sizes.count_elements(column_axes.values()))
    if min(widths) < MIN_FEATURES or max(widths) > MAX_FEATURES or sizes(key_count) < MIN_KEYS:
        return None

    dot: Expr = read(Tensor("attention.dot", DType.FLOAT32, ()), (*query_axes, KEY))
    scaled_dot = dot
    for op, factor in constants:
        scaled_dot = apply(op, scaled_dot, factor)
    conditions, score = split_masks(_replace_node(softmax.row_max.body, written_dot, scaled_dot))
    score, scale = _split_scale(score)
    batch_axes = {axis: extent for axis, extent in axes.items() if axis not in query_axes | column_axes}
    return Attention(
        producers=tuple(producers),
        root=root,
        merged_root=merged_root,
        stage=stage,
        root_position=root_position,
        batch=_make_axis_group(batch_axes),
        queries=_make_axis_group(query_axes),
        columns=_make_axis_group(column_axes),
        key_count=key_count,
        depth=depth,
        query=query,
        key=key,
        dot=dot,
        score=score,
        scale=scale,
        masks=tuple(
            Mask(condition, None if dot in iter_nodes(condition) else masks.find_region(condition))
            for condition in (*filters, *conditions)
        ),
        mask_analysis=masks,
        has_factored_dot=bool(constants),
        softmax=softmax,
    )


def _make_axis_group(axes: dict[str, Poly]) -> AxisGroup:
    extents = tuple(axes.values())
    return AxisGroup(extents[:-1], extents[-1:], tuple(axes))


def _split_divided_axes(stage: Stage, analysis: ProgramAnalysis) -> tuple[Stage, dict[str, Poly]]:
    """Split each axis that an operand divides, as in `head // group_size`. Also return each original axis's value."""
    sizes, axes = analysis.sizes, get_non_unit_axes(stage, analysis.sizes)
    position, free_symbols = {axis: Poly.of(axis) for axis in stage.axes}, FreeSymbols()
    reads = [node for node in find_reads(stage.body) if DEPTH in free_symbols[node]]
    polys = [item.poly for node in reads for item in node.indices if isinstance(item, Index)]
    for atom in (atom for poly in polys for atom in poly.find_opaque_atoms() if atom.op == "//"):
        axis, divisor = atom.left.name, sizes.try_evaluate(atom.right)
        if axis in axes and divisor and 1 < divisor < sizes(axes[axis]) and sizes(axes[axis]) % divisor == 0:
            stage, position[axis] = split_axis(stage, axis, atom.right)
            del axes[axis]
    return stage, position


def _find_outer_reductions(root: Expr) -> list[Reduce]:
    nodes = iter_nodes(root, get_successors=lambda node: () if isinstance(node, Reduce) else get_children(node))
    return [node for node in nodes if isinstance(node, Reduce)]


def _match_softmax(body: Expr) -> Softmax | None:
    """Find the product with the values. `body` may use it and the row's sum, and no other reduction."""
    outer = _find_outer_reductions(body)
    reductions = [node for node in iter_nodes(body) if isinstance(node, Reduce) and node.loops[0].var == KEY]
    if len(reductions) != 3 or not set(outer) <= set(find_unconditional_nodes(body)):
        return None
    for row_sum in reductions:
        match row_sum:
            case Reduce(kind="sum", body=Apply(op="exp", args=(Apply(op="sub", args=(score, Reduce() as row_max)),))):
                products = [node for node in reductions if node not in (row_sum, row_max)]
                if row_max.kind == "max" and row_max.body is score and set(outer) - {row_sum} == set(products):
                    return _match_product(row_max, row_sum, products[0])
    return None


def _match_product(row_max: Reduce, row_sum: Reduce, product: Reduce) -> Softmax | None:
    def strip_division(expr: Expr) -> Expr | None:
        match expr:
            case Apply(op="div", args=(dividend, divisor)) if divisor is row_sum:
                return dividend
            case Apply(op="mul", args=(a, b)):
                for dividend, factor in ((a, b), (b, a)):
                    if isinstance(one := strip_division(factor), Const) and one.value == 1:
                        return dividend
        return None

    undivided = strip_division(product.body)
    term = undivided or product.body
    if product.kind != "sum" or not isinstance(term, Apply) or term.op != "mul":
        return None
    weight, value = term.args if has_loops(term.args[0]) else reversed(term.args)
    probability_type = None
    match weight:
        case Cast(value=Cast(dtype=DType.FLOAT16 | DType.BFLOAT16 as narrow, value=unrounded)):
            weight, probability_type = unrounded, narrow
    dividend = None if undivided else strip_division(weight)
    if has_loops(value) or (dividend or weight) is not row_sum.body:
        return None
    return Softmax(row_max, row_sum, product, value, bool(undivided or dividend), probability_type)


def _match_dot(dot: Reduce) -> tuple[Expr, Expr, list[tuple[str, Const]]] | None:
    """Return the query, the key, and the constants that multiply or divide each term of `dot`."""
    constants: list[tuple[str, Const]] = []

    def strip_constant(expr: Expr) -> Expr:
        if not constants and (scaling := _match_scaling(expr)):
            constants.append(scaling[1:])
            return scaling[0]
        return expr

    term, free_symbols = strip_constant(dot.body), FreeSymbols()
    if dot.loops[0].condition or not isinstance(term, Apply) or term.op != "mul":
        return None
    query, key = map(strip_constant, reversed(term.args) if KEY in free_symbols[term.args[0]] else term.args)
    return (query, key, constants) if KEY in free_symbols[key] - free_symbols[query] else None


def _match_scaling(expr: Expr) -> tuple[Expr, str, Const] | None:
    """Match a product with a constant, or a quotient by one, that amounts to a factor from `MIN_SCALE` to 1."""
    match expr:
        case Apply(op="mul", args=(rest, Const() as factor) | (Const() as factor, rest)) if (
            MIN_SCALE <= factor.value <= 1
        ):
            return rest, "mul", factor
        case Apply(op="div", args=(rest, Const() as factor)) if 1 <= factor.value <= 1 / MIN_SCALE:
            return rest, "div", factor
    return None


def _split_scale(score: Expr) -> tuple[Expr, Const]:
    """Split off a last factor of at most 1. It commutes with the maximum, and so folds into the exponent."""
    if scaling := _match_scaling(score):
        rest, op, factor = scaling
        return rest, factor if op == "mul" else replace(factor, value=1 / factor.value)
    return score, Const(DType.FLOAT32, 1.0)


def _replace_node(root: Expr, old: Expr, new: Expr) -> Expr:
    replaced = {old: new}

    def visit(expr: Expr) -> Expr:
        if expr not in replaced:
            replaced[expr] = map_children(expr, visit)
        return replaced[expr]

    return visit(root)


type _KeyDomain = tuple[Poly, list[Expr]]
"""The number of keys, and the conditions on those that a reduction includes."""


def _get_key_domain(reduction: Reduce, stage: Stage, analysis: ProgramAnalysis) -> _KeyDomain | None:
    sizes, (loop,) = analysis.sizes, reduction.loops
    count, filters = get_trip_count(loop), split_conjunction(loop.condition) if loop.condition else []
    if count is None or has_loops(*filters):
        return None
    if sizes.try_evaluate(count) is None:
        filters.insert(0, apply("lt", index(KEY), index(count)))
        count = Poly.of(sizes.get_interval(count, sizes.get_bounds(stage))[1])
    return count, filters


def _are_same_domains(domains: Sequence[_KeyDomain | None], masks: MaskAnalysis, analysis: ProgramAnalysis) -> bool:
    def make_key(domain: _KeyDomain) -> object:
        count, filters = domain
        return analysis.sizes(count), frozenset(masks.find_region(condition) or condition for condition in filters)

    return len({domain and make_key(domain) for domain in domains}) == 1
