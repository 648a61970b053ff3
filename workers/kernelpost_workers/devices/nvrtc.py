"""Compiles CUDA source to PTX and a cubin with IEEE semantics. It needs neither a GPU nor a driver."""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
from typing import Any

from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_compiler.target import Target
from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.jobs import KernelResources
from kernelpost_workers.devices.base import CompiledModule, CompileError, UnavailableError
from kernelpost_workers.devices.cuda_driver import CudaVersion

DEFAULT_ARCHITECTURE = 90
_IEEE_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
# Without `--no-cache`, NVRTC initializes the driver.
_MINIMUM_VERSION_BY_OPTION = {"--minimal": CudaVersion(12, 4), "--no-cache": CudaVersion(12, 9)}


@functools.cache
def _load_bindings() -> Any:
    """Return the module `cuda.bindings.nvrtc`, bound to NVRTC 12 if that is installed and otherwise to the newest."""
    # The bindings use an NVRTC that is already loaded, and otherwise the newest. An older driver or GPU needs 12.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        distribution = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
        ctypes.CDLL(str(distribution.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except ImportError, RuntimeError:
        raise UnavailableError("NVRTC is not installed; run `pip install 'kernelpost[nvrtc]'`.") from None
    return nvrtc


def get_version() -> CudaVersion:
    _, major, minor = _load_bindings().nvrtcVersion()
    return CudaVersion(major, minor)


def get_supported_architectures() -> list[int]:
    """Return the architectures that this NVRTC compiles for, in ascending order, such as 90 for sm_90."""
    return sorted(_load_bindings().nvrtcGetSupportedArchs()[1])


class NvrtcCompiler:
    """A compiler for one architecture. The `code` of its modules is a cubin."""

    def __init__(self, architecture: int) -> None:
        if architecture not in (supported := get_supported_architectures()):
            hint = f"it knows {', '.join(f'sm_{number}' for number in supported)}"
            raise make_error("unsupported", f"this worker's NVRTC cannot compile for sm_{architecture}", hint=hint)
        self.target: Target = make_cuda_target(architecture)
        options = ["--ptxas-options=-v", *_IEEE_OPTIONS]
        options += [option for option, minimum in _MINIMUM_VERSION_BY_OPTION.items() if get_version() >= minimum]
        self._options = [option.encode() for option in options]

    def compile_source(self, source: str) -> CompiledModule:
        nvrtc = _load_bindings()
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
        try:
            # `sm_NN` and not `compute_NN`, because only the assembler checks inline PTX. `wgmma` needs `sm_90a`.
            suffix = "a" if "wgmma.mma_async" in source else ""
            options = [f"--gpu-architecture=sm_{self.target.arch}{suffix}".encode(), *self._options]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _get_program_output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise CompileError(log or status.name)
            ptx = _get_program_output(program, "PTX").rstrip(b"\0").decode()
            cubin = _get_program_output(program, "CUBIN")
            return CompiledModule(log=log, resources=_parse_kernel_resources(log), ptx=ptx, code=cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


get_compiler = functools.cache(NvrtcCompiler)


def _get_program_output(program: Any, output_name: str) -> bytes:
    """Return the result of `nvrtcGet<output_name>`."""
    _, size = getattr(_load_bindings(), f"nvrtcGet{output_name}Size")(program)
    content = bytearray(size)
    if size:
        getattr(_load_bindings(), f"nvrtcGet{output_name}")(program, content)
    return bytes(content)


def _parse_kernel_resources(log: str) -> tuple[KernelResources, ...]:
    """Return each kernel's register and memory usage, from the output of `ptxas -v` in `log`."""
    _, *names_and_reports = re.split(r"Compiling entry function '(\w+)'", log)
    return tuple(
        KernelResources(
            name=name,
            registers=_search_integer(r"Used (\d+) registers", report),
            shared_bytes=_search_integer(r"(\d+) bytes smem", report),
            spill_bytes=_search_integer(r"(\d+) bytes spill stores", report),
        )
        for name, report in zip(names_and_reports[::2], names_and_reports[1::2], strict=True)
    )


def _search_integer(pattern: str, report: str) -> int:
    """Return the integer that `pattern` captures in `report`, or 0 if it does not match."""
    match = re.search(pattern, report)
    return int(match[1]) if match else 0
