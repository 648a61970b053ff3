"""Runs a real redis-server on a Unix socket in a temporary directory. The server never outlives this process."""

import contextlib
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import redis

from kernelpost_hosting.private_redis import find_redis_server
from kernelpost_workers.processes import spawn_process

# A server is killed when the thread that spawned it exits, so all are spawned by one long-lived thread.
_SPAWNING_THREAD = ThreadPoolExecutor(1)


class RedisServer:
    """A server that can be killed and started again on the same files, with a synchronous `client` for it."""

    process: subprocess.Popen[bytes]

    def __init__(self, directory: str | Path, options: Mapping[str, Any]) -> None:
        self.socket = Path(directory) / "socket"
        self.url = f"unix://{self.socket}"
        settings = {"port": 0, "unixsocket": self.socket, "dir": directory, "logfile": "log", "save": "", **options}
        self._command = [find_redis_server()]
        for name, value in settings.items():
            self._command += f"--{name.replace('_', '-')}", str(value)
        self.client = redis.Redis.from_url(self.url, password=options.get("requirepass"), protocol=2)

    def start(self) -> None:
        """Start the server and wait until it responds to PING."""
        self.process = _SPAWNING_THREAD.submit(spawn_process, self._command, signal.SIGKILL).result()
        while self.process.poll() is None:
            with contextlib.suppress(redis.ConnectionError):
                self.client.ping()
                return
            time.sleep(0.01)
        raise RuntimeError(f"redis-server did not start: {self._command}")

    def kill(self) -> None:
        """Send SIGKILL and wait for the server to exit."""
        self.client.close()
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def running_redis(**options: object) -> Iterator[RedisServer]:
    """Run a server. `options` are redis.conf directives with underscores for hyphens: `appendonly="yes"`."""
    with tempfile.TemporaryDirectory(prefix="redis-", dir="/tmp") as directory:
        server = RedisServer(directory, options)
        server.start()
        try:
            yield server
        finally:
            server.kill()
