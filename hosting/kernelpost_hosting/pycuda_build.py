"""Builds a PyCUDA wheel from its source and NVIDIA's header wheels, with g++ alone: no toolkit, GPU or driver.

Wheels are cached by PyCUDA version, Python ABI and CUDA version. A cache entry appears atomically and is never changed.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelpost_hosting import HostingError
from kernelpost_workers.devices.cuda_driver import CudaVersion

PYCUDA_VERSION = "2026.1"
_HEADER_PACKAGES = ("nvidia-cuda-runtime", "nvidia-cuda-profiler-api")
"""The packages with cuda.h and cudaProfiler.h."""
_LOG_TAIL_LINES = 20


def run_tool(*command: str | Path) -> None:
    """Run `command` silently. If it fails, raise `HostingError` with the end of its output."""
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if process.returncode:
        output_tail = "\n".join(process.stdout.splitlines()[-_LOG_TAIL_LINES:])
        raise HostingError(f"`{' '.join(map(str, command))}` failed:\n{output_tail}")


def format_requirement(package: str, cuda_version: CudaVersion) -> str:
    """Return the requirement for the newest NVIDIA `package` of this major version that is not after `cuda_version`."""
    major, minor = cuda_version
    suffix = "-cu12" if major == 12 else ""
    return f"{package}{suffix}>={major},<{major}.{minor + 1}"


def get_pycuda_wheel(cuda_version: CudaVersion, pip: Sequence[str]) -> Path:
    """Return a wheel for this Python and drivers from `cuda_version` on, building it if it is not cached.

    `pip` is a command that runs pip for this Python version.
    """
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelpost"
    cache_directory.mkdir(parents=True, exist_ok=True)
    entry = cache_directory / f"pycuda-{PYCUDA_VERSION}-{sysconfig.get_config_var('SOABI')}-cuda{cuda_version}"
    with (cache_directory / f"{entry.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            _require_build_tools()
            print(f"Building PyCUDA for CUDA {cuda_version}, which takes a few minutes", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache_directory) as build_directory:
                _build_wheel(cuda_version, pip, Path(build_directory)).rename(entry)
    (wheel,) = entry.glob("*.whl")
    return wheel


def _require_build_tools() -> None:
    if not shutil.which("g++"):
        raise HostingError("Building PyCUDA needs g++; run `sudo apt-get install g++`.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise HostingError(f"Building PyCUDA needs Python's headers; run `sudo apt-get install {package}`.")


def _build_wheel(cuda_version: CudaVersion, pip: Sequence[str], build_directory: Path) -> Path:
    """Build PyCUDA under `build_directory`, and return the directory that contains only the wheel."""
    header_directory, stub_directory = build_directory / "headers", build_directory / "stub"
    header_requirements = [format_requirement(package, cuda_version) for package in _HEADER_PACKAGES]
    run_tool(*pip, "install", "--no-deps", "--target", header_directory, *header_requirements)

    run_tool(*pip, "download", "--no-deps", "--no-binary=pycuda", "-d", build_directory, f"pycuda=={PYCUDA_VERSION}")
    with tarfile.open(build_directory / f"pycuda-{PYCUDA_VERSION}.tar.gz") as archive:
        archive.extractall(build_directory, filter="data")
    source_directory = build_directory / f"pycuda-{PYCUDA_VERSION}"

    # An empty library is enough to record the driver's soname. The symbols resolve when PyCUDA is imported.
    stub_directory.mkdir()
    run_tool("g++", "-shared", "-Wl,-soname,libcuda.so.1", "-o", stub_directory / "libcuda.so", "-xc", os.devnull)
    settings = {
        "CUDA_ROOT": str(header_directory),
        "CUDA_INC_DIR": [str(path) for path in header_directory.glob("nvidia/*/include")],
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [],
        "CUDADRV_LIBNAME": [],
        "CXXFLAGS": ["-O1", "-g0", "-w"],
        # Without --no-as-needed, the linker drops a library that defines no symbol.
        "LDFLAGS": ["-s", "-Wl,--no-as-needed", str(stub_directory / "libcuda.so")],
    }
    (source_directory / "siteconf.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    run_tool(*pip, "wheel", "--no-deps", "--wheel-dir", build_directory / "wheel", source_directory)
    return build_directory / "wheel"
