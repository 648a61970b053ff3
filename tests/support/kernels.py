"""Runs a spec in the test's own process, on a real device.

def test_doubling(device):
    assert device.run("A: f32[n]; B = A * 2", {"A": [1, 2]})["B"].tolist() == [2, 4]
"""

import functools
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from kernelpost_compiler import frontend
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.request import JobOptions
from kernelpost_workers.devices import discover_devices
from kernelpost_workers.execution.runner import Runner
from kernelpost_workers.job_types import JobInput

GPU_LIMITS = {
    "kind": "gpu",
    "compute_units": 8,
    "max_threads": 1024,
    "max_block": (1024, 1024, 64),
    "max_grid": (2**31 - 1, 65535, 65535),
    "shared_bytes": 32 * 1024,
    "vector_bytes": 16,
}


@dataclass(frozen=True)
class DeviceHarness:
    """A device to run specs on. Every buffer is newly allocated, has its exact size, and is filled with NaN."""

    runner: Runner
    target_overrides: dict = field(default_factory=dict)

    @property
    def info(self):
        return self.runner.device.info

    @property
    def target(self):
        return replace(self.runner.device.target, **self.target_overrides)

    def with_target(self, **fields):
        """Return the same device with these fields of its `Target` replaced: `with_target(max_grid=(4, 4, 4))`."""
        assert fields.get("kind") != "cpu" or self.info.kind == "cpu", "CPU templates need the `cpu` fixture"
        return DeviceHarness(self.runner, self.target_overrides | fields)

    def as_gpu(self):
        """Return a harness that uses the GPU templates, even if the device is a CPU."""
        return self if self.target.kind == "gpu" else self.with_target(**GPU_LIMITS)

    def run_job(self, spec, inputs=None, *, expect=None, tuning=None, progress=lambda phase, detail: None, **fields):
        """Return the `Outcome`, failed or not. `inputs` are cast to their declared dtypes; `fields` are a request's."""
        request = JobOptions(spec=spec, **fields)
        expected = {name: np.asarray(values) for name, values in (expect or {}).items()}
        job = JobInput(
            request=request, inputs=_cast_inputs(request, inputs or {}), expected=expected, tuning=tuning or {}
        )
        device = self.runner.device
        original_target, device.target = device.target, self.target
        try:
            return self.runner.run_job(job, progress)
        finally:
            device.target = original_target

    def run(self, spec, inputs=None, **fields):
        """Assert that the job succeeds, and return its outputs by name."""
        outcome = self.run_job(spec, inputs, **fields)
        assert not outcome.failed, _get_errors(outcome)
        return outcome.outputs

    def run_expecting_error(self, spec, inputs=None, **fields):
        """Assert that the job fails, and return its first error."""
        errors = _get_errors(self.run_job(spec, inputs, **fields))
        assert errors, "the job succeeded"
        return errors[0]


def _get_errors(outcome):
    return [diagnostic for diagnostic in outcome.diagnostics if diagnostic.severity == "error"]


def _cast_inputs(request, inputs):
    """Return `inputs` as arrays of their declared dtypes, or uncast if the spec is invalid."""
    shapes = {name: np.shape(values) for name, values in inputs.items()}
    try:
        program = frontend.check(request.spec, dtype=request.dtype, sizes=request.sizes, shapes=shapes)
    except DiagnosedError:
        return {name: np.asarray(values) for name, values in inputs.items()}
    return {name: np.asarray(values, program.tensors[name].dtype.numpy) for name, values in inputs.items()}


_discover_devices_once = functools.cache(discover_devices)


def open_device_harness(target, kind=None):
    """Return a harness for a device of `target` and `kind` ("cpu" or "gpu"), or skip the test if there is none.

    If `kind` is None, a CPU is preferred to a GPU.
    """
    discovery = _discover_devices_once(target)
    if not discovery.devices:
        pytest.skip(discovery.unavailable_reasons[target])
    candidates = [device for device in discovery.devices if kind in (None, device.info.kind)]
    if not candidates:
        pytest.skip(f"No {target} device is a {kind.upper()}.")
    return DeviceHarness(_get_runner(min(candidates, key=lambda device: device.info.kind != "cpu").address))


@functools.cache
def _get_runner(address):
    return Runner(address, pool_capacity_bytes=0)


def compile_cuda(spec, arch="sm_90", **fields):
    """Assert that `spec` compiles, and return its `Artifacts`. This needs NVRTC and no GPU."""
    request = JobOptions(spec=spec, target="cuda", arch=arch, run=False, artifacts=True, **fields)
    outcome = _get_runner(None).run_job(JobInput(request=request))
    assert not outcome.failed, (_get_errors(outcome), outcome.artifacts and outcome.artifacts.log)
    return outcome.artifacts
