"""The lane index as a polynomial symbol, so that one polynomial describes the offsets of a whole vector."""

from kernelpost_compiler.ir.poly import ZERO, Poly, get_atom_symbols

LANE_NAME = "%lane"
LANE = Poly.of(LANE_NAME)
"""The lane index within a vector. Symbols that start with % are variables of the kernel, not of the spec."""


def get_lane_index(lanes: int) -> Poly:
    """Return the lane index of a vector of `lanes` elements: `LANE`, or 0 for a scalar."""
    return LANE if lanes > 1 else ZERO


def substitute_lane(poly: Poly, lane_index: int) -> Poly:
    """Return the value of `poly` in one lane."""
    return poly.substitute({LANE_NAME: Poly.of(lane_index)})


def depends_on_lane(atom: str) -> bool:
    return LANE_NAME in get_atom_symbols(atom)
