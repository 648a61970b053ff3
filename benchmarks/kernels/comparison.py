"""Runs a case on Kernelpost and on each peer, and checks every result against the float64 reference."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.kernels.adapter_process import PEER_ENVIRONMENT, PEER_MODULES, AdapterError, AdapterProcess
from benchmarks.kernels.cache_warming import warm_torch_compile
from benchmarks.kernels.cases import Case
from benchmarks.kernels.peers.protocol import SAMPLE_STRIDE, Array, CaseDescription, NotApplicableError, map_tensor
from benchmarks.kernels.results import FRAMEWORKS, KERNELPOST, REFERENCE, CaseResult
from kernelpost_schemas.benchmark import Benchmark
from kernelpost_workers.devices.base import DiscoveredDevice

_MAX_PEER_ERROR = 0.05
"""Peers round after each operator, so this relative error only confirms that they compute the same function."""


class BenchmarkComparison:
    """Owns one process for Kernelpost and one per library, so that their thread pools and drivers do not interact."""

    def __init__(
        self, device: DiscoveredDevice, peers: Sequence[str], peer_python: str, directory: Path, timeout_s: float
    ) -> None:
        self._device_address, self._peer_python, self._directory = device.address, peer_python, directory
        self._peers = list(peers)
        # OpenMP's threads are pinned, as PoCL's are.
        environment = PEER_ENVIRONMENT | ({} if device.info.kind == "gpu" else {"OMP_PROC_BIND": "true"})
        self._libraries = {
            module: AdapterProcess(peer_python, module, timeout_s, environment)
            for module in {PEER_MODULES[peer] for peer in ("PyTorch", *peers)}
        }
        self._pytorch = self._get_process("PyTorch")
        # The process ends by SIGKILL, so its temporary files go into a directory that the caller removes.
        self._kernelpost = AdapterProcess(
            sys.executable, "benchmarks.kernels.kernelpost_adapter", timeout_s, {"TMPDIR": str(directory)}
        )
        self._executor = ThreadPoolExecutor(len(self._libraries))

    def close(self) -> None:
        for process in (self._kernelpost, *self._libraries.values()):
            process.close()
        self._executor.shutdown(cancel_futures=True)

    def load_peers(self) -> dict[str, str]:
        """Return the version of each peer that loads, and drop the others. Exit if PyTorch does not load."""
        try:
            self._pytorch.call_function("get_version")
        except (AdapterError, NotApplicableError) as error:
            raise SystemExit(f"The reference needs PyTorch in --peer-python {self._peer_python}: {error}") from None
        versions = {}
        for peer in self._peers:
            try:
                versions[peer] = self._get_process(peer).call_function("get_version")
            except (AdapterError, NotApplicableError) as error:
                print(f"Skipping {peer}: {error}")
        self._peers = list(versions)
        return versions

    def warm_caches(self, cases: Sequence[CaseDescription]) -> None:
        """Fill torch.compile's cache, and Kernelpost's for as long as that takes."""
        if "torch.compile" not in self._peers:
            return
        is_finished = threading.Event()

        def compile_cases() -> None:
            for case in cases:
                if is_finished.is_set():
                    return
                with contextlib.suppress(AdapterError, NotApplicableError):
                    self._kernelpost.call_function("compile_case", self._device_address, case)

        compilation = self._executor.submit(compile_cases)
        try:
            warm_torch_compile(self._peer_python, cases)
        finally:
            is_finished.set()
        compilation.result()

    def run_case(self, case: Case, description: CaseDescription, round_count: int, tune: bool) -> CaseResult:
        """Time Kernelpost and the peers alternately, and keep each one's best median. Failures go into the result."""
        result = CaseResult(case)
        # All processes compile concurrently. Timing starts when all have finished.
        preparations = [
            self._executor.submit(self._prepare_library, process, description, result)
            for process in self._libraries.values()
        ]
        with _record_failure(result, KERNELPOST):
            self._kernelpost.call_function("compile_case", self._device_address, description)
        samples = {**preparation.result() for preparation in preparations}

        expected = samples.pop(REFERENCE, None)
        if expected is None:
            result.failures.setdefault(KERNELPOST, "not checked, because the reference failed")
            return result
        for peer, sample in samples.items():
            error = result.relative_errors[peer] = _compute_relative_error(sample, expected)
            if not error <= _MAX_PEER_ERROR:
                result.failures[peer] = f"wrong result, with relative error {error:.3g}"
        for round_index in range(round_count):
            if KERNELPOST not in result.failures:
                with _record_failure(result, KERNELPOST):
                    self._measure_kernelpost(description, tune, expected, result)
            for peer in samples:
                if peer not in result.failures and (round_index == 0 or peer in FRAMEWORKS):
                    with _record_failure(result, peer):
                        time_ms = self._get_process(peer).call_function("measure_case", peer)
                        result.peer_ms[peer] = min(time_ms, result.peer_ms.get(peer, time_ms))
        return result

    def _prepare_library(self, process: AdapterProcess, case: CaseDescription, result: CaseResult) -> dict[str, Array]:
        """Prepare the peers that run in `process`, and return a sample of each one's output."""
        calls = {peer: ("prepare_case", peer) for peer in self._peers if self._get_process(peer) is process}
        if process is self._pytorch:
            # Last, so that the reference is not lost if a peer's failure restarts the process.
            calls[REFERENCE] = ("compute_reference",)
        samples = {}
        for name, call in calls.items():
            sample_path = self._directory / f"{name}.sample"
            with _record_failure(result, name):
                process.call_function(*call, case, str(sample_path))
                samples[name] = np.fromfile(sample_path, np.float64)
        return samples

    def _measure_kernelpost(self, case: CaseDescription, tune: bool, expected: Array, result: CaseResult) -> None:
        output_path = str(self._directory / "output")
        response = self._kernelpost.call_function("run_case", self._device_address, case, tune, output_path)
        benchmark, output = Benchmark.model_validate(response["benchmark"]), response["output"]
        if not result.benchmark or benchmark.median_ms < result.benchmark.median_ms:
            result.benchmark = benchmark
        sample = map_tensor(output).reshape(-1)[::SAMPLE_STRIDE].astype(np.float64)
        error = result.relative_errors[KERNELPOST] = _compute_relative_error(sample, expected)
        workload = result.case.workload
        if mismatch_count := self._pytorch.call_function(
            "check_output", workload.name, output, workload.tolerance, workload.rounds_operand
        ):
            result.failures[KERNELPOST] = f"{mismatch_count} wrong elements, with relative error {error:.3g}"

    def _get_process(self, peer: str) -> AdapterProcess:
        return self._libraries[PEER_MODULES[peer]]


@contextlib.contextmanager
def _record_failure(result: CaseResult, name: str) -> Iterator[None]:
    """Record an exception as the failure of `name`, so that the run continues."""
    try:
        yield
    except Exception as error:
        if name not in PEER_MODULES or not isinstance(error, NotApplicableError):
            result.failures[name] = f"{error!s:.600}"


def _compute_relative_error(actual: Array, expected: Array) -> float:
    """Return the norm of the difference divided by the norm of `expected`."""
    if actual.shape != expected.shape:
        return float("inf")
    # `linalg.norm` would wake BLAS threads, which spin during the next measurement.
    return float(np.sqrt(np.square(actual - expected).sum() / (np.square(expected).sum() or 1)))
