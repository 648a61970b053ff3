"""Fixed compiler targets, for lowering without a device. They do not depend on this machine."""

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_compiler.target import Target

CPU = Target(
    language="opencl",
    kind="cpu",
    compute_units=2,
    max_threads=4096,
    max_block=(4096, 4096, 4096),
    max_grid=(2**31 - 1,) * 3,
    shared_bytes=2**20,
    parameter_bytes=1024,
    vector_bytes=64,
)
GPU = make_cuda_target(90)
