"""Locates cuda.h and cudasim's cache directory."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent


def get_cache_root() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cudasim"
    root.mkdir(parents=True, exist_ok=True)
    return root.resolve()


@contextlib.contextmanager
def hold_lock(name: str) -> Iterator[None]:
    """Hold the file lock `name` in the cache directory, so that concurrent processes do not repeat a build."""
    with (get_cache_root() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def find_cuda_include() -> Path:
    """Return the directory with cuda.h: the toolkit's, or else that of the package nvidia-cuda-runtime."""
    for root in (os.environ.get("CUDA_HOME"), "/usr/local/cuda"):
        if root and (Path(root) / "include/cuda.h").exists():
            return Path(root) / "include"
    for entry in sys.path:
        for header in sorted(Path(entry).glob("nvidia/*/include/cuda.h")):
            return header.parent
    sys.exit("cudasim: cuda.h not found; set CUDA_HOME or `pip install nvidia-cuda-runtime`")
