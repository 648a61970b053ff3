"""The front end: turns spec text into typed tensor IR, or into diagnostics.

Invariant: a spec is parsed and never executed, and every invalid spec raises `DiagnosedError`.
"""

import unicodedata
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from types import MappingProxyType

from kernelpost_compiler.frontend.binding import SizeBinding, require_bound_sizes
from kernelpost_compiler.frontend.calls import FUNCTION_NAMES
from kernelpost_compiler.frontend.checker import Checker
from kernelpost_compiler.frontend.scope import CONSTANTS
from kernelpost_compiler.frontend.statements import DIRECTIVES, ParsedSpec
from kernelpost_compiler.ir.tensor import Program, Tensor
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType

__all__ = [
    "CONSTANTS",
    "DIRECTIVES",
    "FUNCTION_NAMES",
    "check",
    "get_declared_inputs",
    "require_bound_sizes",
    "uses_dtype",
]

_MAX_SHORT_SPEC_LENGTH = 4096


def get_declared_inputs(spec: str, dtype: DType | None) -> tuple[Tensor, ...]:
    """Return the inputs' dtypes and symbolic shapes, so that data can be decoded before the sizes are known."""
    return _find_inputs(spec, dtype)


def uses_dtype(spec: str) -> bool:
    """Return whether the spec uses `T` as a dtype."""
    return _parse_spec(spec).uses_dtype


def check(
    spec: str,
    *,
    dtype: DType | None = None,
    sizes: Mapping[str, int] = MappingProxyType({}),
    shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({}),
) -> Program:
    """Bind the sizes from `sizes` and the inputs' `shapes`, type-check the spec and return its program.

    A size may stay unbound; extents that depend on it are assumed to match. Raises `DiagnosedError` with every
    independent error.
    """
    size_items = tuple((_normalize_identifier(name), value) for name, value in sizes.items())
    shape_items = tuple((_normalize_identifier(name), tuple(shape)) for name, shape in shapes.items())
    return _build_program(spec, dtype, size_items, shape_items)


def _normalize_identifier(name: str) -> str:
    """Apply the NFKC normalization that Python's parser applies to identifiers."""
    return unicodedata.normalize("NFKC", name)


def _cache_by_spec[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Memoize `function` for 256 short specs but only 2 long ones: a syntax tree takes 100 times its text's memory."""
    short_spec_cache, long_spec_cache = lru_cache(256)(function), lru_cache(2)(function)

    def call_cached(spec: str, *args: Hashable) -> Result:
        return (short_spec_cache if len(spec) <= _MAX_SHORT_SPEC_LENGTH else long_spec_cache)(spec, *args)

    return call_cached


_parse_spec = _cache_by_spec(ParsedSpec)


@_cache_by_spec
def _find_inputs(spec: str, dtype: DType | None) -> tuple[Tensor, ...]:
    """Return the input tensors, checking only the statements that their declarations depend on."""
    parsed_spec = _parse_spec(spec)
    try:
        return Checker(parsed_spec, dtype, SizeBinding(parsed_spec, (), {}, {})).find_inputs()
    except DiagnosedError:
        # The full check reports the same errors together with those of all other statements.
        return check(spec, dtype=dtype).inputs


@_cache_by_spec
def _build_program(
    spec: str, dtype: DType | None, sizes: tuple[tuple[str, int], ...], shapes: tuple[tuple[str, tuple[int, ...]], ...]
) -> Program:
    """Implement `check`, with hashable arguments for the cache."""
    parsed_spec, inputs = _parse_spec(spec), _find_inputs(spec, dtype) if shapes else ()
    return Checker(parsed_spec, dtype, SizeBinding(parsed_spec, inputs, dict(sizes), dict(shapes))).make_program()
