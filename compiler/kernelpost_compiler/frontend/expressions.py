"""Evaluates an expression's syntax tree to a value, in indexed and whole-tensor definitions alike.

Invariant: an operand that short-circuiting may skip is evaluated in `enter_guard`, so it adds no stage that can fail.
"""

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import override

from kernelpost_compiler.frontend import hints, views
from kernelpost_compiler.frontend.calls import evaluate_call
from kernelpost_compiler.frontend.constant_folding import check_magnitude
from kernelpost_compiler.frontend.elementwise import (
    apply_logical_operator,
    apply_operation,
    convert_to_bool,
    select_value,
)
from kernelpost_compiler.frontend.errors import map_collecting_errors
from kernelpost_compiler.frontend.evaluator import Evaluator
from kernelpost_compiler.frontend.reductions import build_matmul
from kernelpost_compiler.frontend.statements import is_none
from kernelpost_compiler.frontend.values import Number, Term, Value
from kernelpost_schemas.diagnostics import Span

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.Invert: "invert",
    ast.And: "and",
    ast.Or: "or",
}


class ExpressionEvaluator(Evaluator):
    """Evaluates every kind of expression in the language."""

    @override
    def _evaluate_node(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name):
            return self.scope.resolve_name(node)
        builder, span = self.builder, self.source.get_span(node)
        match node:
            case ast.Constant(value=int() | float() as number):
                return Number(check_magnitude(number, span), span)
            case ast.BinOp(op=ast.MatMult()):
                left, right = map_collecting_errors(self.evaluate_term, [node.left, node.right])
                return build_matmul(builder, left, right, span)
            case ast.BinOp():
                return apply_operation(
                    builder, _OPERATORS[type(node.op)], self.evaluate_values([node.left, node.right]), span
                )
            case ast.Subscript():
                return self._evaluate_subscript(node, span)
            case ast.Call():
                return evaluate_call(self, node, span)
            case ast.UnaryOp(op=ast.UAdd()):
                return replace(self.evaluate_value(node.operand), span=span)
            case ast.UnaryOp(op=ast.Not()):
                return apply_operation(builder, "invert", [convert_to_bool(self.evaluate_value(node.operand))], span)
            case ast.UnaryOp():
                return apply_operation(builder, _OPERATORS[type(node.op)], [self.evaluate_value(node.operand)], span)
            case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
                return self._evaluate_comparison(node, span)
            case ast.BoolOp():
                values = self._evaluate_short_circuit_operands(node.values, 1)
                return apply_logical_operator(builder, _OPERATORS[type(node.op)], values, span, self._is_lazy(values))
            case ast.IfExp():
                values = self._evaluate_short_circuit_operands([node.test, node.body, node.orelse], 1, is_branch=True)
                return select_value(builder, values[0], values[1], values[2], span, self._is_lazy(values))
            case ast.Attribute(attr="T"):
                term = self.evaluate_term(node.value)
                return views.transpose_term(term, range(term.rank)[::-1], span)
        raise hints.make_invalid_expression_error(self.source, node, self.scope.is_defined)

    def _is_lazy(self, values: Sequence[Value]) -> bool:
        """Return whether a conditional on `values` short-circuits: always, except on whole tensors."""
        return bool(self.scope.variables) or not any(isinstance(value, Term) and value.shape for value in values)

    def _evaluate_short_circuit_operands(
        self, nodes: Sequence[ast.expr], unguarded_count: int, is_branch: bool = False
    ) -> list[Value]:
        """Evaluate `nodes`, of which only the first `unguarded_count` are evaluated unconditionally at run time."""

        def evaluate_operand(operand_index: int) -> Value:
            if operand_index < unguarded_count:
                return self.evaluate_value(nodes[operand_index])
            with self.enter_guard(is_branch):
                return self.evaluate_value(nodes[operand_index])

        return map_collecting_errors(evaluate_operand, range(len(nodes)))

    def _evaluate_comparison(self, node: ast.Compare, span: Span) -> Value:
        """Evaluate a possibly chained comparison as a conjunction."""
        values = self._evaluate_short_circuit_operands([node.left, *node.comparators], 2)
        for value in values[1:-1]:
            if isinstance(value, Term):
                value.get_element = cache(value.get_element)  # both adjacent comparisons share one IR node
        names = [_OPERATORS[type(op)] for op in node.ops]
        comparisons = [apply_operation(self.builder, name, values[k : k + 2], span) for k, name in enumerate(names)]
        return apply_logical_operator(self.builder, "and", comparisons, span, self._is_lazy(values))

    def _evaluate_subscript(self, node: ast.Subscript, span: Span) -> Term:
        """Evaluate consecutive subscripts, merging scalar ones into a single read."""
        groups: list[list[ast.expr]] = []
        base: ast.expr = node
        while isinstance(base, ast.Subscript):
            groups.insert(0, base.slice.elts if isinstance(base.slice, ast.Tuple) else [base.slice])
            base = base.value
        term = self.evaluate_term(base)
        pending: list[views.SubscriptItem] = []
        for group_number, group in enumerate(groups, 1):
            items = map_collecting_errors(self._evaluate_subscript_item, group)
            pending += items
            # `A[i][j]` is `A[i, j]`.
            all_scalars = all(isinstance(item, Number) or (isinstance(item, Term) and not item.shape) for item in items)
            if group_number == len(groups) or not all_scalars:
                self._record_extent_constraints(term, pending, span)
                term, pending = views.apply_subscript(self.builder, term, pending, span), []
        return term

    def _evaluate_subscript_item(self, node: ast.expr) -> views.SubscriptItem:
        match node:
            case ast.Constant(value=None):
                return None
            case ast.Constant(value=value) if value is ...:
                return ...
            case ast.Slice():
                hint = "for a window that moves, use a generator: `sum(A[i + k] for k in range(3))`"
                start, stop = (
                    None if bound is None or is_none(bound) else self.evaluate_extent(bound, "a slice's bound", hint)
                    for bound in (node.lower, node.upper)
                )
                return views.Slice(start, stop, self.evaluate_step(None if is_none(node.step) else node.step))
        return self.evaluate_value(node)

    def _record_extent_constraints(self, term: Term, items: Sequence[views.SubscriptItem], span: Span) -> None:
        """Record the extent of each axis of `term` that is indexed by a plain index variable."""
        if self._in_branch or not self.scope.variables:
            return
        axis_items = [item for item in views.expand_ellipsis(self.builder, term, items, span) if item is not None]
        for item, extent in zip(axis_items, term.shape, strict=True):
            if isinstance(item, Term) and item.plain_variable:
                self.extent_constraints[item.plain_variable].append((extent, span))
