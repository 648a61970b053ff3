"""Attention on Hopper: persistent, warp-specialized, with TMA and `wgmma`. Two consumers own 64 queries each.

    producer warpgroup:  for each of the block's tiles: load its queries; for each visible key tile: load keys, values
    consumer warpgroups: for each of the block's tiles:
                             scores = queries @ first keys.T; online softmax
                             for each further key tile, taking turns at the tensor cores:
                                 start scores = queries @ keys.T; start totals += probabilities @ previous values
                                 wait for the scores; online softmax; wait for the totals; rescale them
                             totals += probabilities @ last values; the results

Invariant: a slot is released only after every `wgmma` that reads it has completed, and no register of a `wgmma` in
flight is accessed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kernelpost_compiler.analysis.attention import Attention
from kernelpost_compiler.backends.cuda import hopper_ptx
from kernelpost_compiler.backends.cuda.attention_fragments import (
    CHUNK_ELEMENTS,
    FragmentSoftmax,
    OperandMatrix,
    ProbabilityFormat,
    plan_operands,
)
from kernelpost_compiler.backends.cuda.barrier_ring import BarrierRing, RingCursor, release_slot
from kernelpost_compiler.backends.cuda.hopper_ptx import MBARRIER_BYTES, SWIZZLE_BYTES, WARPGROUP_SIZE, WGMMA_ROWS
from kernelpost_compiler.backends.cuda.ptx import make_shared_address
from kernelpost_compiler.backends.cuda.tensor_maps import MAX_TMA_ELEMENTS, TmaMatrix, describe_matrix
from kernelpost_compiler.backends.cuda.tiles import MMA_STEP
from kernelpost_compiler.integer_math import ceildiv, round_up
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.values import Address, Value, constant
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.attention import AttentionTemplate, QueryTile
from kernelpost_schemas.dtypes import DType

CONSUMER_COUNT = 2
SLOT_COUNT = 2
"""The tiles of keys, and of values, in shared memory."""
BOX_COLUMNS = SWIZZLE_BYTES // 2
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240
MAX_FRAGMENT_REGISTERS = 192
"""The registers that scores, probabilities and totals may take together."""
SCORE_REGISTERS = 32
"""Of those, the registers left to a score or mask expression that is more than a comparison of indices."""
MAX_IMBALANCE = 1.1
"""The largest ratio of the longest block to the mean at which blocks stay persistent."""


def can_use_wgmma(attention: Attention, lowering: LoweringContext) -> bool:
    """Return whether the queries fill more than one consumer, and TMA can address any packed operand."""
    sizes = lowering.sizes
    row_count = max(sizes(attention.queries.count), sizes(attention.key_count))
    width = round_up(max(sizes(attention.depth), sizes(attention.columns.count)), CHUNK_ELEMENTS)
    return (
        lowering.target.has_wgmma
        and len(attention.queries.names) == 1
        and sizes(attention.queries.count) > WGMMA_ROWS
        and sizes(attention.batch.count) * row_count * width < MAX_TMA_ELEMENTS
    )


class _Schedule(NamedTuple):
    """The blocks take turns to claim `run_length` consecutive tiles."""

    block_count: int
    run_length: int


class _OperandRing(NamedTuple):
    """The slots of one operand. Each is a row of boxes of `row_count` rows."""

    matrix: TmaMatrix
    barriers: BarrierRing
    address: Value
    row_count: int

    @property
    def box_bytes(self) -> int:
        return self.row_count * SWIZZLE_BYTES

    @property
    def slot_bytes(self) -> int:
        return ceildiv(self.matrix.column_count, BOX_COLUMNS) * self.box_bytes


class WgmmaAttention(AttentionTemplate):
    def __init__(
        self, group: Group, lowering: LoweringContext, attention: Attention, probability_format: ProbabilityFormat
    ) -> None:
        depth, width = (round_up(lowering.sizes(n), BOX_COLUMNS) for n in (attention.depth, attention.columns.count))
        tile_queries, tile_keys = CONSUMER_COUNT * WGMMA_ROWS, 128
        register_count = (width + tile_keys) // 2 + probability_format.term_count * tile_keys // 4
        if attention.score is not attention.dot or any(mask.region is None for mask in attention.masks):
            register_count += SCORE_REGISTERS
        tile_bytes = 2 * (tile_queries * depth + SLOT_COUNT * tile_keys * (depth + width))
        if register_count > MAX_FRAGMENT_REGISTERS or tile_bytes >= lowering.target.shared_bytes:
            tile_keys //= 2
        super().__init__(group, lowering, attention, tile_queries, tile_keys)
        self._format, self._width = probability_format, width
        self.weight_scale = 2.0**probability_format.exponent_offset

    def _describe_operand(self, operand: OperandMatrix) -> TmaMatrix | None:
        counts = self.sizes(operand.row_count), self.sizes(operand.column_count)
        return describe_matrix(operand.tensor, operand.offset, *counts, self.sizes)

    def emit(self) -> None:
        operands, unit_count = plan_operands(self, self._describe_operand), self.lowering.target.compute_units
        emitter = self.begin_kernel(unit_count)
        emitter.resident_blocks, self._schedule = 1, self._choose_schedule()
        shared = emitter.declare_array("shared", DType.UINT8, 0, "shared")
        base = emitter.declare_variable("base", constant(0, DType.INT32))
        emitter.add(make_shared_address(base, Address(shared.dtype, 1, shared, constant(0, DType.INT32))))
        self._rings, shared_bytes = self._lay_out_rings(operands, base)
        self._block, thread = emitter.emit_block_index(), emitter.emit_thread_index()
        warpgroup = emitter.declare_variable("warpgroup", self._emit_int32(thread // WARPGROUP_SIZE))
        emitter.add(hopper_ptx.make_warp_uniform(warpgroup))

        with emitter.emit_if(emitter.emit_less_than(thread, 1)):
            for ring in self._rings:
                ring.barriers.emit_init(CONSUMER_COUNT)
        emitter.add(Barrier())
        with emitter.emit_if(warpgroup.eq(0)):
            emitter.add(hopper_ptx.make_register_limit(PRODUCER_REGISTERS, is_increase=False))
            with emitter.emit_if(emitter.emit_less_than(thread, 1)):
                self._emit_producer()
        with emitter.emit_else():
            emitter.add(hopper_ptx.make_register_limit(CONSUMER_REGISTERS, is_increase=True))
            self._emit_consumer(
                emitter.let("consumer", warpgroup - 1), self.bind_index("thread", thread - WARPGROUP_SIZE)
            )
        self.finish_kernel(self._schedule.block_count, (CONSUMER_COUNT + 1) * WARPGROUP_SIZE, shared_bytes)

    def _choose_schedule(self) -> _Schedule:
        """Tiles that skip keys differ in cost. Pair them if that balances the blocks, or give each a block."""
        work_count, unit_count = self.sizes(self.work_count), self.lowering.target.compute_units
        if not self.skips_tiles or work_count <= unit_count:
            return _Schedule(min(work_count, unit_count), 1)
        has_whole_pairs = self.sizes(self.query_tile_count) % 2 == 0 and not self.has_chunks
        if has_whole_pairs and round_up(work_count // 2, unit_count) <= MAX_IMBALANCE * work_count / 2:
            return _Schedule(min(work_count // 2, unit_count), 2)
        return _Schedule(work_count, 1)

    def _emit_int32(self, poly: Poly) -> Value:
        return self.emitter.emit_index(poly).cast(DType.INT32)

    def _lay_out_rings(self, operands: list[OperandMatrix], base: Value) -> tuple[list[_OperandRing], int]:
        """Return the rings of the queries, keys and values, and their size. All barriers follow all slots."""
        shapes = [(self.tile_queries, 1), *[(self.tile_keys, SLOT_COUNT)] * 2]
        rings, byte_count = [], 0
        for operand, (row_count, slot_count) in zip(operands, shapes, strict=True):
            matrix = self._describe_operand(operand)
            assert matrix, f"TMA cannot copy the packed operand {operand.tensor.name}"
            rings.append(
                _OperandRing(matrix, BarrierRing(self.emitter, base, slot_count), base + byte_count, row_count)
            )
            byte_count += slot_count * rings[-1].slot_bytes
        for number, ring in enumerate(rings):
            rings[number] = ring._replace(
                barriers=BarrierRing(self.emitter, base + byte_count, ring.barriers.slot_count)
            )
            byte_count += 2 * ring.barriers.slot_count * MBARRIER_BYTES
        return rings, byte_count

    @contextmanager
    def _emit_tile_loop(self) -> Iterator[QueryTile]:
        emitter, (block_count, run_length) = self.emitter, self._schedule
        stride = self.sizes.define_size(f"{self.attention.root.name}.stride", block_count * run_length)
        first = self._block * run_length
        with emitter.emit_loop("turn", 0, (self.work_count - first).ceildiv(stride) * run_length, unroll=1) as turn:
            work_index = self.bind_index("work", first + turn // run_length * stride + turn % run_length)
            yield self.emit_tile(work_index, is_paired=run_length == 2)

    def _emit_producer(self) -> None:
        emitter = self.emitter
        queries, keys, values = ((ring, RingCursor(ring.barriers)) for ring in self._rings)
        with self._emit_tile_loop() as tile:

            def load_rows(ring: _OperandRing, cursor: RingCursor, first_row: Poly) -> None:
                barrier = cursor.acquire_empty_slot(ring.slot_bytes)
                tensor_map = ring.matrix.declare_map(emitter, ring.row_count)
                for box in range(ring.slot_bytes // ring.box_bytes):
                    target = ring.address + cursor.slot * ring.slot_bytes + box * ring.box_bytes
                    position = first_row, Poly.of(box * BOX_COLUMNS)
                    coordinates = ring.matrix.emit_coordinates(emitter, tile.batch_index, *position)
                    emitter.add(hopper_ptx.make_tma_load(target, tensor_map, coordinates, barrier))
                cursor.advance_slot()

            load_rows(*keys, tile.key_tiles.start * self.tile_keys)
            load_rows(*queries, tile.first_query)
            with emitter.emit_loop("tile", *tile.key_tiles, unroll=1) as key_tile:
                with emitter.emit_if(emitter.emit_less_than(key_tile + 1, tile.key_tiles.stop)):
                    load_rows(*keys, (key_tile + 1) * self.tile_keys)
                load_rows(*values, key_tile * self.tile_keys)

    def _emit_consumer(self, consumer: Value, thread: Poly) -> None:
        """`thread` counts the threads of both consumers from 0."""
        emitter, thread_count = self.emitter, CONSUMER_COUNT * WARPGROUP_SIZE
        queries, keys, values = (RingCursor(ring.barriers) for ring in self._rings)

        def release(cursor: RingCursor) -> None:
            release_slot(cursor.ring, cursor.slot, self._emit_int32(thread % WARPGROUP_SIZE))
            cursor.advance_slot()

        # Each consumer waits at a barrier of its own, where the other arrives once it has started its products.
        await_turn = hopper_ptx.make_named_barrier(consumer + 1, thread_count, waits=True)
        pass_turn = hopper_ptx.make_named_barrier(2 - consumer, thread_count, waits=False)
        with emitter.emit_if(consumer.eq(1)):
            emitter.add(pass_turn)
        with self._emit_tile_loop() as tile:
            softmax = FragmentSoftmax(self, self._format, tile, thread, self._width)
            queries.wait_until_full()
            keys.wait_until_full()
            self._start_scores(softmax, consumer, keys)
            emitter.add(hopper_ptx.make_wgmma_wait(0, softmax.scores))
            release(keys)
            softmax.emit_weights(tile.key_tiles.start * self.tile_keys)
            softmax.emit_probabilities()
            with emitter.emit_loop("tile", tile.key_tiles.start + 1, tile.key_tiles.stop, unroll=1) as key_tile:
                keys.wait_until_full()
                emitter.add(await_turn)
                self._start_scores(softmax, consumer, keys)
                self._start_totals(softmax, values)
                emitter.add(pass_turn)
                emitter.add(hopper_ptx.make_wgmma_wait(1, softmax.scores))
                release(keys)
                softmax.emit_weights(key_tile * self.tile_keys)
                emitter.add(hopper_ptx.make_wgmma_wait(0, softmax.totals))
                release(values)
                softmax.emit_probabilities()
            release(queries)
            self._start_totals(softmax, values)
            emitter.add(hopper_ptx.make_wgmma_wait(0, softmax.totals))
            release(values)
            softmax.emit_results()
            emitter.add(hopper_ptx.SYNC_WARP)
        with emitter.emit_if(consumer.eq(0)):  # consumes the other's last arrival
            emitter.add(await_turn)

    def _emit_descriptor(self, ring: _OperandRing, offset: Value) -> Value:
        return self.emitter.let("descriptor", hopper_ptx.make_matrix_descriptor(ring.address + offset, ring.box_bytes))

    def _start_scores(self, softmax: FragmentSoftmax, consumer: Value, cursor: RingCursor) -> None:
        emitter, (queries, keys, _), dtypes = self.emitter, self._rings, (self._format.dtype, self._format.dtype)
        left = self._emit_descriptor(queries, consumer * (WGMMA_ROWS * SWIZZLE_BYTES))
        right = self._emit_descriptor(keys, cursor.slot * keys.slot_bytes)
        emitter.add(hopper_ptx.FENCE_WGMMA)
        for column in range(0, queries.matrix.column_count, MMA_STEP):
            a, b = (
                descriptor + (column // BOX_COLUMNS * ring.box_bytes + column % BOX_COLUMNS * 2) // 16
                for descriptor, ring in ((left, queries), (right, keys))
            )
            accumulate = constant(int(column > 0), DType.INT32)
            emitter.add(hopper_ptx.make_wgmma(softmax.scores, a, b, dtypes, (False, False), accumulate))
        emitter.add(hopper_ptx.COMMIT_WGMMA)

    def _start_totals(self, softmax: FragmentSoftmax, cursor: RingCursor) -> None:
        emitter, values, dtypes = self.emitter, self._rings[2], (self._format.dtype, self._format.dtype)
        right = self._emit_descriptor(values, cursor.slot * values.slot_bytes)
        cursor.wait_until_full()
        pairs = [pair for term in softmax.probabilities for pair in term]
        emitter.add(hopper_ptx.make_wgmma_fence([*softmax.totals, *pairs]))
        for key in range(0, self.tile_keys, MMA_STEP):
            for term in softmax.probabilities:
                a, b = term[key // 4 :][:4], right + key * SWIZZLE_BYTES // 16
                emitter.add(hopper_ptx.make_wgmma(softmax.totals, a, b, dtypes, (False, True)))
        emitter.add(hopper_ptx.COMMIT_WGMMA)
