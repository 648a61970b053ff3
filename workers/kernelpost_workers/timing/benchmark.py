"""The `benchmark` option: times a plan with warm and flushed caches, and compares it with the device's roofline."""

from dataclasses import replace

from kernelpost_schemas.benchmark import Benchmark
from kernelpost_workers.loaded_plan import LoadedPlan
from kernelpost_workers.timing.roofline import Roofline
from kernelpost_workers.timing.sampling import SamplingPolicy, collect_samples

WARM_POLICY = SamplingPolicy(warm_up_s=0.03, min_duration_s=0.1, max_duration_s=0.4)
_COLD_POLICY = SamplingPolicy(warm_up_s=0, min_duration_s=0, max_duration_s=0.1)
_SLOW_PLAN_MS = 500
"""A plan that takes longer gets no warm-up and fewer samples."""


def benchmark_plan(loaded_plan: LoadedPlan, roofline: Roofline, first_run_ms: float) -> Benchmark:
    """Time a plan whose inputs are on the device and that has already run once, in `first_run_ms`."""
    warm_policy, cold_policy = WARM_POLICY, _COLD_POLICY
    if first_run_ms > _SLOW_PLAN_MS:
        warm_policy = replace(warm_policy, warm_up_s=0, min_samples=3)
        cold_policy = replace(cold_policy, min_samples=2)
    plan = loaded_plan.plan
    ceilings = roofline.get_ceilings(plan)
    warm_samples = collect_samples(loaded_plan.time_kernels, warm_policy)
    with roofline.load_cache_flusher() as flush_caches:

        def time_after_flush() -> float:
            flush_caches()
            return loaded_plan.time_kernels()

        cold_samples = collect_samples(time_after_flush, cold_policy)

    # A plan without launches has a median of 0, and its rates are reported as 0.
    giga_runs_per_s = 1e-6 / warm_samples.median if warm_samples.median else 0
    gb_per_s, gflop_per_s = plan.traffic_bytes * giga_runs_per_s, plan.flops * giga_runs_per_s
    bandwidth_share, compute_share = gb_per_s / ceilings.gb_per_s, gflop_per_s / ceilings.gflop_per_s
    return Benchmark(
        median_ms=warm_samples.median,
        min_ms=warm_samples.minimum,
        cold_median_ms=cold_samples.median,
        noise=warm_samples.noise,
        samples=warm_samples.sample_count,
        gb_per_s=gb_per_s,
        gflop_per_s=gflop_per_s,
        ceilings=ceilings,
        bandwidth_share=bandwidth_share,
        compute_share=compute_share,
        bound="compute" if compute_share > bandwidth_share else "memory",
    )
