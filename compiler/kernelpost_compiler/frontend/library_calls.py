"""Translates NumPy, PyTorch, SciPy and `math` calls into the spec language, for use in hints.

Invariant: a translation has the same value as the call, up to the language's rules for types and rounding. Each rule
lists the libraries and the exact parameters that it holds for, and any other call has no translation.
"""

import ast
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np

from kernelpost_compiler.frontend.source import Source
from kernelpost_compiler.frontend.statements import get_items, is_none
from kernelpost_compiler.frontend.values import Term
from kernelpost_schemas.dtypes import DTYPES_BY_NAME, DType


class Library(Flag):
    """Where a called name comes from. The same name can have another meaning in each."""

    OTHER = auto()  # a module that has no rules, such as `tf` or `np.random`
    NUMPY = auto()
    TORCH = auto()
    TORCH_FUNCTIONAL = auto()
    LINALG = auto()  # `np.linalg` or `torch.linalg`
    SCIPY_SPECIAL = auto()
    MATH = auto()
    METHOD = auto()  # a method of a NumPy array or a PyTorch tensor; a rule must hold for both
    BARE = auto()  # a name without a module; a rule must hold for every library that has the name


LIBRARY_BY_MODULE = {
    **dict.fromkeys(("np", "numpy"), Library.NUMPY),
    "torch": Library.TORCH,
    **dict.fromkeys(("F", "torch.nn.functional"), Library.TORCH_FUNCTIONAL),
    **dict.fromkeys(("np.linalg", "numpy.linalg", "torch.linalg"), Library.LINALG),
    "scipy.special": Library.SCIPY_SPECIAL,
    "math": Library.MATH,
    **dict.fromkeys(("jnp", "jax", "tf", "te", "tl", "scipy"), Library.OTHER),
}
PARAMETER_ALIASES = {
    **dict.fromkeys(("dim", "axes", "dims"), ("axis", "axes")),
    "keepdim": ("keepdims",),
    "weight": ("gain",),
    "epsilon": ("eps",),
    **dict.fromkeys(("min", "a_min"), ("lo",)),
    **dict.fromkeys(("max", "a_max"), ("hi",)),
}
"""For a library's keyword, the spec's parameters that have the same meaning."""

_TORCH_DTYPE_ALIASES = ("half", "float", "double", "short", "int", "long")
"""PyTorch's aliases. Each names the same dtype in a spec."""
_DTYPE_BY_PYTHON_TYPE = {"float": DType.FLOAT64, "int": DType.INT64}
_DTYPE_BY_NAME = {dtype.value: dtype for dtype in DType}


def get_library_dtype(node: ast.expr) -> DType | None:
    """Return the dtype that `node` denotes in NumPy or PyTorch, where `float` and `"i8"` are 64 bits wide."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)) if name in _DTYPE_BY_NAME:
            return _DTYPE_BY_NAME[name]
        case ast.Name(id=name):
            return _DTYPE_BY_PYTHON_TYPE.get(name)
        case ast.Attribute(value=ast.Name(id="torch"), attr=name) if name in _TORCH_DTYPE_ALIASES:
            return DTYPES_BY_NAME[name]
        case ast.Attribute(value=ast.Name(id="np" | "numpy"), attr=name) if name in np.__all__:
            return _parse_numpy_dtype(name)
        case ast.Constant(value=str(name)) if name.isidentifier():
            return _parse_numpy_dtype(name)
    return None


def _parse_numpy_dtype(name: str) -> DType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _DTYPE_BY_NAME.get(np.dtype(name).name)
    except TypeError, ValueError:
        return None


@dataclass(frozen=True)
class LibraryCall:
    """A call to translate. For a method, the receiver is the first of `positional`."""

    source: Source
    node: ast.Call
    library: Library
    name: str
    positional: list[ast.expr]
    try_evaluate: Callable[[ast.expr], Term | None]
    """Gives an argument's dtype and shape, or None if the argument is itself invalid."""

    def get_rank(self, node: ast.expr) -> int | None:
        term = self.try_evaluate(node)
        return None if term is None else term.rank


type _Arguments = dict[str, ast.expr]
type _TemplateSelector = Callable[[LibraryCall, _Arguments], str | None]


@dataclass(frozen=True)
class Rule:
    """The translation of `name` when it is called with exactly these parameters."""

    libraries: Library
    name: str
    parameters: str
    """Separated by spaces. `p?` is optional, `*p` takes the remaining arguments, and those after `*` are keywords."""
    template: str | _TemplateSelector
    """A format string, or a function that returns one, or None if the rule does not apply to the arguments.

    `{p}` is the text of the argument `p`, `{p_operand}` is that text parenthesized for use with an operator, and
    `{options}` is the optional arguments as keywords.
    """


def _get_integer(node: ast.expr) -> int | None:
    """Return the value of an integer literal, which may be negated."""
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
            return -value
    return None


def _is_literal_axis(node: ast.expr) -> bool:
    """Return whether `node` is `None` or literal axes. In PyTorch `X.max(Y)` is elementwise and `()` is all axes."""
    axes = get_items(node)
    return is_none(node) or (bool(axes) and all(_get_integer(axis) is not None for axis in axes))


def _select_dot_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    """Return the template for `dot`, which differs from `@` for scalars and above rank 2."""
    return "{a_operand} @ {b_operand}" if all(call.get_rank(node) in (1, 2) for node in arguments.values()) else None


def _select_outer_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    is_vector_product = all(call.get_rank(node) == 1 for node in arguments.values())
    return "{a_operand}[:, None] * {b_operand}" if is_vector_product else None


def _select_norm_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    """Return the template for the Euclidean norm of floats. The squares of integers could wrap."""
    term = call.try_evaluate(arguments["x"])
    return "sqrt(sum({x_operand} ** 2))" if term and term.dtype.is_float else None


def _select_take_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    """Return the template for `take` by an integer tensor. A tuple in a subscript would index several axes."""
    term = call.try_evaluate(arguments["indices"])
    return "reshape({x}, -1)[{indices}]" if term and term.dtype.is_integer else None


def _select_cast_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    dtype = get_library_dtype(arguments["dtype"])
    return None if dtype is None else f"{dtype}({{x}})"


def _select_view_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    """Return the template for `view`, which is a reshape if given extents and a bitcast if given a dtype."""
    shape = arguments["shape"]
    if dtype := get_library_dtype(shape):
        term = call.try_evaluate(arguments["x"])
        return f"bitcast({{x}}, {dtype})" if term and term.dtype.bits == dtype.bits else None
    is_shape = isinstance(shape, ast.Tuple | ast.List | ast.BinOp) or _get_integer(shape) is not None
    return "reshape({x}, {shape})" if is_shape else None


def _select_axis_swap_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    """Return the template that swaps two axes. It lists the whole permutation, so the rank must be known."""
    rank, first, second = call.get_rank(arguments["x"]), *(_get_integer(arguments[name]) for name in ("dim0", "dim1"))
    if not rank or first is None or second is None or not (-rank <= first < rank and -rank <= second < rank):
        return None
    permutation = list(range(rank))
    permutation[first], permutation[second] = permutation[second], permutation[first]
    # On a matrix, NumPy's method reads the two arguments as the permutation itself.
    is_ambiguous = call.library in Library.METHOD | Library.BARE and call.name == "transpose" and rank == 2
    if is_ambiguous and permutation != [first % rank, second % rank]:
        return None
    return f"transpose({{x}}, {tuple(permutation)})"


def _select_permutation_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    """Return the template for `X.transpose(*axes)`, except with two axes, which PyTorch swaps."""
    return None if len(call.positional) == 3 else "transpose({x}, {axes})"


def _select_extremum_method_template(call: LibraryCall, arguments: _Arguments) -> str | None:
    """Return the template for `X.max` or `X.min`. With an axis PyTorch returns a pair, so `[0]` on it is ambiguous."""
    is_ambiguous = "axis" in arguments and call.source.is_operand(call.node)
    return None if is_ambiguous else f"{call.name}({{x}}{{options}})"


def _make_rules() -> Iterator[Rule]:
    numpy, torch, functional = Library.NUMPY, Library.TORCH, Library.TORCH_FUNCTIONAL
    method, bare, math, special = Library.METHOD, Library.BARE, Library.MATH, Library.SCIPY_SPECIAL
    arrays = numpy | torch | method | bare
    trigonometric = "sin cos tan sinh cosh tanh"
    inverses = " ".join(f"a{name}" for name in trigonometric.split())
    reduction = "x axis? * keepdims?"

    # In a template of this table, `%s` stands for the called name.
    table: list[tuple[Library, str, str, str | _TemplateSelector]] = [
        (arrays | math, f"{trigonometric} {inverses} floor ceil trunc isnan isinf isfinite", "x", "%s({x})"),
        (arrays | math, "sqrt cbrt exp exp2 expm1 log log2 log10 log1p", "x", "%s({x})"),
        (arrays, "abs round", "x", "%s({x})"),
        (numpy, "sign", "x", "%s({x})"),  # PyTorch's sign of NaN is 0
        (torch | method, "rsqrt", "x", "%s({x})"),
        (torch | method | math | special, "erf erfc", "x", "%s({x})"),
        (torch | method | functional, "sigmoid relu tanh", "x", "%s({x})"),
        (functional, "gelu silu softplus", "x", "%s({x})"),
        *((arrays, f"arc{name}", "x", f"a{name}({{x}})") for name in trigonometric.split()),
        (arrays | math, "absolute fabs", "x", "abs({x})"),
        (arrays, "rint", "x", "round({x})"),
        (special | bare, "expit", "x", "sigmoid({x})"),
        (bare, "swish", "x", "silu({x})"),
        (bare, "ln", "x", "log({x})"),
        (arrays, "square", "x", "{x_operand} ** 2"),
        (arrays | math, "atan2 hypot fmod copysign", "a b", "%s({a}, {b})"),
        (arrays, "maximum minimum logaddexp", "a b", "%s({a}, {b})"),
        (arrays, "arctan2", "a b", "atan2({a}, {b})"),
        (arrays, "pow power", "a b", "pow({a}, {b})"),
        (arrays, "fmax", "a b", "where(isnan({b}) or {a_operand} >= {b_operand}, {a}, {b})"),
        (arrays, "fmin", "a b", "where(isnan({b}) or {a_operand} <= {b_operand}, {a}, {b})"),
        (arrays, "add", "a b", "{a_operand} + {b_operand}"),
        (arrays, "sub subtract", "a b", "{a_operand} - {b_operand}"),
        (arrays, "mul multiply", "a b", "{a_operand} * {b_operand}"),
        (arrays, "divide", "a b", "{a_operand} / {b_operand}"),
        (arrays, "clip clamp", "x lo hi", "clip({x}, {lo}, {hi})"),
        (arrays, "clip clamp", "x lo", "maximum({x}, {lo})"),
        (arrays, "clip clamp", "x * hi", "minimum({x}, {hi})"),
        (numpy | torch, "where", "condition a b", "%s({condition}, {a}, {b})"),
        (bare, "if_then_else", "condition a b", "({a_operand} if {condition_operand} else {b_operand})"),
        (arrays, "sum prod mean any all argmax argmin", reduction, "%s({x}{options})"),
        (numpy, "max min var", reduction, "%s({x}{options})"),  # PyTorch's var divides by n - 1
        (numpy, "std", reduction, "sqrt(var({x}{options}))"),
        (torch, "max min", "x", "%s({x})"),
        (method, "max min", reduction, _select_extremum_method_template),
        (arrays, "amax", reduction, "max({x}{options})"),
        (arrays, "amin", reduction, "min({x}{options})"),
        (numpy | bare, "average avg", reduction, "mean({x}{options})"),
        (arrays, "cumsum", "x axis?", "%s({x}{options})"),
        (torch | functional | method | special, "softmax log_softmax", "x axis", "%s({x}, axis={axis})"),
        (special, "softmax log_softmax", "x", "%s({x}, axis=None)"),
        (torch | method | bare | Library.LINALG, "norm", "x", _select_norm_template),
        (arrays, "matmul mm bmm", "a b", "{a_operand} @ {b_operand}"),
        (arrays, "dot", "a b", _select_dot_template),
        (arrays, "outer", "a b", _select_outer_template),
        (numpy | torch | bare, "concat concatenate cat", "tensors axis?", "concat({tensors}{options})"),
        (numpy | torch, "reshape", "x shape", "%s({x}, {shape})"),
        (method, "reshape", "x *shape", "%s({x}, {shape})"),
        (method | bare, "view", "x *shape", _select_view_template),
        (arrays, "flatten ravel", "x", "reshape({x}, -1)"),
        (arrays, "take", "x indices", _select_take_template),
        (torch | method | bare, "t", "x", "{x_operand}.T"),
        (numpy | method, "transpose", "x", "{x_operand}.T"),
        (numpy, "transpose", "x axes", "%s({x}, {axes})"),
        (method, "transpose", "x *axes", _select_permutation_template),
        (torch | method | bare, "transpose", "x dim0 dim1", _select_axis_swap_template),
        (arrays, "swapaxes", "x dim0 dim1", _select_axis_swap_template),
        (torch | method | bare, "permute", "x *axes", "transpose({x}, {axes})"),
        (arrays, "astype to cast", "x dtype", _select_cast_template),
        *(
            (method, name, "x", f"{DTYPES_BY_NAME[name]}({{x}})")
            for name in (*_TORCH_DTYPE_ALIASES, "bool", "bfloat16")
        ),
        (numpy, " ".join(name for name in _DTYPE_BY_NAME if name in np.__all__), "x", "%s({x})"),
    ]
    for libraries, names, parameters, template in table:
        for name in names.split():
            yield Rule(
                libraries, name, parameters, template.replace("%s", name) if isinstance(template, str) else template
            )


RULES = tuple(_make_rules())


def _bind_arguments(call: LibraryCall, parameters: str) -> _Arguments | None:
    """Return the call's arguments by parameter name, or None unless they match `parameters` exactly."""
    declared = parameters.split()
    positional_names = [name.strip("*?") for name in (declared[: declared.index("*")] if "*" in declared else declared)]
    names = {name.strip("*?") for name in declared} - {""}
    positional = call.positional
    if any(isinstance(node, ast.Starred) for node in positional):
        return None
    if declared[-1].startswith("*") and len(positional) > len(positional_names):
        fixed_count = len(positional_names) - 1
        positional = [*positional[:fixed_count], ast.Tuple(positional[fixed_count:])]
    if len(positional) > len(positional_names):
        return None
    arguments = dict(zip(positional_names, positional, strict=False))
    for keyword in call.node.keywords:
        candidates = (keyword.arg, *PARAMETER_ALIASES.get(keyword.arg or "", ()))
        name = next((candidate for candidate in candidates if candidate and candidate in names), None)
        if name is None or name in arguments:
            return None
        arguments[name] = keyword.value
    required = [name.strip("*") for name in declared if name != "*" and not name.endswith("?")]
    if any(name not in arguments or is_none(arguments[name]) for name in required):
        return None
    return arguments if "axis" not in arguments or _is_literal_axis(arguments["axis"]) else None


def _format_argument(source: Source, node: ast.expr) -> str:
    """Return an argument's text. A tuple that `_bind_arguments` collected has no text of its own."""
    if isinstance(node, ast.Tuple) and not hasattr(node, "lineno"):
        return f"({', '.join(map(source.quote_node, node.elts))})"
    return source.quote_node(node)


def _is_atom(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Call | ast.Subscript | ast.Attribute | ast.Constant)


def translate_call(call: LibraryCall) -> str | None:
    """Return spec text that can replace `call` without changing its value, or None if no rule gives one."""
    if call.source.is_abbreviated(call.source.get_span(call.node)):
        return None
    for rule in RULES:
        if rule.name != call.name or call.library not in rule.libraries:
            continue
        arguments = _bind_arguments(call, rule.parameters)
        if arguments is None:
            continue
        template = rule.template if isinstance(rule.template, str) else rule.template(call, arguments)
        if template is None:
            continue
        texts = {name: _format_argument(call.source, node) for name, node in arguments.items()}
        operands = {
            f"{name}_operand": text if _is_atom(arguments[name]) else f"({text})" for name, text in texts.items()
        }
        options = "".join(f", {name}={text}" for name, text in texts.items() if f"{name}?" in rule.parameters.split())
        translation = template.format(**texts, **operands, options=options)
        is_infix = template.startswith("{") and " " in template
        return f"({translation})" if is_infix and call.source.is_operand(call.node) else translation
    return None
