"""Emits vector loads and stores with the fewest memory accesses that the lanes' offsets allow.

Invariant: no access touches an element below the lowest or above the highest offset of its lanes.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from kernelpost_compiler.analysis.heuristics import Heuristics
from kernelpost_compiler.emit.indexing import IndexBuilder
from kernelpost_compiler.integer_math import floor_power_of_two
from kernelpost_compiler.ir.kernel import Store
from kernelpost_compiler.ir.lanes import LANE, LANE_NAME, depends_on_lane, substitute_lane
from kernelpost_compiler.ir.poly import ZERO, Opaque, Poly, make_opaque
from kernelpost_compiler.ir.sizes import Sizes
from kernelpost_compiler.ir.values import Buffer, Value, call, constant, join, load, where
from kernelpost_compiler.target import Target
from kernelpost_schemas.dtypes import DType

MAX_PERIOD = 8


class _LoadSource(NamedTuple):
    buffer: Buffer
    gathered: Sequence[tuple[Value, Poly]]
    clamp_range: tuple[Poly, Poly] | None


class VectorMemoryBuilder(IndexBuilder):
    """A builder that loads and stores at polynomial offsets."""

    def __init__(self, sizes: Sizes, index_type: DType, target: Target, heuristics: Heuristics) -> None:
        super().__init__(sizes, index_type)
        self.target, self.has_simd = target, heuristics.simd_lanes > 0
        self._deferred_stores: dict[tuple[Buffer, Poly], dict[int, Value]] | None = None

    def load_vector(
        self,
        buffer: Buffer,
        offset: Poly,
        lanes: int,
        gathered: Sequence[tuple[Value, Poly]] = (),
        clamp_range: tuple[Poly, Poly] | None = None,
    ) -> Value:
        """Load `lanes` elements from `offset` plus each `gathered` index times its stride.

        With `clamp_range`, masked-off lanes may point outside that half-open range of offsets, and are clamped into it.
        """

        source = _LoadSource(buffer, gathered, clamp_range)
        if lanes == 1 or LANE_NAME not in offset.symbols or any(index.lanes > 1 for index, _ in gathered):
            return self._load_each_lane(source, offset, lanes)
        is_contiguous = self.get_lane_stride(offset) == 1
        if (
            not is_contiguous
            and not gathered
            and not clamp_range
            and (periodic := self._load_periodic(buffer, offset, lanes))
        ):
            return periodic
        if not self.has_simd and not (
            is_contiguous and self._is_load_aligned(source, substitute_lane(offset, 0), lanes)
        ):
            return self._load_each_lane(source, offset, lanes)
        if is_contiguous and not clamp_range:
            return self._load_contiguous(source, substitute_lane(offset, 0), lanes)

        linear_offset, margins = self._linearize_offset(offset, lanes, masked=bool(clamp_range))
        first, stride = substitute_lane(linear_offset, 0), linear_offset.get_coefficient(LANE_NAME)
        lane_offsets = [
            substitute_lane(linear_offset, index) - first if stride is None else stride * index
            for index in range(lanes)
        ]
        if any(self.sizes.try_evaluate(lane_offset) is None for lane_offset in lane_offsets):
            return self._load_each_lane(source, offset, lanes)
        conditions = [self.emit_index(margin) >= 0 for margin in dict.fromkeys(margins)]
        if clamp_range:
            lowest, highest = (
                self._emit_address(source, first + extreme(lane_offsets, key=self.sizes), 1) for extreme in (min, max)
            )
            conditions += [lowest >= self.emit_index(clamp_range[0]), highest < self.emit_index(clamp_range[1])]
        if not conditions:
            return self._load_and_shuffle(source, first, lane_offsets)
        result = self.declare_variable("loaded", constant(0, buffer.dtype, lanes))
        with self.emit_if(reduce(operator.and_, conditions)):
            self.assign(result, self._load_and_shuffle(source, first, lane_offsets))
        with self.emit_else():
            self.assign(result, self._load_each_lane(source, offset, lanes))
        return result

    def _emit_address(self, source: _LoadSource, offset: Poly, lanes: int) -> Value:
        parts = [
            index if stride.constant == 1 else index * self.emit_index(stride) for index, stride in source.gathered
        ]
        if not parts:
            return self.emit_index(offset, lanes)
        constant_offset = Poly.of(max(0, offset.constant_term))
        return reduce(
            operator.add,
            [
                *parts,
                *(self.emit_index(part, lanes) for part in (offset - constant_offset, constant_offset) if part != ZERO),
            ],
        )

    def _load_each_lane(self, source: _LoadSource, offset: Poly, lanes: int) -> Value:
        address = self._emit_address(source, offset, lanes)
        if source.clamp_range:
            address = call(
                "clip", address, self.emit_index(source.clamp_range[0]), self.emit_index(source.clamp_range[1] - 1)
            )
        return load(source.buffer, address)

    def _is_load_aligned(self, source: _LoadSource, start: Poly, count: int) -> bool:
        return all(
            self._is_aligned(source.buffer, part, count) for part in (start, *(stride for _, stride in source.gathered))
        )

    def _load_contiguous(self, source: _LoadSource, start: Poly, count: int) -> Value:
        aligned = count > 1 and self._is_load_aligned(source, start, count)
        return load(source.buffer, self._emit_address(source, start, 1), count, aligned=aligned)

    def _load_and_shuffle(self, source: _LoadSource, first: Poly, lane_offsets: Sequence[Poly]) -> Value:
        """Load the elements at `first` plus each of `lane_offsets`, by shuffling contiguous vectors that cover them."""
        lanes, distances = len(lane_offsets), list(map(self.sizes, lane_offsets))
        if distances == list(range(lanes)):
            return self._load_contiguous(source, first, lanes)
        low, high = min(distances), max(distances)
        width, starts = min(lanes, floor_power_of_two(high + 1 - low)), dict[int, Poly]()
        for distance, lane_offset in sorted(zip(distances, lane_offsets, strict=True), key=operator.itemgetter(0)):
            if distance >= max(starts, default=low - width) + width:
                overlap = max(0, distance + width - 1 - high)
                starts[distance - overlap] = lane_offset - overlap
        if 2 * len(starts) > lanes:  # hardly fewer than a load for each lane
            return join([self._load_contiguous(source, first + lane_offset, 1) for lane_offset in lane_offsets])
        parts = {
            start: self.let("part", self._load_contiguous(source, first + lane_offset, width))
            for start, lane_offset in starts.items()
        }
        covering_starts = [max(start for start in starts if start <= distance) for distance in distances]
        return join(
            [
                parts[start].extract_lanes(distance - start)
                for start, distance in zip(covering_starts, distances, strict=True)
            ]
        )

    def _linearize_offset(self, offset: Poly, lanes: int, *, masked: bool) -> tuple[Poly, list[Poly]]:
        """Return `offset` as it is if no clamp or wrap-around falls inside the vector, and the margins that must then
        be >= 0.
        """
        margins: list[Poly] = []

        def linearize(atom: str) -> Poly:
            if not isinstance(atom, Opaque) or not depends_on_lane(atom):
                return Poly.of(atom)
            left, right = atom.left.map_atoms(linearize), atom.right.map_atoms(linearize)
            if atom.op in ("min", "max") and LANE_NAME in right.symbols:
                left, right = right, left
            stride, first, last = self.get_lane_stride(left), substitute_lane(left, 0), substitute_lane(left, lanes - 1)
            if not stride or LANE_NAME in right.symbols:
                return make_opaque(atom.op, left, right)
            minimum, maximum = (first, last) if stride > 0 else (last, first)
            if atom.op in ("min", "max"):
                margins.append(right - maximum if atom.op == "min" else minimum - right)
                return left
            divisor = self.sizes.try_evaluate(right)
            if not divisor:
                return make_opaque(atom.op, left, right)
            if masked:  # kernels divide as unsigned numbers
                margins.append(minimum)
            misalignment = first.constant_term % divisor
            if divisor < lanes and self.sizes.get_known_divisor(first - misalignment) % divisor == 0:
                rest = make_opaque(atom.op, LANE * stride + misalignment, Poly.of(divisor))
                return rest if atom.op == "%" else (first - misalignment) // right + rest
            if divisor < lanes * abs(stride):
                return make_opaque(atom.op, left, right)
            if stride != 1 or self.sizes.get_known_divisor(first) % lanes or divisor % lanes:
                margins.append(right - 1 - minimum % right - (maximum - minimum))
            return minimum // right if atom.op == "//" else minimum % right + (left - minimum)

        return offset.map_atoms(linearize), margins

    def _load_periodic(self, buffer: Buffer, offset: Poly, lanes: int) -> Value | None:
        """Load lanes that cycle through a few elements, as in a broadcast short row, by selecting among scalar
        loads.
        """
        varying = {atom for atoms, _ in offset.terms for atom in atoms if depends_on_lane(atom)}
        remainder = varying.pop() if len(varying) == 1 else None
        if (
            not isinstance(remainder, Opaque)
            or remainder.op != "%"
            or self.get_lane_stride(remainder.left) not in (1, -1)
        ):
            return None  # an element that no lane takes may lie outside the tensor
        period = remainder.right.constant
        if period is None or period > min(lanes, MAX_PERIOD):
            return None

        def load_element(phase: int) -> Value:
            return load(
                buffer, self.emit_index(offset.map_atoms(lambda atom: Poly.of(phase if atom == remainder else atom)))
            )

        result = load_element(0)
        for phase in range(1, period):
            result = where(self._emit_atom(remainder, lanes).eq(phase), load_element(phase), result)
        return result

    def store_vector(self, buffer: Buffer, offset: Poly, value: Value, lanes: int, *, streaming: bool = False) -> None:
        """Store `value` at `offset`. `streaming` hints that it will not be read again soon."""
        first, stride = substitute_lane(offset, 0), self.get_lane_stride(offset)
        aligned = self._is_aligned(buffer, first, lanes)
        if lanes > 1 and stride == 1 and (aligned or self.has_simd):
            self.add(Store(buffer, self.emit_index(first), value.broadcast(lanes), aligned, streaming and aligned))
        elif lanes > 1 and stride and self.has_simd:
            value, column = self.let("stored", value.broadcast(lanes)), offset.constant_term % stride
            if self._deferred_stores is not None:
                self._deferred_stores.setdefault((buffer, offset - column), {})[column] = value
                return
            for lane_index in range(lanes):
                self.store(
                    buffer, self.emit_index(substitute_lane(offset, lane_index)), value.extract_lanes(lane_index)
                )
        else:
            address = self.emit_index(offset, lanes)
            self.store(buffer, address, value.broadcast(address.lanes))

    @contextmanager
    def interleave_stores(self) -> Iterator[None]:
        """Defer the context's strided stores, and merge those that fill each other's gaps into contiguous vector
        stores.
        """
        deferred = self._deferred_stores = {}
        yield
        self._deferred_stores = None
        for (buffer, offset), columns in deferred.items():
            count, lanes = len(columns), next(iter(columns.values())).lanes
            if count != self.get_lane_stride(offset):
                for column, value in columns.items():
                    self.store_vector(buffer, offset + column, value, lanes)
                continue
            for start in range(0, count * lanes, lanes):
                value = join(
                    [
                        columns[element % count].extract_lanes(element // count)
                        for element in range(start, start + lanes)
                    ]
                )
                self.store_vector(buffer, substitute_lane(offset, 0) + start + LANE, value, lanes)

    def _is_aligned(self, buffer: Buffer, offset: Poly, lanes: int) -> bool:
        widest = lanes if self.has_simd else self.target.vector_bytes // buffer.dtype.itemsize
        return self.sizes.get_known_divisor(offset) % min(lanes, widest) == 0
