"""Combines reduction states across the threads of a block: by warp shuffles where there are any, then shared memory.

Invariant: every thread of the block must reach the emitted code, and all participants receive the same result.
"""

from kernelpost_compiler.emit.accumulators import Combiner, State
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.lanes import LANE
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.values import Call, Value, constant
from kernelpost_schemas.dtypes import DType

WARP_SIZE = 32
TREE_RADIX = 4


def shuffle_xor(value: Value, distance: Value) -> Value:
    """Return `value` from the thread whose index is this one's XOR `distance`, which is below `shuffle_width`."""
    return Call(value.dtype, value.lanes, "shuffle_xor", (value, distance.broadcast(value.lanes)))


def reduce_across_threads(
    combiner: Combiner, state: State, thread: Poly, block_threads: int, count: int, stride: int = 1
) -> State:
    """Merge `state` over each set of `count` threads that are `stride` apart. All three counts are powers of two."""
    shuffled_count = max(1, min(count, combiner.builder.intrinsics.shuffle_width // stride))
    state = _reduce_in_warp(combiner, state, shuffled_count, stride)
    if shuffled_count == count:
        return state
    if stride == 1 and shuffled_count == WARP_SIZE and state[0].lanes == 1:
        return _reduce_across_warps(combiner, state, thread, block_threads // WARP_SIZE, count // WARP_SIZE)
    remaining_count = count // shuffled_count
    return _reduce_in_shared_memory(combiner, state, thread, block_threads, remaining_count, stride * shuffled_count)


def _reduce_in_warp(combiner: Combiner, state: State, count: int, stride: int = 1) -> State:
    """Emit a butterfly of shuffles over `count` threads."""
    if count == 1:
        return state
    builder = combiner.builder
    totals = [builder.declare_variable(combiner.hint, part) for part in state]
    with builder.emit_for("step", 0, count.bit_length() - 1, unroll=0) as step:
        distance = constant(stride, DType.INT32) << step
        others = [builder.let("other", shuffle_xor(total, distance)) for total in totals]
        for total, part in zip(totals, combiner.combine(tuple(totals), tuple(others)), strict=True):
            builder.assign(total, part)
    return tuple(totals)


def _reduce_across_warps(combiner: Combiner, state: State, thread: Poly, block_warps: int, count: int) -> State:
    """Exchange one state per warp through shared memory, and merge each `count` of them with another butterfly."""
    builder = combiner.builder
    arrays = [builder.declare_array(f"{combiner.hint}.warps", part.dtype, block_warps, "shared") for part in state]
    with builder.emit_if(builder.emit_index(thread % WARP_SIZE).eq(0)):
        for array, part in zip(arrays, state, strict=True):
            builder.store_vector(array, thread // WARP_SIZE, part, 1)
    builder.add(Barrier())
    first_warp = thread // (WARP_SIZE * count) * count
    state = combiner.bind_state(tuple(builder.load_vector(array, first_warp + thread % count, 1) for array in arrays))
    return _reduce_in_warp(combiner, state, count)


def _reduce_in_shared_memory(
    combiner: Combiner, state: State, thread: Poly, block_threads: int, count: int, stride: int
) -> State:
    """Emit a tree reduction with one barrier per level."""
    builder, lanes = combiner.builder, state[0].lanes
    length = block_threads * lanes
    arrays = [builder.declare_array(f"{combiner.hint}.parts", part.dtype, length, "shared") for part in state]

    def load_state(slot: Poly) -> State:
        offset = slot + LANE * block_threads
        return combiner.bind_state(tuple(builder.load_vector(array, offset, lanes) for array in arrays))

    def store_state(parts: State) -> None:
        for array, part in zip(arrays, parts, strict=True):
            builder.store_vector(array, thread + LANE * block_threads, part, lanes)

    store_state(state)
    rank = thread // stride % count
    while count > 1:
        fan_in = min(TREE_RADIX, count)
        count //= fan_in
        builder.add(Barrier())
        with builder.emit_if(builder.emit_less_than(rank, count)):
            merged = load_state(thread)
            for child in range(1, fan_in):
                merged = combiner.bind_state(combiner.combine(merged, load_state(thread + child * count * stride)))
            store_state(merged)
    builder.add(Barrier())
    return load_state(thread - rank * stride)
