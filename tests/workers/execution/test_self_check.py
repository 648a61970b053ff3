"""The self-check of the Hopper templates notices wrong results, faults and hangs, and then turns them off."""

import sys

import pytest

from kernelpost_compiler.backends.cuda import hopper_ptx
from kernelpost_workers.execution import self_check
from kernelpost_workers.execution.runner import Runner


@pytest.fixture
def hopper_runner(cuda, monkeypatch):
    """A runner on the shared device, with a compile cache of its own."""
    if not cuda.target.has_wgmma:
        pytest.skip("the CUDA device is not a Hopper GPU")
    monkeypatch.setattr("kernelpost_workers.execution.runner.open_device", lambda address: cuda.runner.device)
    monkeypatch.setattr(cuda.runner.device, "target", cuda.runner.device.target)
    return Runner("cuda:0")


def test_the_templates_pass(hopper_runner):
    assert self_check.find_differing_specs(hopper_runner) == []


def test_a_wrong_template_is_noticed_and_turned_off(hopper_runner, monkeypatch):
    spec = next(iter(self_check.CHECKED_SPECS))
    monkeypatch.setattr(self_check, "CHECKED_SPECS", {spec: self_check.CHECKED_SPECS[spec]})
    monkeypatch.setattr(self_check, "FAST_SPECS", ())
    make_descriptor = hopper_ptx.make_matrix_descriptor
    monkeypatch.setattr(hopper_ptx, "make_matrix_descriptor", lambda address, _: make_descriptor(address, 0))
    assert self_check.find_differing_specs(hopper_runner) == [spec]
    self_check.disable_unverified_templates(hopper_runner, "exited with status 1")
    assert not hopper_runner.device.target.has_wgmma


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("pass", None),
        ("raise SystemExit(1)", "exited with status 1"),
        ("import os; os.abort()", "was killed by SIGABRT"),
    ],
)
def test_the_exit_status_is_the_verdict(code, failure):
    assert self_check.run_check_process([sys.executable, "-c", code], 60) == failure


def test_a_hang_is_a_failure():
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert self_check.run_check_process(command, 0.2) == "did not finish in 0.2 s"


def test_other_devices_need_no_check():
    assert self_check.find_failure(None) is self_check.find_failure("opencl:0:0") is None
