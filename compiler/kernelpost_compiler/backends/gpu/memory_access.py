"""The atomic additions and the shared memory limit that the GPU templates have in common.

Invariant: only integers are added atomically, so a sum does not depend on the order in which threads run.
"""

from kernelpost_compiler.emit.kernel_builder import KernelBuilder
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.values import Address, Buffer, Value, constant
from kernelpost_compiler.target import Target

MASK_BITS = 32
"""The threads that can each add a bit of their own to one word."""
MAX_STATIC_SHARED_BYTES = 48 * 1024
RESERVED_SHARED_BYTES = 1024
"""An OpenCL runtime may keep a kernel's arguments in local memory."""


def get_shared_array_bytes(target: Target) -> int:
    """Return how many bytes a kernel's shared arrays may take in all."""
    return min(target.shared_bytes, MAX_STATIC_SHARED_BYTES) - RESERVED_SHARED_BYTES


def emit_atomic_add(builder: KernelBuilder, buffer: Buffer, offset: Poly, addend: Value) -> Value:
    """Add `addend` to `buffer[offset]`. For a uint32, return the value before the addition."""
    address = Address(buffer.dtype, 1, buffer, builder.emit_index(offset))
    previous = builder.declare_variable("previous", constant(0, addend.dtype))
    builder.add(builder.intrinsics.make_atomic_add(address, builder.let("addend", addend), previous))
    return previous


def emit_clear(builder: KernelBuilder, array: Buffer, thread: Poly, threads: int) -> None:
    """Fill the shared `array` with zeros, using all `threads` of the block. The caller adds the barrier."""
    with builder.emit_loop("cleared", thread, array.length, threads) as offset:
        builder.store_vector(array, offset, constant(0, array.dtype), 1)
