"""Schedules, recorded as the spec's schedule directives.

Invariant: a directive names only loops of its own tensor. The compiler checks everything else.
"""

import json
from collections.abc import Callable
from typing import Any, NoReturn

from kernelpost.errors import UsageError
from kernelpost.te.expr import Expr, IterVar, Operand, join_fragments
from kernelpost.te.protocols import IdentityList
from kernelpost.te.shape import as_tuple, get_constant_integer
from kernelpost.te.tensor import Tensor
from kernelpost.te.usage import make_missing_name_error, make_unsupported_error, validate_call
from kernelpost.te.writer import Statement

_FUSION_HINT = "remove the call: the compiler fuses and places producers itself"
_STAGING_HINT = "leave this tensor unscheduled: the compiler then tiles it and stages its data itself"
_HINT_BY_PRIMITIVE = {
    **dict.fromkeys(["compute_at", "compute_inline", "compute_root"], _FUSION_HINT),
    **dict.fromkeys(["cache_read", "cache_write", "set_scope", "tensorize", "double_buffer"], _STAGING_HINT),
    "rfactor": "leave the reduction unscheduled: the compiler then runs it in parallel itself",
    "parallel": 'bind the loop to te.thread_axis("blockIdx.x"), which runs in parallel on a CPU device too',
}


class ThreadAxis(Operand):
    """A hardware axis such as `threadIdx.x`. It can be bound to a loop, but has no value in an expression."""

    def __init__(self, tag: str) -> None:
        self.tag = tag

    def apply_elementwise(self, function: Callable[..., Expr], *operands: Any) -> NoReturn:
        self.as_scalar()

    def as_scalar(self) -> NoReturn:
        raise make_unsupported_error(f"the value of the thread axis `{self.tag}`", "use the loop that is bound to it")

    def __repr__(self) -> str:
        return f"thread_axis({self.tag!r})"


@validate_call
def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> ThreadAxis:
    """Return the axis for `thread_axis("blockIdx.x")` or `thread_axis((0, 8), "threadIdx.x")`.

    A range in `dom` is ignored: the loop that is bound to the axis determines its extent.
    """
    tag = dom if isinstance(dom, str) else tag
    if not isinstance(tag, str) or not tag:
        raise UsageError(f'thread_axis needs a tag such as "blockIdx.x", not {tag!r}')
    if tag.startswith(("vthread", "cthread", "pipeline")):
        raise make_unsupported_error(f"the thread axis `{tag}`", "unroll the loop, or leave it unbound")
    return ThreadAxis(tag)


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class Stage:
    """The schedule of one tensor's loops."""

    def __init__(self, tensor: Tensor) -> None:
        self.op = tensor
        self.directives: list[Statement] = []
        self.derived_loops: list[IterVar] = []
        """The loops that `split` and `fuse` have created."""

    def _check_loops(self, primitive: str, *loops: Any) -> None:
        """Raise `UsageError` unless all `loops` belong to this tensor."""
        valid_loops = {*self.op.axis, *self.op.reduce_axis, *self.derived_loops}
        for loop in loops:
            if not isinstance(loop, IterVar) or loop not in valid_loops:
                raise UsageError(f"{primitive}: `{loop}` is not a loop of `{self.op.name}`; use s[T].op.axis")

    def _add_directive(
        self, primitive: str, loops: list[IterVar], literal: str = "", results: tuple[IterVar, ...] = ()
    ) -> None:
        """Record the statement `results = tensor.primitive(loops, literal)`."""
        self._check_loops(primitive, *loops)
        assignment = [*join_fragments(", ", results), " = "] if results else []
        suffix = f", {literal})" if literal else ")"
        self.directives.append([*assignment, self.op, f".{primitive}(", *join_fragments(", ", loops), suffix])
        self.derived_loops += results

    @validate_call
    def split(self, parent: IterVar, factor: Any = None, nparts: Any = None) -> tuple[IterVar, IterVar]:
        """Split `parent` into an outer and an inner loop. `factor` is the inner extent, `nparts` the outer one."""
        self._check_loops("split", parent)
        argument = nparts if factor is None else factor
        count, extent = get_constant_integer(argument), parent.constant_extent
        if count is None and isinstance(argument, Expr):
            raise make_unsupported_error(f"a split by the symbolic `{argument}`", "give a constant factor=")
        if (factor is None) == (nparts is None) or count is None or count < 1:
            raise UsageError(f"split takes one positive integer, not factor={factor!r} and nparts={nparts!r}")
        inner_extent = count
        if nparts is not None:
            if extent is None:
                raise make_unsupported_error(f"nparts= for `{parent}`, which has no constant extent", "give factor=")
            inner_extent = max(_divide_rounding_up(extent, count), 1)
        outer = IterVar(f"{parent}_outer", *([] if extent is None else [_divide_rounding_up(extent, inner_extent)]))
        inner = IterVar(f"{parent}_inner", inner_extent)
        self._add_directive("split", [parent], str(inner_extent), (outer, inner))
        return outer, inner

    @validate_call
    def fuse(self, *loops: IterVar) -> IterVar:
        """Fuse adjacent `loops`, outermost first, into one."""
        if not loops:
            raise make_unsupported_error("`fuse` of no loops", f"leave `{self.op.name}` unscheduled if it has no axes")
        self._check_loops("fuse", *loops)
        fused = loops[0]
        for inner in loops[1:]:
            outer, fused = fused, IterVar(f"{fused}_{inner}")
            self._add_directive("fuse", [outer, inner], results=(fused,))
            if outer.constant_extent is not None and inner.constant_extent is not None:
                fused.bounds = (outer.constant_extent * inner.constant_extent,)
        return fused

    @validate_call
    def tile(self, x_parent: IterVar, y_parent: IterVar, x_factor: int, y_factor: int) -> tuple[IterVar, ...]:
        """Split two loops, and order the results as x_outer, y_outer, x_inner, y_inner."""
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    @validate_call
    def reorder(self, *loops: IterVar) -> None:
        """Permute `loops` into the given order, outermost first."""
        if loops:
            self._add_directive("reorder", list(loops))

    @validate_call
    def bind(self, ivar: IterVar, thread_ivar: ThreadAxis) -> None:
        """Run the loop `ivar` in parallel across the hardware axis `thread_ivar`."""
        if not isinstance(thread_ivar, ThreadAxis):
            raise UsageError(f'bind takes an axis such as te.thread_axis("blockIdx.x"), not {thread_ivar!r}')
        self._add_directive("bind", [ivar], json.dumps(thread_ivar.tag))

    @validate_call
    def vectorize(self, var: IterVar) -> None:
        """Run the loop `var` in vector lanes."""
        self._add_directive("vectorize", [var])

    @validate_call
    def unroll(self, var: IterVar) -> None:
        """Unroll the loop `var`."""
        self._add_directive("unroll", [var])

    def __getattr__(self, name: str) -> NoReturn:
        raise make_missing_name_error("the schedule primitive", name, dir(Stage), _HINT_BY_PRIMITIVE.get(name))


class Schedule:
    """The stages of a program, created on first access with `schedule[tensor]`."""

    def __init__(self, outputs: Any) -> None:
        self.outputs = IdentityList(as_tuple(outputs))
        self.stages: dict[Tensor, Stage] = {}

    def __getitem__(self, tensor: Tensor) -> Stage:
        if not isinstance(tensor, Tensor) or tensor.body is None:
            raise UsageError(f"only a computed tensor has loops to schedule, not {tensor!r}")
        return self.stages.setdefault(tensor, Stage(tensor))

    def __getattr__(self, name: str) -> NoReturn:
        raise make_missing_name_error("the schedule primitive", name, [], _HINT_BY_PRIMITIVE.get(name))


@validate_call
def create_schedule(ops: Any) -> Schedule:
    """Return an empty schedule for the output operations `ops`. The compiler schedules every unscheduled tensor."""
    return Schedule(ops)
