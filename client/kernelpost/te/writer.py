"""Writes traced tensors and their schedule directives as spec text.

Invariant: distinct objects that are visible in one statement get distinct, valid identifiers, and each tensor is
defined before it is read.
"""

import graphlib
import itertools
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from kernelpost.te.definition import TensorDefinition
from kernelpost.te.expr import Expr, Fragment, IterVar, Named, Var, join_fragments

_RESERVED_NAMES = frozenset([*keyword.kwlist, "inf", "nan", "range"])

type Statement = list[Fragment]


@dataclass(frozen=True)
class Spec:
    """A written spec."""

    text: str
    names: Mapping[Named, str]
    """The identifier of each tensor and variable in `text`."""
    sizes: frozenset[Var]
    """The variables that appear in a shape. Every other variable is a scalar input."""


class _NameScope:
    """Assigns each object a unique identifier that is as close as possible to its preferred name."""

    def __init__(self, outer_names: Mapping[Named, str]) -> None:
        self.names = dict(outer_names)
        self._used_names = {*_RESERVED_NAMES, *outer_names.values()}

    def assign_name(self, named: Named) -> str:
        """Return the identifier of `named`, choosing one on first use."""
        if named not in self.names:
            stem = re.sub(r"\W|^(?=\d)|^$", "_", named.name, flags=re.ASCII)
            candidates = itertools.chain([stem], (f"{stem}_{suffix}" for suffix in itertools.count(1)))
            self.names[named] = next(name for name in candidates if name not in self._used_names)
            self._used_names.add(self.names[named])
        return self.names[named]

    def format_statement(self, statement: Statement) -> str:
        return "".join(fragment if isinstance(fragment, str) else self.assign_name(fragment) for fragment in statement)


def _sort_topologically(roots: Iterable[TensorDefinition]) -> list[TensorDefinition]:
    """Return `roots` and all tensors that they depend on, producers first."""
    dependencies: dict[TensorDefinition, list[TensorDefinition]] = {}
    worklist = list(roots)
    for tensor in worklist:
        if tensor not in dependencies:
            dependencies[tensor] = tensor.input_tensors
            worklist += dependencies[tensor]
    return list(graphlib.TopologicalSorter(dependencies).static_order())


def find_variables(values: Iterable[object]) -> list[Var]:
    """Return the distinct variables in those `values` that are expressions, in order of appearance."""
    expressions = (value for value in values if isinstance(value, Expr))
    return list(dict.fromkeys(variable for expression in expressions for variable in expression.find_references(Var)))


def _make_subscript(values: Sequence[Expr | int]) -> list[Fragment]:
    return ["[", *join_fragments(", ", values), "]"] if values else []


def _make_statements(tensor: TensorDefinition) -> list[Statement]:
    """Return the declaration and, for a computed tensor, the definition."""
    declaration: Statement = [tensor, ": ", tensor.placeholder_dtype or "auto", *_make_subscript(tensor.shape)]
    if tensor.body is None:
        return [declaration]
    definition: Statement = [tensor, *_make_subscript(tensor.axis), " = ", *tensor.body.fragments]
    return [declaration, definition] if tensor.declares_shape and tensor.shape else [definition]


def write_spec(
    arguments: Sequence[TensorDefinition | Var],
    directives: Mapping[TensorDefinition, Sequence[Statement]] = MappingProxyType({}),
    derived_loops: Iterable[IterVar] = (),
) -> Spec:
    """Return the spec whose outputs are the computed tensors in `arguments`.

    `directives` holds each tensor's schedule statements, and `derived_loops` the loops that they create.
    """
    argument_tensors = [argument for argument in arguments if isinstance(argument, TensorDefinition)]
    tensors = _sort_topologically(argument_tensors)
    sizes = find_variables(extent for tensor in tensors for extent in tensor.shape)
    variables = find_variables([*sizes, *arguments, *(tensor.body for tensor in tensors)])

    global_scope = _NameScope({})
    by_naming_priority: list[Named] = [*argument_tensors, *variables, *tensors, *derived_loops]
    for named in by_naming_priority:
        global_scope.assign_name(named)

    lines = [f"{global_scope.names[scalar]}: {scalar.dtype}" for scalar in variables[len(sizes) :]]
    for tensor in tensors:
        local_scope = _NameScope(global_scope.names)
        lines += map(local_scope.format_statement, [*_make_statements(tensor), *directives.get(tensor, ())])
    outputs = [global_scope.names[tensor] for tensor in argument_tensors if tensor.body is not None]
    lines.append("return " + ", ".join(outputs))
    return Spec("\n".join(lines) + "\n", global_scope.names, frozenset(sizes))
