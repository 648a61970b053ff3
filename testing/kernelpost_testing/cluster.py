"""A deployment of two APIs, two workers and one Redis, whose processes can be killed or frozen.

`Cluster.inject_fault` returns only when the affected process is running again or is left to its supervisor to restart.
"""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from kernelpost_testing.processes import Command, StartupError, find_free_port
from kernelpost_testing.redis_server import RedisServer, running_redis
from kernelpost_workers.supervision.executor_handle import EXECUTOR_MODULE

type Component = Literal["worker", "Redis", "executor", "API"]


class Fault(NamedTuple):
    component: Component
    replica: int
    """Which of the two APIs, workers or executors: 0 or 1."""
    freeze_s: float | None
    """How long the process is suspended with SIGSTOP. If None, it is killed with SIGKILL."""

    @property
    def command_name(self) -> str:
        """The name of the command that contains the affected process, or "Redis"."""
        if self.component == "Redis":
            return "Redis"
        return f"{'API' if self.component == 'API' else 'worker'} {self.replica}"


class Cluster:
    """The commands "API 0", "API 1", "worker 0" and "worker 1", which share only `redis`."""

    def __init__(self, redis: RedisServer, directory: str) -> None:
        self.redis, self._directory = redis, directory
        ports = [find_free_port(), find_free_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.arguments = {
            **{f"API {replica}": ("serve", "--workers", 0, "--port", port) for replica, port in enumerate(ports)},
            **{f"worker {replica}": ("worker", "--target", "opencl") for replica in range(2)},
        }
        self.commands: dict[str, Command] = {}

    def start_command(self, name: str) -> None:
        """Start the command `name`. Like a service manager, restart it for as long as it cannot reach Redis."""
        while True:
            self.commands[name] = Command((*self.arguments[name], "--redis", self.redis.url), self._directory)
            try:
                return self.commands[name].wait_until_ready()
            except StartupError as error:
                if "Redis" not in str(error):
                    raise

    def find_busy_worker(self) -> int | None:
        """Return the replica number of a worker that is running a kernel, or None if none does within a second."""
        executors = [self.commands[f"worker {replica}"].find_descendants(EXECUTOR_MODULE) for replica in range(2)]
        for _ in range(100):
            for replica, pids in enumerate(executors):
                with contextlib.suppress(OSError):
                    if any(map(_has_running_secondary_thread, pids)):
                        return replica
            time.sleep(0.01)
        return None

    def inject_fault(self, fault: Fault) -> None:
        """Freeze and resume the process, or kill and restart it. A killed executor is restarted by its worker."""
        name = fault.command_name
        process = self.redis.process if fault.component == "Redis" else self.commands[name].process
        is_executor = fault.component == "executor"
        pids = self.commands[name].find_descendants(EXECUTOR_MODULE) if is_executor else [process.pid]
        _send_signal(pids, signal.SIGSTOP if fault.freeze_s else signal.SIGKILL)
        if fault.freeze_s:
            time.sleep(fault.freeze_s)
            _send_signal(pids, signal.SIGCONT)
        elif not is_executor:
            process.wait()
            if fault.component == "Redis":
                self.redis.start()
            else:
                self.start_command(name)


def _has_running_secondary_thread(pid: int) -> bool:
    """Return whether a thread other than the main one is runnable. PoCL runs kernels on such threads."""
    threads = (thread for thread in Path(f"/proc/{pid}/task").iterdir() if int(thread.name) != pid)
    return any(") R " in (thread / "stat").read_text() for thread in threads)


def _send_signal(pids: list[int], signal_number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)


@contextlib.contextmanager
def running_cluster() -> Iterator[Cluster]:
    """Run a cluster on a Redis that syncs every write to disk."""
    with running_redis(appendonly="yes", appendfsync="always") as redis, tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(redis, directory)
        try:
            for name in cluster.arguments:
                cluster.start_command(name)
            yield cluster
        finally:
            for command in cluster.commands.values():
                command.stop()
