"""Formats the table of cases and the summaries."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean

from benchmarks.kernels.results import FRAMEWORKS, KERNELPOST, OPENCL_PEERS, PYTORCH_PEERS, CaseResult
from benchmarks.kernels.workloads.definition import SIZE_CLASSES, Family


def format_header(peers: Sequence[str]) -> str:
    peer_columns = "".join(f"{peer:>18}" for peer in peers)
    return f"{'ms (speed-up)':40}{KERNELPOST:>11}{'cold':>9}{'GB/s':>7}{'GFLOP/s':>9}{peer_columns}"


def format_result(result: CaseResult, peers: Sequence[str]) -> str:
    """Return the case's table row, followed by a line for each failure."""
    row = f"{result.case!s:40}"
    if timing := result.verified_benchmark:
        row += f"{timing.median_ms:11.4f}{timing.cold_median_ms:9.4f}{timing.gb_per_s:7.0f}{timing.gflop_per_s:9.0f}"
    else:
        row += f"{'FAILED':>36}"
    for peer in peers:
        cell = "failed" if peer in result.failures else "-"
        if peer in result.peer_ms:
            speedup = result.compute_speedup([peer])
            cell = f"{result.peer_ms[peer]:.4f}" + (f" ({speedup:.2f})" if speedup else "")
        row += f" {cell:>17}"
    return "\n".join([row, *(f"    {name}: {' '.join(text.split())}" for name, text in result.failures.items())])


def format_cpu_summary(results: Sequence[CaseResult]) -> list[str]:
    """Return the speed-ups by size class."""
    lines = [f"{'Speed-up, geometric mean':40}{''.join(f'{name:>9}' for name in ('all', *SIZE_CLASSES, 'cases'))}"]
    groups = [results, *([result for result in results if result.case.size_class == name] for name in SIZE_CLASSES)]
    for title, peers, aggregate in (
        *((f"over {peer}", [peer], geometric_mean) for peer in FRAMEWORKS),
        ("over the fastest framework", FRAMEWORKS, geometric_mean),
        ("over the fastest framework, worst case", FRAMEWORKS, min),
        ("over the fastest OpenCL peer", OPENCL_PEERS, geometric_mean),
    ):
        if case_count := len(_collect_speedups(results, peers)):
            cells = "".join(_format_aggregate(aggregate, _collect_speedups(group, peers)) for group in groups)
            lines.append(f"{title:40}{cells}{case_count:9}")
    return lines


def format_gpu_summary(results: Sequence[CaseResult]) -> list[str]:
    """Return the speed-ups by family, the shares of copy bandwidth and the errors of float32 matmul."""
    columns = "".join(f"{name:>9}" for name in ("cases", "failed", "mean", "worst", "eager", "compiled"))
    lines = [
        "Speed-up over the faster of PyTorch and torch.compile (geometric mean and worst case), then over each",
        f"{'Family':18}{columns}  worst case",
    ]
    bandwidth_lines = []
    for family in Family:
        if not (members := [result for result in results if result.case.family is family]):
            continue
        speedups = _collect_speedups(members, PYTORCH_PEERS)
        cells = [
            _format_aggregate(geometric_mean, speedups),
            _format_aggregate(min, speedups),
            *(_format_aggregate(geometric_mean, _collect_speedups(members, [peer])) for peer in PYTORCH_PEERS),
        ]
        failure_count = sum(not result.verified_benchmark for result in members)
        worst_case = min(speedups, key=speedups.__getitem__, default="")
        lines.append(f"{family:18}{len(members):9}{failure_count:9}{''.join(cells)}  {worst_case}")
        if family in (Family.MEMORY_BOUND, Family.FUSED) and (shares := _collect_bandwidth_shares(members)):
            worst_case = min(shares, key=shares.__getitem__)
            bandwidth_lines.append(
                f"Share of copy bandwidth, large {family} cases: geometric mean {geometric_mean(shares.values()):.2f}, "
                f"worst {shares[worst_case]:.2f} ({worst_case})"
            )
    return [*lines, *bandwidth_lines, *_format_float32_errors(results)]


def _format_float32_errors(results: Sequence[CaseResult]) -> list[str]:
    return [
        f"Relative error, {result.case}: "
        + ", ".join(f"{name} {result.relative_errors[name]:.2e}" for name in (KERNELPOST, "PyTorch"))
        for result in results
        if result.case.family is Family.MATMUL_FLOAT32 and {KERNELPOST, "PyTorch"} <= result.relative_errors.keys()
    ]


def _collect_speedups(results: Sequence[CaseResult], peers: Sequence[str]) -> dict[str, float]:
    return {str(result.case): speedup for result in results if (speedup := result.compute_speedup(peers))}


def _collect_bandwidth_shares(results: Sequence[CaseResult]) -> dict[str, float]:
    return {
        str(result.case): benchmark.bandwidth_share
        for result in results
        if result.case.size_class == "large" and (benchmark := result.verified_benchmark) and benchmark.bandwidth_share
    }


def _format_aggregate(aggregate: Callable[[Iterable[float]], float], values: dict[str, float]) -> str:
    return f"{aggregate(values.values()):9.2f}" if values else f"{'-':>9}"
