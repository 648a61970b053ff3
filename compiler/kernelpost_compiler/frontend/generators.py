"""Reductions over a generator expression: `sum(A[i, k] for k in range(n) if k != i)`.

Invariant: a loop variable is in scope only inside its generator, and is renamed in the IR if it shadows another.
"""

import ast
from contextlib import ExitStack

from kernelpost_compiler.frontend.conversions import as_term, convert_value, get_common_type
from kernelpost_compiler.frontend.elementwise import apply_logical_operator
from kernelpost_compiler.frontend.errors import map_collecting_errors
from kernelpost_compiler.frontend.evaluator import Evaluator
from kernelpost_compiler.frontend.reductions import INDEX_REDUCTIONS, convert_reduction_operand, make_reduction_expr
from kernelpost_compiler.frontend.values import Number, Position, Term, Trait, derive_term, make_index_term
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.tensor import Expr, Loop
from kernelpost_schemas.diagnostics import Span, make_error
from kernelpost_schemas.dtypes import DType

MAX_LOOPS = 16
type Generator = ast.GeneratorExp | ast.ListComp


def reduce_generator(evaluator: Evaluator, kind: str, node: Generator, default: ast.expr | None, span: Span) -> Term:
    """Return the reduction `kind` over the generator `node`. `default` is the result if it yields nothing."""
    builder, scope = evaluator.builder, evaluator.scope
    if kind in INDEX_REDUCTIONS and len(node.generators) > 1:
        hint = "run one variable over all the positions, and take it apart with `//` and `%`"
        raise make_error("syntax", f"`{kind}` takes one `for`, and gives that variable's value", span, hint)
    if len(node.generators) > MAX_LOOPS:
        raise make_error("limit-exceeded", f"a reduction has at most {MAX_LOOPS} `for` clauses", span)
    outer_variables, scope.variables = scope.variables, dict(scope.variables)
    loops: list[Loop] = []
    dependencies: list[Term] = []
    try:
        with ExitStack() as guards:
            for clause in node.generators:
                loops.append(_build_loop(evaluator, clause, dependencies))
                if clause.ifs:
                    guards.enter_context(evaluator.enter_guard())
            element = evaluator.evaluate_value(node.elt)
    finally:
        scope.variables = outer_variables
    default_term = None
    if default:
        with evaluator.enter_guard():
            value = evaluator.evaluate_scalar(default, "`default`")
        common_type = get_common_type(builder, [element, value])
        element, default_term = convert_value(element, common_type), convert_value(value, common_type)
        dependencies.append(default_term)
    body, dtype = convert_reduction_operand(builder, kind, as_term(builder, element), span)

    def get_element(position: Position) -> Expr:
        return make_reduction_expr(
            builder,
            kind,
            tuple(loops),
            body.get_element(position),
            dtype,
            span,
            default_term.get_element(()) if default_term else None,
        )

    result = derive_term(dtype, body.shape, get_element, span, [body, *dependencies], Trait.COMPUTED | Trait.CAN_FAIL)
    result.variables -= {loop.var for loop in loops}
    return result


def _build_loop(evaluator: Evaluator, clause: ast.comprehension, dependencies: list[Term]) -> Loop:
    """Return the loop of one `for` clause, and bring its variable into scope.

    The terms of its bounds and filters are appended to `dependencies`.
    """
    builder, scope, source = evaluator.builder, evaluator.scope, evaluator.source
    if not isinstance(clause.target, ast.Name) or clause.is_async:
        hint = "give each variable a `for` of its own"
        raise make_error("syntax", "a `for` takes one plain variable", source.get_span(clause.target), hint)
    match clause.iter:
        case ast.Call(func=ast.Name(id="range"), args=args, keywords=[]) if 1 <= len(args) <= 3:
            bounds = map_collecting_errors(lambda bound: _evaluate_range_bound(evaluator, bound), args[:2])
            step = evaluator.evaluate_step(args[2] if len(args) == 3 else None)
        case other:
            message = f"a `for` runs over `range(stop)` or `range(start, stop, step)`, not `{source.quote_node(other)}`"
            raise make_error("syntax", message, source.get_span(other), "as in `sum(A[k] for k in range(n))`")
    start, stop = bounds if len(bounds) == 2 else (make_index_term(ZERO, bounds[0].span), bounds[0])
    name = clause.target.id
    symbol = builder.create_loop_variable() if name in scope.variables else name
    scope.add_index_variable(clause.target, symbol, start.traits & Trait.READS_DATA)
    dependencies += [start, stop]
    if not clause.ifs:
        return Loop(symbol, start.get_element(()), stop.get_element(()), step)
    with evaluator.enter_guard():
        filters = map_collecting_errors(
            lambda filter_node: evaluator.evaluate_scalar(filter_node, "a filter"), clause.ifs
        )
    condition = as_term(builder, apply_logical_operator(builder, "and", filters, filters[0].span, lazy=True))
    dependencies.append(condition)
    return Loop(symbol, start.get_element(()), stop.get_element(()), step, condition.get_element(()))


def _evaluate_range_bound(evaluator: Evaluator, node: ast.expr) -> Term:
    """Return an argument of `range` as an int64 scalar."""
    value = evaluator.evaluate_scalar(node, "a range's bound")
    term = as_term(evaluator.builder, value)
    if term.dtype.is_float:
        text = evaluator.source.quote_node(node)
        hint = evaluator.builder.suggest_integer(term)
        raise make_error(
            "type-mismatch", f"a range's bound is an integer, and `{text}` is {term.dtype}", term.span, hint
        )
    if isinstance(value, Number):
        return make_index_term(Poly.of(int(value.value)), value.span)
    return convert_value(term, DType.INT64)
