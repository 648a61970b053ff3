"""Tensor IR as text that reads like a spec.

A cast is a dtype called as a function, or `x.to(dtype)` if it is implicit. A subscript ending in `?` may count from the
end. A node that is used twice is named where it first stands, as `(_1 := ...)`.
"""

from collections import Counter

from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.schedule import Bind, Directive, Fuse, Reorder, Split, Unroll, Vectorize
from kernelpost_compiler.ir.tensor import (
    STATISTICS_PARTS,
    Apply,
    Bitcast,
    Branch,
    Cast,
    Const,
    Expr,
    Index,
    Loop,
    Named,
    Program,
    Read,
    Reduce,
    Require,
    Scan,
    Scatter,
    Tensor,
)
from kernelpost_compiler.ir.walk import get_children, iter_nodes
from kernelpost_schemas.dtypes import DType

_BRANCH, _COMPARISON, _OR, _XOR, _AND, _SHIFT, _SUM, _PRODUCT, _UNARY, _ATOM = range(10)
_PRECEDENCE = {
    "|": _OR,
    "^": _XOR,
    "&": _AND,
    "<<": _SHIFT,
    ">>": _SHIFT,
    "+": _SUM,
    "-": _SUM,
    **dict.fromkeys(("*", "/", "//", "%"), _PRODUCT),
}


def format_program(program: Program) -> str:
    sizes = [name if value is None else f"{name} = {value}" for name, value in program.sizes.items()]
    lines = [f"# {', '.join(sizes)}"] if sizes else []
    lines += map(_format_declaration, program.inputs)
    for stage in program.stages:
        target = f"{stage.name}[{', '.join(stage.axes)}]" if stage.axes else stage.name
        lines += ["", _format_declaration(stage), f"{target} = {format_expr(stage.body)}"]
        lines += [_format_directive(stage.name, directive) for directive in stage.schedule]
    return "\n".join([*lines, "", f"return {', '.join(program.outputs)}", ""])


def format_expr(expr: Expr) -> str:
    return _Printer(expr).format(expr)


def _format_declaration(tensor: Tensor) -> str:
    return f"{tensor.name}: {tensor.dtype}" + (f"[{', '.join(map(str, tensor.shape))}]" if tensor.shape else "")


def _format_directive(name: str, directive: Directive) -> str:
    match directive:
        case Split():
            return f"{directive.outer}, {directive.inner} = {name}.split({directive.loop}, {directive.factor})"
        case Fuse():
            return f"{directive.fused} = {name}.fuse({directive.outer}, {directive.inner})"
        case Reorder():
            return f"{name}.reorder({', '.join(directive.loops)})"
        case Bind():
            return f'{name}.bind({directive.loop}, "{directive.level}.{"xyz"[directive.dimension]}")'
    assert isinstance(directive, Unroll | Vectorize)
    return f"{name}.{type(directive).__name__.lower()}({directive.loop})"


class _Printer:
    def __init__(self, root: Expr) -> None:
        self._uses = Counter(child for node in iter_nodes(root) for child in get_children(node))
        self._names: dict[Expr, str] = {}

    def format(self, expr: Expr, min_precedence: int = _BRANCH) -> str:
        """Return the text of `expr`, in parentheses if its precedence is below `min_precedence`."""
        if expr in self._names:
            return self._names[expr]
        text, precedence = self._render(expr)
        if self._uses[expr] > 1 and get_children(expr):
            self._names[expr] = f"_{len(self._names) + 1}"
            return f"({self._names[expr]} := {text})"
        return text if precedence >= min_precedence else f"({text})"

    def _render(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Const() if expr.dtype in (DType.BOOL, DType.INT64):
                return repr(expr.value), _UNARY
            case Index():
                return str(expr.poly), _ATOM if expr.poly.name else _SUM
            case Apply(args=(operand,)) if symbol := OPS[expr.op].symbol:
                return symbol + self.format(operand, _UNARY), _UNARY
            case Apply(args=(left, right)) if symbol := OPS[expr.op].symbol:
                level = _PRECEDENCE.get(symbol, _COMPARISON)
                return f"{self.format(left, max(level, _OR))} {symbol} {self.format(right, level + 1)}", level
            case Branch():
                then, condition = self.format(expr.then, _COMPARISON), self.format(expr.condition, _COMPARISON)
                return f"{then} if {condition} else {self.format(expr.otherwise)}", _BRANCH
        return self._render_atom(expr), _ATOM

    def _render_atom(self, expr: Expr) -> str:
        match expr:
            case Const():
                return f"{expr.dtype}({expr.value!r}{', from_sizes=True' if expr.from_sizes else ''})"
            case Read():
                indices = [self.format(i) + "?" * wraps for i, wraps in zip(expr.indices, expr.wraps, strict=True)]
                return f"{expr.tensor}[{', '.join(indices)}]" if indices else expr.tensor
            case Apply():
                return f"{expr.op}({', '.join(map(self.format, expr.args))})"
            case Cast(explicit=True):
                return f"{expr.dtype}({self.format(expr.value)})"
            case Cast():
                return f"{self.format(expr.value, _ATOM)}.to({expr.dtype})"
            case Bitcast():
                return f"bitcast({self.format(expr.value)}, {expr.dtype})"
            case Reduce():
                generator = " ".join([self.format(expr.body, _COMPARISON), *map(self._format_loop, expr.loops)])
                if expr.default:
                    generator = f"({generator}), default={self.format(expr.default)}"
                part = f".{STATISTICS_PARTS[expr.kind][expr.part]}" if expr.kind in STATISTICS_PARTS else ""
                return f"{expr.kind}({generator}){part}"
            case Scan():
                return f"cum{expr.kind}({self.format(expr.body)}, along={expr.axis})"
            case Scatter():
                body, key = self.format(expr.body), self.format(expr.key)
                return f"scatter_add(({body}, {key}) for {expr.var} in range({expr.extent}))"
            case Named():
                return f"({expr.name} := {self.format(expr.value)})"
        assert isinstance(expr, Require)
        return f'require({self.format(expr.condition)}, "{expr.fault.code}", {self.format(expr.value)})'

    def _format_loop(self, loop: Loop) -> str:
        bounds = [self.format(loop.start), self.format(loop.stop), str(loop.step)]
        if loop.step == 1:
            bounds = bounds[bounds[0] == "0" : 2]
        condition = f" if {self.format(loop.condition, _COMPARISON)}" if loop.condition else ""
        return f"for {loop.var} in range({', '.join(bounds)}){condition}"
