"""Splits a sum's term into factors. Two factors that each lack some of the indices make the sum a matrix product."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from kernelpost_compiler.ir.tensor import Apply, Cast, Expr
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_compiler.reference.value import Value


def split_product(term: Expr, *, strict: bool) -> list[Expr]:
    """The two factors of a product that a sum need not round. Any other term is its own single factor."""
    match term:
        case Apply(op="mul") if not (strict and term.dtype.is_narrow):
            return list(term.args)
        case Cast(value=inner) if not strict and inner.dtype.is_narrow and inner.dtype.widened is term.dtype:
            return factors if len(factors := split_product(inner, strict=strict)) == 2 else [term]
    return [term]


def is_narrow(factor: Expr) -> bool:
    """Whether `factor` is, or was cast from, a type that tensor cores read."""
    return factor.dtype.is_narrow or factor.dtype.bits == 8 or (isinstance(factor, Cast) and is_narrow(factor.value))


def is_fp8(factor: Expr) -> bool:
    return factor.dtype.bits == 8 if factor.dtype.is_narrow else isinstance(factor, Cast) and is_fp8(factor.value)


def count_reorderable_factors(term: Expr, free: FreeSymbols, *, strict: bool) -> int:
    """The factor count of a term that a kernel may multiply in another order, and otherwise 0.

    Such a term has three or more factors, none of which uses all of the term's indices.
    """
    leaves = flatten_product(term, strict=strict)
    return len(leaves) if len(leaves) > 2 and all(free[leaf] != free[term] for leaf in leaves) else 0


def regroup_factors(term: Expr, free: FreeSymbols, *, strict: bool) -> list[list[Expr]] | None:
    """Regroups `a[i, k] * b[k, j] * c[j]` as `a` and `b * c`, if the written order is not a matrix product."""
    written = split_product(term, strict=strict)
    if len(written) < 2 or all(free[factor] != free[term] for factor in written):
        return None
    groups: list[list[Expr]] = []
    for leaf in sorted(flatten_product(term, strict=strict), key=lambda leaf: -len(free[leaf])):
        if group := next((group for group in groups if free[leaf] <= free[group[0]]), None):
            group.append(leaf)
        else:
            groups.append([leaf])
    return groups if len(groups) == 2 else None


def flatten_product(term: Expr, *, strict: bool) -> list[Expr]:
    """All the factors of a nested product."""
    factors = split_product(term, strict=strict)
    return (
        factors
        if len(factors) == 1
        else [leaf for factor in factors for leaf in flatten_product(factor, strict=strict)]
    )


def make_product(factors: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: Apply(a.dtype.widened, "mul", (a, b)), factors)


def is_safe_to_regroup(values: Sequence[Value]) -> bool:
    """Whether no product of some of `values` overflows or underflows, so that their order affects only rounding."""
    limit = 2.0 ** (120 // len(values))
    magnitudes = (np.abs(end) for value in values if value.is_float for end in (value.low, value.high))
    return all(((size <= limit) & ((size * limit >= 1) | (size == 0))).all() for size in magnitudes)
