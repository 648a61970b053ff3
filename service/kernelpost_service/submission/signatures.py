"""Checks specs and caches their signatures, so that a repeated job skips the compiler's front end.

Requests share a cached signature, so it must not be mutated.
"""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from kernelpost_compiler import frontend
from kernelpost_compiler.analysis.capabilities import get_required_capabilities
from kernelpost_compiler.ir.tensor import Tensor
from kernelpost_schemas.check import CheckedTensor, CheckResult
from kernelpost_schemas.dtypes import DType
from kernelpost_store import Capability

type Pairs = tuple[tuple[str, Any], ...]
"""The items of a mapping, in hashable form."""

_CACHE_CAPACITY = 8192
"""In the units of `_count_entries`."""


class Signature(NamedTuple):
    checked: CheckResult
    required_capabilities: frozenset[Capability]


def _make_cache_key(spec: str, *other_arguments: Hashable) -> tuple[Hashable, ...]:
    """Return a key with the spec's digest, so that the cache does not retain the spec's text."""
    return hashlib.sha256(spec.encode()).digest(), *other_arguments


def _count_entries(signature: Signature) -> int:
    """Return a signature's size in the cache: one, plus its tensors, sizes and diagnostics."""
    checked = signature.checked
    return 1 + len(checked.inputs) + len(checked.outputs) + len(checked.sizes) + len(checked.diagnostics)


@cached(LRUCache(_CACHE_CAPACITY, getsizeof=_count_entries), key=_make_cache_key)
def get_signature(spec: str, dtype: DType | None, sizes: Pairs, shapes: Pairs, require_bound: bool) -> Signature:
    """Check the spec, and return its inputs, outputs and sizes. With `require_bound`, an unbound size is an error."""
    program = frontend.check(spec, dtype=dtype, sizes=dict(sizes), shapes=dict(shapes))
    if require_bound:
        frontend.require_bound_sizes(program)
    bound_sizes = {name: value for name, value in program.sizes.items() if value is not None}
    tensors = program.tensors
    checked = CheckResult(
        inputs={tensor.name: _describe_tensor(tensor, bound_sizes) for tensor in program.inputs},
        outputs={name: _describe_tensor(tensors[name], bound_sizes) for name in program.outputs},
        sizes=dict(program.sizes),
        uses_dtype=frontend.uses_dtype(spec),
        diagnostics=list(program.diagnostics),
    )
    return Signature(checked, frozenset(get_required_capabilities(program)))


def _describe_tensor(tensor: Tensor, bound_sizes: Mapping[str, int]) -> CheckedTensor:
    shape = [extent.evaluate(bound_sizes) if extent.symbols <= bound_sizes.keys() else None for extent in tensor.shape]
    return CheckedTensor(dtype=tensor.dtype, dims=[str(extent) for extent in tensor.shape], shape=shape)
