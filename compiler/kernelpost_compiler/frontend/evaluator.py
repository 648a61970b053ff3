"""The interface through which calls, generators and statements evaluate their subexpressions.

Invariant: each `evaluate_*` method returns a value of the kind that it names, or raises `DiagnosedError`.
"""

import ast
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.conversions import as_term
from kernelpost_compiler.frontend.errors import map_collecting_errors
from kernelpost_compiler.frontend.scope import Scope
from kernelpost_compiler.frontend.sizes import MAX_EXTENT
from kernelpost_compiler.frontend.values import Number, Term, Value, as_poly, is_constant
from kernelpost_compiler.ir.poly import Poly
from kernelpost_schemas.diagnostics import Span, make_error


class Evaluator(ABC):
    """The state of one statement's evaluation. `expressions.ExpressionEvaluator` implements the syntax."""

    def __init__(self, builder: ProgramBuilder, scope: Scope) -> None:
        self.builder, self.scope, self.source = builder, scope, builder.source
        self.extent_constraints: defaultdict[str, list[tuple[Poly, Span]]] = defaultdict(list)
        """For each index variable, the extent and span of each axis that it indexes directly, outside any branch."""
        self.non_scalar_terms: dict[ast.AST, Term] = {}
        """The expressions that are not scalars."""
        self._in_branch = False

    def evaluate_value(self, node: ast.expr) -> Value:
        """Return the value of `node`, which may be an untyped literal."""
        value = self._evaluate_node(node)
        if isinstance(value, Term) and value.shape:
            self.non_scalar_terms[node] = value
        return value

    def evaluate_values(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Return the values of `nodes`, reporting the errors of all of them together."""
        return map_collecting_errors(self.evaluate_value, nodes)

    def evaluate_term(self, node: ast.expr) -> Term:
        """Return the value of `node`, giving a literal its default type."""
        return as_term(self.builder, self.evaluate_value(node))

    def evaluate_scalar(self, node: ast.expr, description: str) -> Value:
        """Return the value of `node`, which must have rank 0. `description` names it in an error."""
        value = self.evaluate_value(node)
        if isinstance(value, Term) and value.shape:
            message = f"{description} is a scalar, and {self.builder.describe_shape(value)}"
            raise make_error("shape-mismatch", message, value.span)
        return value

    def evaluate_extent(self, node: ast.expr, description: str, hint: str | None = None) -> Poly:
        """Return `node` as a polynomial. It must be an integer expression of literals and sizes."""
        value = self.evaluate_value(node)
        poly, text = as_poly(value), self.source.quote_node(node)
        if poly is not None and is_constant(value):
            if abs(poly.constant or 0) > MAX_EXTENT:
                raise make_error("limit-exceeded", f"`{text}` does not fit 64 bits", value.span)
            return poly
        if isinstance(value, Number):
            is_integral = not value.from_sizes and float(value.value).is_integer()
            hint = f"write `{int(value.value)}`" if is_integral else "`//` divides integers"
            raise make_error("type-mismatch", f"{description} is an integer, and `{text}` is a float", value.span, hint)
        for descendant in ast.walk(node):
            match descendant:
                case ast.BinOp(op=ast.FloorDiv() | ast.Mod(), right=ast.Name(id=size)):
                    if self.builder.sizes.values.get(size) == 0:
                        raise make_error("shape-mismatch", f"`{text}` divides by `{size}`, which is 0", value.span)
        message = f"{description} is an int64 made of literals and sizes, and `{text}` is not"
        raise make_error("shape-mismatch", message, value.span, hint)

    def evaluate_integer(self, node: ast.expr, description: str) -> int:
        """Return the value of an integer that the kernel is specialized on. It is 1 if a size in it is unbound."""
        value = self.builder.sizes.evaluate(self.evaluate_extent(node, description))
        return 1 if value is None else value

    def evaluate_step(self, node: ast.expr | None) -> int:
        """Return the nonzero step of a slice or range, which is 1 if omitted."""
        step = self.evaluate_integer(node, "a step") if node else 1
        if node and step == 0:
            raise make_error("shape-mismatch", "a step cannot be 0", self.source.get_span(node))
        return step

    @contextmanager
    def enter_guard(self, is_branch: bool = False) -> Iterator[None]:
        """Mark the expressions in the block as conditionally evaluated. `is_branch` is for `a if c else b`."""
        previous = self.builder.is_guarded, self._in_branch
        self.builder.is_guarded = previous[0] or bool(self.scope.variables) or is_branch
        self._in_branch |= is_branch
        try:
            yield
        finally:
            self.builder.is_guarded, self._in_branch = previous

    @abstractmethod
    def _evaluate_node(self, node: ast.expr) -> Value:
        """Return the value of `node`, evaluating its subexpressions with `evaluate_value`."""
