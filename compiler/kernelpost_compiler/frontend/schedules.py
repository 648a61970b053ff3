"""Checks a stage's schedule directives against its loops. Device limits are checked later, during lowering.

Invariant: each directive names loops that exist at that point, and a loop is bound, unrolled or vectorized at most
once.
"""

import ast
from typing import Literal

from kernelpost_compiler.frontend.errors import format_count, format_names, suggest_similar_name
from kernelpost_compiler.frontend.evaluator import Evaluator
from kernelpost_compiler.frontend.statements import DIRECTIVES, ScheduleCall
from kernelpost_compiler.frontend.values import Number
from kernelpost_compiler.ir.schedule import Bind, Directive, Fuse, Reorder, Split, Unroll, Vectorize
from kernelpost_compiler.ir.tensor import Reduce, Stage
from kernelpost_compiler.ir.walk import iter_nodes
from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_error

MAX_DIRECTIVES = 64
_LEVELS: tuple[Literal["blockIdx", "threadIdx"], ...] = ("blockIdx", "threadIdx")
_THREAD_AXES = {f"{level}.{letter}": (level, dimension) for level in _LEVELS for dimension, letter in enumerate("xyz")}
_DIRECTIVE_SIGNATURES = {  # argument count (None for any), number of loops created, usage example
    "split": (2, 2, "outer, inner = {}.split(i, 4)"),
    "fuse": (2, 1, "fused = {}.fuse(i, j)"),
    "reorder": (None, 0, "{}.reorder(j, i)"),
    "bind": (2, 0, '{}.bind(i, "blockIdx.x")'),
    "unroll": (1, 0, "{}.unroll(i)"),
    "vectorize": (1, 0, "{}.vectorize(i)"),
}


def _make_schedule_error(message: str, span: Span, hint: str | None = None) -> DiagnosedError:
    return make_error("bad-schedule", message, span, hint)


class LoopNest:
    """A stage's loops, outermost first, after the directives so far."""

    def __init__(self, stage: Stage, evaluator: Evaluator) -> None:
        self.directives: list[Directive] = []
        self._stage, self._evaluator, self._get_span = stage, evaluator, evaluator.source.get_span
        self._order = list(stage.axes)
        self._symbols = {axis: axis for axis in stage.axes}
        """Each loop's name in the IR. It differs from the user's name only if that is already in use."""
        self._reduction_loops = {
            loop.var for node in iter_nodes(stage.body) if isinstance(node, Reduce) for loop in node.loops
        }
        self._used_symbols = {*stage.axes, *self._reduction_loops}
        self._annotations: dict[str, str] = {}

    def apply_directive(self, statement: ScheduleCall) -> None:
        """Check the directive in `statement`, update the loops and append it to `directives`."""
        name, call, span = statement.directive, statement.call, self._get_span(statement.call)
        if name not in _DIRECTIVE_SIGNATURES:
            hint = suggest_similar_name(name, DIRECTIVES) or f"the directives are {format_names(DIRECTIVES)}"
            _, _, line, end = self._get_span(call.func)
            message = f"there is no schedule directive `{name}`"
            raise _make_schedule_error(message, Span(line, end - len(name), line, end), hint)
        if len(self.directives) == MAX_DIRECTIVES:
            raise make_error("limit-exceeded", f"a tensor has at most {MAX_DIRECTIVES} schedule directives", span)
        arity, result_count, example = _DIRECTIVE_SIGNATURES[name]
        hint = f"as in `{example.format(self._stage.name)}`"
        args = [*call.args, *(keyword.value for keyword in call.keywords if (name, keyword.arg) == ("split", "factor"))]
        if len(args) != (arity or len(args) or 1) or len(args) != len(call.args) + len(call.keywords):
            message = f"`{name}` takes {format_count(arity, 'argument') if arity else 'loops'}"
            raise _make_schedule_error(message, span, hint)
        if len(statement.results) != result_count:
            raise _make_schedule_error(f"`{name}` makes {format_count(result_count, 'loop')} to be named", span, hint)
        if name == "split":
            self.directives.append(self._split_loop(args[0], args[1], statement.results, span))
        elif name == "fuse":
            self.directives.append(self._fuse_loops(args[0], args[1], statement.results, span))
        elif name == "reorder":
            self.directives.append(self._reorder_loops(args, span))
        elif name == "bind":
            self.directives.append(self._bind_loop(args[0], args[1], span))
        else:
            loop = self._resolve_unannotated_loop(args[0])
            self._annotations[loop] = "unrolled" if name == "unroll" else "vectorized"
            self.directives.append((Unroll if name == "unroll" else Vectorize)(self._symbols[loop], span=span))

    def _split_loop(self, node: ast.expr, factor: ast.expr, results: list[ast.Name], span: Span) -> Split:
        loop, value = self._resolve_unannotated_loop(node), self._evaluator.evaluate_value(factor)
        if not isinstance(value, Number) or type(value.value) is not int or not 0 < value.value < 2**31:
            text = self._evaluator.source.quote_node(factor)
            message = f"a split's factor is a constant integer from 1 to 2^31 - 1, not `{text}`"
            raise _make_schedule_error(message, value.span)
        symbol = self._symbols[loop]
        outer, inner = self._replace_loops([loop], results)
        return Split(symbol, value.value, outer, inner, span=span)

    def _fuse_loops(self, first: ast.expr, second: ast.expr, results: list[ast.Name], span: Span) -> Fuse:
        outer, inner = self._resolve_unannotated_loop(first), self._resolve_unannotated_loop(second)
        if self._order.index(inner) != self._order.index(outer) + 1:
            message = f"`fuse` needs `{inner}` directly inside `{outer}`, and the order is {format_names(self._order)}"
            raise _make_schedule_error(message, span, "name the outer loop first, or `reorder` them before")
        symbols = self._symbols[outer], self._symbols[inner]
        (fused,) = self._replace_loops([outer, inner], results)
        return Fuse(*symbols, fused, span=span)

    def _reorder_loops(self, args: list[ast.expr], span: Span) -> Reorder:
        loops = [self._resolve_loop(arg) for arg in args]
        if len(set(loops)) < len(loops):
            raise _make_schedule_error("`reorder` names a loop twice", span)
        reordered = iter(loops)
        self._order = [next(reordered) if loop in loops else loop for loop in self._order]
        return Reorder(tuple(self._symbols[loop] for loop in loops), span=span)

    def _bind_loop(self, node: ast.expr, target: ast.expr, span: Span) -> Bind:
        loop, text = self._resolve_unannotated_loop(node), self._evaluator.source.quote_node(target)
        axis = target.value if isinstance(target, ast.Constant) and isinstance(target.value, str) else None
        if axis is None or axis not in _THREAD_AXES:
            hint = (
                f'write `"{text}"`'
                if text in _THREAD_AXES
                else suggest_similar_name(f'"{axis}"', (f'"{name}"' for name in _THREAD_AXES))
            )
            message = f'a loop binds to "blockIdx.x" or "threadIdx.x", or their y or z, not to {text}'
            raise _make_schedule_error(message, self._get_span(target), hint)
        for other, annotation in self._annotations.items():
            if annotation == f"bound to {axis}":
                message = f"`{other}` is already {annotation}"
                raise _make_schedule_error(message, span, f"bind `{loop}` to another axis, or fuse the two")
        self._annotations[loop] = f"bound to {axis}"
        return Bind(self._symbols[loop], *_THREAD_AXES[axis], span=span)

    def _resolve_loop(self, node: ast.expr) -> str:
        """Return the name of the current loop that `node` refers to, or raise `bad-schedule`."""
        text = node.id if isinstance(node, ast.Name) else self._evaluator.source.quote_node(node)
        if text in self._order:
            return text
        hint = f"the loops of `{self._stage.name}` are {format_names(self._order)}" if self._order else None
        if text in self._symbols:
            message = f"`{text}` has been split or fused, and is no loop any more"
            raise _make_schedule_error(message, self._get_span(node), hint)
        if text in self._reduction_loops:
            message = f"`{text}` belongs to a reduction, which the compiler schedules"
            raise _make_schedule_error(message, self._get_span(node), hint)
        raise _make_schedule_error(f"`{self._stage.name}` has no loop `{text}`", self._get_span(node), hint)

    def _resolve_unannotated_loop(self, node: ast.expr) -> str:
        """Like `_resolve_loop`, but the loop must not be bound, unrolled or vectorized yet."""
        loop = self._resolve_loop(node)
        if loop in self._annotations:
            message = f"`{loop}` is already {self._annotations[loop]}"
            raise _make_schedule_error(message, self._get_span(node), "split it first, and use the parts")
        return loop

    def _replace_loops(self, old_loops: list[str], new_loops: list[ast.Name]) -> list[str]:
        """Replace the adjacent `old_loops` by `new_loops`, and return the new loops' names in the IR."""
        start = self._order.index(old_loops[0])
        del self._order[start : start + len(old_loops)]
        for offset, node in enumerate(new_loops):
            if node.id in self._order:
                raise _make_schedule_error(f"`{self._stage.name}` already has a loop `{node.id}`", self._get_span(node))
            self._order.insert(start + offset, node.id)
            symbol = node.id
            while symbol in self._used_symbols or symbol in self._evaluator.builder.sizes.values:
                symbol += "_"
            self._used_symbols.add(symbol)
            self._symbols[node.id] = symbol
        return [self._symbols[node.id] for node in new_loops]
