"""Times Kernelpost's kernels and their peers in one run, and checks every result against float64.

python -m benchmarks.kernels [WORKLOAD...] [--family FAMILY...] [--peer-python PYTHON] [--json FILE] [--chart FILE]
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.kernels import report
from benchmarks.kernels.adapter_process import PEER_MODULES
from benchmarks.kernels.cases import Case, add_selection_arguments, select_cases
from benchmarks.kernels.comparison import BenchmarkComparison
from benchmarks.kernels.device_selection import select_device
from benchmarks.kernels.inputs import InputCache
from benchmarks.kernels.peers.protocol import CaseDescription
from benchmarks.kernels.results import FRAMEWORKS, KERNELPOST, OPENCL_PEERS, PYTORCH_PEERS, CaseResult
from kernelpost_workers.devices.base import DiscoveredDevice
lazy from benchmarks.kernels.chart import draw_chart

_GPU_TIME_LIMIT_S = 465


def _find_executable(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name!r} is not an executable")
    # Resolving symbolic links would leave a virtual environment.
    return str(Path(path).absolute())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_selection_arguments(parser)
    parser.add_argument(
        "--peers", nargs="*", choices=PEER_MODULES, help="default: all on a CPU; PyTorch's two on a GPU"
    )
    parser.add_argument(
        "--peer-python", type=_find_executable, default=sys.executable, metavar="PYTHON", help="default: this one"
    )
    parser.add_argument(
        "--rounds", type=int, choices=range(1, 100), metavar="N", help="default: 3 on a CPU, 1 on a GPU"
    )
    parser.add_argument("--tune", action="store_true", help="tune Kernelpost's kernels first")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each step of a case")
    parser.add_argument(
        "--stop-after", type=float, metavar="SECONDS", help=f"0 for no limit; default: {_GPU_TIME_LIMIT_S} on a GPU"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each case")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="a .png or .svg")
    return parser.parse_args()


def _write_json(path: Path, document: dict[str, object]) -> None:
    """Replace the file atomically, so that it is valid whenever the run is killed."""
    temporary_path = path.with_name(f"{path.name}.tmp")
    temporary_path.write_text(json.dumps(document, indent=1))
    temporary_path.replace(path)


def _format_summary(results: list[CaseResult], on_gpu: bool) -> list[str]:
    return report.format_gpu_summary(results) if on_gpu else report.format_cpu_summary(results)


def _run_cases(options: argparse.Namespace, device: DiscoveredDevice, cases: list[Case]) -> list[CaseResult]:
    """Run the cases until all are done or the run is interrupted, printing and saving each result at once."""
    info, on_gpu = device.info, device.info.kind == "gpu"
    peers = options.peers
    if peers is None:
        peers = (PYTORCH_PEERS if on_gpu else FRAMEWORKS) + (OPENCL_PEERS if info.target == "opencl" else ())
    results: list[CaseResult] = []
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        closing(
            BenchmarkComparison(device, peers, options.peer_python, Path(directory), options.timeout)
        ) as comparison,
    ):
        versions = comparison.load_peers()
        print(f"{info.name} ({info.platform} {info.driver})", *map(" ".join, versions.items()), sep="; ", flush=True)
        input_cache = InputCache(Path(directory))
        described_cases: list[tuple[Case, CaseDescription]] = []
        for case in cases:
            try:
                described_cases.append((case, input_cache.describe_case(case, info.name)))
            except Exception as error:
                results.append(CaseResult(case, failures={KERNELPOST: repr(error)}))
                print(report.format_result(results[-1], []))
        comparison.warm_caches([description for _, description in described_cases])
        print(report.format_header(list(versions)), flush=True)
        for case, description in described_cases:
            results.append(comparison.run_case(case, description, options.rounds or (1 if on_gpu else 3), options.tune))
            if options.json:
                document = {
                    "device": info.model_dump(mode="json"),
                    "peers": versions,
                    "results": [result.to_json() for result in results],
                    "summary": _format_summary(results, on_gpu),
                }
                _write_json(options.json, document)
            print(report.format_result(results[-1], list(versions)), flush=True)
    return results


def main() -> None:
    options = _parse_arguments()
    start_time = time.monotonic()
    device = select_device(options.target)
    on_gpu = device.info.kind == "gpu"
    cases = select_cases(options, on_gpu)
    if not on_gpu and (load := os.getloadavg()[0]) > (os.process_cpu_count() or 1) / 2:
        print(f"The load average is {load:.1f}. Load slows OpenMP more than PoCL, which favors Kernelpost.")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)

    for signal_number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(signal_number, signal.default_int_handler)
    default_limit_s = _GPU_TIME_LIMIT_S if on_gpu else 0
    signal.setitimer(signal.ITIMER_REAL, default_limit_s if options.stop_after is None else options.stop_after)
    results = _run_cases(options, device, cases)
    signal.setitimer(signal.ITIMER_REAL, 0)

    print("", *_format_summary(results, on_gpu), sep="\n")
    failed_cases = [str(result.case) for result in results if not result.verified_benchmark]
    if failed_cases:
        print(f"Failed: {', '.join(failed_cases)}")
    print(f"{len(results)} of {len(cases)} cases in {time.monotonic() - start_time:.0f} s.")
    if options.chart and results:
        draw_chart(results, device.info.name, options.chart)
    sys.exit(1 if failed_cases or not results else 0)


if __name__ == "__main__":
    main()
