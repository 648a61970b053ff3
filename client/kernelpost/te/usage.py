"""Reports unsupported TVM features and invalid calls.

Invariant: a missing name or keyword raises `UnsupportedError` and a wrong argument count raises `UsageError`, never a
bare `AttributeError` or `TypeError`.
"""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kernelpost.errors import UnsupportedError, UsageError
from kernelpost_schemas.diagnostics import make_diagnostic, suggest_name

_TVM_ONLY_NAMES = frozenset([
    "ceil_log2", "ceildiv", "collapse_sum", "div", "erfinv", "fast_erf", "fast_exp", "fast_tanh", "ldexp", "pragma",
    "scan", "scanop", "truncdiv", "truncmod",
])  # fmt: skip
"""TVM names that resemble a supported name but mean something else. NumPy's names are checked separately."""


def make_unsupported_error(feature: str, hint: str | None = None) -> UnsupportedError:
    """Return the error for a `feature` that TVM or Python has and the tracer does not."""
    hint = hint or "docs/te.md lists what there is"
    return UnsupportedError([make_diagnostic("error", "unsupported", f"Kernelpost lacks {feature}", hint=hint)])


def make_missing_name_error(
    kind: str, name: str, supported_names: Iterable[str], hint: str | None = None
) -> UnsupportedError:
    """Return the error for an unknown `name`, suggesting a similar one unless `name` is a real TVM or NumPy name."""
    if hint is None and name not in _TVM_ONLY_NAMES and name not in np.__all__:
        hint = suggest_name(name, [candidate for candidate in supported_names if not candidate.startswith("_")])
    return make_unsupported_error(f"{kind} `{name}`", hint)


def _bind_arguments(
    name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """Match a call to `signature`. TVM's `span` keyword, a source location for its own errors, is ignored."""
    kwargs.pop("span", None)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for keyword in kwargs:
            if keyword not in signature.parameters:
                raise make_missing_name_error(f"{name}'s parameter", keyword, signature.parameters)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as failure:
        parameters = ", ".join(parameter for parameter in signature.parameters if parameter != "self")
        raise UsageError(f"{name}({parameters}): {failure}") from None


def validate_call[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function so that arguments that do not match its signature raise `UsageError`."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)

    @functools.wraps(function)
    def call_validated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        bound = _bind_arguments(function.__name__, signature, args, kwargs)
        return function(*bound.args, **bound.kwargs)

    return call_validated


def define_function(name: str, parameter_names: str, implementation: Callable[..., Any]) -> Callable[..., Any]:
    """Return `implementation` as a public function with TVM's space-separated `parameter_names`."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(parameter, kind) for parameter in parameter_names.split()])

    def call_validated(*args: Any, **kwargs: Any) -> Any:
        return implementation(*_bind_arguments(name, signature, args, kwargs).args)

    call_validated.__name__ = call_validated.__qualname__ = name
    return call_validated
