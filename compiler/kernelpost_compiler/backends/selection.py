"""Chooses the backend for a target. Outside `backends`, nothing else depends on the kind of device."""

from kernelpost_compiler.backends.base import Backend
from kernelpost_compiler.backends.cpu.backend import make_cpu_backend
from kernelpost_compiler.backends.cuda.backend import make_cuda_backend
from kernelpost_compiler.backends.gpu.backend import make_gpu_backend
from kernelpost_compiler.backends.opencl.language import make_opencl_language
from kernelpost_compiler.options import HalfStrategy
from kernelpost_compiler.target import Target


def select_backend(target: Target, f16: HalfStrategy) -> Backend:
    """Return the backend for `target`, whose narrow-float conversions follow the strategy `f16`."""
    if target.language == "cuda":
        return make_cuda_backend(target, f16)
    if target.kind == "gpu":
        return make_gpu_backend(target, make_opencl_language(target, f16, array_alignment=16))
    return make_cpu_backend(target, f16)
