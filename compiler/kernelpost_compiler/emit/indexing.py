"""Emits index arithmetic: polynomials of sizes, loop variables and the lane index become kernel IR values.

Invariant: all index arithmetic of one kernel has one integer type, in which it cannot overflow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np

from kernelpost_compiler.emit.blocked_sum import PartialSumScope, emit_block_loops
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.builder import Builder
from kernelpost_compiler.ir.kernel import MAX_SCALARS
from kernelpost_compiler.ir.lanes import LANE_NAME, depends_on_lane
from kernelpost_compiler.ir.poly import Opaque, Poly
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.values import Call, Value, Var, call, constant, ramp
from kernelpost_schemas.dtypes import DType


class IndexBuilder(Builder):
    """A builder that accepts polynomials as indices, and passes the sizes in them as kernel arguments."""

    def __init__(self, sizes: Sizes, index_type: DType) -> None:
        super().__init__()
        self.sizes, self.index_type = sizes, index_type
        self._symbols: dict[str, Value] = {}
        self._scalars: dict[object, tuple[Var, np.generic]] = {}

    def get_scalar_argument(self, hint: str, value: int | float, dtype: DType, identity: str) -> Value:
        """Return a scalar kernel argument. Calls with the same `identity` share one; past `MAX_SCALARS`, it is a
        constant.
        """
        key = hint, dtype, identity
        if key not in self._scalars:
            if len(self._scalars) == MAX_SCALARS:
                return constant(value, dtype)
            with np.errstate(over="ignore"):
                self._scalars[key] = Var(dtype, 1, self.make_name(hint)), dtype.numpy.type(value)
        return self._scalars[key][0]

    def bind_symbol(self, hint: str, value: Value) -> Poly:
        """Return a symbol for the scalar integer `value`, so that polynomials can refer to it."""
        value = value.cast(self.index_type)
        var = value if isinstance(value, Var) else self.declare_variable(hint, value)
        self._symbols[f"%{var.name}"] = var
        return Poly.of(f"%{var.name}")

    def emit_block_index(self, dimension: int = 0) -> Poly:
        return self.bind_symbol("block", Call(DType.UINT32, 1, f"blockIdx.{'xyz'[dimension]}", ()))

    def emit_thread_index(self, dimension: int = 0) -> Poly:
        return self.bind_symbol("thread", Call(DType.UINT32, 1, f"threadIdx.{'xyz'[dimension]}", ()))

    @contextmanager
    def emit_loop(
        self, hint: str, start: Poly | int, stop: Poly | int, step: int = 1, unroll: int | None = None
    ) -> Iterator[Poly]:
        """Emit a loop around the context's statements, and yield its variable as a symbol."""
        with self.emit_for(hint, self.emit_index(start), self.emit_index(stop), step, unroll) as var:
            yield self.bind_symbol(hint, var)

    @contextmanager
    def emit_blocked_loop(
        self,
        hint: str,
        start: Poly | int,
        stop: Poly,
        block_lengths: list[int],
        open_scope: PartialSumScope,
        step: int = 1,
        unroll: int | None = None,
    ) -> Iterator[Poly]:
        """As `emit_loop`, inside loops over blocks of `block_lengths` trips, each of which runs in `open_scope`."""
        spans = [length * step for length in block_lengths]
        with emit_block_loops(self, self.emit_index(start), self.emit_index(stop), spans, open_scope) as bounds:
            with self.emit_for(hint, *bounds, step, unroll) as var:
                yield self.bind_symbol(hint, var)

    def emit_less_than(self, left: Poly, right: Poly | int, lanes: int = 1) -> Value:
        return self.emit_index(left, lanes) < self.emit_index(right, lanes)

    def emit_index(self, poly: Poly | int, lanes: int = 1) -> Value:
        """Return the value of `poly`. It is a vector only if `poly` depends on the lane."""
        terms = Poly.of(poly).terms
        if len(terms) > 1:
            terms = tuple(
                sorted(
                    terms,
                    key=lambda term_entry: (
                        any(map(depends_on_lane, term_entry[0])),
                        term_entry[1] < 0,
                        -len(term_entry[0]),
                    ),
                )
            )
        result: Value | None = None
        for atoms, factor in terms:
            factors = [self._emit_atom(atom, lanes) for atom in sorted(atoms, key=depends_on_lane)]
            weight = factor if result is None else abs(factor)
            if weight != 1 or not factors:
                factors.append(constant(weight, self.index_type))
            term = reduce(Value.__mul__, factors)
            result = term if result is None else result + term if factor > 0 else result - term
        return result or constant(0, self.index_type)

    def can_emit_index(self, poly: Poly) -> bool:
        """Return whether every symbol of `poly` is in scope."""
        return all(name == LANE_NAME or name in self._symbols or name in self.sizes.values for name in poly.symbols)

    def _emit_atom(self, atom: str, lanes: int) -> Value:
        if atom == LANE_NAME:
            return ramp(self.index_type, lanes)
        if atom in self._symbols:
            return self._symbols[atom]
        if not isinstance(atom, Opaque) or self.sizes.values.keys() >= atom.symbols:
            hint = "count" if isinstance(atom, Opaque) else atom
            return self.get_scalar_argument(hint, self.sizes(Poly.of(atom)), self.index_type, atom)
        key = atom, lanes if depends_on_lane(atom) else 1
        if key not in self.value_cache:
            left = self.emit_index(atom.left, lanes)
            if atom.op in ("min", "max"):
                self.value_cache[key] = self.let(
                    "limited", call(f"{atom.op}imum", left, self.emit_index(atom.right, lanes))
                )
            else:
                self.value_cache[key] = self._emit_division(left, atom, lanes)
        return self.value_cache[key]

    def _emit_division(self, left: Value, atom: Opaque, lanes: int) -> Value:
        """Emit an unsigned division or remainder. A 32-bit division by a size multiplies by a precomputed reciprocal.

        Only a masked-off lane can have a negative dividend, and its remainder is still in range.
        """
        op, unsigned = "quotient" if atom.op == "//" else "remainder", self.index_type.unsigned
        if atom.right.constant is not None or self.index_type is not DType.INT32:
            return self.let(
                op, call(op, left.cast(unsigned), self.emit_index(atom.right).cast(unsigned)).cast(left.dtype)
            )
        if atom.op == "%":
            quotient = self._emit_atom(Opaque("//", atom.left, atom.right), lanes)
            return self.let(op, (left & 0x7FFFFFFF) - quotient * self.emit_index(atom.right))
        divisor = max(1, self.sizes(atom.right))
        bits = 31 + (divisor - 1).bit_length()
        reciprocal = self.get_scalar_argument(
            "reciprocal", ceildiv(1 << bits, divisor) - 2**32, DType.INT32, str(atom.right)
        )
        shift = self.get_scalar_argument("shift", bits, DType.INT32, str(atom.right))
        return self.let(op, call("divide", left, reciprocal, shift))

    def get_lane_stride(self, offset: Poly) -> int | None:
        """Return the increase of `offset` from one lane to the next, or None if that is not constant."""
        return self.sizes.try_evaluate(offset.get_coefficient(LANE_NAME))
