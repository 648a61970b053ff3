"""Runs `kernelpost` commands in the background and inspects their process trees through Linux's /proc.

A command never inherits the caller's `KERNELPOST_*` variables: only the given settings configure it.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelpost_testing.polling import wait_until

_STARTUP_TIMEOUT_S = 180
_SHUTDOWN_TIMEOUT_S = 20


class StartupError(Exception):
    """A command exited before it was ready. The message is its log."""


def make_environment(**settings: object) -> dict[str, str]:
    """Return this process's environment, with `settings` as its only `KERNELPOST_*` variables."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KERNELPOST_")}
    return inherited | {f"KERNELPOST_{name.upper()}": str(value) for name, value in settings.items()}


def find_free_port() -> int:
    """Return a loopback TCP port that is unused at the time of the call."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _read_stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat that follow the command name: the state, the parent's pid, and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def get_descendants(pid: int) -> dict[int, str]:
    """Return the command line of each live descendant of process `pid`, by pid."""
    processes = []
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int(_read_stat_fields(int(directory.name))[1])
            processes.append((int(directory.name), parent, (directory / "cmdline").read_text(errors="replace")))
    descendants: dict[int, str] = {}
    parents = {pid}
    # A zombie has an empty command line.
    while children := {child: line for child, parent, line in processes if parent in parents and line}:
        descendants |= children
        parents = set(children)
    return descendants


def is_running(pid: int) -> bool:
    """Return whether process `pid` has a live thread.

    The main thread's state is "Z" while the other threads are still exiting, and the parent cannot reap it until then.
    """
    try:
        fields = _read_stat_fields(pid)
    except OSError:
        return False
    state, thread_count = fields[0], int(fields[17])
    return state != "Z" or thread_count > 1


class Command:
    """A `kernelpost` command in the background, with its output and its temporary files in `directory`."""

    def __init__(self, arguments: Iterable[object], directory: str | Path, **settings: object) -> None:
        stem = Path(directory) / str(time.time_ns())
        self._stdout_path, self._stderr_path = stem.with_suffix(".out"), stem.with_suffix(".log")
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "kernelpost", *map(str, arguments)],
                env=make_environment(**settings) | {"TMPDIR": str(directory)},
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def output(self) -> str:
        """Standard output so far."""
        return self._stdout_path.read_text()

    @property
    def log(self) -> str:
        """Standard error so far."""
        return self._stderr_path.read_text()

    def wait_until_ready(self) -> None:
        """Wait for the command's banner. Raise `StartupError` if the command exits first."""
        wait_until(lambda: self.output or self.process.poll() is not None, _STARTUP_TIMEOUT_S)
        if self.process.poll() is not None:
            raise StartupError(self.log)

    def find_descendants(self, substring: str) -> list[int]:
        """Return the pids of the command's descendants whose command line contains `substring`."""
        return [pid for pid, line in get_descendants(self.process.pid).items() if substring in line]

    def stop(self) -> None:
        """Resume the command if it is suspended, send it SIGTERM, and send SIGKILL if it does not exit in time."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(_SHUTDOWN_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


@contextlib.contextmanager
def running_command(*arguments: object, **settings: object) -> Iterator[Command]:
    """Start `kernelpost *arguments`, yield it once it is ready, and stop it on exit."""
    with tempfile.TemporaryDirectory(prefix="kernelpost-", ignore_cleanup_errors=True) as directory:
        command = Command(arguments, directory, **settings)
        try:
            command.wait_until_ready()
            yield command
        finally:
            command.stop()
