"""Integer polynomials: the algebra of shapes, indices and offsets.

Invariant: a `Poly` is immutable and canonical (sorted terms, no zero coefficient), so equal polynomials compare equal.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np

type OpaqueOp = Literal["//", "%", "min", "max"]
type Monomial = tuple[str, ...]

_INTEGER_OPS: dict[OpaqueOp, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_ARRAY_OPS: dict[OpaqueOp, Callable[[Any, Any], Any]] = {**_INTEGER_OPS, "min": np.minimum, "max": np.maximum}


class Opaque(str):
    """A floor division, remainder, minimum or maximum, treated as one symbol.

    It is a `str` of its own text, so that it sorts and hashes together with plain names.
    """

    op: OpaqueOp
    left: Poly
    right: Poly
    symbols: frozenset[str]

    def __new__(cls, op: OpaqueOp, left: Poly, right: Poly) -> Self:
        text = f"{op}({left}, {right})" if op.isalpha() else f"({left.format_operand()} {op} {right.format_operand()})"
        atom = super().__new__(cls, text)
        atom.op, atom.left, atom.right, atom.symbols = op, left, right, left.symbols | right.symbols
        return atom


class Poly:
    """A sum of integer multiples of products of atoms. An atom is a name or an `Opaque`. Immutable."""

    __slots__ = ("_symbols", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = tuple(sorted([term for term in terms.items() if term[1]]))
        self._symbols: frozenset[str] | None = None

    @staticmethod
    def of(value: Poly | int | str) -> Poly:
        """Return `value` as a polynomial: an integer as a constant, and a string as a symbol."""
        if isinstance(value, Poly):
            return value
        poly = Poly.__new__(Poly)  # the commonest call of a lowering, so it skips the sorting
        poly.terms = (((value,), 1),) if isinstance(value, str) else (((), value),) if value else ()
        poly._symbols = None
        return poly

    @property
    def constant(self) -> int | None:
        """The value, if there is no symbol in it."""
        if not self.terms:
            return 0
        return None if self.terms[-1][0] else self.terms[0][1]

    @property
    def constant_term(self) -> int:
        return self.terms[0][1] if self.terms and not self.terms[0][0] else 0

    @property
    def name(self) -> str | None:
        """The symbol, if this is a bare one."""
        match self.terms:
            case (((atom,), 1),) if not isinstance(atom, Opaque):
                return atom
        return None

    @property
    def symbols(self) -> frozenset[str]:
        """Every name, also those inside opaque atoms."""
        if self._symbols is None:
            self._symbols = frozenset(
                [name for atoms, _ in self.terms for atom in atoms for name in get_atom_symbols(atom)]
            )
        return self._symbols

    def find_opaque_atoms(self) -> list[Opaque]:
        """Return every opaque atom, including those nested in others."""
        outer_atoms = [atom for atoms, _ in self.terms for atom in atoms if isinstance(atom, Opaque)]
        return outer_atoms + [
            inner for atom in outer_atoms for side in (atom.left, atom.right) for inner in side.find_opaque_atoms()
        ]

    def get_coefficient(self, name: str) -> Poly | None:
        """Return the `c` of `c * name + rest`, or None if this is not linear in `name`."""
        terms: dict[Monomial, int] = {}
        for atoms, factor in self.terms:
            others = tuple(atom for atom in atoms if atom != name)
            if len(atoms) - len(others) > 1 or any(name in get_atom_symbols(atom) for atom in others):
                return None
            if len(others) < len(atoms):
                terms[others] = factor
        return Poly(terms)

    def substitute(self, values: Mapping[str, Poly]) -> Poly:
        """Replace the symbols in `values`, also inside opaque atoms."""
        if self.symbols.isdisjoint(values):
            return self

        def replace_atom(atom: str) -> Poly:
            if isinstance(atom, Opaque) and not atom.symbols.isdisjoint(values):
                return make_opaque(atom.op, atom.left.substitute(values), atom.right.substitute(values))
            return values[atom] if atom in values else Poly.of(atom)

        return self.map_atoms(replace_atom)

    def map_atoms(self, replace_atom: Callable[[str], Poly]) -> Poly:
        """Replace each top-level atom by the polynomial that `replace_atom` returns for it."""
        terms: dict[Monomial, int] = {}
        for atoms, factor in self.terms:
            for new, weight in (
                replace_atom(atoms[0]) if len(atoms) == 1 else multiply_polys(map(replace_atom, atoms))
            ).terms:
                terms[new] = terms.get(new, 0) + weight * factor
        return Poly(terms)

    def evaluate(self, values: Mapping[str, int]) -> int:
        result: int = self._evaluate(values, _INTEGER_OPS)
        return result

    def evaluate_arrays(self, values: Mapping[str, Any]) -> Any:
        """As `evaluate`, where a symbol may stand for a NumPy array."""
        return self._evaluate(values, _ARRAY_OPS)

    def _evaluate(self, values: Mapping[str, Any], ops: Mapping[OpaqueOp, Callable[[Any, Any], Any]]) -> Any:
        result: Any = 0
        for atoms, factor in self.terms:
            term: Any = factor
            for atom in atoms:
                if isinstance(atom, Opaque):
                    term = term * ops[atom.op](atom.left._evaluate(values, ops), atom.right._evaluate(values, ops))
                else:
                    term = term * values[atom]
            result = result + term
        return result

    def __add__(self, other: Poly | int) -> Poly:
        return sum_polys((self, Poly.of(other)))

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return self if other == 1 else Poly({atoms: factor * other for atoms, factor in self.terms})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in other.terms:
                atoms = tuple(sorted(left + right))
                terms[atoms] = terms.get(atoms, 0) + a * b
        return Poly(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | int) -> Poly:
        return self + -other

    def __rsub__(self, other: int) -> Poly:
        return -self + other

    def __floordiv__(self, other: Poly | int) -> Poly:
        return make_opaque("//", self, Poly.of(other))

    def __mod__(self, other: Poly | int) -> Poly:
        return make_opaque("%", self, Poly.of(other))

    def ceildiv(self, other: Poly | int) -> Poly:
        return (self + other - 1) // other

    def min(self, other: Poly | int) -> Poly:
        return make_opaque("min", self, Poly.of(other))

    def max(self, other: Poly | int) -> Poly:
        return make_opaque("max", self, Poly.of(other))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        text = ""
        for atoms, factor in sorted(self.terms, key=lambda term: (term[1] < 0, -len(term[0]))):
            parts = atoms if atoms and abs(factor) == 1 else (str(abs(factor)), *atoms)
            text += (" - " if factor < 0 else " + ") + " * ".join(parts)
        return ("-" if text.startswith(" -") else "") + text[3:] or "0"

    def format_operand(self) -> str:
        """Return the text of this polynomial, in parentheses unless it is a single factor."""
        return f"({self})" if len(self.terms) > 1 or "*" in str(self) else str(self)


ZERO, ONE = Poly.of(0), Poly.of(1)


def get_atom_symbols(atom: str) -> Iterable[str]:
    return atom.symbols if isinstance(atom, Opaque) else (atom,)


def sum_polys(parts: Iterable[Poly]) -> Poly:
    terms: dict[Monomial, int] = {}
    for part in parts:
        for atoms, factor in part.terms:
            terms[atoms] = terms.get(atoms, 0) + factor
    return Poly(terms)


def multiply_polys(parts: Iterable[Poly]) -> Poly:
    result = ONE
    for part in parts:
        result = part if result is ONE else result * part
    return result


def make_opaque(op: OpaqueOp, left: Poly, right: Poly) -> Poly:
    """Return `left op right`, simplified where that holds for all values. Division by a constant zero raises."""
    a, b = left.constant, right.constant
    if a is not None and b is not None:
        return Poly.of(_INTEGER_OPS[op](a, b))
    if op in ("min", "max"):
        if (difference := (left - right).constant) is not None:
            return left if (difference > 0) == (op == "max") else right
    elif a == 0:
        return ZERO
    elif b is not None and all(factor % b == 0 for atoms, factor in left.terms if atoms):
        return Poly({atoms: _INTEGER_OPS[op](factor, b) for atoms, factor in left.terms})
    return Poly.of(Opaque(op, left, right))


def flatten_index(indices: Iterable[Poly], shape: Iterable[Poly]) -> Poly:
    """Return the row-major offset of `indices` in `shape`."""
    offset = ZERO
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return offset


def unflatten_index(offset: Poly, shape: tuple[Poly, ...]) -> tuple[Poly, ...]:
    """Return the indices in `shape` of a row-major `offset`."""
    indices: list[Poly] = []
    for extent in reversed(shape[1:]):
        indices.append(offset % extent)
        offset //= extent
    return (offset, *reversed(indices)) if shape else ()
