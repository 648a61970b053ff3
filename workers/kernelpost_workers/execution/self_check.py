"""Checks the Hopper templates against the portable ones before a worker uses them on a GPU and driver.

The check runs in a child process under a timeout, so a fault or a hang cannot harm the worker. Its verdict is cached
on disk for that GPU, driver, NVRTC and compiler.

Invariant: a GPU is given Hopper code only after that code has reproduced the portable results there.
"""

import contextlib
import hashlib
import logging
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

import kernelpost_compiler
from kernelpost_compiler import frontend
from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_schemas.request import JobOptions
from kernelpost_workers.devices import cuda_driver, nvrtc
from kernelpost_workers.execution.runner import Runner
from kernelpost_workers.job_types import Array, JobInput
from kernelpost_workers.processes import describe_exit_status, spawn_process

log = logging.getLogger(__name__)

TIMEOUT_S = 100
FAILURE_LIFETIME_S = 3600
"""A failure is checked again after this long, since a busy or full GPU causes one too."""
MAX_RELATIVE_ERROR = 2**-8
"""Of an output's largest magnitude. The inputs are small whole numbers, so only functions round."""
CHECKED_SPECS: dict[str, dict[str, int]] = {
    "A: f16[3, 200, 328]; B: f16[3, 328, 264]; Y = A @ B": {"wgmma_tile": 1},
    "A: f32[72, 136]; B: f32[136, 72]; Y = (A / 3) @ B": {"split_float32": 1},
    "A: bf16[136, 72]; G: bf16[70, 136]; U: bf16[70, 136]; Y: f32[72, 70] = relu(A.T @ G.T) * (A.T @ U.T)": {},
    "A: i8[20, 2512]; B: i8[72, 2512]; Y = A @ B.T": {},
    "Q: f16[2, 392, 72]; V: f16[2, 392, 16]; S = Q @ transpose(Q, (0, 2, 1)) / 64\n"
    "M[h, i, j] = where(j <= i, S[h, i, j], -inf); Y = float16(softmax(M)) @ V": {},
}
"""Specs with their tuning. Together they use each Hopper instruction and operand layout that the templates have."""
_PRODUCT_STAGES = ("Y", "Y.sum", "Y.matmul")
"""The names that the compiler may give the product, which prefix its tuning parameters."""
FAST_SPECS = ("A: f32[40, 72]; B: f32[72, 72]; Y = A @ B.T", "A: e4m3[40, 144]; B: e4m3[72, 144]; Y = float32(A @ B.T)")
"""Specs for the instructions that only `precision: "fast"` uses."""


def disable_unverified_templates(runner: Runner, failure: str | None) -> None:
    """Restrict `runner` to the portable templates if the self-check reported a `failure`."""
    if failure and runner.device:
        log.error("The Hopper templates failed their self-check, so slower ones are used: it %s.", failure)
        runner.device.target = replace(runner.device.target, has_wgmma=False)


def find_failure(address: str | None) -> str | None:
    """Return how the self-check failed on the device at `address`; None if it passed or does not apply.

    Call this before opening the device, because a GPU in exclusive mode admits only one process.
    """
    runtime, _, index = (address or "").partition(":")
    if runtime != "cuda" or not make_cuda_target(cuda_driver.get_device_architectures()[int(index)]).has_wgmma:
        return None
    verdict_path = user_cache_path("kernelpost") / "self-check" / _compute_cache_key(int(index))
    with contextlib.suppress(OSError):
        failure = verdict_path.read_text() or None
        if not failure or time.time() - verdict_path.stat().st_mtime < FAILURE_LIFETIME_S:
            return failure
    failure = run_check_process([sys.executable, "-P", "-m", __name__, f"cuda:{index}"], TIMEOUT_S)
    with contextlib.suppress(OSError):  # Without a writable cache, the check runs at every start.
        verdict_path.parent.mkdir(parents=True, exist_ok=True)
        # An empty file means success, so a failure must appear all at once.
        partial_path = verdict_path.with_suffix(".partial")
        partial_path.write_text(failure or "")
        partial_path.replace(verdict_path)
    return failure


def run_check_process(command: list[str], timeout_s: float) -> str | None:
    """Run `command`, and return how it failed, or None."""
    process = spawn_process(command, signal.SIGKILL)
    try:
        status = process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return f"did not finish in {timeout_s:g} s"
    return describe_exit_status(status) if status else None


def _compute_cache_key(ordinal: int) -> str:
    digest = hashlib.sha256(
        f"{cuda_driver.get_device_uuid(ordinal)} {cuda_driver.get_driver_version()} {nvrtc.get_version()}".encode()
    )
    for path in sorted(Path(kernelpost_compiler.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def find_differing_specs(runner: Runner) -> list[str]:
    """Return the checked specs that fail on `runner`'s device, or whose Hopper and portable results differ."""
    device, generator, differing = runner.device, np.random.default_rng(0), []
    assert device, "the self-check needs a device"
    original_target = device.target
    for spec, tuning in (CHECKED_SPECS | {spec: dict[str, int]() for spec in FAST_SPECS}).items():
        program = frontend.check(spec)
        inputs = {
            tensor.name: generator.integers(-3, 4, program.evaluate_shape(tensor)).astype(tensor.dtype.numpy)
            for tensor in program.inputs
        }
        request = JobOptions(spec=spec, artifacts=True, precision="fast" if spec in FAST_SPECS else "wide")
        parameters = {f"{stage}.{name}": value for name, value in tuning.items() for stage in _PRODUCT_STAGES}
        results: list[Array | None] = []
        # The Hopper code runs first, so that no buffer already holds the right result.
        for has_wgmma in (True, False):
            # With two multiprocessors, each block computes several tiles.
            device.target = replace(original_target, has_wgmma=has_wgmma, compute_units=2)
            outcome = runner.run_job(JobInput(request=request, inputs=inputs, tuning=parameters))
            used_wgmma = bool(outcome.artifacts and "wgmma.mma_async" in outcome.artifacts.source)
            results.append(
                None if outcome.failed or used_wgmma != has_wgmma else outcome.outputs["Y"].astype(np.float64)
            )
        actual, expected = results
        if actual is None or expected is None or not _are_close(actual, expected):
            differing.append(spec)
    device.target = original_target
    return differing


def _are_close(actual: Array, expected: Array) -> bool:
    return bool(np.abs(actual - expected).max() <= MAX_RELATIVE_ERROR * np.abs(expected).max())


if __name__ == "__main__":
    failed_specs = find_differing_specs(Runner(sys.argv[1]))
    sys.exit(f"Hopper and portable results differ for: {failed_specs}" if failed_specs else 0)
