"""The Hopper matmul for 8-, 16- and 32-bit operands: persistent, warp-specialized, with TMA and `wgmma`.

    producer warpgroup:  for each of the block's tiles, for each step of k:
                             wait for an empty slot; start the TMA loads that fill it
    consumer warpgroups: for each of the block's tiles:
                             for each step of k: wait for a full slot; start 4 wgmma; release the previous slot
                             the epilogue, while the producer already loads the next tile

Products that share their left operand, as in `silu(X @ G.T) * (X @ U.T)`, lie side by side in one tile.

Invariant: a slot is released only after every `wgmma` that reads it has completed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kernelpost_compiler.analysis.contraction import Contraction, Operand
from kernelpost_compiler.backends.cuda import hopper_ptx
from kernelpost_compiler.backends.cuda.barrier_ring import BarrierRing, RingCursor, release_slot
from kernelpost_compiler.backends.cuda.fast_products import make_fast_note
from kernelpost_compiler.backends.cuda.float32_split import (
    OPERAND_SCALE,
    get_term_pairs,
    is_worth_splitting,
    require_finite_results,
    split_into_terms,
)
from kernelpost_compiler.backends.cuda.hopper_ptx import SWIZZLE_BYTES, WARPGROUP_SIZE, WGMMA_DEPTH_BYTES, WGMMA_ROWS
from kernelpost_compiler.backends.cuda.operand_plans import exceeds_im2col_limit, should_avoid_packing
from kernelpost_compiler.backends.cuda.ptx import make_shared_address
from kernelpost_compiler.backends.cuda.tensor_maps import MAX_TMA_ELEMENTS
from kernelpost_compiler.backends.cuda.wgmma_epilogue import (
    STAGING_BUFFER_BYTES,
    WARP_ROWS,
    TmaEpilogue,
    WarpResults,
    describe_result,
    emit_direct_epilogue,
)
from kernelpost_compiler.backends.cuda.wgmma_operands import (
    BOX_BYTES,
    WgmmaOperand,
    convert_operand_types,
    describe_in_place,
    get_stored_value,
    pack_operand,
)
from kernelpost_compiler.backends.cuda.wgmma_tiles import WGMMA_TILES, WgmmaTile
from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.poly import ZERO, Poly, unflatten_index
from kernelpost_compiler.ir.tensor import Expr, Stage
from kernelpost_compiler.ir.values import Address, Buffer, Value, constant, join, load
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.matmul import MatmulTemplate
from kernelpost_compiler.templates.selection import match_group_contraction
from kernelpost_schemas.dtypes import DType

TILE_GROUP_ROWS = 16
"""Consecutive tiles cover this many tile rows before the next column, so that blocks share operands in L2."""
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""With two consumers, the producer gives up the registers that it does not need."""
MAX_SPLIT_WIDTH = 128
"""The widest tile whose two sets of totals fit the registers."""
FAST_ACTIONS = {
    DType.FLOAT32: "rounded both operands to TF32",
    **dict.fromkeys((DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2), "used the tensor cores' short fp8 accumulator"),
}
"""The operand types that `wgmma` gets only under `precision: "fast"`, and what each costs."""


def try_wgmma_matmul(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group` if it starts with a contraction that `wgmma` can compute."""
    contraction = match_group_contraction(group, lowering)
    if not contraction:
        return False
    converted = convert_operand_types(contraction, lowering)
    is_split = False
    if not converted and lowering.f16 == "native" and contraction.dtype is DType.FLOAT32:
        default = is_worth_splitting(contraction, lowering.sizes)
        is_split = bool(lowering.get_tuning_parameter(contraction.stage, "split_float32", int(default), (0, 1)))
    if not converted and not is_split:
        return False
    contraction = converted or require_finite_results(contraction)
    for operand in (contraction.a, contraction.b):
        packed_size = lowering.sizes(contraction.batch.count * operand.axes.count * (contraction.k.count + 16))
        is_too_large = 2 * packed_size >= MAX_TMA_ELEMENTS or exceeds_im2col_limit(operand, contraction, lowering)
        if is_too_large and (is_split or not describe_in_place(contraction, operand, lowering)):
            return False
        is_packed = not is_split and not describe_in_place(contraction, operand, lowering)
        if is_packed and should_avoid_packing(operand, contraction, lowering):
            return False
    WgmmaMatmul(group, lowering, [contraction], is_split=is_split).emit()
    return True


class WgmmaMatmul(MatmulTemplate):
    """Computes `products`, which are the first stages of `group` and share their left operand.

    If `is_split`, each step of k multiplies several pairs of bfloat16 terms. Their sum is added to a second set of
    totals by ordinary additions, because the tensor cores' own truncate.
    """

    def __init__(
        self, group: Group, lowering: LoweringContext, products: Sequence[Contraction], *, is_split: bool = False
    ) -> None:
        super().__init__(group, lowering, products[0])
        self._packed: list[Stage] = []
        self._is_split, self._product_count = is_split, len(products)
        a, b = self.contraction.a, self.contraction.b
        if is_split:
            a_terms, b_terms = ([self._pack(each, term) for term in split_into_terms(each.value)] for each in (a, b))
            passes = [(a_terms[i], [b_terms[j]]) for i, j in get_term_pairs(len(a_terms), len(b_terms))]
        else:
            passes = [(self._plan_operand(products[0], a), [self._plan_operand(each, each.b) for each in products])]
        self._passes = passes
        """The left operand and the right operands of each slot that one step of k fills."""
        self._a, self._b = passes[0][0], passes[0][1][0]
        self._depth = SWIZZLE_BYTES // self._a.dtype.itemsize
        self._step_count = self.k.count.ceildiv(self._depth)
        self._tile = self._choose_tile()
        self._result_width = self._tile.width // len(products)
        if action := FAST_ACTIONS.get(self._a.dtype):
            lowering.notes += [make_fast_note(product.stage, action) for product in products]

    def _plan_operand(self, product: Contraction, operand: Operand) -> WgmmaOperand:
        return describe_in_place(product, operand, self.lowering) or self._pack(operand, get_stored_value(operand))

    def _pack(self, operand: Operand, value: Expr) -> WgmmaOperand:
        packed = pack_operand(self, operand, value)
        assert isinstance(packed.matrix.tensor, Stage)
        self._packed.append(packed.matrix.tensor)
        return packed

    def _choose_tile(self) -> WgmmaTile:
        sizes, units = self.sizes, self.lowering.target.compute_units
        extents = sizes(self.contraction.batch.count), sizes(self.m.count), sizes(self.n.count) * self._product_count
        candidates = [
            index
            for index, tile in enumerate(WGMMA_TILES)
            if tile.width % (WGMMA_ROWS * self._product_count) == 0
            and tile.cluster_size <= units
            and (tile.width <= MAX_SPLIT_WIDTH or not self._is_split)
        ]
        default = min(
            candidates,
            key=lambda i: WGMMA_TILES[i].estimate_cycles(*extents, sizes(self._step_count) * len(self._passes), units),
        )
        return WGMMA_TILES[self.lowering.get_tuning_parameter(self.stage, "wgmma_tile", default, candidates)]

    def emit(self) -> None:
        emitter, tile = self.begin_kernel(*self._packed, are_fused=self._is_split), self._tile
        emitter.resident_blocks, emitter.cluster_size = 1, tile.cluster_size
        shared = emitter.declare_array("shared", DType.UINT8, 0, "shared")
        self._base = emitter.declare_variable("base", constant(0, DType.INT32))
        emitter.add(make_shared_address(self._base, Address(shared.dtype, 1, shared, constant(0, DType.INT32))))
        self._staging_offset = tile.slot_count * tile.slot_bytes
        self._ring = BarrierRing(emitter, self._base + (self._staging_offset + tile.staging_bytes), tile.slot_count)
        self._block, thread = emitter.emit_block_index(), emitter.emit_thread_index()
        warp_variable = emitter.declare_variable("warp", emitter.emit_index(thread // WARP_SIZE).cast(DType.INT32))
        emitter.add(hopper_ptx.make_warp_uniform(warp_variable))
        warp, producer_warp_count = emitter.bind_symbol("warp", warp_variable), WARPGROUP_SIZE // WARP_SIZE

        with emitter.emit_if(emitter.emit_less_than(thread, 1)):
            self._ring.emit_init(tile.consumer_count * tile.cluster_size)
        emitter.add(hopper_ptx.SYNC_CLUSTER if tile.cluster_size > 1 else Barrier())
        with emitter.emit_if(emitter.emit_less_than(warp, producer_warp_count)):
            if tile.consumer_count > 1:
                emitter.add(hopper_ptx.make_register_limit(PRODUCER_REGISTERS, is_increase=False))
            with emitter.emit_if(emitter.emit_less_than(thread, 1)):
                self._emit_producer()
        with emitter.emit_else():
            if tile.consumer_count > 1:
                emitter.add(hopper_ptx.make_register_limit(CONSUMER_REGISTERS, is_increase=True))
            self._emit_consumer(emitter.bind_symbol("warp", warp_variable - producer_warp_count), thread)
        if tile.cluster_size > 1:  # a block must outlive the arrivals that its partner sends it
            emitter.add(hopper_ptx.SYNC_CLUSTER)
        cluster_count = min(self.sizes.count_elements(self._get_grid()), self._get_max_cluster_count())
        emitter.finish_kernel(cluster_count * tile.cluster_size, tile.threads, tile.shared_bytes)

    def _get_max_cluster_count(self) -> int:
        return self.lowering.target.compute_units // self._tile.cluster_size

    def _get_grid(self) -> tuple[Poly, ...]:
        """Return the extents that number the clusters' tiles: batches, groups of rows, columns, rows in a group."""
        cluster_rows = self.m.count.ceildiv(self._tile.height * self._tile.cluster_size)
        group_rows = math.gcd(TILE_GROUP_ROWS // self._tile.cluster_size, self.sizes(cluster_rows))
        columns = self.n.count.ceildiv(self._result_width)
        return self.contraction.batch.count, cluster_rows // group_rows, columns, Poly.of(group_rows)

    @contextmanager
    def _emit_tile_loop(self) -> Iterator[tuple[Poly, Poly, Poly]]:
        """Loop over this block's tiles, and yield the batch, the first row and the first column of each."""
        emitter, tile, grid = self.emitter, self._tile, self._get_grid()
        first, stop = self._block // tile.cluster_size, grid[0] * grid[1] * grid[2] * grid[3]
        with emitter.emit_loop("tile", first, stop, self._get_max_cluster_count(), unroll=1) as index:
            batch, row_group, column, row_in_group = unflatten_index(index, grid)
            row = (row_group * grid[3] + row_in_group) * tile.cluster_size + self._block % tile.cluster_size
            row, column = (emitter.bind_symbol("tile", emitter.emit_index(poly)) for poly in (row, column))
            yield batch, row * tile.height, column * self._result_width

    def _emit_producer(self) -> None:
        cursor = RingCursor(self._ring)
        with self._emit_tile_loop() as origin, self.emitter.emit_loop("step", 0, self._step_count, unroll=1) as step:
            for a, right_operands in self._passes:
                self._fill_slot(cursor, a, right_operands, origin, step)
                cursor.advance_slot()

    def _fill_slot(
        self,
        cursor: RingCursor,
        a: WgmmaOperand,
        right_operands: Sequence[WgmmaOperand],
        origin: tuple[Poly, Poly, Poly],
        step: Poly,
    ) -> None:
        """Start loading the operands' boxes at `step`, for the tile at the batch, row and column `origin`."""
        emitter, tile, (batch, row, column) = self.emitter, self._tile, origin
        barrier = cursor.acquire_empty_slot(tile.slot_bytes)
        slot = emitter.let("target", self._base + cursor.slot * tile.slot_bytes)

        def load_box(box: int, operand: WgmmaOperand, free_index: Poly, block_count: int) -> None:
            position = operand.get_position(batch, free_index, step * self._depth)
            coordinates = operand.matrix.emit_coordinates(emitter, batch, *position)
            tensor_map, target = operand.matrix.declare_map(emitter, WGMMA_ROWS), slot + box * BOX_BYTES
            emitter.add(hopper_ptx.make_tma_load(target, tensor_map, coordinates, barrier, block_count))

        for box in range(tile.consumer_count):
            load_box(box, a, row + box * WGMMA_ROWS, 1)
        for box in range(tile.width // WGMMA_ROWS):
            product, first = divmod(box * WGMMA_ROWS, self._result_width)
            # The blocks of a cluster take turns to load a box for all of them.
            is_own_box = emitter.emit_index(self._block % tile.cluster_size).eq(box % tile.cluster_size)
            with emitter.emit_if(is_own_box if tile.cluster_size > 1 else None):
                load_box(tile.consumer_count + box, right_operands[product], column + first, tile.cluster_size)

    def _emit_consumer(self, warp: Poly, thread: Poly) -> None:
        """`warp` counts the consumers' warps from 0."""
        emitter, cursor, lane = self.emitter, RingCursor(self._ring), thread % WARP_SIZE
        totals = emitter.declare_array("totals", self.contraction.dtype, self._tile.width // 2)
        height, width, tma_epilogue = self._tile.height * self._tile.cluster_size, self._result_width, None
        has_partial_tiles = bool(self.sizes(self.m.count) % height or self.sizes(self.n.count) % width)
        if matrix := describe_result(self, width):
            offset = emitter.emit_index(self._staging_offset + warp * 2 * STAGING_BUFFER_BYTES).cast(DType.INT32)
            tma_epilogue = TmaEpilogue(self, matrix, self._base, offset)
        with self._emit_tile_loop() as (batch, row, column):
            emit_sum = partial(self._emit_main_loop, cursor, warp // 4, thread % WARPGROUP_SIZE)
            if self._is_split:
                self._emit_split_sum(emit_sum, totals)
            else:
                emit_sum(totals, self._step_count)
            self.batch = self.contraction.batch.bind_position(batch, ZERO)
            select_totals = partial(self._select_totals, totals)
            results = WarpResults(batch, row + warp * WARP_ROWS, column, width, has_partial_tiles, lane, select_totals)
            if tma_epilogue:
                tma_epilogue.emit_tile(results)
            else:
                emit_direct_epilogue(self, results)
        if tma_epilogue:
            tma_epilogue.emit_final_wait(lane)

    def _emit_split_sum(self, emit_sum: Callable[[Buffer, Poly], None], totals: Buffer) -> None:
        """Sum each step's pairs of terms on the tensor cores, and the steps into `totals` with rounding to nearest."""
        emitter = self.emitter
        step_totals = emitter.declare_array("step_totals", totals.dtype, totals.length)

        def update_totals(get_value: Callable[[Value], Value]) -> None:
            with emitter.emit_for("register", 0, totals.length, unroll=0) as index:
                emitter.store(totals, index, get_value(index))

        update_totals(lambda index: constant(0, totals.dtype))
        with emitter.emit_loop("step", 0, self._step_count, unroll=1):
            emit_sum(step_totals, Poly.of(len(self._passes)))
            update_totals(lambda index: load(totals, index) + load(step_totals, index))
        update_totals(lambda index: load(totals, index) * OPERAND_SCALE**-2)

    def _emit_main_loop(self, cursor: RingCursor, consumer: Poly, thread: Poly, totals: Buffer, count: Poly) -> None:
        """Set `totals` to the sum over the next `count` slots. One's `wgmma` stay in flight while the next's start."""
        emitter, tile, a, b = self.emitter, self._tile, self._a, self._b
        registers = [load(totals, constant(index, DType.INT32)) for index in range(totals.length)]
        thread_value = emitter.emit_index(thread).cast(DType.INT32)
        a_offset = emitter.emit_index(consumer * BOX_BYTES).cast(DType.INT32)
        previous_slot = emitter.declare_variable("previous", constant(0, DType.INT32))
        with emitter.emit_loop("step", 0, count, unroll=1) as step:
            slot = emitter.let("source", self._base + cursor.slot * tile.slot_bytes)
            a_first, b_first = (
                emitter.let("descriptor", hopper_ptx.make_matrix_descriptor(slot + offset, BOX_BYTES))
                for offset in (a_offset, tile.consumer_count * BOX_BYTES)
            )
            step_value = emitter.emit_index(step).cast(DType.INT32)
            cursor.wait_until_full()
            emitter.add(hopper_ptx.FENCE_WGMMA)
            with emitter.emit_for("part", 0, SWIZZLE_BYTES // WGMMA_DEPTH_BYTES, unroll=0) as part:
                index = part.cast(DType.UINT64)
                descriptors = a_first + index * a.descriptor_step, b_first + index * b.descriptor_step
                layout = (a.dtype, b.dtype), (a.is_transposed, b.is_transposed)
                emitter.add(hopper_ptx.make_wgmma(registers, *descriptors, *layout, accumulate=part | step_value))
            emitter.add(hopper_ptx.COMMIT_WGMMA)
            emitter.add(hopper_ptx.make_wgmma_wait(1))
            with emitter.emit_if(step_value > 0):
                release_slot(self._ring, previous_slot, thread_value, tile.cluster_size)
            emitter.assign(previous_slot, cursor.slot)
            cursor.advance_slot()
        emitter.add(hopper_ptx.make_wgmma_wait(0, registers))
        release_slot(self._ring, previous_slot, thread_value, tile.cluster_size)

    def _select_totals(self, totals: Buffer, register: Poly, lanes: int) -> Value:
        """Return the first product's totals from `register` on, and provide the second's to the later stages."""
        emitter = self.emitter
        first, *others = (
            join([load(totals, emitter.emit_index(register + start + index)) for index in range(lanes)])
            for start in range(0, totals.length, self._result_width // 2)
        )
        self.provide_other_products(others)
        return first
