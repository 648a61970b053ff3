"""Evaluates a program's stages in order, one box at a time, keeping only the tensors that a later stage reads."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from kernelpost_compiler.ir.tensor import Program, Read, Reduce, Scan, Scatter, Stage
from kernelpost_compiler.ir.walk import find_reads, iter_nodes
from kernelpost_compiler.reference import scope as blocking
from kernelpost_compiler.reference.evaluator import Evaluator
from kernelpost_compiler.reference.folds import ScanFold, ScatterFold
from kernelpost_compiler.reference.parallel import map_in_order
from kernelpost_compiler.reference.reducers import Extremum, Product
from kernelpost_compiler.reference.reductions import finish_reduction, get_tile_limits, make_reducer, make_sum
from kernelpost_compiler.reference.scope import Box, Scope, get_box_shape, iter_boxes, make_box_scope
from kernelpost_compiler.reference.sum_error import SumKind
from kernelpost_compiler.reference.sums import Sum
from kernelpost_compiler.reference.tensors import StoredTensor, normalize_index
from kernelpost_compiler.reference.value import Array, Value, make_interval, unbound_where

MAX_STORED_SIZE = 1 << 25
"""A stage with more elements than this, and than every input and output, is recomputed wherever it is read."""


def find_needed_stages(program: Program, names: Collection[str], available: Collection[str] = ()) -> list[Stage]:
    """The stages among `names` and those that they depend on, in program order, without the `available` ones."""
    needed_names, stages = set(names), []
    for stage in reversed(program.stages):
        if stage.name in needed_names and stage.name not in available:
            needed_names.update(read.tensor for read in find_reads(stage.body))
            stages.append(stage)
    return stages[::-1]


def iter_output_boxes(evaluator: Evaluator, names: Collection[str]) -> Iterator[tuple[str, Box, Value]]:
    """The outputs `names`, box by box, rounded to their types as a kernel returns them."""
    for name in names:
        if name in evaluator.inputs:
            for box in iter_boxes(evaluator.shapes[name]):
                yield name, box, _broadcast_to_box(evaluator.readers[name](np.ix_(*[np.r_[part] for part in box])), box)
    stages = find_needed_stages(evaluator.program, names)
    last_reader = {read.tensor: stage for stage in stages for read in find_reads(stage.body)}
    evaluator.final_operations.update(stage.body for stage in stages if stage.name not in last_reader)
    can_free = not any(_is_recomputed(evaluator, stage) for stage in stages)
    for stage in stages:
        for box, value in _evaluate_stage(evaluator, stage, is_read_later=stage.name in last_reader):
            if stage.name in names:
                yield stage.name, box, _round_output(evaluator, stage, value)
        for read in find_reads(stage.body) if can_free else ():
            if last_reader[read.tensor] is stage:
                evaluator.readers.pop(read.tensor, None)


def make_readable(evaluator: Evaluator, names: Collection[str]) -> None:
    """Evaluates the tensors `names`, unless `evaluator` can already read them."""
    for stage in find_needed_stages(evaluator.program, names, evaluator.readers):
        for _ in _evaluate_stage(evaluator, stage, is_read_later=True):
            pass


def _round_output(evaluator: Evaluator, stage: Stage, value: Value) -> Value:
    if not stage.dtype.is_narrow or evaluator.rules.strict:
        return value
    rounding = replace(stage.body, span=stage.span)  # A new node, so that warnings point at the statement.
    evaluator.final_operations.add(rounding)
    subject, value = f"the output `{stage.name}`", replace(value, deviations=())
    return evaluator.convert_value(value, stage.dtype, rounding, Scope((1,), {}), subject, stage.body)


def _is_recomputed(evaluator: Evaluator, stage: Stage) -> bool:
    size = math.prod(evaluator.shapes[stage.name])
    if size <= MAX_STORED_SIZE or isinstance(stage.body, Scan | Scatter):
        return False
    return all(size > math.prod(evaluator.shapes[name]) for name in (*evaluator.inputs, *evaluator.program.outputs))


def _evaluate_stage(evaluator: Evaluator, stage: Stage, *, is_read_later: bool) -> Iterator[tuple[Box, Value]]:
    """Yields the stage's boxes, and registers a reader for it if it `is_read_later`."""
    stored, shape, body = None, evaluator.shapes[stage.name], stage.body
    if _is_recomputed(evaluator, stage):
        evaluator.readers[stage.name] = partial(_recompute_elements, evaluator, stage)
        if evaluator.log is None:
            return
    elif is_read_later:
        evaluator.readers[stage.name] = stored = StoredTensor(shape or (1,), stage.dtype)
    if isinstance(body, Scan):
        blocks = _evaluate_scan(evaluator, stage, body)
    elif isinstance(body, Scatter):
        blocks = _evaluate_scatter(evaluator, stage, body)
    else:
        blocks = _evaluate_independent_boxes(evaluator, stage)
    for box, value in blocks:
        if stored is not None:
            stored.write(box, value)
        yield box, _broadcast_to_box(value, box)


def _evaluate_independent_boxes(evaluator: Evaluator, stage: Stage) -> Iterator[tuple[Box, Value]]:
    reductions = [node for node in iter_nodes(stage.body) if isinstance(node, Reduce)]
    limits = [limit for node in reductions for limit in get_tile_limits(evaluator, node, stage.axes)]
    tasks = [(evaluator.fork(), box) for box in iter_boxes(evaluator.shapes[stage.name], limits)]
    values = map_in_order(lambda task: _evaluate_body(task[0], stage, make_box_scope(stage.axes, task[1])), tasks)
    for value, (fork, box) in zip(values, tasks, strict=True):
        if evaluator.log is not None and fork.log is not None:
            evaluator.log.extend(fork.log)
        yield box, value


def _evaluate_body(evaluator: Evaluator, stage: Stage, scope: Scope) -> Value:
    body = stage.body
    value, sampler = evaluator.evaluate(body, scope), evaluator.get_sampler(body)
    is_already_narrowed = isinstance(body, Read) or (isinstance(body, Reduce) and body.kind == "sum")
    return value if sampler is None or is_already_narrowed else sampler.narrow_interval(value)


def _broadcast_to_box(value: Value, box: Box) -> Value:
    shape = get_box_shape(box) or (1,)
    return value if value.best.shape == shape else value.map(partial(np.broadcast_to, shape=shape))


def _recompute_elements(evaluator: Evaluator, stage: Stage, indices: Sequence[Array]) -> Value:
    shape = np.broadcast_shapes(*[index.shape for index in indices])
    return _evaluate_body(evaluator, stage, Scope(shape, dict(zip(stage.axes, indices, strict=True)), quiet=True))


def _evaluate_scan(evaluator: Evaluator, stage: Stage, scan: Scan) -> Iterator[tuple[Box, Value]]:
    def make_empty_reducer() -> Sum | Product | Extremum:
        return make_sum(evaluator, scan, SumKind()) if scan.kind == "sum" else make_reducer(evaluator, scan, scan.kind)

    axis, reducer = stage.axes.index(scan.axis), make_empty_reducer()
    name = "cumsum" if scan.kind == "sum" else scan.kind
    for box in iter_boxes(evaluator.shapes[stage.name], innermost=axis):
        scope = make_box_scope(stage.axes, box)
        if box[axis].start == 0:
            reducer = make_empty_reducer()
        reducer.totals.keep_last(axis, len(box))
        terms, fold = evaluator.evaluate(scan.body, scope), ScanFold(scope.shape, (axis,))
        if isinstance(reducer, Sum):
            reducer.add_products([terms], (), fold)
        else:
            reducer.add_terms(terms, fold)
        yield box, finish_reduction(evaluator, scan, Scope((1,), {}), name, reducer)


class _SortedTerms(NamedTuple):
    """A scatter's terms, sorted by row. A term whose key has several permitted values appears once for each."""

    rows: Array
    term_indices: Array
    mask: Value | None
    """Whether each term goes to its row. None if all keys are certain."""
    is_unbounded: bool
    """Whether the keys have too many permitted values to list."""


def _evaluate_scatter(evaluator: Evaluator, stage: Stage, scatter: Scatter) -> Iterator[tuple[Box, Value]]:
    shape = evaluator.shapes[stage.name]
    if 0 in shape:
        return
    keys = StoredTensor((scatter.extent.evaluate(evaluator.sizes),), scatter.key.dtype)
    for box in iter_boxes(keys.shape):
        keys.write(box, evaluator.evaluate_index(scatter.key, make_box_scope([scatter.var], box), stage.name))
    rows, term_indices, mask, is_unbounded = _sort_terms(keys.value, shape[0])
    for box in iter_boxes(shape):
        total, (row_count, *row_shape) = make_sum(evaluator, scatter, SumKind()), get_box_shape(box)
        scope = replace(make_box_scope(stage.axes[1:], box[1:]), shape=tuple(row_shape))
        begin, end = np.searchsorted(rows, np.array([box[0].start, box[0].stop], rows.dtype))
        length = max(blocking.BLOCK_SIZE // math.prod(row_shape), 1)
        for first in range(begin, end, length):
            part = slice(first, min(first + length, end))
            inner = scope.enter_loop(scatter.var, scope.to_loop_axis(term_indices[part]), is_first_block=True)
            guards = [] if mask is None else [mask.map(itemgetter(part)).map(scope.to_loop_axis)]
            fold = ScatterFold(inner.shape, (0,), rows[part].astype(np.int64) - box[0].start, row_count)
            total.add_products([evaluator.evaluate(scatter.body, inner)], guards, fold)
        result = finish_reduction(evaluator, scatter, Scope((1,), {}), "scatter_add", total)
        yield box, unbound_where(np.array([is_unbounded]), result)


def _sort_terms(keys: Value, row_count: int) -> _SortedTerms:
    uncertain = np.flatnonzero(keys.uncertain_mask)
    alternative_counts = keys.high[uncertain].astype(np.float64) - keys.low[uncertain]
    is_unbounded = bool(alternative_counts.sum() > max(len(keys.best), blocking.BLOCK_SIZE))
    candidates, term_indices = keys.best, None
    if (
        uncertain.size and not is_unbounded
    ):  # Each term goes to its lowest key, and again to every further one up to its highest.
        counts = alternative_counts.astype(np.int64)
        repeated = np.repeat(uncertain, counts)
        offsets = np.arange(len(repeated)) - np.repeat(counts.cumsum() - counts, counts) + 1
        candidates = np.concatenate([keys.low, keys.low[repeated] + offsets.astype(keys.low.dtype)])
        term_indices = np.concatenate([np.arange(len(keys.best)), repeated])
    # NumPy sorts short integers by radix.
    rows = normalize_index(candidates, row_count, True).astype(np.min_scalar_type(row_count))
    order = np.argsort(rows, kind="stable")
    if term_indices is None:
        return _SortedTerms(rows[order], order, None, is_unbounded)
    term_indices = term_indices[order]
    is_best = candidates[order] == keys.best[term_indices]
    mask = make_interval(is_best, ~keys.uncertain_mask[term_indices], np.ones(1, bool))
    return _SortedTerms(rows[order], term_indices, mask, False)
