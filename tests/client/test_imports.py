"""What the client and the schemas import."""

import pkgutil
import subprocess
import sys

import kernelpost
import kernelpost_schemas

SERVER_LIBRARIES = {"fastapi", "uvicorn", "redis", "pyopencl", "pycuda", "cuda", "scipy", "torch", "httpx"}
SERVER_PACKAGES = {"kernelpost_compiler", "kernelpost_service", "kernelpost_store", "kernelpost_workers"}


def get_loaded_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split())


def test_the_client_loads_no_server_device_or_compiler_code():
    modules = get_loaded_modules("from kernelpost import *\nimport kernelpost.cli.job, kernelpost.cli.test")
    assert {"kernelpost.client", "kernelpost.te.function", "kernelpost.topi"} <= modules
    assert not modules & (SERVER_LIBRARIES | SERVER_PACKAGES | {"kernelpost_hosting"})


def test_help_imports_only_typer():
    modules = get_loaded_modules("from kernelpost.cli import app\napp(['run', '--help'], standalone_mode=False)")
    assert "typer" in modules
    assert not modules & {"numpy", "kernelpost_schemas", "rich", "urllib3", "yaml"}


def test_no_module_of_the_client_or_the_schemas_loads_server_code():
    names = [
        module.name
        for package in (kernelpost, kernelpost_schemas)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    assert {"kernelpost.suite.reports", "kernelpost_schemas.tensors.npz"} <= set(names)
    modules = get_loaded_modules(f"import {', '.join(names)}")
    assert not modules & (SERVER_LIBRARIES | SERVER_PACKAGES | {"kernelpost_hosting"})
