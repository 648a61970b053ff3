"""The description of the device that code is generated for.

A `Target` is plain, hashable data. Code outside `backends/` reads its limits and capabilities, and never its
`language`, `kind`, `arch` or `platform`.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    language: Literal["cuda", "opencl"]
    kind: Literal["cpu", "gpu"]
    """Selects the template family. Both families are correct on any OpenCL device."""
    compute_units: int
    max_threads: int
    """The maximum number of threads in a block (work-group)."""
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]
    shared_bytes: int
    """The maximum shared memory per block, including CUDA's opt-in dynamic shared memory."""
    parameter_bytes: int
    """The maximum total size of a kernel's arguments."""
    vector_bytes: int = 16
    """The width of a CPU's vector register, or of a GPU's widest memory access."""
    cache_bytes: int = 0
    """The size of the last-level cache, or 0 if it is unknown."""
    arch: int = 0
    """The CUDA compute capability, as in 90."""
    platform: str = ""
    """The name of the OpenCL platform."""
    native_half: bool = False
    has_wgmma: bool = False
    """The GPU is a Hopper, and may be given TMA and `wgmma` instructions."""
    has_avx512_dot_product: bool = False
    """The CPU has `vdpbf16ps`, `vpdpwssd` and `vpdpbusd`, and its OpenCL compiler accepts inline assembly."""
    has_avx512_bfloat16_conversion: bool = False
    """The CPU has `vcvtneps2bf16`, and its OpenCL compiler accepts inline assembly."""
    float64: bool = True
    subnormals: bool = True
    exact_division: bool = True

    @property
    def is_pocl(self) -> bool:
        """Whether the runtime is PoCL, which accepts Clang's built-in functions and whose own are often slow."""
        return "Portable Computing" in self.platform
