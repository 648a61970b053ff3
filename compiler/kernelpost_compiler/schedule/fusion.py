"""Kernel fusion: partitions the stages into groups, each of which becomes one kernel.

A group iterates over rows. Each of its stages has either one value per row or one per column, with the same number of
columns for all. An elementwise group has no columns; a softmax has two stages of each kind.

Invariant: a stage reads another stage of its group only in its own row, and at its own column.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelpost_compiler.analysis.classification import classify_stage
from kernelpost_compiler.analysis.stage_kind import StageKind
from kernelpost_compiler.ir.access import bind_axes, get_non_unit_axes
from kernelpost_compiler.ir.exprs import are_parts_of_one_reduction, get_trip_count, has_loops
from kernelpost_compiler.ir.poly import Poly, multiply_polys, unflatten_index
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.tensor import Program, Reduce, Stage
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group

MAX_STAGES = 24
MAX_TENSORS = 32
MAX_CANDIDATE_GROUPS = 4
"""The number of most recent groups that a stage tries to join."""
ROW, COLUMN = Poly.of("%row"), Poly.of("%column")


@dataclass(frozen=True, slots=True)
class RowSpace:
    """The iteration space that the stages of a group share."""

    shape: tuple[Poly, ...]
    length: Poly | None
    """The number of columns, or None if every stage has one value per row."""
    sizes: Sizes

    @staticmethod
    def of(stages: Sequence[Stage], sizes: Sizes) -> RowSpace:
        shapes = sorted((tuple(get_non_unit_axes(stage, sizes).values()) for stage in stages), key=len)
        column_shape = shapes[-1][len(shapes[0]) :]
        return RowSpace(shapes[0], multiply_polys(column_shape) if column_shape else None, sizes)

    def has_columns(self, stage: Stage) -> bool:
        """Return whether `stage` has one value per column, and not one per row."""
        return len(get_non_unit_axes(stage, self.sizes)) > len(self.shape)

    def is_compatible(self, stage: Stage) -> bool:
        """Return whether the shape of `stage` is the row shape, optionally followed by axes that make up the
        columns.
        """
        shape = list(map(self.sizes, get_non_unit_axes(stage, self.sizes).values()))
        size = self.sizes.count_elements(self.shape) * (
            self.sizes(self.length) if self.length and self.has_columns(stage) else 1
        )
        return (
            shape[: len(self.shape)] == list(map(self.sizes, self.shape))
            and self.sizes.count_elements(stage.shape) == size
        )

    def bind_axes(self, stage: Stage, row: Sequence[Poly], column: Poly = COLUMN) -> dict[str, Poly]:
        """Map the axes of `stage` to the element at `row` and `column`."""
        column_shape = tuple(get_non_unit_axes(stage, self.sizes).values())[len(self.shape) :]
        return bind_axes(stage, (*row, *unflatten_index(column, column_shape)), self.sizes)


def group_stages(program: Program, lowering: LoweringContext) -> list[Group]:
    """Partition the stages into groups, in an order in which each group comes after those that it reads."""
    producers = {stage for match in lowering.pattern_matches.values() for stage in match.producers}
    stages = [stage for stage in program.stages if stage not in producers]
    sources = {stage: _find_sources(stage, lowering) for stage in stages}
    groups: list[list[Stage]] = []
    group_index_of: dict[str, int] = {}
    stored = set(program.outputs)

    def can_join(stage: Stage, members: list[Stage]) -> bool:
        used = {name for member in members for name in (member.name, *sources[member])}
        is_related = not used.isdisjoint(sources[stage]) and len(used | sources[stage]) <= MAX_TENSORS
        return is_related and len(members) < MAX_STAGES and _can_fuse([*members, stage], lowering)

    for stage in stages:
        earliest = max([group_index_of[name] for name in sources[stage] if name in group_index_of], default=0)
        recent = range(max(earliest, len(groups) - MAX_CANDIDATE_GROUPS), len(groups))
        candidates = dict.fromkeys([earliest, *recent] if groups else [])
        group_index = next((index for index in candidates if can_join(stage, groups[index])), len(groups))
        if group_index == len(groups):
            groups.append([])
        groups[group_index].append(stage)
        group_index_of[stage.name] = group_index
        stored.update(name for name in sources[stage] if group_index_of.get(name) != group_index)

    def make_group(members: list[Stage]) -> Group:
        match = lowering.pattern_matches.get(members[0])
        stored_members = frozenset(stored.intersection(stage.name for stage in members))
        return Group(tuple(members), stored_members, match.producers if match else ())

    return list(map(make_group, groups))


def _find_sources(stage: Stage, lowering: LoweringContext) -> set[str]:
    """Return the names of the tensors that `stage` reads, directly or through the producers of its pattern."""
    match = lowering.pattern_matches.get(stage)
    readers = (stage, *match.producers) if match else (stage,)
    return {access.tensor.name for reader in readers for access in lowering.get_accesses(reader) if access.tensor}


def _can_fuse(stages: list[Stage], lowering: LoweringContext) -> bool:
    """Return whether some template can compute all of `stages` in one kernel."""
    sizes, kinds = lowering.sizes, {stage: classify_stage(stage, lowering) for stage in stages}
    kinds |= {stage: StageKind.PATTERN for stage in stages if stage in lowering.pattern_matches}
    rows = RowSpace.of(stages, sizes)
    if not all(map(rows.is_compatible, stages)) or not all(sizes.count_elements(stage.shape) for stage in stages):
        return False
    non_elementwise = [stage for stage in stages if kinds[stage] is not StageKind.MAP]
    if not all(kinds[stage] is StageKind.ROWS for stage in non_elementwise):
        # These templates compute one stage, or the parts of one reduction, followed by an elementwise epilogue.
        count = 1 + sum(are_parts_of_one_reduction(stages[0], stage) for stage in stages[1:])
        is_first_stage = non_elementwise == stages[:count] and kinds[stages[0]] is not StageKind.SCHEDULED
        if not is_first_stage or rows.length or has_loops(*(stage.body for stage in stages[count:])):
            return False
    if rows.length and not _is_row_fusion_profitable(stages, rows, bool(non_elementwise), lowering):
        return False
    return all(_reads_only_own_position(stage, stages, rows, lowering) for stage in stages)


def _is_row_fusion_profitable(
    stages: list[Stage], rows: RowSpace, has_row_reduction: bool, lowering: LoweringContext
) -> bool:
    """Return whether stages with one value per row and stages with one per column are faster in one kernel."""
    assert rows.length
    sizes, target = lowering.sizes, lowering.target
    length, row_count = sizes(rows.length), sizes.count_elements(rows.shape)
    if has_loops(*(stage.body for stage in stages if rows.has_columns(stage))):
        return False
    if not any(_get_column_loop_var(stage, rows) for stage in stages):
        return False
    if not has_row_reduction:
        return length <= lowering.heuristics.max_unrolled_row_length
    return length > lowering.heuristics.max_unrolled_row_length and (
        row_count >= target.compute_units or length <= 2**17
    )


def _get_column_loop_var(stage: Stage, rows: RowSpace) -> str | None:
    """Return the loop variable of `stage` if it is a reduction over exactly the columns."""
    if rows.length and isinstance(stage.body, Reduce) and len(stage.body.loops) == 1:
        (loop,) = stage.body.loops
        if rows.sizes.try_evaluate(get_trip_count(loop)) == rows.sizes(rows.length):
            return loop.var
    return None


def _reads_only_own_position(stage: Stage, stages: list[Stage], rows: RowSpace, lowering: LoweringContext) -> bool:
    """Return whether `stage` reads the other `stages` only at its own row and column."""
    sizes, members = lowering.sizes, {member.name: member for member in stages}
    values = rows.bind_axes(stage, unflatten_index(ROW, rows.shape))
    if var := _get_column_loop_var(stage, rows):
        values[var] = COLUMN
    for access in lowering.get_accesses(stage):
        if access.tensor and access.tensor.name in members:
            has_columns = rows.length and rows.has_columns(members[access.tensor.name])
            own_offset = ROW * rows.length + COLUMN if rows.length and has_columns else ROW
            own_offset = own_offset if rows.shape else own_offset.substitute({"%row": Poly.of(0)})
            if access.indirect or sizes.substitute_values(
                access.substitute(values, sizes).offset
            ) != sizes.substitute_values(own_offset):
                return False
    return True
