"""Measures a device's peak bandwidth and arithmetic rate with built-in specs, each at most once per process."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from kernelpost_compiler.plan import Plan
from kernelpost_schemas.benchmark import Ceilings
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import JobOptions
from kernelpost_workers.buffer_pool import BufferPool
from kernelpost_workers.compile_cache import CompileCache
from kernelpost_workers.timing.sampling import SamplingPolicy, collect_samples

_POLICY = SamplingPolicy(warm_up_s=0.01, min_duration_s=0.06, max_duration_s=0.15, min_samples=2)
_MAX_PROBE_MS = 250
_NORMAL_FLOAT_BYTE = 0x3C
"""Repeated, this byte is a small normal number in every float type."""

_CHAIN_COUNT, _CHAIN_LENGTH = 12, 24
# Independent dependency chains keep the FMA units busy. A single chain would measure their latency instead.
_FMA_SPEC = "\n".join(
    [
        "X: T[n]",
        *(
            f"C{chain} = {'fma(' * _CHAIN_LENGTH}X + {chain}{', X, X)' * _CHAIN_LENGTH}"
            for chain in range(_CHAIN_COUNT)
        ),
        f"Y = {' + '.join(f'C{chain}' for chain in range(_CHAIN_COUNT))}",
    ]
)


class _Probe(NamedTuple):
    """A spec that saturates one resource of the device."""

    spec: str
    sizes: Sequence[int]
    """Increasing values of `n`. The largest that fits the time and memory limits is used."""
    count_work: Callable[[int], int]
    """The number of bytes or floating-point operations for a value of `n`."""


_COPY_PROBE = _Probe("X: T[n]; Y[i] = X[i]", (1 << 16, 1 << 21, 1 << 26), lambda n: 8 * n)
_FMA_PROBE = _Probe(_FMA_SPEC, (1 << 12, 1 << 18, 1 << 24), lambda n: 2 * _CHAIN_COUNT * (_CHAIN_LENGTH + 1) * n)
_MMA_OPERAND_TYPE = re.compile(r"mma(?:_async)?\.sync\.aligned\.\S*?\.[fs]32\.(\w+)")
_RELATIVE_MMA_RATES = {"f16": 1, "bf16": 1, "tf32": 0.5}
"""The tensor cores' rate by PTX operand type, over that for 16-bit types. The 8-bit types run at twice that rate."""
_FLUSH_SPEC = "X: T[n]; total = sum(X)"
_MIN_FLUSH_ELEMENTS = 1 << 25


class _PeakRate(NamedTuple):
    giga_per_s: float
    """GB/s or GFLOP/s."""
    size: int
    """The value of `n` at which it was measured."""


class Roofline:
    def __init__(self, compile_cache: CompileCache, pool: BufferPool) -> None:
        self._compile_cache, self._pool = compile_cache, pool
        self._gflop_per_s_by_dtype: dict[DType, float] = {}

    def get_ceilings(self, plan: Plan) -> Ceilings:
        """Return the peak bandwidth, and the peak rate of the kind of arithmetic that `plan` uses."""
        placements = (*plan.inputs.values(), *plan.outputs.values())
        if operand_types := _MMA_OPERAND_TYPE.findall(plan.source):
            relative_rate = max(_RELATIVE_MMA_RATES.get(name, 2) for name in operand_types)
            peak_rate = relative_rate * self._pool.device.tensor_core_gflop_per_s
            return Ceilings(gb_per_s=self._copy_rate.giga_per_s, gflop_per_s=peak_rate)
        dtype = DType.FLOAT64 if any(placement.dtype is DType.FLOAT64 for placement in placements) else DType.FLOAT32
        if dtype not in self._gflop_per_s_by_dtype:
            self._gflop_per_s_by_dtype[dtype] = self._measure_peak_rate(_FMA_PROBE, dtype).giga_per_s
        return Ceilings(gb_per_s=self._copy_rate.giga_per_s, gflop_per_s=self._gflop_per_s_by_dtype[dtype])

    @contextmanager
    def load_cache_flusher(self) -> Iterator[Callable[[], float]]:
        """Yield a function that evicts the device's caches by reading a larger buffer, which leaves no dirty lines."""
        # Each element has 4 bytes, so this is twice the cache size.
        element_count = max(self._pool.device.target.cache_bytes // 2, _MIN_FLUSH_ELEMENTS)
        plan = self._lower_spec(_FLUSH_SPEC, DType.FLOAT32, min(element_count, self._copy_rate.size))
        with self._compile_cache.load_plan(self._pool, plan) as loaded_plan:
            yield loaded_plan.time_kernels

    @cached_property
    def _copy_rate(self) -> _PeakRate:
        return self._measure_peak_rate(_COPY_PROBE, DType.FLOAT32)

    def _measure_peak_rate(self, probe: _Probe, dtype: DType) -> _PeakRate:
        """Run `probe` at increasing sizes, and return the rate at the last size within the time and memory limits."""
        max_bytes = self._pool.device.info.memory_bytes // 4
        rate = None
        for size in probe.sizes:
            if rate and probe.count_work(size) / rate.giga_per_s / 1e6 > _MAX_PROBE_MS:
                break
            plan = self._lower_spec(probe.spec, dtype, size)
            if rate and sum(plan.allocations) > max_bytes:
                break
            with self._compile_cache.load_plan(self._pool, plan) as loaded_plan:
                loaded_plan.fill_buffers(_NORMAL_FLOAT_BYTE)
                minimum_ms = collect_samples(loaded_plan.time_kernels, _POLICY).minimum
            rate = _PeakRate(probe.count_work(size) / minimum_ms / 1e6, size)
        assert rate
        return rate

    def _lower_spec(self, spec: str, dtype: DType, size: int) -> Plan:
        request = JobOptions(spec=spec, dtype=dtype, sizes={"n": size})
        lowered, _ = self._compile_cache.lower_request(self._pool.device, request, {}, {})
        return lowered.plan
