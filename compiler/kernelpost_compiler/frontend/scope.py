"""Resolves names to index variables, tensors, constants, sizes and dtypes.

Invariant: a name is visible only after its statement, and a name whose statement failed causes no further errors.
"""

import ast
import math
from dataclasses import replace
from itertools import chain

from kernelpost_compiler.frontend.errors import make_suppressed_error, suggest_similar_name
from kernelpost_compiler.frontend.hints import CONSTANT_RESPELLINGS
from kernelpost_compiler.frontend.library_calls import get_library_dtype
from kernelpost_compiler.frontend.sizes import Sizes
from kernelpost_compiler.frontend.statements import ParsedSpec
from kernelpost_compiler.frontend.values import Number, Term, Trait, Value, make_index_term, make_read_term
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Tensor
from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_error
from kernelpost_schemas.dtypes import DTYPES_BY_NAME, DType

CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}


class Scope:
    """The names that are visible at the current statement."""

    def __init__(self, parsed_spec: ParsedSpec, sizes: Sizes, dtype: DType | None) -> None:
        self._parsed_spec, self._sizes, self._dtype = parsed_spec, sizes, dtype
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, Value] = {}
        self.variables: dict[str, Term] = {}
        self.invalid_names: set[str] = set()
        """Names whose statements were wrong. Their uses are not reported again."""
        self.used_names: set[str] = set()

    def resolve_name(self, node: ast.Name) -> Value:
        """Return the value of the name `node`, and mark the name as used."""
        name, span = node.id, self._parsed_spec.source.get_span(node)
        if name in self.variables:
            variable = self.variables[name]
            return replace(variable, span=span, plain_variable=str(variable.poly))
        self.used_names.add(name)
        if name in self.tensors:
            return make_read_term(self.tensors[name], span)
        if name in self.constants:
            return replace(self.constants[name], span=span)
        if name in self._sizes.values:
            return make_index_term(Poly.of(name), span)
        if name in self.invalid_names:
            raise make_suppressed_error()
        if name in CONSTANTS and name not in self._parsed_spec.declared and name not in self._parsed_spec.defined:
            return Number(CONSTANTS[name], span)
        raise self._make_unknown_name_error(name, span)

    def is_visible(self, name: str) -> bool:
        """Return whether `name` is an index variable in scope, or an earlier statement declared or defined it."""
        return name in self.variables or name in self.tensors or name in self.constants or name in self.invalid_names

    def is_defined(self, name: str) -> bool:
        """Return whether `name` is an index in scope, a size, or declared or defined anywhere in the spec."""
        name_tables = (self.variables, self._sizes.values, self._parsed_spec.declared, self._parsed_spec.defined)
        return any(name in table for table in name_tables)

    def add_index_variable(self, node: ast.Name, symbol: str, traits: Trait = Trait.NONE) -> None:
        """Bring the index variable `node` into scope, as `symbol` in the IR."""
        span = self._parsed_spec.source.get_span(node)
        if node.id in self._sizes.values:
            message = f"`{node.id}` is a size, so it cannot also be an index"
            unused_name = next(
                (name for name in "ijklpquv" if name not in self._parsed_spec.source.names), node.id + "_"
            )
            raise make_error("syntax", message, span, f"give the index another name, such as `{unused_name}`")
        self.variables[node.id] = make_index_term(Poly.of(symbol), span, frozenset([symbol]), traits)

    def find_dtype(self, name: str, span: Span) -> DType | None:
        """Return the dtype that `name` spells, or None. `T` is the job's dtype."""
        if name != "T":
            return DTYPES_BY_NAME.get(name.lower())
        if self._dtype is None:
            hint = 'set the job\'s "dtype", or write `float32`'
            raise make_error("unknown-name", "`T` stands for the job's dtype, and the job gives none", span, hint)
        return self._dtype

    def resolve_dtype(self, node: ast.expr) -> DType:
        """Return the dtype that `node` names, or raise an error."""
        source = self._parsed_spec.source
        span, text = source.get_span(node), source.quote_node(node)
        if isinstance(node, ast.Name):
            if dtype := self.find_dtype(node.id, span):
                return dtype
            hint = suggest_similar_name(node.id, chain(DType, ["T"])) or f"the dtypes are {', '.join(DType)}"
            if node.id.lower() in ("fp8", "f8", "float8"):
                hint = "write `float8_e4m3fn` or `float8_e5m2`"
            raise make_error("unknown-name", f"there is no dtype `{text}`", span, hint)
        match node:
            case ast.Attribute() if library_dtype := get_library_dtype(node):
                hint = f"write `{library_dtype}`"
            case ast.Constant(value=str(name)) if (spelled := DTYPES_BY_NAME.get(name.lower())) is not None:
                is_ambiguous = get_library_dtype(node) not in (None, spelled)  # "i8" is int64 in NumPy
                hint = "a dtype has no quotes, as in `A: float32[n]`" if is_ambiguous else f"write `{name}`"
            case ast.Call(func=ast.Name(id=name), args=[_, *_] as dims) if not source.is_abbreviated(span):
                hint = f"write `{name}[{', '.join(map(source.quote_node, dims))}]`"
            case ast.Subscript():
                hint = "the dims share one pair of brackets, as in `float32[r, c]`"
            case _:
                hint = "a declaration reads `A: float32[n]`"
        raise make_error("syntax", f"`{text}` is not a dtype", span, hint)

    def _make_unknown_name_error(self, name: str, span: Span) -> DiagnosedError:
        if definition_span := self._parsed_spec.defined.get(name) or self._parsed_spec.declared.get(name):
            if definition_span < span and definition_span.line == span.line:
                hint = "each name is defined once, from earlier ones: give the result a name of its own"
                return make_error("unknown-name", f"`{name}` is used before its definition is complete", span, hint)
            message = f"`{name}` is used before line {definition_span.line} defines it"
            return make_error("unknown-name", message, span, f"move the statement that defines `{name}` above this one")
        if name in DTYPES_BY_NAME:
            hint = f"a declaration has a colon, as in `A: {name}[n]`, and a cast reads `{name}(x)`"
            return make_error("unknown-name", f"`{name}` is a dtype, and a value is needed here", span, hint)
        known_names = chain(self.variables, reversed(self.tensors), self.constants, self._sizes.values, CONSTANTS)
        respelling = None if name == "E" else CONSTANT_RESPELLINGS.get(name.lower())
        respelling_hint = f"write `{respelling}`" if respelling and not self.is_defined(respelling) else None
        default_hint = f'declare it as an input, as in `{name}: float32[n]`, or give it in the job\'s "sizes"'
        if self.variables and len(name) == 1 and name.islower():
            default_hint = f"an index stands on the left, or in a reduction such as `sum(... for {name} in range(n))`"
        return make_error(
            "unknown-name",
            f"`{name}` is not defined",
            span,
            suggest_similar_name(name, known_names) or respelling_hint or default_hint,
        )
