"""One job on one device: its outputs, caching, diagnostics and artifacts."""

import numpy as np
import pytest

from kernelpost_schemas.request import JobOptions
from kernelpost_workers import compile_cache
from kernelpost_workers.devices.base import DeviceError
from kernelpost_workers.execution.runner import Runner
from kernelpost_workers.job_types import JobInput, compute_tuning_key
from tests.support.kernels import compile_cuda

GATHER = "A: float16[n]\nB: int32[m]\nC[i] = A[B[i]]"


def test_a_job_reports_outputs_device_and_timings(device):
    outcome = device.run_job(GATHER, {"A": [0.5, 1.5, 2.5], "B": [2, 0]})
    assert outcome.outputs["C"].tolist() == [2.5, 0.5]
    assert outcome.outputs["C"].dtype == np.float16
    assert (outcome.device.name, outcome.device.target) == (device.info.name, device.info.target)
    assert outcome.timings.kernel_ms > 0


def test_a_repeated_job_is_cached_and_keeps_its_notes(device):
    spec = "A: float16[n]; B = A * 41"
    first, second = device.run_job(spec, {"A": [1, 2]}), device.run_job(spec, {"A": [3, 4]})
    assert not first.cached and first.timings.compile_ms > first.timings.kernel_ms
    assert second.cached and second.timings.lower_ms == second.timings.compile_ms == 0
    assert second.outputs["B"].tolist() == [123, 164]
    assert [note.code for note in second.diagnostics] == ["f16-legalized"]


@pytest.mark.parametrize("change", [{"dtype": "bfloat16"}, {"precision": "strict"}, {"f16": "software"}])
def test_other_options_are_not_served_from_the_cache(opencl, change):
    opencl.run("A: T[n]; B = A * 43", {"A": [1]}, dtype="float16")
    assert not opencl.run_job("A: T[n]; B = A * 43", {"A": [1]}, **{"dtype": "float16"} | change).cached


def test_a_new_size_reuses_the_compiled_code(device):
    device.run("A: f32[n]; B = A * 47", {"A": np.ones(1001)})
    outcome = device.run_job("A: f32[n]; B = A * 47", {"A": np.ones(1003)})
    assert outcome.timings.lower_ms > 0 and outcome.timings.compile_ms == 0
    assert outcome.outputs["B"].tolist() == [47] * 1003


def test_the_caches_are_bounded(opencl, monkeypatch):
    monkeypatch.setattr(compile_cache, "_CAPACITY_BYTES", 2 * compile_cache._MIN_ENTRY_BYTES)
    cache = compile_cache.CompileCache()

    def is_cache_miss(n):
        request = JobOptions(spec="A: f32[n]; B = -A", sizes={"n": n})
        _, lower_ms = cache.lower_request(opencl.runner.device, request, {}, {})
        return lower_ms > 0

    assert [is_cache_miss(n) for n in (1, 2, 1, 3, 1, 2)] == [True, True, False, True, False, True]


def test_a_fault_names_its_value_and_does_not_affect_the_next_job(device):
    diagnostic = device.run_expecting_error(GATHER, {"A": [1, 2, 3], "B": [0, 77]})
    assert (diagnostic.code, diagnostic.line) == ("index-out-of-bounds", 3) and "77" in diagnostic.message
    assert device.run(GATHER, {"A": [1, 2, 3], "B": [0, 1]})["C"].tolist() == [1, 2]


def test_empty_rank_zero_and_strided_inputs(device):
    assert device.run("A: f32[n]; B = A + 1", {"A": []})["B"].shape == (0,)
    assert device.run("a: f32; b = a + 1", {"a": 2})["b"] == 3
    columns = np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert device.run("A: f32[r, c]; B = A + 1", {"A": columns})["B"].tolist() == (columns + 1).tolist()


def test_a_mismatch_fails_the_job_and_keeps_the_outputs(opencl):
    outcome = opencl.run_job("A: i32[n]; B = A + 1", {"A": [1, 2]}, expect={"B": [2, 4]})
    assert outcome.failed and outcome.diagnostics[0].code == "mismatch"
    assert outcome.outputs["B"].tolist() == [2, 3] and outcome.verification.outputs["B"].mismatches == 1


def test_phases_are_reported_in_order(opencl):
    phases = []
    opencl.run_job("A: f32[n]; B = A * 53", {"A": [1]}, verify=True, progress=lambda phase, _: phases.append(phase))
    assert phases == ["compile", "run", "verify"]


def test_a_tensor_larger_than_device_memory_is_refused_before_allocation(device, monkeypatch):
    monkeypatch.setattr(device.runner.device, "allocate_buffer", None)
    diagnostic = device.run_expecting_error("B: int64[n, n]; B[i, j] = i + j", sizes={"n": 1 << 20})
    assert diagnostic.code == "limit-exceeded" and "8,388,608 MiB" in diagnostic.message


def test_rejected_source_is_one_sentence_and_the_log_an_artifact(device, monkeypatch):
    compile_source = device.runner.device.compile_source
    monkeypatch.setattr(
        device.runner.device, "compile_source", lambda source: compile_source(f"{source}\nnonsense here;")
    )
    outcome = device.run_job("A: f32[n]; B = A * 59", {"A": [1]}, artifacts=True)
    (diagnostic,) = outcome.diagnostics
    assert diagnostic.code == "internal" and "nonsense" not in diagnostic.message
    assert "nonsense" in outcome.artifacts.log and not outcome.driver_failed


def test_a_driver_error_is_internal_and_marks_the_driver_as_failed(opencl, monkeypatch):
    def fail_commands(module, commands):
        raise DeviceError("an illegal memory access")

    monkeypatch.setattr(opencl.runner.device, "execute_commands", fail_commands)
    outcome = opencl.run_job("A: f32[n]; B = A + 1", {"A": [1]})
    assert outcome.driver_failed and outcome.diagnostics[0].code == "internal"


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_cuda_compiles_without_a_gpu(arch):
    artifacts = compile_cuda(GATHER, arch)
    assert f".target {arch}" in artifacts.ptx and artifacts.stages
    assert all(kernel.registers > 0 and kernel.spill_bytes == 0 for kernel in artifacts.kernels) and artifacts.kernels


def test_an_unknown_architecture_lists_the_supported_ones(opencl):
    diagnostic = opencl.run_expecting_error(GATHER, target="cuda", run=False, arch="sm_13")
    assert diagnostic.code == "unsupported" and "sm_90" in diagnostic.hint


def test_a_compile_only_job_needs_no_inputs(device):
    outcome = device.run_job(GATHER, run=False, artifacts=True)
    assert not outcome.failed and not outcome.outputs
    assert outcome.device.target == device.info.target and outcome.artifacts.kernels


def test_a_worker_without_a_device_refuses_to_run():
    outcome = Runner(None).run_job(JobInput(request=JobOptions(spec=GATHER)))
    assert [diagnostic.code for diagnostic in outcome.diagnostics] == ["no-device"]


def test_the_tuning_key_depends_only_on_what_changes_the_generated_code():
    def compute_key(**fields):
        return compute_tuning_key(JobOptions(**{"spec": GATHER, "sizes": {"n": 1, "m": 2}} | fields), {})

    assert compute_key() == compute_key(verify=True, tune=True, sizes={"m": 2, "n": 1})
    changes = [{}, {"f16": "software"}, {"precision": "strict"}, {"sizes": {"n": 2, "m": 1}}, {"spec": ""}]
    assert len({compute_key(**change) for change in changes}) == len(changes)
