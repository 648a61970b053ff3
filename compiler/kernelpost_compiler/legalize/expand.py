"""Replaces each operation that has an expansion rule, until only operations that C spells directly are left.

Invariant: the first rule that applies is used, in the order of the backend's registries and then the portable ones.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache

from kernelpost_compiler.ir.kernel import Kernel, map_block
from kernelpost_compiler.ir.values import (
    Call,
    Function,
    Invoke,
    Value,
    Var,
    format_lane_suffix,
    make_rewriter,
    replace_operands,
)
from kernelpost_compiler.legalize import activation_expansions, float_expansions, integer_expansions
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, ExpansionRule
from kernelpost_schemas.dtypes import DType

type Registries = tuple[ExpansionRegistry, ...]

PORTABLE_REGISTRIES = (activation_expansions.RULES, float_expansions.RULES, integer_expansions.RULES)


def expand_operations(kernel: Kernel, backend_registries: Registries) -> Kernel:
    expander = _make_expander((*backend_registries, *PORTABLE_REGISTRIES))
    return replace(kernel, body=map_block(kernel.body, expander))


def _make_expander(registries: Registries) -> Callable[[Value], Value]:
    def expand_value(old: Value, args: tuple[Value, ...]) -> Value:
        if isinstance(old, Invoke):
            return _expand_function(old.function, registries)(*args)
        if isinstance(old, Call) and old.op == "saturate":
            return _expand_function(_make_saturating_cast(args[0].dtype, old.dtype, old.lanes), registries)(*args)
        if isinstance(old, Call) and args and (expansion := _find_rule(old.op, args[0].dtype, registries)):
            if expansion.inline:
                finished.update(args)
                return rewrite(expansion.expand(*args))
            return _expand_function(_make_helper(expansion, args[0].dtype, old.lanes, len(args)), registries)(*args)
        return replace_operands(old, args)

    finished: set[Value] = set()
    rewrite = make_rewriter(expand_value, finished)
    return rewrite


@cache
def _find_rule(op: str, dtype: DType, registries: Registries) -> ExpansionRule | None:
    rules = (rule for registry in registries for rule in registry.rules)
    return next((rule for rule in rules if rule.op == op and rule.applies_to(dtype)), None)


@cache
def _make_helper(expansion: ExpansionRule, dtype: DType, lanes: int, arity: int) -> Function:
    """Return the helper function that applies `expansion` to `arity` parameters of this type."""
    params = tuple(Var(dtype, lanes, name) for name in ("x" if arity == 1 else "abc"[:arity]))
    body = expansion.expand(*params)
    return Function(f"{expansion.op}_{dtype}{format_lane_suffix(lanes, 'x')}", params, body.dtype, lanes, body)


@cache
def _make_saturating_cast(source: DType, dtype: DType, lanes: int) -> Function:
    x = Var(source, lanes, "x")
    return Function(
        f"{dtype}_from_{source}{format_lane_suffix(lanes, 'x')}",
        (x,),
        dtype,
        lanes,
        integer_expansions.cast_saturating(x, dtype),
    )


@lru_cache(maxsize=4096)
def _expand_function(function: Function, registries: Registries) -> Function:
    return (
        function
        if isinstance(function.body, str)
        else replace(function, body=_make_expander(registries)(function.body))
    )
