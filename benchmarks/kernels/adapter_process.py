"""Starts an adapter in a process of its own and calls its functions, restarting it after a crash or timeout."""

import contextlib
import json
import os
import select
import signal
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.kernels.peers.protocol import NotApplicableError

PEER_MODULES = {
    peer: f"benchmarks.kernels.peers.{module}"
    for peer, module in (
        ("PyTorch", "pytorch"),
        ("torch.compile", "pytorch"),
        ("XLA", "xla"),
        ("tinygrad", "tinygrad"),
        ("CLBlast", "clblast"),
    )
}
PEER_ENVIRONMENT = {
    # Without these three, every call of PyTorch or XLA on a CPU page-faults a new output.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "DEV": "CL",
}
_REPOSITORY = Path(__file__).resolve().parents[2]
_STARTUP_TIMEOUT_S = 90
"""Added to the timeout of the first call, which imports the library from a possibly cold disk."""


class AdapterError(Exception):
    """The adapter's function raised or timed out, or its process exited."""


class AdapterProcess:
    """A process that runs `peers.server`. One thread at a time may call it, and any thread may close it."""

    def __init__(self, python: str, module: str, timeout_s: float, environment: Mapping[str, str]) -> None:
        self._command = [python, "-m", "benchmarks.kernels.peers.server", module]
        self._environment = {**os.environ, **environment}
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._is_closed = False
        self._process: subprocess.Popen[bytes] | None = None

    def call_function(self, function: str, *arguments: object) -> Any:
        """Return the function's result, or raise `NotApplicableError` or `AdapterError`."""
        timeout_s = self._timeout_s if self._process else self._timeout_s + _STARTUP_TIMEOUT_S
        process = self._ensure_started()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps({"function": function, "arguments": arguments}).encode() + b"\n")
            if not select.select([process.stdout], [], [], timeout_s)[0]:
                raise TimeoutError(f"no response within {timeout_s:g} s")
            if not (line := process.stdout.readline()):
                raise EOFError("the process exited")
        except (OSError, EOFError) as error:
            self._kill_process()
            raise AdapterError(f"{function}: {error}") from None
        response = json.loads(line)
        if "not_applicable" in response:
            raise NotApplicableError(response["not_applicable"])
        if "error" in response:
            if response["needs_restart"]:
                self._kill_process()
            raise AdapterError(response["error"])
        return response["result"]

    def close(self) -> None:
        self._is_closed = True
        self._kill_process()

    def _ensure_started(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise AdapterError("the process is closed")
            self._process = self._process or subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=_REPOSITORY,
                env=self._environment,
                process_group=0,
            )
            return self._process

    def _kill_process(self) -> None:
        """Kill the process and the compilers that it started."""
        with self._lock:
            process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is blocked in the GPU driver may not exit.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
