"""Expansion rules, each of which writes one operation in terms of simpler ones, and the type tests that select them.

A rule never tests the device. A backend chooses its rules by listing their registries.
"""

from collections.abc import Callable
from typing import NamedTuple

from kernelpost_compiler.ir.values import Value
from kernelpost_schemas.dtypes import DType

type TypeTest = Callable[[DType], bool]
"""Receives the type of the first operand."""


class ExpansionRule(NamedTuple):
    op: str
    applies_to: TypeTest
    expand: Callable[..., Value]
    inline: bool
    """Whether the expansion is written in place. Otherwise it becomes a helper function."""


class ExpansionRegistry:
    """An ordered list of rules. Registries compare by identity, and key the caches of helper functions."""

    def __init__(self) -> None:
        self.rules: list[ExpansionRule] = []

    def register[Expand: Callable[..., Value]](
        self, *ops: str, when: TypeTest, inline: bool = False
    ) -> Callable[[Expand], Expand]:
        """Return a decorator that registers its function as the expansion of `ops` for the types that pass `when`."""

        def add_rules(expand: Expand) -> Expand:
            self.rules.extend(ExpansionRule(op, when, expand, inline) for op in ops)
            return expand

        return add_rules


def _make_kind_test(*kinds: str) -> TypeTest:
    return lambda dtype: dtype.kind in kinds


def _make_type_test(*dtypes: DType) -> TypeTest:
    return lambda dtype: dtype in dtypes


is_bool, is_float = _make_kind_test("bool"), _make_kind_test("float")
is_signed, is_unsigned = _make_kind_test("int"), _make_kind_test("uint")
is_integer, is_number = _make_kind_test("int", "uint"), _make_kind_test("float", "int", "uint")
is_float32, is_float64 = _make_type_test(DType.FLOAT32), _make_type_test(DType.FLOAT64)
is_wide_float = _make_type_test(DType.FLOAT32, DType.FLOAT64)
