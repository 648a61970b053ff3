"""Which devices are discovered, how they are identified, and what is reported about a runtime that is unusable."""

import importlib.util
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelpost_workers.devices import discover_devices, nvrtc, opencl_discovery

CUDASIM = Path(__file__).parents[3] / "tools/cudasim/run"
PRINT_DISCOVERY = """
import json
from kernelpost_workers.devices import discover_devices
discovery = discover_devices()
print(json.dumps([{device.address: device.physical_id for device in discovery.devices}, discovery.unavailable_reasons]))
"""


def discover_in_subprocess(*command_prefix, **environment):
    """Return the physical ids by address, and the reasons by unavailable runtime."""
    command = [*command_prefix, sys.executable, "-c", PRINT_DISCOVERY]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


@pytest.fixture
def discover_in_simulator(cuda):
    """A function that discovers devices under the CUDA simulator, with the given options."""
    if "CUDASIM_CC" not in os.environ or nvrtc.get_version().major < 13:
        pytest.skip("It needs tools/cudasim and NVRTC 13.")
    return lambda *options: discover_in_subprocess(sys.executable, CUDASIM, *options, "--")


def test_discovery_lists_the_device_and_nvrtc(device):
    discovery = discover_devices()
    assert device.info in [discovered.info for discovered in discovery.devices] and discovery.nvrtc_version
    assert len({discovered.address for discovered in discovery.devices}) == len(discovery.devices)


@pytest.mark.skipif(bool(importlib.util.find_spec("pocl_binary_distribution")), reason="PyPI's PoCL cannot be hidden")
def test_a_missing_runtime_is_reported_with_its_fix(tmp_path):
    hidden = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": "", "CUDA_VISIBLE_DEVICES": ""}
    physical_ids, reasons = discover_in_subprocess(**hidden)
    assert physical_ids == {}
    assert "apt install pocl-opencl-icd" in reasons["opencl"] and "nvidia-smi" in reasons["cuda"]


def test_importing_the_supervisor_loads_no_driver():
    code = "import sys, kernelpost_workers.supervision.worker_group; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyopencl", "pycuda", "cuda.bindings"} & set(modules)


@pytest.mark.parametrize(("option", "cause"), [("--driver=12.8", "supports CUDA 12.8"), ("--cc=6.1", "is sm_61")])
def test_a_driver_or_gpu_too_old_for_nvrtc_keeps_the_opencl_devices(discover_in_simulator, option, cause):
    physical_ids, reasons = discover_in_simulator(option)
    assert cause in reasons["cuda"] and "kernelpost install-cuda" in reasons["cuda"]
    assert list(physical_ids) == [device.address for device in discover_devices("opencl").devices]


def test_cuda_devices_are_identified_by_uuid(discover_in_simulator):
    physical_ids, _ = discover_in_simulator("--devices=2")
    assert [uuid.UUID(physical_ids[f"cuda:{ordinal}"]).hex[:8] for ordinal in (0, 1)] == ["c0da5100", "c0da5101"]


def test_an_nvidia_gpu_has_one_id_under_cuda_and_opencl(cuda):
    devices = discover_devices().devices
    opencl_ids = {device.physical_id for device in devices if device.info.platform == "NVIDIA CUDA"}
    if not opencl_ids:
        pytest.skip("NVIDIA's OpenCL is not installed.")
    assert opencl_ids == {device.physical_id for device in devices if device.info.target == "cuda"}


@pytest.mark.parametrize(
    ("extensions", "expected"),
    [
        ("cl_khr_pci_bus_info cl_khr_device_uuid", "11111111-1111-1111-1111-111111111111"),
        ("cl_khr_pci_bus_info cl_amd_device_attribute_query", "22222222-2222-2222-2222-222222222222"),
        ("cl_amd_device_attribute_query", "pci-3-0-1"),
        ("cl_khr_fp64", None),
    ],
)
def test_an_opencl_gpu_is_identified_by_uuid_or_else_pci_address(monkeypatch, extensions, expected):
    results = {0x106A: b"\x11" * 16, 0x410F: b"\x22" * 16}
    monkeypatch.setattr(opencl_discovery, "_query_16_bytes", lambda device, parameter: results[parameter])
    topology = SimpleNamespace(bus=3, device=0, function=1)
    gpu = SimpleNamespace(type=opencl_discovery.cl.device_type.GPU, extensions=extensions, topology_amd=topology)
    assert opencl_discovery.get_physical_id(gpu) == expected


def test_a_raw_device_query_agrees_with_pyopencl(opencl):
    device = opencl.runner.device._device
    result = opencl_discovery._query_16_bytes(device, opencl_discovery.cl.device_info.GLOBAL_MEM_SIZE)
    assert int.from_bytes(result[:8], sys.byteorder) == device.global_mem_size > 0


@pytest.mark.parametrize(
    ("platform", "vendor", "expected_ns"),
    [("Apple", "Apple", 125 / 3), ("Apple", "Intel Inc.", 1), ("Portable Computing Language", "Apple", 1)],
)
def test_only_apple_silicon_counts_profiling_time_in_ticks(platform, vendor, expected_ns):
    device = SimpleNamespace(platform=SimpleNamespace(name=platform), vendor=vendor)
    assert opencl_discovery.get_profiling_tick_ns(device) == expected_ns
