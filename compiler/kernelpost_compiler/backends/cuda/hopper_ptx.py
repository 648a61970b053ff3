"""Hopper's instructions as kernel statements: mbarriers, the tensor memory accelerator (TMA), and `wgmma`.

Shared-memory operands are int32 addresses. Every instruction here needs `Target.has_wgmma`.
"""

from collections.abc import Sequence

from kernelpost_compiler.backends.cuda.ptx import make_instruction
from kernelpost_compiler.ir.kernel import InlineCode
from kernelpost_compiler.ir.values import Value, Var, constant
from kernelpost_schemas.dtypes import DType

WARPGROUP_SIZE = 128
WGMMA_ROWS = 64
WGMMA_DEPTH_BYTES = 32
"""The bytes along k that one `wgmma` consumes from each row of an operand."""
SWIZZLE_BYTES = 128
"""The row length of every TMA box. Within each 8 rows, a row's 16-byte chunks are XORed with its number."""
MBARRIER_BYTES = 8
WGMMA_TYPES = {
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.INT8: "s8",
    DType.UINT8: "u8",
    DType.FLOAT8_E4M3FN: "e4m3",
    DType.FLOAT8_E5M2: "e5m2",
    DType.FLOAT32: "tf32",
}

FENCE_MBARRIER_INIT = make_instruction("fence.mbarrier_init.release.cluster;")
SYNC_CLUSTER = make_instruction("barrier.cluster.arrive; barrier.cluster.wait;")
SYNC_WARP = InlineCode("__syncwarp();", ())
FENCE_ASYNC_PROXY = make_instruction("fence.proxy.async.shared::cta;")
"""Makes this thread's ordinary shared-memory stores visible to TMA and `wgmma`."""
COMMIT_TMA_STORES = make_instruction("cp.async.bulk.commit_group;")
FENCE_WGMMA = make_instruction("wgmma.fence.sync.aligned;")
COMMIT_WGMMA = make_instruction("wgmma.commit_group.sync.aligned;")


def make_warp_uniform(variable: Var) -> InlineCode:
    """Replace `variable` with lane 0's value, which tells the compiler that it is the same in the whole warp."""
    return InlineCode("{0} = __shfl_sync(0xffffffff, {0}, 0);", (variable,))


def make_register_limit(register_count: int, *, is_increase: bool) -> InlineCode:
    """Set the registers per thread of this warpgroup. An increase waits until another warpgroup has released them."""
    return make_instruction(f"setmaxnreg.{'inc' if is_increase else 'dec'}.sync.aligned.u32 {register_count};")


def make_named_barrier(number: Value, thread_count: int, *, waits: bool) -> InlineCode:
    """Arrive at the hardware barrier `number`, and if `waits`, wait until `thread_count` threads have arrived."""
    return make_instruction(f"bar.{'sync' if waits else 'arrive'} %0, {thread_count};", inputs=[number])


def make_mbarrier_init(barrier: Value, arrival_count: int) -> InlineCode:
    return make_instruction(f"mbarrier.init.shared::cta.b64 [%0], {arrival_count};", inputs=[barrier])


def make_mbarrier_expect(barrier: Value, byte_count: int) -> InlineCode:
    """Arrive at `barrier`, whose phase then also waits for `byte_count` bytes of TMA loads."""
    return make_instruction(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {byte_count};", inputs=[barrier])


def make_mbarrier_arrive(barrier: Value, block_rank: Value | None = None) -> InlineCode:
    """Arrive at `barrier` in this block, or in the block of the cluster with `block_rank`."""
    if block_rank is None:
        return make_instruction("mbarrier.arrive.shared::cta.b64 _, [%0];", inputs=[barrier])
    text = "{ .reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r]; }"
    return make_instruction(text, inputs=[barrier, block_rank])


def make_mbarrier_wait(barrier: Value, parity: Value) -> InlineCode:
    """Wait until the phase with `parity` has completed. On a new barrier, parity 1 counts as completed."""
    text = "{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY; }"
    return make_instruction(text, inputs=[barrier, parity])


def make_tma_load(
    target: Value, tensor_map: Var, coordinates: Sequence[Value], barrier: Value, block_count: int = 1
) -> InlineCode:
    """Start loading one box into `target` in the cluster's first `block_count` blocks. Outside elements are zero."""
    multicast, mask = (".multicast::cluster", ", %6") if block_count > 1 else ("", "")
    masks = [constant(2**block_count - 1, DType.UINT16)] if block_count > 1 else []
    name = f"cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{multicast}"
    inputs = [target, *coordinates, barrier, *masks]
    return make_instruction(f"{name} [%1], [%0, {{%2, %3, %4}}], [%5]{mask};", addressed=[tensor_map], inputs=inputs)


def make_tma_store(tensor_map: Var, coordinates: Sequence[Value], source: Value) -> InlineCode:
    """Start storing the box at `source`. Elements outside the tensor are not stored."""
    text = "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
    return make_instruction(text, addressed=[tensor_map], inputs=[*coordinates, source])


def make_tma_store_wait(pending: int, *, only_reads: bool) -> InlineCode:
    """Wait until at most `pending` groups of this thread's stores are incomplete, or still read shared memory."""
    return make_instruction(f"cp.async.bulk.wait_group{'.read' * only_reads} {pending};")


def make_matrix_descriptor(address: Value, leading_bytes: int) -> Value:
    """Describe a swizzled `wgmma` operand in a 1024-byte-aligned box. Adding `n` moves it by `16 * n` bytes.

    `leading_bytes` separates the boxes of an operand that is contiguous along m or n. Otherwise it is ignored.
    """
    fields = leading_bytes // 16 << 16 | 8 * SWIZZLE_BYTES // 16 << 32 | 1 << 62
    return ((address & 0x3FFFF) >> 4).cast(DType.UINT64) | fields


def make_wgmma(
    totals: Sequence[Value],
    a: Value | Sequence[Value],
    b: Value,
    dtypes: tuple[DType, DType],
    transposed: tuple[bool, bool],
    accumulate: Value | None = None,
) -> InlineCode:
    """Start `totals += a @ b` for 64 rows and `2 * len(totals)` columns; `totals = a @ b` if `accumulate` is 0.

    `b` is a descriptor, and `a` is one too or four registers. `transposed` marks each that is not contiguous along k.
    Total `4 * j + 2 * h + e` of a thread is row `16 * warp + 8 * h + lane // 4`, column `8 * j + 2 * (lane % 4) + e`.
    """
    a_operands = [a] if isinstance(a, Value) else [*a]
    names = [f"%{index}" for index in range(len(totals) + len(a_operands) + 2)]
    total_names, (*a_names, b_name, accumulate_name) = names[: len(totals)], names[len(totals) :]
    operands = [f"{{{', '.join(total_names)}}}", a_names[0] if isinstance(a, Value) else f"{{{', '.join(a_names)}}}"]
    operands += [b_name, "p"]
    if dtypes[0].is_float:  # the scales of a and b
        operands += ["1", "1"]
    if dtypes[0].bits == 16:  # the transposition of each operand that is in shared memory
        operands += [f"{flag:d}" for flag in transposed[not isinstance(a, Value) :]]
    shape = f"m{WGMMA_ROWS}n{2 * len(totals)}k{WGMMA_DEPTH_BYTES // dtypes[0].itemsize}"
    types = ".".join(["f32" if dtypes[0].is_float else "s32", *(WGMMA_TYPES[dtype] for dtype in dtypes)])
    instruction = f"wgmma.mma_async.sync.aligned.{shape}.{types} {', '.join(operands)};"
    text = f"{{ .reg .pred p; setp.ne.b32 p, {accumulate_name}, 0; {instruction} }}"
    inputs = [*a_operands, b, constant(1, DType.INT32) if accumulate is None else accumulate]
    return make_instruction(text, updated=totals, inputs=inputs)


def make_wgmma_fence(registers: Sequence[Value]) -> InlineCode:
    """As `FENCE_WGMMA`. No write to `registers` is moved after the fence."""
    return make_instruction("wgmma.fence.sync.aligned;", updated=registers)


def make_wgmma_wait(pending: int, totals: Sequence[Value] = ()) -> InlineCode:
    """Wait until at most `pending` committed groups are in flight. No use of `totals` is moved before the wait."""
    return make_instruction(f"wgmma.wait_group.sync.aligned {pending};", updated=totals)
