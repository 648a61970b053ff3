"""Which CUDA packages `kernelpost install-cuda` selects. `.ci/run` runs the real build."""

import pytest

from kernelpost_hosting import HostingError, install_cuda
from kernelpost_hosting.install_cuda import install_cuda_packages, select_cuda_version
from kernelpost_hosting.pycuda_build import format_requirement
from kernelpost_workers.devices.cuda_driver import CudaVersion


@pytest.mark.parametrize(
    ("driver", "architectures", "expected"),
    [
        ("13.0", [90], "13.0"),
        ("13.2", [75, 120], "13.2"),
        ("12.8", [90], "12.8"),
        ("13.0", [61], "12.9"),
        ("13.0", [90, 70], "12.9"),
        ("12.2", [61], "12.2"),
        ("13.0", [90, 35], "13.0"),
    ],
)
def test_the_cuda_version_suits_the_driver_and_the_oldest_gpu(driver, architectures, expected):
    assert str(select_cuda_version(CudaVersion.parse(driver), architectures)) == expected


@pytest.mark.parametrize(("driver", "architectures", "message"), [("11.8", [80], "525"), ("12.2", [35], "sm_50")])
def test_an_unsupported_driver_or_gpu_is_named(driver, architectures, message):
    with pytest.raises(HostingError, match=message):
        select_cuda_version(CudaVersion.parse(driver), architectures)


def test_packages_are_no_newer_than_the_cuda_version():
    assert format_requirement("nvidia-cuda-runtime", CudaVersion(12, 8)) == "nvidia-cuda-runtime-cu12>=12,<12.9"
    assert format_requirement("nvidia-cuda-runtime", CudaVersion(13, 0)) == "nvidia-cuda-runtime>=13,<13.1"


@pytest.mark.parametrize(
    ("cuda_version", "installed_nvrtc_12", "expected"),
    [
        ("13.0", None, []),
        ("12.8", None, ["nvidia-cuda-nvrtc-cu12>=12,<12.9"]),
        ("12.8", "12.9", ["nvidia-cuda-nvrtc-cu12>=12,<12.9"]),
        ("12.8", "12.6", []),
    ],
)
def test_nvrtc_12_is_added_only_where_needed(monkeypatch, cuda_version, installed_nvrtc_12, expected):
    installed = {"cuda-bindings": "13.5", "nvidia-cuda-nvrtc": "13.5", "nvidia-cuda-nvrtc-cu12": installed_nvrtc_12}
    monkeypatch.setattr(
        install_cuda, "_get_installed_version", lambda name: installed[name] and CudaVersion.parse(installed[name])
    )
    assert install_cuda._find_missing_nvrtc_requirements(CudaVersion.parse(cuda_version)) == expected


@pytest.mark.parametrize("text", ["13", "11.8", "newest"])
def test_an_invalid_cuda_version_is_refused(text):
    with pytest.raises(HostingError, match=f"MAJOR.MINOR; got `{text}`"):
        install_cuda_packages(text)
