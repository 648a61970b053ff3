"""The `Device` interface, on CUDA and on OpenCL."""

import subprocess
import sys

import numpy as np
import pytest

from kernelpost_compiler.plan import Launch, Pointer
from kernelpost_workers.devices.base import CommandList, LaunchRefusedError, Transfer

SIGNATURES = {
    "cuda": 'extern "C" __global__ void widths(signed char a, long long* out, short b, long long c, float d)',
    "opencl": "__kernel void widths(char a, __global long* out, short b, long c, float d)",
}
BODY = "{ out[1] = a; out[2] = b; out[3] = c; out[4] = d * 2; }"
LAUNCH = Launch(
    "widths", (1, 1, 1), (1, 1, 1), (np.int8(-3), Pointer(0), np.int16(300), np.int64(1 << 40), np.float32(2.5))
)


def execute_launch(harness, launch, downloads=()):
    """Compile the kernel `widths`, run `launch` with one 40-byte buffer, and return the timings."""
    device = harness.runner.device
    module = device.compile_source(SIGNATURES[device.target.language] + BODY)
    return device.execute_commands(module, CommandList([device.allocate_buffer(40)], (), [launch], downloads))


def test_scalar_arguments_of_every_width_are_passed(device):
    actual = np.zeros(4, np.int64)
    execute_launch(device, LAUNCH, [Transfer(0, 8, actual.view(np.uint8))])
    assert actual.tolist() == [-3, 300, 1 << 40, 5]


def test_a_refused_launch_leaves_the_device_usable(device):
    with pytest.raises(LaunchRefusedError):
        execute_launch(device, LAUNCH._replace(block=(1 << 16, 1, 1)))
    assert device.run("A: f32[n]; B = A + 1", {"A": [1]})["B"] == 2


def test_a_kernel_may_use_all_shared_memory_and_no_more(cuda):
    assert execute_launch(cuda, LAUNCH._replace(shared_bytes=cuda.target.shared_bytes)).kernel_ms > 0
    with pytest.raises(LaunchRefusedError):
        execute_launch(cuda, LAUNCH._replace(shared_bytes=1 << 20))


def test_an_illegal_access_on_cuda_raises_device_error(cuda):
    code = """
import os
from kernelpost_compiler.plan import Launch
from kernelpost_workers.devices import base, open_device
device = open_device("cuda:0")
module = device.compile_source('extern "C" __global__ void illegal() { *(volatile int*)64 = 1; }')
try:
    device.execute_commands(module, base.CommandList([], launches=[Launch("illegal", (1, 1, 1), (1, 1, 1), ())] * 2))
except base.DeviceError:
    print("DeviceError", flush=True)
    os._exit(0)
"""
    assert "DeviceError" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_opencl_times_are_scaled_by_the_profiling_tick(opencl, monkeypatch):
    # At a second per tick, any kernel takes at least 1,000 ms.
    monkeypatch.setattr(opencl.runner.device, "_profiling_tick_ns", 1e9)
    assert opencl.run_job("A: f32[n]; B = A + 1", {"A": np.ones(1 << 16)}).timings.kernel_ms >= 1000
