"""Classifies each stage by the family of templates that suits it.

The class is a performance decision, except that only `SCAN`, `SCATTER` and `SCHEDULED` templates can emit those stages.
"""

from kernelpost_compiler.analysis.contraction import match_contraction
from kernelpost_compiler.analysis.program_analysis import ProgramAnalysis
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.ir.access import can_collapse_loops, get_non_unit_axes
from kernelpost_compiler.ir.exprs import get_trip_count
from kernelpost_compiler.ir.tensor import Reduce, Scan, Scatter, Stage
from kernelpost_compiler.ir.walk import FreeSymbols, iter_nodes

SHORT_COLUMN = 32
"""A column reduction of at most this many terms is computed serially by an elementwise template."""


def classify_stage(stage: Stage, analysis: ProgramAnalysis) -> StageKind:
    """Return the kind of `stage`. The result is cached."""
    if stage not in analysis.stage_kinds:
        analysis.stage_kinds[stage] = _classify_uncached(stage, analysis)
    return analysis.stage_kinds[stage]


def _classify_uncached(stage: Stage, analysis: ProgramAnalysis) -> StageKind:
    if stage.schedule:
        return StageKind.SCHEDULED
    match stage.body:
        case Scan():
            return StageKind.SCAN
        case Scatter():
            return StageKind.SCATTER
        case Reduce() if match_contraction(stage, analysis):
            return StageKind.CONTRACTION
        case Reduce():
            return _classify_reduction(stage, stage.body, analysis)
    return StageKind.MAP


def _classify_reduction(stage: Stage, reduction: Reduce, analysis: ProgramAnalysis) -> StageKind:
    """Decide whether lanes run along the terms (`ROWS`), along the results (`COLUMNS`), or the loops stay serial."""
    sizes, bounds = analysis.sizes, analysis.sizes.get_bounds(stage)
    if any(loop.var not in bounds for loop in reduction.loops):
        return StageKind.MAP
    trip_counts = [bounds[loop.var][1] + 1 for loop in reduction.loops]
    if max(trip_counts) <= analysis.heuristics.max_unrolled_row_length:
        return StageKind.MAP
    inner_var, axes = reduction.loops[-1].var, get_non_unit_axes(stage, sizes)
    has_long_row = trip_counts[
        -1
    ] > analysis.heuristics.max_unrolled_row_length and inner_var not in find_loop_bound_symbols(stage)
    axis = next(reversed(axes), None)
    if axis is None or axis in find_loop_bound_symbols(stage):
        return StageKind.ROWS if has_long_row else StageKind.MAP

    def count_strided_bytes(var: str) -> int:
        strided = [access for access in analysis.get_accesses(stage) if access.get_stride(var, sizes) not in (0, 1)]
        return sum(analysis.sizes.count_bytes(access.tensor) for access in strided if access.tensor)

    last_two = list(axes.items())[-2:]
    contiguous_axes = last_two if can_collapse_loops(analysis.get_accesses(stage), last_two, sizes) else last_two[-1:]
    is_too_narrow = sizes.count_elements(extent for _, extent in contiguous_axes) < analysis.heuristics.min_column_count
    # If both directions are contiguous, as in a 1-D convolution, the longer one uses the lanes better.
    if has_long_row and (
        is_too_narrow
        or (count_strided_bytes(inner_var), -trip_counts[-1]) <= (count_strided_bytes(axis), -sizes(axes[axis]))
    ):
        return StageKind.ROWS
    has_plain_loops = sizes.try_evaluate(get_trip_count(reduction.loops[0])) is not None or len(reduction.loops) == 1
    return StageKind.COLUMNS if has_plain_loops and trip_counts[0] > SHORT_COLUMN else StageKind.MAP


def find_loop_bound_symbols(*stages: Stage) -> frozenset[str]:
    """Return the variables on which the bounds of any loop depend. Lanes cannot run along those variables."""
    free_symbols = FreeSymbols()
    reductions = [node for node in iter_nodes(*(stage.body for stage in stages)) if isinstance(node, Reduce)]
    return frozenset[str]().union(
        *[free_symbols[loop.start] | free_symbols[loop.stop] for node in reductions for loop in node.loops]
    )
