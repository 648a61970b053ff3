"""Defines what a workload consists of, and the families by which results are summarized."""

from dataclasses import KW_ONLY, dataclass
from enum import StrEnum

type Extents = tuple[int, ...]

SIZE_CLASSES = ("small", "large", "awkward")
HALF_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = (*HALF_DTYPES, "float32")


class Family(StrEnum):
    MATMUL = "matmul"
    MATMUL_FUSED = "matmul-fused"
    """With an epilogue or a gate."""
    MATMUL_GATHERED = "matmul-gathered"
    """With a dequantized or gathered operand."""
    MATMUL_FLOAT32 = "matmul-float32"
    """The float32 cases of `MATMUL` and `MATMUL_FUSED` workloads."""
    ATTENTION_WIDE = "attention-wide"
    ATTENTION_FAST = "attention-fast"
    """With `precision: "fast"` or an explicit cast of the probabilities."""
    ATTENTION_MASKED = "attention-masked"
    """With a mask for which PyTorch needs FlexAttention."""
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise"
    MEMORY_BOUND = "memory-bound"
    FUSED = "fused"
    """Memory-bound programs that take several PyTorch operators."""


@dataclass(frozen=True)
class Workload:
    """A spec with one output, and the values of its sizes in each size class."""

    name: str
    family: Family
    spec: str
    dims: str
    """The size names, separated by spaces, in the order of the extents."""
    small: Extents
    large: Extents
    awkward: Extents
    large_on_gpu: Extents
    _: KW_ONLY
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    precision: str = "wide"
    variant_of: str | None = None
    """The workload whose peer program this one shares."""
    index_limit: str | int | None = None
    """The exclusive upper bound of integer inputs, or the size that holds it. By default they span their dtype."""
    tolerance: float = 2e-4
    """The absolute error allowed besides the output's rounding, relative to the result's root mean square."""
    rounds_operand: bool = False
    """Whether an operand of a product is rounded to the output's dtype, which widens the tolerance."""

    @property
    def peer_program(self) -> str:
        return self.variant_of or self.name
