"""The measurements of one case, and their JSON form."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmarks.kernels.cases import Case
from kernelpost_schemas.benchmark import Benchmark

KERNELPOST = "Kernelpost"
REFERENCE = "reference"
PYTORCH_PEERS = ("PyTorch", "torch.compile")
FRAMEWORKS = (*PYTORCH_PEERS, "XLA")
OPENCL_PEERS = ("tinygrad", "CLBlast")


@dataclass
class CaseResult:
    case: Case
    benchmark: Benchmark | None = None
    """Kernelpost's timing, even if its output was wrong."""
    peer_ms: dict[str, float] = field(default_factory=dict)
    relative_errors: dict[str, float] = field(default_factory=dict)
    """For Kernelpost and each peer, measured on the same sample of the output."""
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def verified_benchmark(self) -> Benchmark | None:
        return None if KERNELPOST in self.failures else self.benchmark

    def compute_speedup(self, peers: Iterable[str]) -> float | None:
        """Return the speed-up over the fastest of `peers`, or None if either side has no verified time."""
        times_ms = [self.peer_ms[peer] for peer in peers if peer in self.peer_ms]
        benchmark = self.verified_benchmark
        return min(times_ms) / benchmark.median_ms if times_ms and benchmark and benchmark.median_ms else None

    def to_json(self) -> dict[str, object]:
        return {
            "workload": self.case.name,
            "family": self.case.family,
            "dtype": self.case.dtype,
            "size_class": self.case.size_class,
            "sizes": self.case.sizes,
            "benchmark": self.benchmark and self.benchmark.model_dump(mode="json"),
            "peer_ms": self.peer_ms,
            "relative_errors": {
                name: error if math.isfinite(error) else None for name, error in self.relative_errors.items()
            },
            "failures": self.failures,
        }
