"""Classifies a spec's statements by their syntax, before any typing.

Invariant: every top-level node becomes at least one `Statement`; one outside the language is an `InvalidStatement`.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kernelpost_compiler.frontend.errors import ErrorCollector
from kernelpost_compiler.frontend.source import Source
from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, Span, make_error

AUTO = "auto"
DIRECTIVES = ("split", "fuse", "reorder", "bind", "unroll", "vectorize")


@dataclass(frozen=True, slots=True)
class Declaration:
    """`name: dtype[dims]`."""

    name: str
    span: Span
    dtype: ast.expr
    dims: list[ast.expr]


@dataclass(frozen=True, slots=True)
class Definition:
    """`name = value` or `name[indices] = value`."""

    name: str
    span: Span
    indices: list[ast.Name] | None
    """None for a whole-tensor definition."""
    value: ast.expr


@dataclass(frozen=True, slots=True)
class ScheduleCall:
    """`results = tensor.directive(...)`."""

    tensor: ast.Name
    directive: str
    call: ast.Call
    results: list[ast.Name]


@dataclass(frozen=True, slots=True)
class Return:
    """`return names`."""

    span: Span
    names: list[ast.Name]


@dataclass(frozen=True, slots=True)
class InvalidStatement:
    """A statement outside the language, and the names that it would have defined."""

    diagnostics: tuple[Diagnostic, ...]
    names: list[str]


type Statement = Declaration | Definition | ScheduleCall | Return | InvalidStatement


class ParsedSpec:
    """A spec's classified statements, and where each name is declared, defined or used as a size."""

    def __init__(self, spec: str) -> None:
        self.source = Source(spec)
        self.statements: list[Statement] = []
        errors = ErrorCollector()
        for node in self.source.statements:
            try:
                self.statements.extend(list(self._classify_statement(node)))
            except DiagnosedError as failure:
                errors.add(failure)  # raises if there are too many for this to be a spec
                self.statements.append(InvalidStatement(failure.diagnostics, _find_assigned_names(node)))
        declarations = [statement for statement in self.statements if isinstance(statement, Declaration)]
        definitions = [statement for statement in self.statements if isinstance(statement, Definition)]
        self.declared = {statement.name: statement.span for statement in reversed(declarations)}
        self.defined = {statement.name: statement.span for statement in reversed(definitions)}
        dim_names = [name for statement in declarations for dim in statement.dims for name in find_value_names(dim)]
        self.sizes: dict[str, Span] = {}
        """The names in dims that are neither declared nor defined, each with the span of its first use."""
        for name in dim_names:
            if name.id not in self.sizes and name.id not in self.declared and name.id not in self.defined:
                self.sizes[name.id] = self.source.get_span(name)

    @cached_property
    def uses_dtype(self) -> bool:
        """Whether `T` is used as a dtype: in a declaration, a cast or a `bitcast`."""
        if "T" not in self.source.names:
            return False
        dtype_nodes = [statement.dtype for statement in self.statements if isinstance(statement, Declaration)]
        for node in (node for statement in self.source.statements for node in ast.walk(statement)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                dtype_nodes.append(node.func)
                if node.func.id == "bitcast":
                    dtype_nodes += [
                        *node.args[1:],
                        *(keyword.value for keyword in node.keywords if keyword.arg == "dtype"),
                    ]
        return any(isinstance(node, ast.Name) and node.id == "T" for node in dtype_nodes)

    def _classify_statement(self, node: ast.stmt) -> Iterator[Statement]:
        """Yield the statements for `node`. `A: dtype = value` is both a declaration and a definition."""
        get_span = self.source.get_span
        match node:
            case ast.AnnAssign(target=ast.Name() as name, annotation=annotation, value=value):
                if isinstance(annotation, ast.Subscript):
                    yield Declaration(name.id, get_span(name), annotation.value, get_items(annotation.slice))
                else:
                    yield Declaration(name.id, get_span(name), annotation, [])
                if value:
                    yield Definition(name.id, get_span(name), None, value)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name() as tensor, attr=directive)) as call):
                yield ScheduleCall(tensor, directive, call, [])
            case ast.Assign(
                targets=[target], value=ast.Call(func=ast.Attribute(value=ast.Name() as tensor, attr=directive)) as call
            ) if directive in DIRECTIVES or isinstance(target, ast.Tuple):
                results = self._require_names(target, "a new loop needs a plain name", "as in `io, ii = B.split(i, 4)`")
                yield ScheduleCall(tensor, directive, call, results)
            case ast.Assign(targets=[ast.Name() as name]):
                yield Definition(name.id, get_span(name), None, node.value)
            case ast.Assign(targets=[ast.Subscript(value=ast.Name() as name, slice=indices)]):
                hint = "a definition gives every element, as in `B[i] = A[i - 1] if i > 0 else 0`"
                variables = self._require_names(indices, "only index variables may stand on the left", hint)
                yield Definition(name.id, get_span(name), variables, node.value)
            case ast.Return(value=ast.expr() as value):
                hint = "define the result first, as in `Y = A + B`, and return its name"
                yield Return(get_span(node), self._require_names(value, "`return` takes the names of tensors", hint))
            case _:
                message, hint = self._explain_invalid_statement(node)
                raise make_error("syntax", message, get_span(node), hint)

    def _require_names(self, node: ast.expr, requirement: str, hint: str) -> list[ast.Name]:
        """Return the items of `node`, raising an error that states `requirement` for one that is not a plain name."""
        names = []
        for item in get_items(node):
            if not isinstance(item, ast.Name):
                message = f"{requirement}, not `{self.source.quote_node(item)}`"
                raise make_error("syntax", message, self.source.get_span(item), hint)
            names.append(item)
        return names

    def _explain_invalid_statement(self, node: ast.stmt) -> tuple[str, str]:
        """Return the message and the hint for a statement outside the language."""
        quote_node = self.source.quote_node
        match node:
            case ast.Import() | ast.ImportFrom():
                return "a spec imports nothing", "remove this line: `exp`, `sum` and the others are built in"
            case ast.For() | ast.While():
                hint = "`B[i] = A[i] * 2` defines every element, and `sum(A[k] for k in range(n))` accumulates"
                return "a spec has no loops", hint
            case ast.If():
                return "a spec has no `if` statement", "choose a value with `a if condition else b`"
            case ast.FunctionDef() | ast.ClassDef():
                return "a spec defines tensors only", "keep the body, and declare each argument as in `A: float32[n]`"
            case ast.AugAssign():
                hint = "give the new value a new name, or accumulate with `sum(A[k] for k in range(n))`"
                return f"`{quote_node(node.target)}` cannot be updated: each name is defined once", hint
            case ast.AnnAssign(target=ast.Subscript(value=ast.Name(id=name))):
                return "a type cannot stand on an indexed definition", f"declare it before, as in `{name}: float32[n]`"
            case ast.Assign(targets=[ast.Tuple()] | [_, _, *_]):
                return "a statement defines one name", "give each name a statement of its own"
            case ast.Assign(targets=[ast.Subscript(value=ast.Subscript())]):
                return "the indices on the left share one pair of brackets", "as in `B[i, j] = A[j, i]`"
            case ast.Return():
                return "`return` names no tensor", "name the outputs, as in `return Y`, or remove it"
            case ast.Expr(value=ast.Constant(value=str())):
                return "a string is not a statement", "a comment begins with `#`"
            case ast.Expr(value=ast.Call(func=ast.Name(id="print"))):
                return "a spec prints nothing", "name the outputs, as in `return Y`"
            case ast.Expr(value=ast.Name(id=name)):
                return f"`{name}` alone does nothing", f"write `return {name}`"
            case ast.Expr() if self.source.is_abbreviated(self.source.get_span(node)):
                return f"the value of `{quote_node(node)}` has no name", "put `result =` before it"
            case ast.Expr():
                return f"the value of `{quote_node(node)}` has no name", f"write `result = {quote_node(node)}`"
        return f"`{quote_node(node)}` is not a statement of a spec", "there are declarations, definitions and `return`"


def get_items(node: ast.expr) -> list[ast.expr]:
    """Return the items of a tuple or list. Any other node is a single item."""
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]


def is_none(node: ast.expr | None) -> bool:
    """Return whether `node` is the literal `None`."""
    return isinstance(node, ast.Constant) and node.value is None


def find_value_names(root: ast.expr) -> list[ast.Name]:
    """Return the names in an expression, except those that are called."""
    nodes = list(ast.walk(root))
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    return [node for node in nodes if isinstance(node, ast.Name) and node not in callees]


def _find_assigned_names(statement: ast.stmt) -> list[str]:
    """Return the names that `statement` assigns to, directly or through a subscript."""
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target: ast.expr = node
            while isinstance(target, ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name):
                names.append(target.id)
    return names
