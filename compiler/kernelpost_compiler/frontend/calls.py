"""Resolves a call to a function of the language, and matches its arguments to the parameters.

Invariant: a called name is always a function or a dtype, even if a tensor has the same name.
"""

import ast
from collections.abc import Callable, Sequence

from kernelpost_compiler.frontend import hints, normalization, reductions, views
from kernelpost_compiler.frontend.conversions import bitcast_value, cast_value
from kernelpost_compiler.frontend.elementwise import apply_operation, reduce_balanced
from kernelpost_compiler.frontend.errors import format_count, format_names, map_collecting_errors
from kernelpost_compiler.frontend.evaluator import Evaluator
from kernelpost_compiler.frontend.generators import reduce_generator
from kernelpost_compiler.frontend.library_calls import LIBRARY_BY_MODULE, Library, LibraryCall
from kernelpost_compiler.frontend.statements import get_items, is_none
from kernelpost_compiler.frontend.values import Number, Term, Value, check_rank
from kernelpost_compiler.ir.ops import FUNCTIONS
from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_error
from kernelpost_schemas.dtypes import DType

_DEFAULT_EPSILON = 1e-5


class CallArguments:
    """A call's arguments by parameter name. In `signature`, `?` marks a parameter that may be omitted or None."""

    def __init__(self, evaluator: Evaluator, name: str, node: ast.Call, signature: str) -> None:
        self.evaluator, self.builder, self.name = evaluator, evaluator.builder, name
        source = evaluator.source
        self.span = source.get_span(node)
        parameters = signature.replace("?", "").split()
        required = [parameter for parameter in signature.split() if not parameter.endswith("?")]
        usage = f"it is called as `{name}({', '.join(parameters)})`"
        if len(node.args) > len(parameters):
            message = f"`{name}` takes {format_count(len(parameters), 'argument')}, not {len(node.args)}"
            raise make_error("type-mismatch", message, self.span, usage)
        self.nodes = dict(zip(parameters, node.args, strict=False))
        for keyword in node.keywords:
            keyword_name, span = keyword.arg or "**", source.get_span(keyword)
            if keyword_name in self.nodes:
                raise make_error("syntax", f"`{name}` is given `{keyword_name}` twice", span, usage)
            if keyword_name not in parameters:
                hint = hints.suggest_parameter(name, keyword_name, parameters) or usage
                span = Span(span.line, span.column, span.line, span.column + len(keyword_name))
                raise make_error("unknown-name", f"`{name}` has no parameter `{keyword_name}`", span, hint)
            self.nodes[keyword_name] = keyword.value
        if missing := [parameter for parameter in required if parameter not in self.nodes]:
            raise make_error("type-mismatch", f"this call of `{name}` lacks {format_names(missing)}", self.span, usage)

    def get_node(self, parameter: str) -> ast.expr | None:
        """Return the argument for `parameter`, or None if it is omitted or `None`."""
        node = self.nodes.get(parameter)
        return None if is_none(node) else node

    def evaluate_term(self, parameter: str = "x") -> Term:
        return self.evaluator.evaluate_term(self.nodes[parameter])

    def evaluate_optional(self, parameter: str) -> Value | None:
        node = self.get_node(parameter)
        return self.evaluator.evaluate_value(node) if node else None

    def evaluate_flag(self, parameter: str) -> bool:
        """Return a constant boolean argument, which is false if omitted."""
        node = self.get_node(parameter)
        return node is not None and bool(self.evaluator.evaluate_integer(node, f"`{parameter}`"))

    def evaluate_axes(self, term: Term, parameter: str = "axis", *, single: bool = False) -> list[int]:
        """Return the non-negative axes of `term` that the argument names, or all axes if it is omitted."""
        node = self.get_node(parameter)
        if node is None:
            return list(range(term.rank))
        get_span = self.evaluator.source.get_span
        if single and get_items(node) != [node]:
            raise make_error("type-mismatch", f"`{self.name}` takes one axis", get_span(node))
        axes: list[int] = []
        for axis_node in get_items(node):
            axis = self.evaluator.evaluate_integer(axis_node, "an axis")
            if not -term.rank <= axis < term.rank:
                hint = f"its axes are 0 to {term.rank - 1}, or -{term.rank} to -1" if term.rank else None
                message = f"there is no axis {axis}: {self.builder.describe_shape(term)}"
                raise make_error("shape-mismatch", message, get_span(axis_node), hint)
            if axis % term.rank in axes:
                raise make_error("shape-mismatch", f"axis {axis % term.rank} is named twice", get_span(axis_node))
            axes.append(axis % term.rank)
        return axes


def evaluate_call(evaluator: Evaluator, node: ast.Call, span: Span) -> Value:
    """Return the value of the call `node`."""
    builder, scope, source = evaluator.builder, evaluator.scope, evaluator.source
    if isinstance(node.func, ast.Attribute):
        library = _get_library(evaluator, node.func.value)
        receiver = [node.func.value] if library is Library.METHOD else []
        raise _make_library_call_error(evaluator, node, library, node.func.attr, [*receiver, *node.args])
    if not isinstance(node.func, ast.Name):
        message = f"`{source.quote_node(node.func)}` is not a function"
        raise make_error("syntax", message, source.get_span(node.func), "a product needs its `*`")
    name = node.func.id
    if name in reductions.REDUCTIONS and node.args and isinstance(node.args[0], ast.GeneratorExp | ast.ListComp):
        signature = "generator default?" if name in ("max", "min") and len(node.args) == 1 else "generator"
        default = CallArguments(evaluator, name, node, signature).get_node("default")
        return reduce_generator(evaluator, name, node.args[0], default, span)
    if name in ("max", "min") and len(node.args) > 1 and not node.keywords:
        operands = evaluator.evaluate_values(node.args)
        return reduce_balanced(lambda a, b: apply_operation(builder, f"{name}imum", [a, b], span), operands)
    if name in _WHOLE_TENSOR_FUNCTIONS:
        signature, function = _WHOLE_TENSOR_FUNCTIONS[name]
        return function(CallArguments(evaluator, name, node, signature))
    if name in FUNCTIONS:
        signature = _ELEMENTWISE_SIGNATURES.get(name) or ("x", "a b", "a b c")[FUNCTIONS[name].arity - 1]
        nodes = CallArguments(evaluator, name, node, signature).nodes
        operands = evaluator.evaluate_values([nodes[parameter] for parameter in signature.split()])
        return apply_operation(builder, name, operands, span)
    if dtype := scope.find_dtype(name, source.get_span(node.func)):
        return cast_value(evaluator.evaluate_value(CallArguments(evaluator, name, node, "x").nodes["x"]), dtype, span)
    if name in scope.tensors:
        hint = f"write `{name}[{', '.join(map(source.quote_node, node.args)) or '...'}]`"
        if node.keywords or source.is_abbreviated(span):
            hint = "indices stand in square brackets"
        raise make_error("unknown-name", f"`{name}` is a tensor, not a function", span, hint)
    raise _make_library_call_error(evaluator, node, Library.BARE, name, node.args)


def _get_library(evaluator: Evaluator, qualifier: ast.expr) -> Library:
    """Return the library that `qualifier` names in `qualifier.function(...)`, or `METHOD` if it is a value."""
    root = qualifier
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name) or root.id not in LIBRARY_BY_MODULE or evaluator.scope.is_visible(root.id):
        return Library.METHOD
    return LIBRARY_BY_MODULE.get(evaluator.source.quote_node(qualifier), Library.OTHER)


def _make_library_call_error(
    evaluator: Evaluator, node: ast.Call, library: Library, name: str, positional: list[ast.expr]
) -> DiagnosedError:
    """Return the error for a call that is not in the language, with its translation if there is one."""

    def try_evaluate(argument: ast.expr) -> Term | None:
        # A nested library call would evaluate its own arguments for a hint, which takes exponential time.
        callees = [part.func for part in ast.walk(argument) if isinstance(part, ast.Call)]
        if not all(isinstance(callee, ast.Name) and callee.id in _CALLABLE_NAMES for callee in callees):
            return None
        try:
            return evaluator.evaluate_term(argument)
        except DiagnosedError:
            return None

    library_call = LibraryCall(evaluator.source, node, library, name, positional, try_evaluate)
    return hints.make_library_call_error(library_call, _CALLABLE_NAMES)


def _call_reduction(args: CallArguments) -> Term:
    term = args.evaluate_term()
    axes = args.evaluate_axes(term, single=args.name in reductions.INDEX_REDUCTIONS)
    keepdims = args.evaluate_flag("keepdims")
    if args.name == "var":
        return normalization.build_variance(args.builder, term, axes, keepdims, args.span)
    return reductions.reduce_axes(args.builder, args.name, term, axes, args.span, keepdims=keepdims)


def _call_softmax(args: CallArguments) -> Term:
    term = args.evaluate_term()
    axes = args.evaluate_axes(term) if "axis" in args.nodes else list(range(term.rank))[-1:]
    return normalization.build_softmax(args.builder, term, axes, args.span, log=args.name == "log_softmax")


def _call_normalization(args: CallArguments) -> Term:
    term, gain, bias = args.evaluate_term(), args.evaluate_optional("gain"), args.evaluate_optional("bias")
    eps = args.get_node("eps")
    epsilon = args.evaluator.evaluate_scalar(eps, "`eps`") if eps else Number(_DEFAULT_EPSILON, args.span)
    return normalization.build_normalization(args.builder, args.name, term, gain, bias, epsilon, args.span)


def _call_cumsum(args: CallArguments) -> Term:
    term = args.evaluate_term() if args.get_node("axis") else views.flatten_term(args.builder, args.evaluate_term())
    return reductions.build_cumsum(args.builder, term, args.evaluate_axes(term, single=True)[0], args.span)


def _call_transpose(args: CallArguments) -> Term:
    term = args.evaluate_term()
    axes: Sequence[int] = args.evaluate_axes(term, "axes") if args.get_node("axes") else range(term.rank)[::-1]
    if len(axes) != term.rank:
        message = f"`transpose` needs every axis in its new order, and {args.builder.describe_shape(term)}"
        raise make_error("shape-mismatch", message, args.span, "as in `transpose(X, (0, 2, 1))`")
    return views.transpose_term(term, axes, args.span)


def _call_reshape(args: CallArguments) -> Term:
    term, dims = args.evaluate_term(), get_items(args.nodes["shape"])
    check_rank(len(dims), args.span)
    shape = map_collecting_errors(lambda dim: args.evaluator.evaluate_extent(dim, "an extent"), dims)
    return views.reshape_term(args.builder, term, tuple(shape), args.span)


def _call_concat(args: CallArguments) -> Term:
    node = args.nodes["tensors"]
    if not isinstance(node, ast.List | ast.Tuple) or not node.elts:
        raise make_error("syntax", "`concat` takes a list of tensors", args.span, "as in `concat([A, B], axis=0)`")
    parts = map_collecting_errors(args.evaluator.evaluate_term, node.elts)
    if is_none(args.nodes.get("axis")):
        parts = [views.flatten_term(args.builder, part) for part in parts]
    if not parts[0].shape:
        hint = "give it an axis with `[None]`"
        message = f"{args.builder.describe_shape(parts[0])}, with no axis to join"
        raise make_error("shape-mismatch", message, parts[0].span, hint)
    return views.concatenate_terms(args.builder, parts, args.evaluate_axes(parts[0], single=True)[0], args.span)


def _call_scatter_add(args: CallArguments) -> Term:
    values, keys = map_collecting_errors(args.evaluate_term, ["values", "keys"])
    row_count = args.evaluator.evaluate_extent(args.nodes["size"], "the number of rows")
    return reductions.build_scatter_add(args.builder, values, keys, row_count, args.span)


def _call_bitcast(args: CallArguments) -> Term:
    return bitcast_value(
        args.builder, args.evaluate_term(), args.evaluator.scope.resolve_dtype(args.nodes["dtype"]), args.span
    )


_ELEMENTWISE_SIGNATURES = {"clip": "x lo hi", "where": "condition a b"}
_WHOLE_TENSOR_FUNCTIONS: dict[str, tuple[str, Callable[[CallArguments], Term]]] = {
    **dict.fromkeys((*reductions.REDUCTIONS, "var"), ("x axis? keepdims?", _call_reduction)),
    **dict.fromkeys(("softmax", "log_softmax"), ("x axis?", _call_softmax)),
    "layer_norm": ("x gain? bias? eps?", _call_normalization),
    "rms_norm": ("x gain? eps?", _call_normalization),
    "cumsum": ("x axis?", _call_cumsum),
    "transpose": ("x axes?", _call_transpose),
    "reshape": ("x shape", _call_reshape),
    "concat": ("tensors axis?", _call_concat),
    "scatter_add": ("values keys size", _call_scatter_add),
    "bitcast": ("x dtype", _call_bitcast),
}
FUNCTION_NAMES = (*FUNCTIONS, *_WHOLE_TENSOR_FUNCTIONS)
_CALLABLE_NAMES = (*FUNCTION_NAMES, *map(str, DType))
