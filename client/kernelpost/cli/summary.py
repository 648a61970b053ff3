"""Prints a finished job for `kernelpost run`. It uses only inline values, and so never downloads an output."""

import numpy as np

from kernelpost.cli.terminal import Terminal
from kernelpost.result import Result
from kernelpost_schemas.benchmark import Benchmark
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.verification_text import format_tolerance, format_unchecked_count

_MAX_PRINTED_ELEMENTS = 64


def print_summary(terminal: Terminal, result: Result) -> None:
    """Print the job's status, outputs, verification, timings, benchmark and tuning."""
    device = f" on {result.device.name} ({result.device.target})" if result.device else ""
    unchecked = f", {format_unchecked_count(result.unchecked_elements)}" if result.unchecked_elements else ""
    terminal.print_text(f"job {result.id} {result.status}{device}" + (", cached" if result.cached else "") + unchecked)
    for name in result.outputs:
        terminal.print_text(_format_output(result, name))
    if result.verification:
        terminal.print_text("")
        rows = [
            [
                name,
                output.against,
                *(f"{count:,}" for count in (output.mismatches, output.unbounded, output.max_ulp)),
                f"{output.max_abs_error:.3g}",
                format_tolerance(output),
            ]
            for name, output in result.verification.outputs.items()
        ]
        terminal.print_table(
            ["verified", "against", "mismatches", "unchecked", "max ULP", "max error", "max tolerance"], rows
        )
    terminal.print_text("")
    timings = result.timings.model_dump()
    phases = [name.removesuffix("_ms") for name in timings]
    terminal.print_table(["time", *phases], [["ms", *(f"{value:.3f}" for value in timings.values())]])
    if result.benchmark:
        terminal.print_text("")
        _print_benchmark(terminal, result.benchmark)
    if tuning := result.tuning:
        search = f"the best of {tuning.candidates} candidates"
        terminal.print_text(
            f"\ntuned from {tuning.default_ms:.4g} ms to {tuning.best_ms:.4g} ms, {search}: {tuning.knobs}"
        )


def _format_output(result: Result, name: str) -> str:
    """Return the output's declaration, with its values if the job has them inline."""
    output = result.job.outputs[name]
    declaration = f"{name}: {output.dtype}" + (str(list(output.shape)) if output.shape else "")
    if output.data is None:
        return f"{declaration} (too large to show; --output {name}={name}.npy saves it)"
    array = result.outputs[name]
    if output.dtype is not DType.FLOAT16:
        array = array.astype(output.dtype.widened.numpy)
    prefix = f"{declaration} = " if array.ndim < 2 else f"{declaration} =\n"
    indent = prefix.rpartition("\n")[2]
    return prefix + np.array2string(array, 100, separator=", ", prefix=indent, threshold=_MAX_PRINTED_ELEMENTS)


def _print_benchmark(terminal: Terminal, benchmark: Benchmark) -> None:
    def format_rate(value: float, peak_fraction: float | None) -> str:
        return f"{value:.1f}" + ("" if peak_fraction is None else f" ({peak_fraction:.0%} of peak)")

    columns = {
        "median ms": f"{benchmark.median_ms:.4g}",
        "min ms": f"{benchmark.min_ms:.4g}",
        "cold ms": f"{benchmark.cold_median_ms:.4g}",
        "noise": f"{benchmark.noise:.1%}",
        "samples": str(benchmark.samples),
        "GB/s": format_rate(benchmark.gb_per_s, benchmark.bandwidth_share),
        "GFLOP/s": format_rate(benchmark.gflop_per_s, benchmark.compute_share),
    }
    terminal.print_table(list(columns), [list(columns.values())])
