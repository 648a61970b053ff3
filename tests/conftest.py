"""Device fixtures for all tests. `pytest -m cuda` selects the tests that execute CUDA, and `-m opencl` OpenCL.

A test asks for the kind of device that it needs, and is skipped if the machine has none. No fixture depends on the
order or the number of the machine's devices.
"""

from collections import Counter

import pytest

pytest_plugins = ["kernelpost_testing.pytest_plugin"]

_OPENCL_ANY = pytest.param(("opencl", None), id="opencl", marks=pytest.mark.opencl)
_OPENCL_CPU = pytest.param(("opencl", "cpu"), id="opencl-cpu", marks=pytest.mark.opencl)
_OPENCL_GPU = pytest.param(("opencl", "gpu"), id="opencl-gpu", marks=pytest.mark.opencl)
_OPENCL_CPU_AS_GPU = pytest.param(("opencl", "cpu-as-gpu"), id="opencl-as-gpu", marks=pytest.mark.opencl)
_CUDA = pytest.param(("cuda", "gpu"), id="cuda", marks=pytest.mark.cuda)


def _open_harness(target, kind):
    # Imported here, so that tests without a device do not load the compiler.
    from tests.support.kernels import open_device_harness

    if kind == "cpu-as-gpu":
        return open_device_harness(target, "cpu").as_gpu()
    return open_device_harness(target, kind)


@pytest.fixture(scope="session", params=[_OPENCL_CPU, _OPENCL_GPU, _CUDA])
def device(request):
    """Each kind of device: a CPU through OpenCL, a GPU through OpenCL, and a GPU through CUDA."""
    return _open_harness(*request.param)


@pytest.fixture(scope="session", params=[_OPENCL_CPU, _OPENCL_CPU_AS_GPU, _OPENCL_GPU, _CUDA])
def backend(request):
    """Each kind of device, and also the GPU templates on a CPU."""
    return _open_harness(*request.param)


@pytest.fixture(scope="session", params=[_OPENCL_CPU])
def cpu(request):
    """A CPU through OpenCL, for tests of the CPU templates and for long single-threaded kernels."""
    return _open_harness(*request.param)


@pytest.fixture(scope="session", params=[_OPENCL_ANY])
def opencl(request):
    """One OpenCL device, for tests that must pass on a CPU and on a GPU alike."""
    return _open_harness(*request.param)


@pytest.fixture(scope="session", params=[_CUDA])
def cuda(request):
    """One CUDA device."""
    return _open_harness(*request.param)


def pytest_terminal_summary(terminalreporter):
    """Print each distinct reason for skipping, with its count."""
    for reason, count in Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])).items():
        terminalreporter.line(f"{count} {reason}")
