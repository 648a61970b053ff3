"""Errors and hints for NumPy, PyTorch or C that is written in a spec.

Invariant: a hint that begins with "write" holds a replacement with the same value, and a similar name is suggested
only for a name that no common library has.
"""

import ast
import math
from collections.abc import Callable, Collection

import numpy as np

from kernelpost_compiler.frontend.errors import suggest_similar_name
from kernelpost_compiler.frontend.library_calls import PARAMETER_ALIASES, RULES, Library, LibraryCall, translate_call
from kernelpost_compiler.frontend.source import Source
from kernelpost_schemas.diagnostics import DiagnosedError, make_error

CONSTANT_RESPELLINGS = {"true": "True", "false": "False", "infinity": "inf", "e": "exp(1)"}
_VARIANCE_HINT = "the spec's `var(X, axis=0)` divides by n, as NumPy's does; PyTorch's `var` and `std` divide by n - 1"
_EXPLANATIONS = {
    **dict.fromkeys(("len", "size", "numel"), "use the size's name, such as the `n` of `A: float32[n]`"),
    **dict.fromkeys(("zeros", "zeros_like"), "declare and fill it: `Z: float32[n] = 0`"),
    **dict.fromkeys(("ones", "ones_like", "full"), "declare and fill it: `Z: float32[n] = 1`"),
    **dict.fromkeys(("arange", "range"), "an index is a value: declare `R: int64[n]` and define `R[i] = i`"),
    **dict.fromkeys(("unsqueeze", "expand_dims"), "`None` in a subscript adds an axis, as in `X[:, None]`"),
    **dict.fromkeys(("array", "tensor", "rand", "randn"), "declare an input, as in `A: float32[n]`; the job fills it"),
    **dict.fromkeys(("var", "std"), _VARIANCE_HINT),
    **dict.fromkeys(
        ("einsum", "dot"), "spell the indices out, as in `C[i, j] = sum(A[i, k] * B[k, j] for k in range(n))`"
    ),
    **dict.fromkeys(("gather", "take"), "index with a tensor, as in `X[K]` or `Y[i, j] = X[i, K[i, j]]`"),
    **dict.fromkeys(
        ("transpose", "swapaxes"), "`transpose(X, axes)` takes all axes in their new order; `X.T` reverses them"
    ),
    **dict.fromkeys(("astype", "to", "cast"), "a dtype called as a function is a cast, as in `float32(X)`"),
    "select": "`where(condition, a, b)` gives `a` where the condition holds, and `b` elsewhere",
    "max": "`max(X, axis=1)` reduces an axis, `argmax` gives the indices, and `maximum(a, b)` is elementwise",
    "min": "`min(X, axis=1)` reduces an axis, `argmin` gives the indices, and `minimum(a, b)` is elementwise",
    "stack": "give each part a new axis, as in `concat([A[None], B[None]])`",
    "logsumexp": "with `top = max(X)`, it is `top + log(sum(exp(X - top)))`",
}
_OTHER_LIBRARY_NAMES = """
    addmm aminmax batch_norm celu cummax cummin elu erfcx erfinv exp10 expand glu group_norm hardsigmoid hardtanh
    instance_norm isreal log_sigmoid logit logsigmoid mish neg normalize prelu relu6 rrelu scatter scatter_max
    scatter_min scatter_reduce selu sgn softmin softshrink softsign topk
"""
_LIBRARY_NAMES = frozenset([*np.__all__, *dir(math), *_OTHER_LIBRARY_NAMES.split(), *(rule.name for rule in RULES)])
"""Real functions. One of these is not a misspelling, however close it is to a function of the language."""


def make_library_call_error(call: LibraryCall, function_names: Collection[str]) -> DiagnosedError:
    """Return the error for `np.exp(A)`, `A.sum()`, or a bare name that is not among `function_names`."""
    source, name = call.source, call.name
    span = source.get_span(call.node)
    if translation := translate_call(call):
        hint: str | None = f"write `{translation}`"
    elif name in _EXPLANATIONS:
        hint = _EXPLANATIONS[name]
    elif name in function_names:
        hint = f"the spec has its own `{name}`; docs/language.md gives its parameters, which may differ"
    elif name in _LIBRARY_NAMES or call.library is not Library.BARE:
        hint = "docs/language.md lists the functions"
    else:
        hint = suggest_similar_name(name, function_names)
    if not isinstance(call.node.func, ast.Attribute):
        span = span if translation else source.get_span(call.node.func)
        return make_error("unknown-name", f"there is no function `{name}`", span, hint)
    if call.library is Library.METHOD:
        return make_error("syntax", f"a tensor has no methods, so no `.{name}()`", span, hint)
    message = f"functions are called by their bare names, without `{source.quote_node(call.node.func.value)}.`"
    return make_error("syntax", message, span, hint)


def suggest_parameter(function_name: str, keyword: str, parameters: Collection[str]) -> str | None:
    """Return a hint for a `keyword` that is not among the `parameters` of `function_name`."""
    if function_name == "var" and keyword in ("dim", "keepdim", "unbiased", "correction", "ddof"):
        return _VARIANCE_HINT
    for alias in PARAMETER_ALIASES.get(keyword, ()):
        if alias in parameters:
            return f"write `{alias}`"
    return suggest_similar_name(keyword, parameters)


def make_invalid_expression_error(source: Source, node: ast.expr, is_defined: Callable[[str], bool]) -> DiagnosedError:
    """Return the error for a Python expression that the language lacks. `is_defined` tells the spec's own names."""
    text, hint = source.quote_node(node), None
    message = f"`{text}` is not part of the spec language"
    match node:
        case ast.Attribute(attr="inf" | "nan" | "pi" as name):
            hint = (
                f"rename the spec's own `{name}`, which hides the built-in" if is_defined(name) else f"write `{name}`"
            )
        case ast.Attribute(attr="newaxis"):
            hint = "write `None`"
        case ast.Attribute(attr="shape" | "size" | "ndim"):
            hint = _EXPLANATIONS["len"]
        case ast.Attribute():
            hint = "the only attribute is `.T`"
        case ast.Constant(value=str()):
            message, hint = f"{text} is a string, and a value is needed here", "the special values are `inf` and `nan`"
        case ast.Constant(value=complex()):
            message = f"`{text}` is complex, and there is no complex type"
        case ast.Tuple() | ast.List():
            message = f"`{text}` is a list, and one value is needed here"
            hint = "data comes in through an input, such as `W: float32[3]`; `concat` joins tensors"
        case ast.GeneratorExp() | ast.ListComp():
            message = "only `sum`, `prod`, `max`, `min`, `mean`, `any`, `all`, `argmax` and `argmin` take a generator"
            hint = "`B[i] = A[i] * 2` defines every element"
        case ast.Slice():
            hint = "a dim of any extent needs a name, as in `A: float32[n]`"
        case ast.Compare():
            hint = "compare with `==`, `!=`, `<`, `<=`, `>` or `>=`"
    return make_error("syntax", message, source.get_span(node), hint)
