"""Compares generated kernels with the reference evaluator on random specs.

python -m tests.fuzz.run --target opencl --seeds 0:5000 --jobs 4 [--templates gpu]
"""

import argparse
import faulthandler
import io
import logging
import multiprocessing
import re
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

from tests.fuzz.case import Case, CaseResult, run_case
from tests.fuzz.generator import generate_case
from tests.fuzz.shrink import shrink_case
from tests.support.kernels import open_device_harness

CASE_TIMEOUT_S = 180


def _run_case_in_child(args: argparse.Namespace, case: Case | int) -> CaseResult:
    faulthandler.dump_traceback_later(CASE_TIMEOUT_S, exit=True)
    harness = open_device_harness(args.target, "cpu" if args.templates == "cpu" else None)
    if args.templates:
        harness = harness.as_gpu() if args.templates == "gpu" else harness.with_target(kind="cpu")
    if args.vector_bytes:
        harness = harness.with_target(vector_bytes=args.vector_bytes)
    log = io.StringIO()
    logging.basicConfig(stream=log, force=True)
    try:
        result = run_case(harness, generate_case(case, args.scale) if isinstance(case, int) else case)
        if result.kind == "internal":  # only the log has the traceback
            return replace(result, detail=_get_last_lines(log.getvalue()) or result.detail)
        return result
    except Exception:
        return CaseResult("exception", _get_last_lines(traceback.format_exc()))
    finally:
        faulthandler.cancel_dump_traceback_later()


def _get_last_lines(text: str) -> str:
    return "\n".join(line for line in text.splitlines()[-5:] if line.strip(" ^~"))


class ChildProcesses(threading.local):
    """Keeps one child process per thread, so that a crash or hang affects only one case."""

    pool: ProcessPoolExecutor | None = None

    def run_case(self, args: argparse.Namespace, case: Case | int) -> CaseResult:
        """Run a case, or the case for a seed, in this thread's child process."""
        context = multiprocessing.get_context("spawn")
        self.pool = self.pool or ProcessPoolExecutor(1, context, max_tasks_per_child=300)
        start_time = time.monotonic()
        try:
            result = self.pool.submit(_run_case_in_child, args, case).result()
        except BrokenProcessPool:
            result = CaseResult("crash" if time.monotonic() - start_time < CASE_TIMEOUT_S else "hang")
        if result.kind in ("crash", "hang") or (result.kind == "internal" and args.target == "cuda"):
            self.pool.shutdown()
            self.pool = None
        return result


def _get_failure_signature(result: CaseResult) -> str:
    """Return the failure without its names and numbers, for grouping failures with the same cause."""
    if result.kind == "mismatch":
        return result.kind
    return result.kind + ": " + re.sub(r"`[^`]*`|-?\d+|\[[^]]*\]", "_", result.detail)[-200:]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("opencl", "cuda"), default="opencl")
    parser.add_argument("--seeds", default="0:200", help="FIRST:END, or a list with commas")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--templates", choices=("cpu", "gpu"), help="override the device's kind; OpenCL can run both")
    parser.add_argument(
        "--vector-bytes", type=int, choices=(16, 32, 64), help="override the CPU's vector register width"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies a statement's maximum iteration count")
    parser.add_argument("--show", type=int, default=8, help="the maximum number of failures to shrink and print")
    parser.add_argument("--shrink-seconds", type=float, default=15)
    return parser.parse_args()


def main() -> int:
    args, children, start_time = _parse_arguments(), ChildProcesses(), time.monotonic()
    seeds = range(*map(int, args.seeds.split(":"))) if ":" in args.seeds else [*map(int, args.seeds.split(","))]
    counts, failures, element_count, unchecked_count = Counter(), defaultdict(list), 0, 0

    def format_reproducer(failure: tuple[int, CaseResult]) -> str:
        seed, result = failure
        case = generate_case(seed, args.scale)
        if not result.kind.startswith(("rejected", "hang")):
            signature = _get_failure_signature(result)
            case = shrink_case(
                case,
                lambda case: _get_failure_signature(children.run_case(args, case)) == signature,
                args.shrink_seconds,
            )
            result = children.run_case(args, case)
        return f"\n--- seed {seed}, {result.kind}: {result.detail[:600]}\n{str(case)[:2500]}"

    with ThreadPoolExecutor(args.jobs) as executor:
        for seed, result in zip(seeds, executor.map(lambda seed: children.run_case(args, seed), seeds), strict=True):
            counts[result.kind] += 1
            element_count, unchecked_count = (
                element_count + result.element_count,
                unchecked_count + result.unchecked_count,
            )
            if result.failed:
                failures[_get_failure_signature(result)].append((seed, result))
        print(f"{len(seeds)} specs in {time.monotonic() - start_time:.0f} s: {dict(counts)}")
        print(f"{element_count:,} elements compared, {unchecked_count:,} of them without an error bound")
        for signature, group in failures.items():
            print(
                f"{len(group)} x {signature[:160]!r}: seeds {','.join(str(seed) for seed, _ in group[:20])}", flush=True
            )
        selected_failures = [group[0] for group in failures.values()] + failures.get("mismatch", [])[1:]
        for text in executor.map(format_reproducer, selected_failures[: args.show]):
            print(text, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
