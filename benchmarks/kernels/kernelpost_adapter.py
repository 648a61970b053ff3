"""Runs Kernelpost's side of a case with the worker's own job runner, in an adapter process.

The jobs bypass the HTTP API and Redis. That leaves their device times unchanged, and avoids transferring large tensors.
"""

import functools
from pathlib import Path
from typing import Any

from benchmarks.kernels.peers.protocol import CaseDescription, TensorFile, map_tensor
from benchmarks.kernels.workloads import WORKLOADS
from kernelpost_schemas.request import JobOptions
from kernelpost_workers.execution.runner import Runner
from kernelpost_workers.job_types import JobInput, Outcome

_get_runner = functools.cache(Runner)
_driver_failed = False


def make_job(case: CaseDescription, **options: bool) -> JobInput:
    workload = WORKLOADS[case["workload"]]
    request = JobOptions(spec=workload.spec, dtype=case["dtype"], precision=workload.precision, **options)
    return JobInput(request=request, inputs={name: map_tensor(tensor) for name, tensor in case["inputs"].items()})


def check_device() -> None:
    if _driver_failed:
        raise RuntimeError("the device driver has failed")


def compile_case(device_address: str, case: CaseDescription) -> None:
    """Put the case into the runner's compile cache."""
    _run_job(device_address, make_job(case, run=False))


def run_case(device_address: str, case: CaseDescription, tune: bool, output_path: str) -> dict[str, Any]:
    """Benchmark the case and write its output to `output_path`. Return the job's `benchmark` and the output file."""
    outcome = _run_job(device_address, make_job(case, benchmark=True, tune=tune))
    assert outcome.benchmark
    (output,) = outcome.outputs.values()
    # Truncating an existing file would make ext4 write the new contents to disk.
    Path(output_path).unlink(missing_ok=True)
    output.tofile(output_path)
    return {
        "benchmark": outcome.benchmark.model_dump(mode="json"),
        "output": TensorFile(path=output_path, dtype=output.dtype.name, shape=list(output.shape), offset=0),
    }


def _run_job(device_address: str, job: JobInput) -> Outcome:
    global _driver_failed
    outcome = _get_runner(device_address).run_job(job)
    _driver_failed |= outcome.driver_failed
    if errors := [diagnostic for diagnostic in outcome.diagnostics if diagnostic.severity == "error"]:
        raise RuntimeError(f"{errors[0].code}: {errors[0].message}")
    return outcome
