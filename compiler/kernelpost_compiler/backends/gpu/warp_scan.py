"""Scans the terms that a few adjacent threads hold: each thread scans its lanes, and a butterfly adds those before.

Invariant: every thread of the block must reach the emitted code.
"""

from kernelpost_compiler.backends.gpu.all_reduce import shuffle_xor
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.values import Value, constant, join, load, where
from kernelpost_compiler.templates.scan import ScanLines
from kernelpost_schemas.dtypes import DType


def scan_across_threads(
    scan: ScanLines, terms: Value, is_active: Value | None, thread: Poly, count: int, block_threads: int
) -> tuple[Value, Value]:
    """Return the running totals of `terms` over each `count` threads, and their total. It omits inactive threads."""
    emitter = scan.emitter
    prefixes = [terms.extract_lanes(0)]
    for index in range(1, terms.lanes):
        prefixes.append(emitter.let("sum", scan.combine(prefixes[-1], terms.extract_lanes(index))))
    total = emitter.let("total", where(is_active, prefixes[-1], scan.identity) if is_active else prefixes[-1])
    exclusive_prefix = scan.identity
    for distance in (1 << power for power in range(count.bit_length() - 1)):
        other = _exchange_value(emitter, total, thread, block_threads, distance)
        is_upper_half = (emitter.emit_index(thread) & distance).ne(0)
        exclusive_prefix = emitter.let(
            "before", where(is_upper_half, scan.combine(exclusive_prefix, other), exclusive_prefix)
        )
        total = emitter.let("total", scan.combine(total, other))
    return scan.combine(exclusive_prefix, emitter.let("sums", join(prefixes))), total


def _exchange_value(emitter: Emitter, value: Value, thread: Poly, threads: int, distance: int) -> Value:
    """Return `value` from the thread whose index differs in the bit `distance`."""
    if distance < emitter.intrinsics.shuffle_width:
        return emitter.let("other", shuffle_xor(value, constant(distance, DType.INT32)))
    shared = emitter.declare_array("exchange", value.dtype, threads, "shared")
    emitter.store_vector(shared, thread, value, 1)
    emitter.add(Barrier())
    return emitter.let("other", load(shared, emitter.emit_index(thread) ^ distance))
