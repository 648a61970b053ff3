"""What the compiler knows of each CUDA compute capability, so that a job without a GPU gets the code that one would."""

from typing import NamedTuple

from kernelpost_compiler.target import Target

HOPPER = 90
HOPPER_SHARED_BYTES = 227 * 1024


class Architecture(NamedTuple):
    """The shared memory of a compute capability, and the size of its most common data-centre GPU."""

    multiprocessors: int
    shared_kib: int
    l2_mib: int
    tensor_flops_per_cycle: int
    """Of one multiprocessor, on dense 16-bit operands."""


ARCHITECTURES = {
    50: Architecture(56, 48, 4, 0),  # P100
    70: Architecture(80, 96, 6, 1024),  # V100
    75: Architecture(40, 64, 4, 1024),  # T4
    80: Architecture(108, 163, 40, 2048),  # A100
    86: Architecture(72, 99, 6, 1024),  # A10
    89: Architecture(142, 99, 96, 1024),  # L40S
    HOPPER: Architecture(132, HOPPER_SHARED_BYTES // 1024, 50, 4096),  # H100
    100: Architecture(148, 227, 126, 8192),  # B200
    120: Architecture(188, 99, 128, 1024),  # RTX PRO 6000
}
"""A compute capability that is not listed takes the row before it."""


def get_architecture(arch: int) -> Architecture:
    return ARCHITECTURES[max(number for number in ARCHITECTURES if number <= arch)]


def make_cuda_target(arch: int) -> Target:
    """Return the target of a typical GPU of compute capability `arch`, as in 90. Its code runs on all of them."""
    architecture = get_architecture(arch)
    return Target(
        language="cuda",
        kind="gpu",
        compute_units=architecture.multiprocessors,
        max_threads=1024,
        max_block=(1024, 1024, 64),
        max_grid=(2**31 - 1, 65535, 65535),
        shared_bytes=architecture.shared_kib * 1024,
        parameter_bytes=4096,
        cache_bytes=architecture.l2_mib * 2**20,
        arch=arch,
        native_half=arch >= 53,
        has_wgmma=arch == HOPPER,
    )
