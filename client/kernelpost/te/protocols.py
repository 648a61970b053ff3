"""The Python and NumPy protocols that a symbolic value cannot implement.

Invariant: each of them raises `UsageError`. Python's defaults would give a wrong result instead: every object is true,
so `0 < X < 1` would mean `X < 1`.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from kernelpost.errors import UsageError
from kernelpost.te.usage import make_missing_name_error, make_unsupported_error


def _make_rejecting_method(operation: str, advice: str) -> Callable[..., NoReturn]:
    """Return a special method that raises `UsageError` about `operation`."""

    def reject(self: object, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"`{self}` is symbolic, so it cannot be {operation}; {advice}")

    return reject


class Symbolic:
    """A traced object: it has no value until the built function runs."""

    def __bool__(self) -> bool:
        raise UsageError(
            f"`{self}` has no value yet, so Python's `if`, `and`, `or`, `not`, `in`, `max`, `min` and chained "
            "comparisons cannot use it; combine conditions as in `(0 < x) & (x < 1)`, and use te.if_then_else, te.all, "
            "te.any, te.max or te.min on elements and topi.where, topi.maximum or topi.minimum on tensors"
        )

    __int__ = __index__ = __float__ = __complex__ = _make_rejecting_method(
        "converted to a Python number", "use .astype(dtype), te's math functions and te.reduce_axis"
    )
    __iter__ = __reversed__ = __contains__ = _make_rejecting_method(
        "unpacked or looped over", "use te.compute or te.reduce_axis"
    )
    __len__ = _make_rejecting_method("passed to len()", "a tensor's extents are in its .shape")
    __getitem__ = __call__ = _make_rejecting_method("indexed or called", "only a tensor has elements")
    __setitem__ = __delitem__ = _make_rejecting_method("modified", "define a new tensor with te.compute")

    def __matmul__(self, other: Any) -> NoReturn:
        raise make_unsupported_error("`@` in te", "use te.compute with te.sum(A[i, k] * B[k, j], axis=k)")

    __rmatmul__ = __matmul__

    def __array_function__(self, function: Callable[..., Any], *args: Any) -> NoReturn:
        raise make_unsupported_error(f"NumPy's `{function.__name__}` on traced values", "use te or topi instead")

    def __getattr__(self, name: str) -> Any:
        raise make_missing_name_error(f"the {type(self).__name__} attribute", name, dir(self))

    def same_as(self, other: object) -> bool:
        """Return whether `other` is this very object. `==` traces a comparison of values instead."""
        return self is other


class IdentityList[Item](list[Item]):
    """A list of traced objects whose `in` compares identity, since `==` on them has no truth value."""

    def __contains__(self, item: object) -> bool:
        return any(element is item for element in self)
