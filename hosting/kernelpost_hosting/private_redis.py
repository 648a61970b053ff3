"""Runs the Redis that `kernelpost serve` starts for itself.

It syncs every write to disk and accepts only its own user's connections. One process at a time uses a data directory.
"""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from kernelpost_hosting import HostingError
from kernelpost_hosting.preflight import find_redis_error
from kernelpost_hosting.process_restarter import ProcessRestarter
from kernelpost_store import UnavailableError
from kernelpost_workers.processes import spawn_process

_MAX_SOCKET_PATH_BYTES = 100
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install redis-server",
    "dnf": "sudo dnf install valkey",
    "brew": "brew install redis",
}


def get_default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "kernelpost"


def find_redis_server() -> str:
    """Return the path of a Redis or Valkey server of version 7 or later, or raise `HostingError`."""
    search_path = os.pathsep.join((os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)))
    server = shutil.which("redis-server", path=search_path) or shutil.which("valkey-server", path=search_path)
    conda_command = "conda install -c conda-forge redis-server"
    if not server:
        commands = (command for manager, command in _INSTALL_COMMANDS.items() if shutil.which(manager))
        install_command = next(commands, conda_command)
        raise HostingError(f"redis-server is not installed; run `{install_command}`, or give `--redis URL`.")
    version = re.search(r"v=(\d+)", subprocess.run([server, "--version"], capture_output=True, text=True).stdout)
    if version and int(version[1]) < 7:
        raise HostingError(f"{server} is Redis {version[1]}, and 7 or later is needed; run `{conda_command}`.")
    return server


@contextlib.contextmanager
def run_private_redis(data_dir: Path) -> Iterator[str]:
    """Start Redis under `data_dir`, yield its URL once it has loaded the stored data, and stop it on exit."""
    server, directory = find_redis_server(), data_dir.expanduser().absolute() / "redis"
    with _lock_directory(directory) as lock_fd, _choose_socket_path(directory) as socket_path:
        log_path = directory / "redis.log"
        log_path.unlink(missing_ok=True)
        settings = {
            "port": 0,
            "unixsocket": socket_path,
            "unixsocketperm": 700,
            "dir": directory,
            "logfile": log_path,
            "loglevel": "warning",
            "save": "",
            "appendonly": "yes",
            "appendfsync": "always",
            # During an AOF rewrite, an fsync blocks for seconds. Each write still reaches the OS before its reply.
            "no-appendfsync-on-rewrite": "yes",
            "auto-aof-rewrite-min-size": "512mb",
            "rdbcompression": "no",
            "maxmemory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2,
            "maxmemory-policy": "noeviction",
        }
        command = [server, *(part for name, value in settings.items() for part in (f"--{name}", str(value)))]
        # Redis inherits the lock, so that no other server opens the files before this one has exited.
        restarter = ProcessRestarter("Redis", lambda: spawn_process(command, signal.SIGTERM, pass_fds=[lock_fd]))
        try:
            url = f"unix://{quote(str(socket_path))}"
            while isinstance(find_redis_error(url), UnavailableError):
                if restarter.has_exited.wait(0.02):
                    raise HostingError(f"The private Redis did not start; {log_path} says why.")
            yield url
        finally:
            restarter.stop((signal.SIGTERM, 30))


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[int]:
    """Create `directory`, and yield a file descriptor that holds an exclusive lock on it."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (directory / "lock").open("w")
    except OSError as error:
        raise HostingError(
            f"Cannot write to {directory.parent} ({error.strerror}); give another `--data-dir`."
        ) from None
    with lock:
        # Retry for two seconds, because the Redis of a service that was just killed may still be exiting.
        for _ in range(20):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.1)
        else:
            raise HostingError(
                f"Another `kernelpost serve` uses {directory.parent}; stop it, or give another `--data-dir`."
            )
        yield lock.fileno()


@contextlib.contextmanager
def _choose_socket_path(directory: Path) -> Iterator[Path]:
    """Yield a path in `directory`, or in a temporary directory if that would be too long for a Unix socket."""
    if len(bytes(directory / "socket")) <= _MAX_SOCKET_PATH_BYTES:
        yield directory / "socket"
    else:
        with tempfile.TemporaryDirectory(prefix="kernelpost-", dir="/tmp") as short_directory:
            yield Path(short_directory) / "socket"
