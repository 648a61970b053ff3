"""Reduction axes and the reducers `sum`, `prod`, `max` and `min`.

Invariant: every argument of a reducer, `where` and `init` included, is either part of the traced expression or
rejected.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from kernelpost.errors import UsageError
from kernelpost.te.expr import Expr, Fragment, Precedence, ReduceAxis, as_expr, make_call
from kernelpost.te.intrinsics import make_spec_function
from kernelpost.te.shape import as_shape, as_tuple
from kernelpost.te.tensor import Tensor
from kernelpost.te.usage import make_unsupported_error, validate_call


@validate_call
def reduce_axis(dom: Any, name: str = "rv", thread_tag: str = "") -> ReduceAxis:
    """Return a reduction loop over `dom`, a pair of start and stop."""
    if thread_tag:
        raise make_unsupported_error("`thread_tag` on a reduction axis", "remove it: the compiler schedules reductions")
    bounds = as_shape(dom)
    if len(bounds) != 2:
        raise UsageError(f"a reduction axis runs over (start, stop), not {dom!r}")
    starts_at_zero = isinstance(bounds[0], int) and bounds[0] == 0
    return ReduceAxis(str(name), *bounds[starts_at_zero:])


def make_reduction(
    function_name: str, value: Any, loops: Sequence[ReduceAxis], where: Any = None, default: Any = None
) -> Expr:
    """Return the spec's reduction `function_name` of `value` over `loops`. With no loops, it has a single term.

    `where` filters the terms, and `default` is the result of a `max` or `min` that has none.
    """
    generator: list[Fragment] = [*as_expr(value).fragments]
    for loop in loops or [ReduceAxis("k", 1)]:
        generator += [" for ", loop, " in ", *make_call("range", *loop.bounds).fragments]
    if where is not None:
        generator += [" if ", *as_expr(where).parenthesize(Precedence.OR)]
    if default is None:
        return Expr([function_name, "(", *generator, ")"])
    return Expr([function_name, "((", *generator, "), default=", *as_expr(default).fragments, ")"])


def _get_loops(function_name: str, axis: Any) -> tuple[ReduceAxis, ...]:
    """Return a reducer's `axis` argument as distinct reduction loops, or raise `UsageError`."""
    loops = as_tuple(axis)
    if not all(isinstance(loop, ReduceAxis) for loop in loops) or len(set(loops)) < len(loops):
        raise UsageError(f"te.{function_name} reduces over distinct axes from te.reduce_axis, not over {axis!r}")
    return loops


def _make_reducer(function_name: str, combine: Callable[[Any, Any], Any]) -> Callable[..., Expr]:
    """Return TVM's reducer `function_name`, whose binary operation is `combine`."""
    has_identity = function_name in ("sum", "prod")

    def reduce_over_axes(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Expr:
        loops = _get_loops(function_name, axis)
        result = make_reduction(function_name, expr, loops, where, default=None if has_identity else init)
        return result if init is None else as_expr(combine(result, init))

    reduce_over_axes.__name__ = f"te.{function_name}"
    reduce_validated = validate_call(reduce_over_axes)

    def reduce(*args: Any, **kwargs: Any) -> Expr:
        """Reduce `(expr, axis, where=None, init=None)`, or combine two or more values as in `te.max(a, b)`."""
        value = args[0] if args else kwargs.get("expr")
        if isinstance(value, Tensor) and value.shape:
            message = f"te.{function_name} takes an element such as A[k]; for a whole tensor use topi.{function_name}"
            raise UsageError(message)
        if isinstance(value, list | tuple):
            raise make_unsupported_error(f"te.{function_name} of a tuple", "reduce each value separately")
        if len(args) > 1 and not isinstance(args[1], list | tuple | ReduceAxis):
            if kwargs:
                raise UsageError(f"te.{function_name} takes `{next(iter(kwargs))}` only with axes from te.reduce_axis")
            return as_expr(functools.reduce(combine, map(as_expr, args)))
        loop = args[1] if len(args) > 1 and not has_identity else None
        if isinstance(loop, ReduceAxis) and loop not in set(as_expr(value).find_references(ReduceAxis)):
            raise UsageError(
                f"te.{function_name}({value}, {loop}) is ambiguous: pass `{loop}.var` to compare with the loop "
                f"variable, or `axis={loop}` to reduce over it"
            )
        return reduce_validated(*args, **kwargs)

    return reduce


sum = _make_reducer("sum", operator.add)
prod = _make_reducer("prod", operator.mul)
max = _make_reducer("max", make_spec_function("maximum"))
min = _make_reducer("min", make_spec_function("minimum"))
