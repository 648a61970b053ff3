"""TVM's tensor expressions and schedules, traced into a spec. The compiler does all typing and checking.

Invariant: every Python operation on a traced object either traces its value or raises `UsageError`.
"""

from collections.abc import Callable
from typing import Any

from kernelpost.te.expr import Expr, IterVar, Var
from kernelpost.te.intrinsics import MATH_FUNCTIONS, all, any, const, if_then_else, logical_not, max_value, min_value
from kernelpost.te.reductions import max, min, prod, reduce_axis, sum
from kernelpost.te.schedule import Schedule, Stage, create_schedule, thread_axis
from kernelpost.te.tensor import Tensor, compute, placeholder
from kernelpost.te.usage import define_function, make_missing_name_error

var = size_var = Var

__all__ = [
    "Expr", "IterVar", "Schedule", "Stage", "Tensor", "Var", "all", "any", "compute", "const", "create_schedule",
    "if_then_else", "logical_not", "max", "max_value", "min", "min_value", "placeholder", "prod", "reduce_axis",
    "size_var", "sum", "thread_axis", "var",
]  # fmt: skip

_MATH_FUNCTIONS = {name: define_function(f"te.{name}", *definition) for name, definition in MATH_FUNCTIONS.items()}


def __dir__() -> list[str]:
    return [*__all__, *_MATH_FUNCTIONS]


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _MATH_FUNCTIONS:
        raise make_missing_name_error("the te function", name, __dir__())
    return _MATH_FUNCTIONS[name]
