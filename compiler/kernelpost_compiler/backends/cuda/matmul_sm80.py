"""The `mma.sync` matmul for 16-bit floats and 8-bit integers, from sm_80: loaders, a main loop and an epilogue.

    start loading the first stages - 1 tiles
    for step in k:
        for part in the tile:
            ldmatrix the fragments of the next part; start a share of a later tile's loads; mma this part
    the epilogue

The loaders compute the address or the value of each chunk, so a convolution or a dequantization needs no dense copy.
Products that share their left operand lie side by side in one tile.

Invariant: a pipeline slot is overwritten only after a barrier that follows its last `ldmatrix`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelpost_compiler.analysis.contraction import Contraction, Operand
from kernelpost_compiler.backends.cuda.epilogue import emit_shared_memory_epilogue
from kernelpost_compiler.backends.cuda.operand_plans import convert_for_mma, plan_sources
from kernelpost_compiler.backends.cuda.ptx import (
    COMMIT_COPIES,
    MMA_DEPTH_BYTES,
    make_copy_wait,
    make_mma,
    make_shared_address,
)
from kernelpost_compiler.backends.cuda.tile_loaders import AsyncCopyLoader, ExpressionLoader, TileLoader
from kernelpost_compiler.backends.cuda.tile_sources import TileSource
from kernelpost_compiler.backends.cuda.tiles import (
    MMA_STEP,
    TILE_DEPTH_BYTES,
    TILE_SHAPES,
    AccumulatorFragments,
    BlockTile,
    TileShape,
)
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.exprs import substitute_variables
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.poly import ZERO, Poly, flatten_index, unflatten_index
from kernelpost_compiler.ir.values import Address, Value, Var, constant, where
from kernelpost_compiler.ir.walk import find_reads
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.target import Target
from kernelpost_compiler.templates.matmul import MatmulTemplate
from kernelpost_compiler.templates.selection import match_group_contraction
from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_schemas.dtypes import DType

TILE_GROUP_ROWS = 8
"""Consecutive blocks cover this many tile rows before the next column, so that they share operands in L2."""
MIN_SHARED_BYTES = 64 * 1024
"""With this much shared memory, some tile shape suits every product."""
MAX_SMALL_TILE_RESULTS = 64 * 128
"""A larger tile leaves too few registers to evaluate an operand, or for a convolution's 64-bit offsets."""


def has_mma_sync(target: Target) -> bool:
    return target.arch >= 80 and target.shared_bytes >= MIN_SHARED_BYTES


def try_tensor_core_matmul(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group` if it starts with a contraction that `mma.sync` can compute."""
    if not has_mma_sync(lowering.target) or not (contraction := match_group_contraction(group, lowering)):
        return False
    if not (converted := convert_for_mma(contraction, has_native_half=lowering.f16 == "native")):
        _note_float32_operand(contraction, lowering)
        return False
    TensorCoreMatmul(group, lowering, [converted]).emit()
    return True


def _note_float32_operand(contraction: Contraction, lowering: LoweringContext) -> None:
    """Add a note if only a float32 operand keeps a product of 16-bit floats off the tensor cores."""
    halves = {read.dtype for read in find_reads(contraction.stage.body)} & {DType.FLOAT16, DType.BFLOAT16}
    if halves and lowering.f16 == "native" and contraction.dtype is DType.FLOAT32:
        message = "an operand of this matrix product is a float32 value, which keeps it off the tensor cores"
        hint = f"round that operand first, as in `{min(halves)}(...)`"
        lowering.notes.append(
            make_diagnostic("note", "tensor-cores-unused", message, contraction.stage.body.span, hint)
        )


class TensorCoreMatmul(MatmulTemplate):
    """Computes `products`, which are the first stages of `group` and share their left operand."""

    def __init__(self, group: Group, lowering: LoweringContext, products: Sequence[Contraction]) -> None:
        super().__init__(group, lowering, products[0])
        self._right_operands = [products[0].b, *map(self._rename_right_operand, products[1:])]

    def _rename_right_operand(self, product: Contraction) -> Operand:
        """Return the right operand of a later `product` in terms of the variables of the first."""
        k_index = flatten_index(map(Poly.of, self.k.names), (*self.k.outer, *self.k.inner))
        axes = dict(zip(product.stage.axes, map(Poly.of, self.stage.axes), strict=True))
        value = substitute_variables(product.b.value, axes | product.k.bind_index(k_index))
        return replace(self.contraction.b, value=value)

    def emit(self) -> None:
        (a, *b), temporaries = plan_sources(self, self._right_operands)
        is_copyable = all(source.is_copyable(self.lowering) for source in (a, *b))
        emitter = self.begin_kernel(*temporaries)
        has_wide_offsets = emitter.index_type is DType.INT64 and bool(a.k.outer or b[0].k.outer)
        shape = self._choose_tile_shape(len(b), is_copyable, needs_registers=has_wide_offsets or not is_copyable)
        result_width = shape.width // len(b)
        if not is_copyable:  # without a bound, ptxas spills a few registers to fit one more block
            is_aligned = all(source.has_aligned_rows(self.lowering) for source in (a, *b))
            emitter.resident_blocks = 4 if is_aligned and min(shape.height, shape.width) == MMA_STEP else 2
        tile_rows, tile_columns = self.m.count.ceildiv(shape.height), self.n.count.ceildiv(result_width)
        group_rows = math.gcd(TILE_GROUP_ROWS, self.sizes(tile_rows))
        grid = (self.contraction.batch.count, tile_rows // group_rows, tile_columns, Poly.of(group_rows))
        batch_index, row_group, column, row_in_group = unflatten_index(emitter.emit_block_index(), grid)
        self.batch, thread = self.contraction.batch.bind_position(batch_index, ZERO), emitter.emit_thread_index()
        row = emitter.bind_symbol("tile", emitter.emit_index(row_group * group_rows + row_in_group))

        shared = emitter.declare_array("shared", self.contraction.dtype, 0, "shared")
        base = emitter.declare_variable("base", constant(0, DType.INT32))
        emitter.add(make_shared_address(base, Address(shared.dtype, 1, shared, constant(0, DType.INT32))))
        tile = BlockTile(self, shape, row, column, thread, shared, base, len(b))

        def make_loader(source: TileSource, size: int, tile_index: Poly, first_row: int) -> TileLoader:
            loader_type = AsyncCopyLoader if source.is_copyable(self.lowering) else ExpressionLoader
            return loader_type(tile, source, size, tile_index, first_row * TILE_DEPTH_BYTES)

        a_loader = make_loader(a, shape.height, row, 0)
        b_loaders = [
            make_loader(source, result_width, column, shape.height + position * result_width)
            for position, source in enumerate(b)
        ]
        emit_shared_memory_epilogue(tile, _emit_main_loop(tile, a_loader, b_loaders))
        emitter.finish_kernel(self.sizes.count_elements(grid), shape.threads, shape.shared_bytes)

    def _choose_tile_shape(self, product_count: int, is_copyable: bool, *, needs_registers: bool) -> TileShape:
        sizes, target = self.sizes, self.lowering.target
        m, n, batch = sizes(self.m.count), sizes(self.n.count) * product_count, sizes(self.contraction.batch.count)
        # Evaluated loads are synchronous, so only more resident blocks can hide their latency.
        shapes = TILE_SHAPES if is_copyable else [shape._replace(stages=2) for shape in TILE_SHAPES]
        candidates = [
            index
            for index, shape in enumerate(shapes)
            if shape.shared_bytes <= target.shared_bytes
            and shape.width % (product_count * shape.warp_columns * MMA_STEP) == 0
            and (not needs_registers or shape.height * shape.width <= MAX_SMALL_TILE_RESULTS)
        ]

        def estimate_time(index: int) -> float:
            shape = shapes[index]
            waves = ceildiv(batch * ceildiv(m, shape.height) * ceildiv(n, shape.width), target.compute_units)
            return waves * (shape.height * shape.width + 48 * (shape.height + shape.width))

        default = min(candidates, key=estimate_time)
        return shapes[self.lowering.get_tuning_parameter(self.stage, "shape", default, candidates)]


def _emit_main_loop(tile: BlockTile, a: TileLoader, b: Sequence[TileLoader]) -> AccumulatorFragments:
    """Emit the software-pipelined loop over k, with double-buffered fragments, and return the sums."""
    emitter, shape, thread = tile.matmul.emitter, tile.shape, tile.thread
    row_blocks = shape.height // shape.warp_rows // MMA_STEP
    column_blocks = shape.width // shape.warp_columns // MMA_STEP

    def declare_fragments(hint: str, register_type: DType, count: int) -> list[list[Var]]:
        return [[emitter.declare_variable(hint, constant(0, register_type)) for _ in range(4)] for _ in range(count)]

    accumulators = [declare_fragments("c", tile.shared.dtype, 2 * column_blocks) for _ in range(row_blocks)]
    fragments = [
        (declare_fragments("a", DType.UINT32, row_blocks), declare_fragments("b", DType.UINT32, column_blocks))
        for _ in range(2)
    ]
    warp_row, warp_column = tile.get_warp_origin()
    low_bit, high_bit = thread // 8 % 2, thread // 16 % 2
    slot_bytes, steps = shape.slot_bytes, a.source.k.count.ceildiv(a.depth)
    last_slot = (shape.stages - 1) * slot_bytes
    # Asynchronous copies go first, so that they are in flight while another loader waits for its reads.
    loaders = sorted((a, *b), key=lambda loader: isinstance(loader, ExpressionLoader))
    dtypes = a.source.value.dtype, b[0].source.value.dtype

    def load_fragments(part: int, slot: Value) -> None:
        a_fragments, b_fragments = fragments[part % 2]
        for block, registers in enumerate(a_fragments):
            a.load_fragment(registers, slot, warp_row + block * MMA_STEP, part, (low_bit, high_bit))
        for block, registers in enumerate(b_fragments):
            product, column = divmod(block, column_blocks // len(b))
            b[product].load_fragment(registers, slot, warp_column + column * MMA_STEP, part, (high_bit, low_bit))

    def load_share(share: int, share_count: int, slot: Value, step: Poly) -> None:
        with emitter.emit_if(emitter.emit_less_than(step, steps)):
            for loader in loaders:
                loader.load_share(share, share_count, slot, step)

    def wait_for_next_tile() -> None:
        emitter.add(make_copy_wait(shape.stages - 2))
        emitter.add(Barrier())

    with emitter.emit_loop("step", 0, shape.stages - 1, unroll=0) as step:
        load_share(0, 1, emitter.emit_index(step * slot_bytes).cast(DType.INT32), step)
        emitter.add(COMMIT_COPIES)
    wait_for_next_tile()
    read_slot = emitter.declare_variable("current", constant(0, DType.INT32))
    write_slot = emitter.declare_variable("pending", constant(last_slot, DType.INT32))
    load_fragments(0, read_slot)
    part_count = TILE_DEPTH_BYTES // MMA_DEPTH_BYTES
    with emitter.emit_loop("step", 0, steps, unroll=1) as step:
        for loader in loaders:
            if isinstance(loader, AsyncCopyLoader):
                loader.begin_step(step + (shape.stages - 1))
        for part in range(part_count):
            if part == part_count - 1:
                emitter.add(COMMIT_COPIES)
                wait_for_next_tile()
                emitter.assign(write_slot, read_slot)
                emitter.assign(read_slot, where(read_slot.eq(last_slot), 0, read_slot + slot_bytes))
            load_fragments((part + 1) % part_count, read_slot)
            if part < part_count - 1:
                load_share(part, part_count - 1, write_slot, step + (shape.stages - 1))
            a_fragments, b_fragments = fragments[part % 2]
            for a_fragment, row_accumulators in zip(a_fragments, accumulators, strict=True):
                for column, accumulator in enumerate(row_accumulators):
                    b_fragment = b_fragments[column // 2][column % 2 * 2 :][:2]
                    emitter.add(make_mma(accumulator, a_fragment, b_fragment, *dtypes))
    emitter.add(Barrier())
    return accumulators
