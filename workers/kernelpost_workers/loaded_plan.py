"""Runs a plan whose code is compiled and whose buffers are allocated. Each call returns after the device finishes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelpost_compiler.plan import Placement, Plan
from kernelpost_schemas.diagnostics import Diagnostic
from kernelpost_workers.devices.base import CommandList, CompiledModule, Device, DeviceTimings, Transfer
from kernelpost_workers.job_types import Array


class RunResult(NamedTuple):
    outputs: dict[str, Array]
    fault: Diagnostic | None
    """The run-time error that a kernel flagged, such as an index out of bounds."""
    timings: DeviceTimings


class LoadedPlan(NamedTuple):
    """A plan with its compiled module and one buffer for each of its allocations."""

    device: Device
    plan: Plan
    module: CompiledModule
    buffers: Sequence[Any]

    def run_with_inputs(self, inputs: Mapping[str, Array]) -> RunResult:
        """Upload `inputs`, launch the kernels, and download the outputs and the fault flag."""
        plan = self.plan
        outputs = {name: np.empty(placement.shape, placement.dtype.numpy) for name, placement in plan.outputs.items()}
        uploads = _make_transfers(plan.inputs, inputs)
        downloads = _make_transfers(plan.outputs, outputs)
        # 0 means no fault, and n means `plan.faults[n - 1]`.
        fault_flag = np.zeros(1, np.int32)
        if plan.fault_flag:
            uploads.append(_make_transfer(plan.fault_flag, fault_flag))
            downloads.append(_make_transfer(plan.fault_flag, fault_flag))
        commands = CommandList(self.buffers, uploads, plan.launches, downloads)
        timings = self.device.execute_commands(self.module, commands)
        return RunResult(outputs, plan.faults[fault_flag[0] - 1] if fault_flag[0] else None, timings)

    def time_kernels(self) -> float:
        """Launch the kernels on the buffers' current contents, and return the device time in milliseconds."""
        commands = CommandList(self.buffers, launches=self.plan.launches)
        return self.device.execute_commands(self.module, commands).kernel_ms

    def fill_buffers(self, byte: int) -> None:
        for buffer, size in zip(self.buffers, self.plan.allocations, strict=True):
            self.device.fill_buffer(buffer, size, byte)


def _make_transfers(placements: Mapping[str, Placement], arrays: Mapping[str, Array]) -> list[Transfer]:
    """Return one transfer for each tensor in `placements` that is not empty."""
    return [_make_transfer(placement, arrays[name]) for name, placement in placements.items() if arrays[name].size]


def _make_transfer(placement: Placement, array: Array) -> Transfer:
    """Return a transfer of `array`'s bytes. It aliases `array` if that is contiguous and in native byte order."""
    contiguous = np.ascontiguousarray(array.astype(placement.dtype.numpy, casting="equiv", copy=False))
    return Transfer(placement.allocation, placement.offset, contiguous.reshape(-1).view(np.uint8))
