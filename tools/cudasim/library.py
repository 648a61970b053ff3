"""Build the stand-in libcuda.so.1, with the translator beside it, in the cache directory."""

import hashlib
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from toolchain import HERE, find_cuda_include, get_cache_root, hold_lock

LIBRARY_FLAGS = (
    *("-O2", "-D_GNU_SOURCE", "-Wall", "-Wno-deprecated-declarations", "-fno-semantic-interposition"),
    "-Wl,-soname,libcuda.so.1,-Bsymbolic-functions",
)
UNSUPPORTED = """#include <stdio.h>
static int unsupported(const char *name) {
    fprintf(stderr, "cudasim: %s is not implemented\\n", name);
    return 801; /* CUDA_ERROR_NOT_SUPPORTED */
}
#define STUB(name) __attribute__((weak)) int name(void) { return unsupported(#name); }
int cuGetExportTable(void) { return 801; } /* NVIDIA's own libraries probe this and tolerate the error */
"""


def get_compiler_flags() -> list[str]:
    """Return the gcc flags for the library and the kernels. They disable contraction of IEEE arithmetic."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [
        *("-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv"),
        "-fcf-protection=none",  # fibers switch stacks in assembly
        *(["-mfma", "-mpopcnt"] if {"fma", "popcnt"} <= features else []),
    ]


def write_generated_sources(include: Path, directory: Path) -> None:
    """List cuda.h's error codes and function versions, and give each function a weak fallback."""
    command = ["gcc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", f"-I{include}", str(include / "cudaTypedefs.h")]
    header = subprocess.check_output(command, text=True)
    errors = {code: name for name, code in re.findall(r"\b(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=\s*(\d+)", header)}
    (directory / "errors.inc").write_text("".join(f"ERROR({name})\n" for name in errors.values()))
    functions = set(re.findall(r"CUresult\s+(cu\w+)\s*\(", header)) - {"cuGetExportTable"} | {"cuProfilerInitialize"}
    (directory / "unsupported.c").write_text(UNSUPPORTED + "".join(f"STUB({name})\n" for name in sorted(functions)))

    releases: dict[str, set[int]] = {}
    for name, release in re.findall(r"\bPFN_(cu\w+)_v(\d{4,})\b", header):
        releases.setdefault(name, set()).add(int(release))
    rows = []
    for name in releases:
        symbols = [symbol for symbol in (f"{name}_v4", f"{name}_v3", f"{name}_v2", name) if symbol in functions]
        newest_first = zip(sorted(releases[name], reverse=True), symbols, strict=False)
        rows += [f'{{"{name}", {release}, {symbol}}},\n' for release, symbol in newest_first]
    (directory / "versions.inc").write_text("".join(rows))


def build_library() -> Path:
    """Return the directory that holds libcuda.so.1, building it if the sources or tools have changed."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("gcc"):
        sys.exit("cudasim: needs x86-64 Linux and gcc")
    include, flags = find_cuda_include(), get_compiler_flags()
    python = str(Path(sys.executable).resolve())
    sources = sorted([*HERE.glob("driver/*.[ch]"), *HERE.glob("ptx2c/*.py")])
    key = hashlib.sha256(subprocess.check_output(["gcc", "--version"]) + repr([python, flags]).encode())
    for path in [*sources, HERE / "library.py", include / "cuda.h"]:
        key.update(path.read_bytes())
    directory = get_cache_root() / f"driver-{key.hexdigest()[:16]}"
    with hold_lock("driver"):
        if directory.exists():
            return directory
        with tempfile.TemporaryDirectory(dir=get_cache_root()) as temporary:
            build_directory = Path(temporary) / "build"
            for name in ("driver", "ptx2c", "modules"):
                (build_directory / name).mkdir(parents=True)
            for path in sources:
                shutil.copyfile(path, build_directory / path.relative_to(HERE))
            write_generated_sources(include, build_directory / "driver")
            options = [*flags, *LIBRARY_FLAGS, f"-isystem{include}", "-o", str(build_directory / "libcuda.so.1")]
            subprocess.run(
                ["gcc", *options, *build_directory.glob("driver/*.c"), "-lm", "-ldl", "-pthread"], check=True
            )
            (build_directory / "libcuda.so").symlink_to("libcuda.so.1")
            start = "import sys; sys.path.insert(0, sys.argv.pop(1)); from ptx2c.main import main; main()"
            (build_directory / "translate").write_text(
                f'#!/bin/sh\nexec {shlex.join([python, "-IS", "-c", start])} "${{0%/*}}" "$@" {shlex.join(flags)}\n'
            )
            (build_directory / "translate").chmod(0o755)
            build_directory.rename(directory)
    return directory
