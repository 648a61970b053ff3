"""Finds the masks in an attention score, and the keys that they leave to a tile of queries.

Invariant: a mask is false for every query of the tile outside `KeyRanges.visible`, and true for all inside `unmasked`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from kernelpost_compiler.ir.exprs import apply, index
from kernelpost_compiler.ir.poly import ZERO, Monomial, Opaque, Poly, get_atom_symbols
from kernelpost_compiler.ir.sizes import Bounds, Sizes
from kernelpost_compiler.ir.tensor import Apply, Branch, Cast, Const, Expr, Index
from kernelpost_compiler.ir.walk import FreeSymbols
from kernelpost_schemas.dtypes import DType

KEY = "attention.key"
"""The variable of every loop over the keys."""
MAX_INDEX_MAGNITUDE = 2**28
MAX_DATA_MAGNITUDE = 2**29
"""Clipping a tensor's value to this changes no comparison with indices below `MAX_INDEX_MAGNITUDE`."""
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


class Junction(NamedTuple):
    op: Literal["and", "or"]
    left: Region
    right: Region


type Region = Poly | Junction
"""A set of pairs of a query and a key. A polynomial stands for the pairs at which it is not negative."""


class KeyRange(NamedTuple):
    start: Poly
    stop: Poly

    def intersect(self, other: KeyRange) -> KeyRange:
        return KeyRange(self.start.max(other.start), self.stop.min(other.stop))


class KeyRanges(NamedTuple):
    visible: KeyRange
    unmasked: KeyRange

    def intersect(self, other: KeyRanges) -> KeyRanges:
        return KeyRanges(self.visible.intersect(other.visible), self.unmasked.intersect(other.unmasked))


def split_masks(score: Expr) -> tuple[list[Expr], Expr]:
    """Return conditions, in evaluation order, and the value of `score` where all hold. Elsewhere it is -inf."""
    match score:
        case Branch(condition=condition, then=a, otherwise=b) | Apply(op="where", args=(condition, a, b)):
            for mask, kept, fill in ((condition, a, b), (apply("invert", condition), b, a)):
                if isinstance(fill, Const) and fill.value == -math.inf:
                    masks, value = split_masks(kept)
                    return [*split_conjunction(mask), *masks], value
        case Cast(value=inner) if inner.dtype.is_float and min(inner.dtype.bits, score.dtype.bits) >= 16:
            masks, value = split_masks(inner)
            return masks, replace(score, value=value)
        case Apply(op="mul" | "div", args=(inner, Const() as factor)) if 2**-30 <= factor.value <= 2**30:
            masks, value = split_masks(inner)
            return masks, replace(score, args=(value, factor))
    return [], score


def split_conjunction(condition: Expr) -> list[Expr]:
    match condition:
        case Apply(op="and", args=(a, b)) | Branch(condition=a, then=b, otherwise=Const(value=False)):
            return split_conjunction(a) + split_conjunction(b)
    return [condition]


class MaskAnalysis:
    """Converts conditions to regions that are affine in the key and monotonic in each of `query_axes`."""

    def __init__(
        self, sizes: Sizes, bounds: Bounds, query_axes: tuple[str, ...], is_safe: Callable[[Expr], bool]
    ) -> None:
        """`is_safe` returns whether an expression may be evaluated regardless of the conditions around it."""
        self._sizes, self._bounds, self._query_axes, self._is_safe = sizes, bounds, query_axes, is_safe
        self.data_symbols: dict[Expr, str] = {}
        """The symbol of each tensor value in a region, such as a sequence length. None depends on a query or key."""

    def find_region(self, condition: Expr, holds: bool = True) -> Region | None:
        """Return the region in which `condition` equals `holds`, or None if it has no supported form."""
        match condition:
            case Apply(op="invert", args=(inner,)):
                return self.find_region(inner, not holds)
            case Apply(op="and", args=(a, b)) | Branch(condition=a, then=b, otherwise=Const(value=False)):
                return _join("and" if holds else "or", self.find_region(a, holds), self.find_region(b, holds))
            case Apply(op="or", args=(a, b)) | Branch(condition=a, then=Const(value=True), otherwise=b):
                return _join("or" if holds else "and", self.find_region(a, holds), self.find_region(b, holds))
            case Apply(op="lt" | "le" as op, args=(Apply(op="abs", args=(Index() as inner,)), limit)):
                sides = (apply(op, side, limit) for side in (inner, replace(inner, poly=-inner.poly)))
                return self.find_region(apply("and", *sides), holds)
            case Apply(op=op, args=(a, b)) if op in _NEGATED and a.dtype is DType.INT64:
                left, right = self._linearize(a), self._linearize(b)
                if left is not None and right is not None and self._is_supported(left - right):
                    return _compare_with_zero(op if holds else _NEGATED[op], left - right)
        return None

    def _linearize(self, expr: Expr, *, is_addend: bool = False) -> Poly | None:
        if isinstance(expr, Index):
            return expr.poly
        if FreeSymbols()[expr].isdisjoint((KEY, *self._query_axes)):
            source_type = (expr.value if isinstance(expr, Cast) else expr).dtype
            cannot_wrap = not is_addend or (source_type.is_integer and source_type.bits <= 32)
            if cannot_wrap and self._is_safe(expr):
                return Poly.of(self.data_symbols.setdefault(expr, f"attention.data{len(self.data_symbols)}"))
        elif isinstance(expr, Apply) and expr.op in ("add", "sub"):
            left, right = (self._linearize(arg, is_addend=True) for arg in expr.args)
            if left is not None and right is not None:
                return left + right if expr.op == "add" else left - right
        return None

    def _is_supported(self, difference: Poly) -> bool:
        data = difference.symbols.intersection(self.data_symbols.values())
        indices = difference.substitute(dict.fromkeys(data, ZERO))
        key_term = self._split_key_term(difference)
        return (
            key_term is not None
            and sum(abs(factor) for _, factor in (difference - indices).terms) <= (self._sizes(key_term[1]) == 1)
            and self._sizes.get_max_magnitude(indices * key_term[1], self._bounds) < MAX_INDEX_MAGNITUDE
            and not self._sizes.may_divide_negative(indices, self._bounds)
            and self._find_extreme(key_term[2], dict.fromkeys(self._query_axes, (ZERO, ZERO)), True) is not None
        )

    def _split_key_term(self, margin: Poly) -> tuple[int, Poly, Poly] | None:
        """Write `margin` as `sign * (KEY // step) + rest`, and return those three. The sign may be 0."""
        terms = _find_key_terms(margin)
        rest = margin - Poly(dict(terms))
        match terms:
            case []:
                return 0, Poly.of(1), rest
            case [((atom,), 1 | -1 as sign)] if atom == KEY:
                return sign, Poly.of(1), rest
            case [((Opaque(op="//") as atom,), 1 | -1 as sign)] if atom.left.name == KEY and self._is_positive(
                atom.right
            ):
                return sign, atom.right, rest
        return None

    def _is_positive(self, poly: Poly) -> bool:
        return (self._sizes.try_evaluate(poly) or 0) > 0

    def _find_extreme(self, poly: Poly, limits: Mapping[str, tuple[Poly, Poly]], is_upper: bool) -> Poly | None:
        """Return an upper or lower bound on `poly`, given the first and last value of each variable in `limits`."""
        result = ZERO
        for atoms, factor in poly.terms:
            varying = [atom for atom in atoms if not limits.keys().isdisjoint(get_atom_symbols(atom))]
            term: Poly | None = Poly({atoms: 1})
            if varying:
                atom, takes_upper = varying[0], is_upper == (factor > 0)
                if len(atoms) > 1:
                    return None
                if not isinstance(atom, Opaque):
                    term = limits[atom][takes_upper]
                elif atom.op == "//" and self._is_positive(atom.right):
                    dividend = self._find_extreme(atom.left, limits, takes_upper)
                    term = None if dividend is None else dividend // atom.right
                else:
                    return None
            if term is None:
                return None
            result += term * factor
        return result

    def find_key_ranges(self, region: Region, limits: Mapping[str, tuple[Poly, Poly]], key_count: Poly) -> KeyRanges:
        """Return the keys of `region` for the queries within `limits`. A range may be empty, or exceed the keys."""
        if isinstance(region, Junction):
            left, right = (self.find_key_ranges(side, limits, key_count) for side in (region.left, region.right))
            if region.op == "and":
                return left.intersect(right)
            hull = KeyRange(left.visible.start.min(right.visible.start), left.visible.stop.max(right.visible.stop))
            if left.unmasked.start == right.unmasked.start:
                return KeyRanges(hull, KeyRange(left.unmasked.start, left.unmasked.stop.max(right.unmasked.stop)))
            return KeyRanges(hull, left.unmasked)
        key_term = self._split_key_term(region)
        assert key_term, "`find_region` returns only supported polynomials"
        sign, step, rest = key_term

        def solve(is_upper: bool) -> KeyRange:
            extreme = self._find_extreme(rest, limits, is_upper)
            assert extreme is not None
            if sign > 0:
                return KeyRange(-extreme * step, key_count)
            return KeyRange(ZERO, (extreme + 1) * step if sign else (extreme + 1).max(0).min(1) * key_count)

        return KeyRanges(solve(True), solve(False))


def make_region_condition(region: Region) -> Expr:
    """Return the condition that holds in `region`. It reads no tensor, and compares only indices."""
    if isinstance(region, Junction):
        return apply(region.op, make_region_condition(region.left), make_region_condition(region.right))
    key_term = Poly(dict(_find_key_terms(region)))
    return apply("ge", index(key_term), index(key_term - region))


def _find_key_terms(poly: Poly) -> list[tuple[Monomial, int]]:
    return [term for term in poly.terms if any(KEY in get_atom_symbols(atom) for atom in term[0])]


def _join(op: Literal["and", "or"], left: Region | None, right: Region | None) -> Region | None:
    return None if left is None or right is None else Junction(op, left, right)


def _compare_with_zero(op: str, value: Poly) -> Region:
    regions: dict[str, Region] = {
        "lt": -value - 1,
        "le": -value,
        "gt": value - 1,
        "ge": value,
        "eq": Junction("and", value, -value),
        "ne": Junction("or", value - 1, -value - 1),
    }
    return regions[op]
