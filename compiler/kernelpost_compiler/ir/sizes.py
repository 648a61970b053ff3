"""Interval and divisibility analysis of polynomials, given the values of the sizes.

A plan is made for one set of sizes, so lowering may base any decision on their values. The source still takes the sizes
as arguments, so other values that lead to the same decisions share the compiled code.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache

from kernelpost_compiler.ir.poly import Monomial, Opaque, Poly
from kernelpost_compiler.ir.tensor import Index, Program, Read, Reduce, Scatter, Stage, Tensor
from kernelpost_compiler.ir.walk import iter_nodes

type Interval = tuple[int, int]
type Bounds = Mapping[str, Interval]
"""The least and greatest value of index variables."""

CONSTANT_EXTENT_LIMIT = 16
"""Sizes below this become constants in the source, so that loops over them unroll."""
ANY_INT64: Interval = (-(2**63), 2**63 - 1)


class Sizes:
    """The values of a program's sizes. Calling it evaluates a polynomial of sizes."""

    def __init__(self, program: Program) -> None:
        self.values = {name: value for name, value in program.sizes.items() if value is not None}
        self.get_bounds = cache(self._compute_bounds)
        """Returns the bounds of the variables of a simplified stage, except those of data-dependent loops."""
        self.substitute_values = cache(self._substitute_values)
        """Returns a polynomial with each size replaced by its value, for comparing polynomials."""

    def __call__(self, poly: Poly) -> int:
        return poly.evaluate(self.values)

    def count_elements(self, shape: Iterable[Poly]) -> int:
        return math.prod(map(self, shape))

    def count_bytes(self, tensor: Tensor) -> int:
        return self.count_elements(tensor.shape) * tensor.dtype.itemsize

    def count_terms(self, stage: Stage) -> int:
        """Return how often the innermost part of the body of `stage` is evaluated, ignoring data-dependent loops."""
        scattered_axes = stage.axes[:1] if isinstance(stage.body, Scatter) else ()
        return math.prod(high + 1 for var, (_, high) in self.get_bounds(stage).items() if var not in scattered_axes)

    def define_size(self, name: str, value: int) -> Poly:
        """Add a size that lowering chose, such as a chunk length, and return its symbol. Kernels receive it as an
        argument.
        """
        name = name if "." in name else f".{name}"  # no user's name has a dot
        while self.values.setdefault(name, value) != value:
            name += "'"
        return Poly.of(name)

    def get_used_names(self, stage: Stage) -> set[str]:
        """Return the names of all sizes and of all variables of `stage`."""
        loops = [loop for node in iter_nodes(stage.body) if isinstance(node, Reduce) for loop in node.loops]
        return {*self.values, *self.get_bounds(stage), *(loop.var for loop in loops)}

    def try_evaluate(self, poly: Poly | None) -> int | None:
        """Return the value of `poly`, or None if it is None or depends on a variable."""
        return self(poly) if poly is not None and self.values.keys() >= poly.symbols else None

    def _substitute_values(self, poly: Poly) -> Poly:
        return poly.substitute({name: Poly.of(self.values[name]) for name in poly.symbols if name in self.values})

    def get_known_divisor(self, poly: Poly) -> int:
        """Return a number that divides `poly` for all values of its variables; 0 if `poly` is always 0."""
        return math.gcd(*[factor * math.prod(map(self._get_atom_divisor, atoms)) for atoms, factor in poly.terms])

    def _get_atom_divisor(self, atom: str) -> int:
        if not isinstance(atom, Opaque):
            return self.values.get(atom, 1)
        if self.values.keys() >= atom.symbols:
            return self(Poly.of(atom))
        return 1 if atom.op == "//" else math.gcd(self.get_known_divisor(atom.left), self.get_known_divisor(atom.right))

    def get_interval(self, poly: Poly, bounds: Bounds) -> Interval:
        """Return inclusive bounds on `poly`, given `bounds` on its variables."""
        terms = [self._get_term_interval(atoms, factor, bounds) for atoms, factor in poly.terms]
        return sum(low for low, _ in terms), sum(high for _, high in terms)

    def get_max_magnitude(self, poly: Poly, bounds: Bounds) -> int:
        """Return a bound on the absolute value of every intermediate result in computing `poly`."""
        atoms = [atom for monomial, _ in poly.terms for atom in monomial if isinstance(atom, Opaque)]
        inner = [self.get_max_magnitude(side, bounds) for atom in atoms for side in (atom.left, atom.right)]
        terms = [
            max(abs(factor), *map(abs, self._get_term_interval(monomial, factor, bounds)))
            for monomial, factor in poly.terms
        ]
        return max([sum(terms), *inner])

    def _get_term_interval(self, atoms: Monomial, factor: int, bounds: Bounds) -> Interval:
        low = high = factor
        for atom in atoms:
            corners = [a * b for a in (low, high) for b in self._get_atom_interval(atom, bounds)]
            low, high = min(corners), max(corners)
        return low, high

    def _get_atom_interval(self, atom: str, bounds: Bounds) -> Interval:
        if not isinstance(atom, Opaque):
            return (self.values[atom],) * 2 if atom in self.values else bounds.get(atom, ANY_INT64)
        (a, b), (c, d) = self.get_interval(atom.left, bounds), self.get_interval(atom.right, bounds)
        if atom.op == "min":
            return min(a, c), min(b, d)
        if atom.op == "max":
            return max(a, c), max(b, d)
        if c != d or c == 0:
            return ANY_INT64
        if atom.op == "//":
            return min(a // c, b // c), max(a // c, b // c)
        return (a % c, b % c) if a // c == b // c else (min(0, c + 1), max(0, c - 1))

    def is_in_bounds(self, read: Read, tensor: Tensor, bounds: Bounds) -> bool:
        """Return whether `read` stays inside `tensor` even if its guarding conditions are ignored."""
        for index, extent in zip(read.indices, tensor.shape, strict=True):
            if not isinstance(index, Index) or self.may_divide_negative(index.poly, bounds):
                return False
            low, high = self.get_interval(index.poly, bounds)
            if low < 0 or high >= self(extent):
                return False
        return True

    def may_divide_negative(self, poly: Poly, bounds: Bounds) -> bool:
        """Return whether `poly` may divide a negative number. Kernels divide indices as unsigned, so the result is
        undefined.
        """
        return any(
            atom.op in ("//", "%")
            and not self.values.keys() >= atom.symbols
            and self.get_interval(atom.left, bounds)[0] < 0
            for atom in poly.find_opaque_atoms()
        )

    def recombine_divmod(self, poly: Poly) -> Poly:
        """Rewrite `x // n * n + x % n` as `x`, so that an offset through a reshape is linear again."""
        for atoms, _ in poly.terms:
            for atom in atoms:
                if isinstance(atom, Opaque) and atom.op == "%" and not self.values.keys() >= atom.symbols:
                    quotient = Opaque("//", atom.left, atom.right)
                    low, high = _get_cofactor(poly, atom), _get_cofactor(poly, quotient)
                    if self.substitute_values(low * atom.right) == self.substitute_values(high):
                        return self.recombine_divmod(
                            poly - low * Poly.of(atom) - high * Poly.of(quotient) + low * atom.left
                        )
        return poly

    def _compute_bounds(self, stage: Stage) -> Bounds:
        bounds = {axis: (0, max(self(extent) - 1, 0)) for axis, extent in zip(stage.axes, stage.shape, strict=True)}
        for node in iter_nodes(stage.body):
            if isinstance(node, Scatter):
                bounds[node.var] = (0, max(self(node.extent) - 1, 0))
            for loop in node.loops if isinstance(node, Reduce) else ():
                if isinstance(loop.start, Index) and isinstance(loop.stop, Index):
                    bounds[loop.var] = (0, max(self.get_interval(loop.stop.poly, bounds)[1] - 1, 0))
        return bounds


def _get_cofactor(poly: Poly, atom: str) -> Poly:
    """Return the polynomial that multiplies `atom` in the terms of `poly` that contain it exactly once."""
    return Poly({tuple(a for a in atoms if a != atom): k for atoms, k in poly.terms if atoms.count(atom) == 1})
