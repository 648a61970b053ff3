"""The values of a spec's sizes, and comparisons of symbolic extents.

Invariant: extents stay symbolic, so that one kernel serves many sizes, but they are compared by value. An extent that
depends on an unbound size is assumed to be valid.
"""

from collections.abc import Iterable, Mapping

from kernelpost_compiler.ir.poly import ONE, ZERO, Poly

type Shape = tuple[Poly, ...]
MAX_EXTENT = 2**63 - 1


class Sizes:
    """The value of each size, or None if it is unbound."""

    def __init__(self, values: Mapping[str, int | None], unused_prefix: str) -> None:
        self.values = dict(values)
        self._bound_values = {name: value for name, value in values.items() if value is not None}
        self._unused_prefix = unused_prefix

    def evaluate(self, poly: Poly) -> int | None:
        """Return the value of `poly`, or None if it has an unbound size or divides by zero."""
        return try_evaluate_poly(poly, self._bound_values)

    def may_be_equal(self, a: Poly, b: Poly) -> bool:
        """Return whether two extents are equal, or could be once all sizes are bound."""
        return a == b or not self.evaluate(a - b)

    def make_opaque_extent(self, value: int | None) -> Poly:
        """Return `value` as a constant polynomial, or a new unbound size if it is None."""
        if value is not None:
            return Poly.of(value)
        name = f"{self._unused_prefix}{len(self.values)}"
        self.values[name] = None
        return Poly.of(name)

    def limit_expression_size(self, poly: Poly) -> Poly:
        """Replace a large `poly` by its value, so that extent formulas do not grow from statement to statement."""
        return poly if is_small_poly(poly) else self.make_opaque_extent(self.evaluate(poly))

    def multiply_extents(self, extents: Iterable[Poly]) -> Poly:
        result = ONE
        for extent in extents:
            result = self.limit_expression_size(result * extent)
        return result

    def clamp_to_zero(self, poly: Poly) -> Poly:
        """Return zero if the value of `poly` is negative, else `poly`."""
        return ZERO if (self.evaluate(poly) or 0) < 0 else poly

    def format_extent(self, extent: Poly) -> str:
        """Return `extent` for a message, with its value if it is bound, as in "n + 1 = 5"."""
        value = self.evaluate(extent)
        return str(extent) if value is None or extent.constant is not None else f"{extent} = {value}"

    def format_shape(self, shape: Shape) -> str:
        return f"[{', '.join(map(self.format_extent, shape))}]"


def is_small_poly(poly: Poly) -> bool:
    """Return whether `poly` has few and short terms, and coefficients that fit int64."""
    if len(poly.terms) > 6:
        return False
    atoms = [atom for monomial, _ in poly.terms for atom in monomial]
    is_short = poly.name is not None or (len(atoms) <= 16 and sum(map(len, atoms)) <= 200)
    return is_short and all(abs(factor) <= MAX_EXTENT for _, factor in poly.terms)


def try_evaluate_poly(poly: Poly, values: Mapping[str, int]) -> int | None:
    """Return the value of `poly`, or None if `values` lacks one of its sizes or it divides by zero."""
    try:
        return poly.evaluate(values)
    except KeyError, ZeroDivisionError:
        return None
