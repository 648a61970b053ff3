"""`kernelpost install-cuda`: installs the NVRTC and PyCUDA that suit this machine's driver and GPUs.

It is idempotent: packages that already suit are left alone, and then it needs no network.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from kernelpost_hosting import HostingError
from kernelpost_hosting.pycuda_build import format_requirement, get_pycuda_wheel, run_tool
from kernelpost_workers.devices import cuda_driver
from kernelpost_workers.devices.base import UnavailableError
from kernelpost_workers.devices.cuda_driver import CudaVersion

_NEWEST_CUDA_12 = CudaVersion(12, 9)
_MINIMUM_ARCHITECTURE_BY_MAJOR = {12: 50, 13: 75}


def select_cuda_version(driver_version: CudaVersion, architectures: Sequence[int]) -> CudaVersion:
    """Return the newest CUDA release that the driver supports and that compiles for the most of `architectures`."""
    if driver_version.major < 12:
        raise HostingError(f"NVIDIA's driver supports only CUDA {driver_version}; install driver 525 or later.")
    supported = [architecture for architecture in architectures if architecture >= _MINIMUM_ARCHITECTURE_BY_MAJOR[12]]
    if not supported:
        raise HostingError(f"No GPU here is sm_{_MINIMUM_ARCHITECTURE_BY_MAJOR[12]} or later; use OpenCL instead.")
    if min(supported) < _MINIMUM_ARCHITECTURE_BY_MAJOR[13]:
        return min(driver_version, _NEWEST_CUDA_12)
    return driver_version


def install_cuda_packages(version_text: str | None = None) -> None:
    """Install into this Python's environment, for CUDA `version_text` or else for this machine's driver and GPUs."""
    cuda_version = _parse_cuda_version(version_text) if version_text else _detect_cuda_version()
    requirements = _find_missing_nvrtc_requirements(cuda_version)
    needs_pycuda = not _can_import_pycuda()
    if requirements or needs_pycuda:
        with tempfile.TemporaryDirectory(prefix="kernelpost-pip-") as pip_environment:
            # A temporary environment supplies pip, because one that uv created has none.
            run_tool(sys.executable, "-m", "venv", pip_environment)
            pip = [f"{pip_environment}/bin/python", "-m", "pip"]
            install_command = [*pip, "--python", sys.executable, "install"]
            if needs_pycuda:
                wheel = get_pycuda_wheel(cuda_version, pip)
                # A build for another CUDA release has the same version number.
                run_tool(*install_command, "--force-reinstall", "--no-deps", wheel)
                requirements.append(str(wheel))
            run_tool(*install_command, *requirements)
    print(f"NVRTC and PyCUDA are installed for CUDA {cuda_version}.", file=sys.stderr)


def _parse_cuda_version(text: str) -> CudaVersion:
    try:
        if (version := CudaVersion.parse(text)).major >= 12:
            return version
    except ValueError:
        pass
    raise HostingError(f"`--cuda-version` must be 12.0 or later, written as MAJOR.MINOR; got `{text}`.")


def _detect_cuda_version() -> CudaVersion:
    try:
        return select_cuda_version(cuda_driver.get_driver_version(), cuda_driver.get_device_architectures())
    except UnavailableError as error:
        raise HostingError(f"{error} To install for another machine, give `--cuda-version`.") from None


def _get_installed_version(distribution: str) -> CudaVersion | None:
    try:
        return CudaVersion.parse(importlib.metadata.version(distribution))
    except importlib.metadata.PackageNotFoundError:
        return None


def _find_missing_nvrtc_requirements(cuda_version: CudaVersion) -> list[str]:
    """Return the requirements to install so that a worker loads an NVRTC that suits `cuda_version`."""
    requirements = [] if _get_installed_version("cuda-bindings") else ["cuda-bindings>=13"]
    if cuda_version.major == 12:
        installed = _get_installed_version("nvidia-cuda-nvrtc-cu12")
        if not installed or installed > cuda_version:
            requirements.append(format_requirement("nvidia-cuda-nvrtc", cuda_version))
    elif not _get_installed_version("nvidia-cuda-nvrtc"):
        requirements.append(format_requirement("nvidia-cuda-nvrtc", cuda_version))
    return requirements


def _can_import_pycuda() -> bool:
    """Return whether PyCUDA is installed and the driver has every symbol that it was built against."""
    return subprocess.run([sys.executable, "-c", "import pycuda.driver"], capture_output=True).returncode == 0
