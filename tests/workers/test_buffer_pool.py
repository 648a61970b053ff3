"""Allocation, reuse and eviction of device buffers."""

import numpy as np
import pytest

from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_workers.buffer_pool import BufferPool
from kernelpost_workers.devices.base import CommandList, OutOfMemoryError, Transfer

EMPTY_KERNELS = {"cuda": 'extern "C" __global__ void empty() {}', "opencl": "__kernel void empty() {}"}


@pytest.mark.parametrize("size", [1, 6, 4096, 4100])
def test_a_new_buffer_is_poisoned_to_its_end(device, size):
    runtime = device.runner.device
    module = runtime.compile_source(EMPTY_KERNELS[runtime.target.language])
    actual = np.zeros(size, np.uint8)
    with BufferPool(runtime).acquire_buffers([size]) as buffers:
        runtime.execute_commands(module, CommandList(buffers, downloads=[Transfer(0, 0, actual)]))
    assert set(actual) == {0xFF}


def test_the_pool_keeps_the_most_recent_buffers_within_its_capacity(opencl):
    pool = BufferPool(opencl.runner.device, capacity_bytes=2000)

    def acquire_and_release(*sizes):
        with pool.acquire_buffers(sizes) as buffers:
            return buffers

    first = acquire_and_release(1000, 1000)
    assert first[0] != first[1] and acquire_and_release(1000, 1000) == first
    latest = acquire_and_release(1500)
    assert acquire_and_release(1500) == latest and acquire_and_release(1000)[0] not in first


def test_a_failed_allocation_is_a_limit_and_not_an_internal_error(opencl, monkeypatch):
    def fail_allocation(size):
        raise OutOfMemoryError

    monkeypatch.setattr(opencl.runner.device, "allocate_buffer", fail_allocation)
    pool = BufferPool(opencl.runner.device)
    with pytest.raises(DiagnosedError, match="does not have free"), pool.acquire_buffers([64]):
        pass
