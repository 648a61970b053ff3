"""Loaders that move the tiles of a matmul operand from global memory to shared memory, and on into registers.

Invariant: a loader evaluates only elements of the operand. Rows past its edge repeat the last, and terms past k are
zero.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, override

from kernelpost_compiler.analysis.contraction import AxisGroup
from kernelpost_compiler.analysis.vector_access import is_uniform_condition, split_guards
from kernelpost_compiler.backends.cuda.ptx import MMA_DEPTH_BYTES, make_async_copy, make_ldmatrix, make_opaque_value
from kernelpost_compiler.backends.cuda.tile_sources import TileSource
from kernelpost_compiler.backends.cuda.tiles import CHUNK_BYTES, TILE_DEPTH_BYTES, BlockTile
from kernelpost_compiler.ir.exprs import index, zero
from kernelpost_compiler.ir.lanes import LANE, LANE_NAME, substitute_lane
from kernelpost_compiler.ir.poly import ZERO, Poly, flatten_index, get_atom_symbols, multiply_polys
from kernelpost_compiler.ir.tensor import Branch, Expr, Index, Read
from kernelpost_compiler.ir.values import Address, Value, Var, constant, join, ramp, where
from kernelpost_compiler.ir.walk import FreeSymbols, find_unconditional_nodes
from kernelpost_schemas.dtypes import DType

CHUNKS_PER_BANK_ROW = TILE_DEPTH_BYTES // CHUNK_BYTES
K_POSITION = "%k_position"
MAX_MASKED_TAPS = 32


class _Chunk(NamedTuple):
    """One of the chunks that the current thread loads in each step of k."""

    row: Poly
    column: Poly
    """`row` and `column` locate it in the tile in shared memory."""
    free_position: Poly
    """Its position along m or n in the source, limited to the last."""

    @property
    def row_bits(self) -> Poly:
        """`row % 8`, in a form that is the same for chunks a multiple of 8 rows apart."""
        return (self.row - self.row.constant_term // 8 * 8) % 8


class TileLoader(ABC):
    """The swizzled tile of one operand. A `slot` is the byte offset of one pipeline stage.

    A chunk's column is XORed with bits of its row, which avoids bank conflicts.
    """

    def __init__(self, tile: BlockTile, source: TileSource, size: int, tile_index: Poly, byte_offset: int) -> None:
        """The tile covers `size` free indices from `tile_index * size`, and starts at `byte_offset` in each slot."""
        self.tile, self.source, self.byte_offset = tile, source, byte_offset
        self.emitter, self.sizes = tile.matmul.emitter, tile.matmul.sizes
        self.depth = TILE_DEPTH_BYTES // source.value.dtype.itemsize
        self.chunks_per_row = CHUNKS_PER_BANK_ROW if source.is_k_contiguous else size // source.lanes
        threads, free_width = tile.shape.threads, 1 if source.is_k_contiguous else source.lanes
        self.chunks: list[_Chunk] = []
        for first in range(0, size * CHUNKS_PER_BANK_ROW, threads):
            row = tile.thread // self.chunks_per_row + first // self.chunks_per_row
            column = tile.thread % self.chunks_per_row
            position = tile_index * (size // free_width) + (row if source.is_k_contiguous else column)
            if self.sizes(source.axes.count) % size:
                position = position.min((source.axes.count - 1) // free_width)
            self.chunks.append(_Chunk(row, column, position))

    @abstractmethod
    def load_share(self, share: int, share_count: int, slot: Value, step: Poly) -> None:
        """Start loading one of `share_count` shares of the tile at k-step `step` into `slot`."""

    def load_fragment(
        self, registers: list[Var], slot: Value, free_index: Poly, part: int, halves: tuple[Poly, Poly]
    ) -> None:
        """Load 16 free indices by the depth of one `mma`. `halves` selects the quarter that this lane addresses."""
        lane_row, k_chunk = self.tile.thread % 8, halves[1] + part * (MMA_DEPTH_BYTES // CHUNK_BYTES)
        indices = (free_index // 8 + halves[0], k_chunk)
        row_block, column = indices if self.source.is_k_contiguous else reversed(indices)
        offset = self._emit_shared_offset(slot, row_block * 8 + lane_row, column, lane_row)
        self.emitter.add(make_ldmatrix(registers, self.tile.shared_address + offset, not self.source.is_k_contiguous))

    def _emit_shared_offset(self, slot: Value, row: Poly, column: Poly, row_bits: Poly) -> Value:
        """Return the byte offset of a chunk in shared memory. `row_bits` is `row % 8`."""

        def emit_int32(poly: Poly) -> Value:
            return self.emitter.emit_index(poly).cast(DType.INT32)

        swizzle = emit_int32(row_bits // max(1, CHUNKS_PER_BANK_ROW // self.chunks_per_row))
        row_offset = slot + emit_int32(row * self.chunks_per_row * CHUNK_BYTES + self.byte_offset)
        return row_offset + (emit_int32(column) ^ swizzle) * CHUNK_BYTES

    def _locate_along_k(self, chunk: _Chunk, step: Poly) -> tuple[Poly, list[Value]]:
        """Return the position of `chunk` along k, limited to the last, and any condition that it is in range."""
        source = self.source
        width = source.lanes if source.is_k_contiguous else 1
        position = step * (self.depth // width) + (chunk.column if source.is_k_contiguous else chunk.row)
        if self.sizes(source.k.count) % self.depth == 0:
            return position, []
        count = source.k.count.ceildiv(width)
        return position.min(count - 1), [self.emitter.emit_less_than(position, count)]

    def _emit_conjunction(self, conditions: Sequence[Value]) -> Value | None:
        return self.emitter.let("inside", reduce(operator.and_, conditions)) if conditions else None


class AsyncCopyLoader(TileLoader):
    """Loads a copyable source with `cp.async`, which fills the chunks that a guard excludes with zeros."""

    def __init__(self, tile: BlockTile, source: TileSource, size: int, tile_index: Poly, byte_offset: int) -> None:
        super().__init__(tile, source, size, tile_index, byte_offset)
        self._conditions, read = split_guards(source.value)
        assert isinstance(read, Read), "a copyable source must be a guarded read"
        self._read, self._tensor = read, tile.matmul.lowering.tensors[read.tensor]
        gathered = [subscript for subscript in read.indices if not isinstance(subscript, Index)]
        # A gathered index is checked, so it may be evaluated only where the guards hold.
        self._has_invariant_gathers = not self._conditions and all(
            FreeSymbols()[subscript].isdisjoint(source.k.names) for subscript in gathered
        )
        self._offsets = {chunk: self._hoist_offset(chunk) for chunk in self.chunks}
        self._taps = self._find_taps()
        other_variables = source.k.names[len(self._taps.names) :]
        self._tap_conditions = [
            condition
            for condition in self._conditions
            if self._taps.names and FreeSymbols()[condition].isdisjoint(other_variables)
        ]
        self._tap_masks = self._emit_tap_masks() if self._tap_conditions else {}

    def _find_taps(self) -> AxisGroup:
        """Return the outermost variables of k, as many as have few enough values for a bit mask."""
        k = self.source.k
        extents = (*k.outer, *k.inner)
        count = max(n for n in range(len(extents)) if self.sizes.count_elements(extents[:n]) <= MAX_MASKED_TAPS)
        return AxisGroup((), extents[:count], k.names[:count])

    def _emit_tap_masks(self) -> dict[_Chunk, Var]:
        """Evaluate the guards of each chunk once for each tap, so that the main loop only tests a bit."""
        emitter, matmul = self.emitter, self.tile.matmul
        masks = {chunk: emitter.declare_variable("taps", constant(0, DType.UINT32)) for chunk in self.chunks}
        with emitter.emit_loop("tap", 0, self._taps.count, unroll=1) as tap:
            for chunk, mask in masks.items():
                values = self._bind_first_lane(chunk, ZERO) | self._taps.bind_index(tap)
                conditions = [matmul.emit_operand(condition, values, 1) for condition in self._tap_conditions]
                emitter.assign(mask, mask | where(reduce(operator.and_, conditions), self._emit_tap_bit(tap), 0))
        return masks

    def _emit_tap_bit(self, tap: Poly) -> Value:
        return constant(1, DType.UINT32) << self.emitter.emit_index(tap).cast(DType.UINT32)

    def _emit_guards(self, chunk: _Chunk, values: dict[str, Poly]) -> list[Value]:
        guards = [
            self.tile.matmul.emit_operand(condition, values, 1)
            for condition in self._conditions
            if condition not in self._tap_conditions
        ]
        if self._tap_masks:
            tap = self.sizes.recombine_divmod(
                flatten_index((values[name] for name in self._taps.names), self._taps.inner)
            )
            guards.append((self._tap_masks[chunk] & self._emit_tap_bit(tap)).ne(0))
        return guards

    def _bind_first_lane(self, chunk: _Chunk, k_position: Poly) -> dict[str, Poly]:
        values = self.source.bind_chunk(chunk.free_position, k_position, self.sizes)
        return {name: substitute_lane(value, 0) for name, value in values.items()}

    def _hoist_offset(self, chunk: _Chunk) -> tuple[Value, Poly]:
        """Emit the part of the offset of `chunk` that is the same in all steps. Return it, and the other part."""
        matmul, emitter = self.tile.matmul, self.emitter
        values = matmul.batch | self.source.bind_chunk(chunk.free_position, Poly.of(K_POSITION), self.sizes)
        offset = substitute_lane(self.source.get_chunk_offset(self._read, values, matmul.lowering), 0)
        varying = Poly(
            {
                atoms: factor
                for atoms, factor in offset.terms
                if any(K_POSITION in get_atom_symbols(atom) for atom in atoms)
            }
        )
        invariant = emitter.emit_index(offset - varying + emitter.get_buffer(self._tensor)[1])
        if self._has_invariant_gathers:
            invariant = self._add_gathers(invariant, self._bind_first_lane(chunk, ZERO), None)
        return self._keep_in_register("origin", invariant), varying

    def _keep_in_register(self, hint: str, value: Value) -> Value:
        """Bind `value`. If k has several variables, stop the compiler from recomputing it at each use."""
        variable = self.emitter.declare_variable(hint, value)
        if self.source.k.outer:
            self.emitter.add(make_opaque_value(variable))
        return variable

    def _emit_step_offset(self, chunk: _Chunk, step: Poly) -> Value:
        """Return the part of the offset of `chunk` that varies with `step`. Chunks with the same one share it."""
        offset = self._offsets[chunk][1].substitute({K_POSITION: self._locate_along_k(chunk, step)[0]})
        key, cache = (self, offset), self.emitter.value_cache
        if key not in cache:
            cache[key] = self._keep_in_register("along_k", self.emitter.emit_index(offset))
        return cache[key]

    def begin_step(self, step: Poly) -> None:
        """Emit the index arithmetic that all shares of the tile at `step` have in common."""
        if self.source.is_k_contiguous:
            self._emit_step_offset(self.chunks[0], step)

    def _add_gathers(self, offset: Value, values: dict[str, Poly], is_inside: Value | None) -> Value:
        emitter = self.emitter
        for axis, subscript in enumerate(self._read.indices):
            if not isinstance(subscript, Index):
                position = emitter.declare_variable("gathered", constant(0, emitter.index_type))
                with emitter.emit_if(is_inside):
                    emitter.assign(position, self.tile.matmul.emit_operand(subscript, values, 1).cast(position.dtype))
                offset += position * emitter.emit_index(multiply_polys(self._tensor.shape[axis + 1 :]))
        return offset

    @override
    def load_share(self, share: int, share_count: int, slot: Value, step: Poly) -> None:
        emitter, (buffer, _) = self.emitter, self.emitter.get_buffer(self._tensor)
        for chunk in self.chunks[share::share_count]:
            k_position, conditions = self._locate_along_k(chunk, step)
            values = self._bind_first_lane(chunk, k_position)
            is_inside = self._emit_conjunction(conditions + self._emit_guards(chunk, values))
            offset = self._offsets[chunk][0] + self._emit_step_offset(chunk, step)
            if not self._has_invariant_gathers:
                offset = self._add_gathers(offset, values, is_inside)
            byte_count = constant(CHUNK_BYTES, DType.INT32)
            if is_inside:
                byte_count = where(is_inside, byte_count, 0)
                offset = where(is_inside, offset, 0) if self._conditions else offset
            target = self.tile.shared_address + self._emit_shared_offset(slot, chunk.row, chunk.column, chunk.row_bits)
            emitter.add(make_async_copy(target, Address(buffer.dtype, 1, buffer, offset), byte_count))


class _PendingChunk(NamedTuple):
    """A chunk whose reads have been started, and whose value is still to be computed."""

    value: Expr
    is_inside: Value | None
    reads: dict[Expr, Value]


class ExpressionLoader(TileLoader):
    """Evaluates any source into registers and stores it. A share's reads precede its arithmetic, so they overlap."""

    def __init__(self, tile: BlockTile, source: TileSource, size: int, tile_index: Poly, byte_offset: int) -> None:
        super().__init__(tile, source, size, tile_index, byte_offset)
        self._shared = self.emitter.declare_array("tile", source.value.dtype, 0, "shared")

    @override
    def load_share(self, share: int, share_count: int, slot: Value, step: Poly) -> None:
        emitter, source = self.emitter, self.source
        if source.has_aligned_rows(self.tile.matmul.lowering):
            chunks = [] if share else self.chunks
        else:  # each element has its own address and register, so a whole tile would spill
            chunks = self.chunks[share::share_count]
        for chunk, pending in [(chunk, self._start_chunk(chunk, step)) for chunk in chunks]:
            original_overrides, emitter.overrides = emitter.overrides, emitter.overrides | pending.reads
            result = self._emit_guarded(pending.value, source.lanes, pending.is_inside)
            emitter.overrides = original_overrides
            if source.is_k_contiguous and self.sizes(source.k.count) % source.lanes:
                remaining = emitter.emit_index(source.k.count - step * self.depth - chunk.column * source.lanes)
                result = where(ramp(remaining.dtype, source.lanes) < remaining, result, 0)
            offset = self._emit_shared_offset(slot, chunk.row, chunk.column, chunk.row_bits)
            emitter.store(self._shared, offset >> (result.dtype.itemsize - 1), result, aligned=True)

    def _start_chunk(self, chunk: _Chunk, step: Poly) -> _PendingChunk:
        source, (k_position, conditions) = self.source, self._locate_along_k(chunk, step)
        values = source.bind_chunk(chunk.free_position, k_position, self.sizes)
        guards, value = split_guards(source.substitute_chunk(source.value, values, self.sizes))
        for guard in reversed(guards):
            if is_uniform_condition(guard, source.lanes, self.sizes):
                conditions.append(self.tile.matmul.emit_operand(guard, {LANE_NAME: ZERO}, 1))
            else:
                value = Branch(value.dtype, guard, value, zero(value.dtype))
        is_inside = self._emit_conjunction(conditions)
        reads = [node for node in find_unconditional_nodes(value) if isinstance(node, Read)]
        return _PendingChunk(
            value, is_inside, {read: loaded for read in reads if (loaded := self._try_preload(read, is_inside))}
        )

    def _try_preload(self, read: Read, is_inside: Value | None) -> Value | None:
        """Load each distinct element of `read` once. Return None if its lanes are gathered."""
        lanes, varying = self.source.lanes, [item for item in read.indices if LANE_NAME in FreeSymbols()[item]]
        if not varying:
            return self._emit_guarded(read, 1, is_inside)
        if not all(isinstance(subscript, Index) for subscript in varying):
            return None
        last = read.indices[-1]
        if varying == [last] and isinstance(last, Index):
            first = substitute_lane(last.poly, 0)
            for repeats in (2, 4, 8):  # several elements are packed into each that is read
                if last.poly - first == LANE // repeats and repeats < lanes:
                    distinct = replace(read, indices=(*read.indices[:-1], index(first + LANE)))
                    loaded = self._emit_guarded(distinct, lanes // repeats, is_inside)
                    return self.emitter.let("lanes", join([loaded.extract_lanes(i // repeats) for i in range(lanes)]))
        return self._emit_guarded(read, lanes, is_inside)

    def _emit_guarded(self, expr: Expr, lanes: int, is_inside: Value | None) -> Value:
        """Return `expr`, which is in terms of `LANE`, or zero without evaluating it unless `is_inside`."""
        emitter = self.emitter
        result = emitter.declare_variable("loaded", constant(0, expr.dtype, lanes))
        with emitter.emit_if(is_inside):
            emitter.assign(result, self.tile.matmul.emit_operand(expr, {LANE_NAME: LANE}, lanes))
        return result
