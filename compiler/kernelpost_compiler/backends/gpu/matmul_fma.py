"""The matmul template for any GPU and any type: shared-memory tiles, register tiles and FMA.

  load the first tiles of a and b into registers
  for step in k:
      store them to one of two shared buffers; barrier; load the next tiles
      for term in the tile: sums += outer(a[term], b[term])
  the epilogue

Invariant: terms past the end of k are zero, and a long float sum is added up in blocks of `BLOCK_TERMS`.
"""

import math

from kernelpost_compiler.analysis.contraction import Operand
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.lanes import LANE, get_lane_index
from kernelpost_compiler.ir.poly import ZERO, Poly, unflatten_index
from kernelpost_compiler.ir.values import Buffer, Value, Var, constant, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.matmul import MatmulTemplate, multiply_add
from kernelpost_compiler.templates.selection import match_group_contraction

THREADS_PER_SIDE = 16
THREADS = THREADS_PER_SIDE * THREADS_PER_SIDE
BLOCK_TERMS = 2048
"""A long float sum is added up in blocks of this many terms."""
QUAD = 4
"""A thread owns squares of this side, one in each 64 by 64 quarter of the block's tile."""


class _TileLoader:
    """Moves the tiles of one operand from global memory, through registers, into two alternating k-major buffers."""

    def __init__(self, matmul: FmaMatmul, operand: Operand, name: str, size: int, tile: Poly) -> None:
        self.matmul, self.emitter, self.operand, self.size, self.tile = matmul, matmul.emitter, operand, size, tile
        self.pitch, depth = size + QUAD, matmul.depth
        self.shared = self.emitter.declare_array(name, matmul.contraction.dtype, 2 * depth * self.pitch, "shared")
        along = matmul.k if operand.is_k_contiguous else operand.axes
        self.lanes = math.gcd(min(QUAD, size * depth // THREADS), matmul.sizes(along.width))
        start = constant(0, matmul.contraction.dtype, self.lanes)
        self.held: list[Var] = [
            self.emitter.declare_variable(f"{name}.next", start) for _ in range(size * depth // (self.lanes * THREADS))
        ]

    def _get_tile_position(self, item: int) -> tuple[Poly, Poly]:
        """Return the k index and the free index of this thread's `item` in the tile. The contiguous one counts
        vectors.
        """
        vector_index = self.matmul.thread + item * THREADS
        if not self.operand.is_k_contiguous:
            return vector_index // (self.size // self.lanes), vector_index % (self.size // self.lanes)
        # A warp takes 8 terms of each of its lines: whole sectors to load, and distinct banks to store to.
        vectors_per_row = min(8, self.matmul.depth) // self.lanes
        return vector_index // (
            vectors_per_row * self.size
        ) * vectors_per_row + vector_index % vectors_per_row, vector_index // vectors_per_row % self.size

    def load_global(self, step: Poly) -> None:
        """Load this thread's part of the tile at `step` into registers."""
        matmul, axes, k = self.matmul, self.operand.axes, self.matmul.k
        k_lanes, free_lanes = (self.lanes, 1) if self.operand.is_k_contiguous else (1, self.lanes)
        for item, register in enumerate(self.held):
            term, free_index = self._get_tile_position(item)
            term, term_count = step * (matmul.depth // k_lanes) + term, k.count // k_lanes
            free_index = (self.tile * (self.size // free_lanes) + free_index).min(axes.count // free_lanes - 1)
            is_ragged = matmul.sizes(k.count) % matmul.depth != 0
            values = k.bind_vector(term.min(term_count - 1) if is_ragged else term, k_lanes) | axes.bind_vector(
                free_index, free_lanes
            )
            value = matmul.emit_operand(self.operand.value, values, self.lanes)
            self.emitter.assign(
                register, where(self.emitter.emit_less_than(term, term_count), value, 0) if is_ragged else value
            )

    def store_shared(self, buffer_index: Poly) -> None:
        for item, register in enumerate(self.held):
            term, free_index = self._get_tile_position(item)
            if self.operand.is_k_contiguous:
                term = term * self.lanes + get_lane_index(self.lanes)
            else:
                free_index = free_index * self.lanes + get_lane_index(self.lanes)
            self.emitter.store_vector(
                self.shared, (buffer_index * self.matmul.depth + term) * self.pitch + free_index, register, self.lanes
            )

    def load_quads(self, buffer_index: Poly, term: Poly, rank: Poly) -> list[Value]:
        """Load this thread's operands for one `term` from shared memory."""
        start = (buffer_index * self.matmul.depth + term) * self.pitch + rank * QUAD + LANE
        vectors = [
            self.emitter.load_vector(self.shared, start + offset, QUAD)
            for offset in range(0, self.size, THREADS_PER_SIDE * QUAD)
        ]
        return [self.emitter.let("quad", quad) for quad in vectors]


class FmaMatmul(MatmulTemplate):
    def emit(self) -> None:
        lowering, sizes, dtype = self.lowering, self.sizes, self.contraction.dtype
        counts = [sizes(axes.count) for axes in (self.m, self.n, self.contraction.batch)]
        fills_device = ceildiv(counts[0], 128) * ceildiv(counts[1], 128) * counts[2] >= lowering.target.compute_units
        sides = (64, 128) if dtype.itemsize == 4 else (64,)
        height, width = (
            lowering.get_tuning_parameter(self.stage, name, sides[-1] if fills_device and count > 64 else 64, sides)
            for name, count in zip(("height", "width"), counts, strict=False)
        )
        depths = [
            depth
            for depth in (8, 16)
            if 2 * depth * (height + width + 2 * QUAD) * dtype.itemsize <= min(lowering.target.shared_bytes, 48 * 1024)
        ] or [4]
        self.depth = lowering.get_tuning_parameter(
            self.stage, "depth", depths[0 if height * width > 8192 else -1], depths
        )

        emitter = self.begin_kernel()
        emitter.resident_blocks = 2 if dtype.itemsize == 4 and self.depth == 8 else 0
        tiles = (self.contraction.batch.count, self.m.count.ceildiv(height), self.n.count.ceildiv(width))
        batch, tile_row, tile_column = unflatten_index(emitter.emit_block_index(), tiles)
        self.batch, self.thread = self.contraction.batch.bind_position(batch, ZERO), emitter.emit_thread_index()
        # A warp is 4 threads down by 8 across, so that it reads few distinct words of either tile.
        row_rank, column_rank = (
            self.thread // 64 * 4 + self.thread // 8 % 4,
            self.thread // 32 % 2 * 8 + self.thread % 8,
        )
        a, b = (
            _TileLoader(self, self.contraction.a, "a", height, tile_row),
            _TileLoader(self, self.contraction.b, "b", width, tile_column),
        )
        sums = [
            [emitter.declare_variable("sum", constant(0, dtype, QUAD)) for _ in range(width // 64)]
            for _ in range(height // THREADS_PER_SIDE)
        ]

        steps = self.k.count.ceildiv(self.depth)
        a.load_global(ZERO)
        b.load_global(ZERO)
        limit = BLOCK_TERMS if self.stage.name in lowering.partial_results else 2 * BLOCK_TERMS
        lengths = [BLOCK_TERMS // self.depth] if dtype.is_float and sizes(self.k.count) > limit else []
        results = emitter.declare_array("results", dtype, height * width // THREADS)
        totals = emitter.declare_array("totals", dtype, results.length) if lengths else results
        flat_sums = [total for line in sums for total in line]

        def store_sums() -> None:
            for position, total in enumerate(flat_sums):
                emitter.store_vector(results, LANE + position * QUAD, total, QUAD)

        def add_sums_to_totals() -> None:
            store_sums()
            with emitter.emit_loop(
                "slot", 0, results.length, unroll=1
            ) as slot:  # rolled, to keep `totals` out of registers
                emitter.store_vector(
                    totals, slot, emitter.load_vector(totals, slot, 1) + emitter.load_vector(results, slot, 1), 1
                )
            for total in flat_sums:
                emitter.assign(total, constant(0, dtype))

        if lengths:
            with emitter.emit_loop("slot", 0, results.length, unroll=1) as slot:
                emitter.store_vector(totals, slot, constant(0, dtype), 1)
        with emitter.emit_loop("step", 0, steps) as step:
            a.store_shared(step % 2)
            b.store_shared(step % 2)
            emitter.add(Barrier())
            with emitter.emit_if(emitter.emit_less_than(step + 1, steps)):
                a.load_global(step + 1)
                b.load_global(step + 1)
            with emitter.emit_loop("term", 0, self.depth, unroll=0) as term:
                left = [
                    emitter.let("a", quad.extract_lanes(offset))
                    for quad in a.load_quads(step % 2, term, row_rank)
                    for offset in range(QUAD)
                ]
                right = b.load_quads(step % 2, term, column_rank)
                for factor, line in zip(left, sums, strict=True):
                    for total, quad in zip(line, right, strict=True):
                        emitter.assign(total, multiply_add(factor, quad, total))
            if lengths:
                with emitter.emit_if(emitter.emit_index((steps - 1 - step) % lengths[0]).eq(0)):
                    add_sums_to_totals()
        if not lengths:
            store_sums()
        self._emit_epilogue(
            sums, totals, tile_row * height + row_rank * QUAD, tile_column * (width // QUAD) + column_rank
        )
        emitter.finish_kernel(sizes.count_elements(tiles), THREADS)

    def _emit_epilogue(self, sums: list[list[Var]], results: Buffer, top: Poly, first_quad: Poly) -> None:
        emitter, load_quads = self.emitter, len(sums[0])
        lanes = math.gcd(QUAD, self.sizes(self.n.width))
        with emitter.emit_loop(
            "part", 0, results.length // lanes, unroll=1 if self.contraction.is_zero_padded or lanes == 1 else 0
        ) as part:
            row, quad, within = unflatten_index(part, (Poly.of(len(sums)), Poly.of(load_quads), Poly.of(QUAD // lanes)))
            row = top + row // QUAD * (THREADS_PER_SIDE * QUAD) + row % QUAD
            vector = (first_quad + quad * THREADS_PER_SIDE) * (QUAD // lanes) + within
            self.emit_results_if_in_bounds(
                row, vector, emitter.load_vector(results, part * lanes + get_lane_index(lanes), lanes)
            )


def try_fma_matmul(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group` if it starts with a contraction."""
    if contraction := match_group_contraction(group, lowering):
        FmaMatmul(group, lowering, contraction).emit()
    return contraction is not None
