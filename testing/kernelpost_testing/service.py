"""Starts real services and workers through the command line, as a user does. None outlives its `with` block."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelpost_testing.processes import Command, running_command


@dataclass
class Service:
    """A running `kernelpost serve`."""

    url: str
    redis_url: str
    data_dir: Path
    command: Command

    @property
    def process(self) -> subprocess.Popen[bytes]:
        return self.command.process


@contextlib.contextmanager
def running_service(*, port: int = 0, data_dir: str | Path | None = None, **settings: object) -> Iterator[Service]:
    """Run `kernelpost serve`, by default on a free port and with a temporary data directory.

    Each setting that is not None becomes a `KERNELPOST_*` variable: `workers=0`, `api_keys="a:secret"`.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    # Under /tmp, because the path of a Unix socket is limited to about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="data-", dir="/tmp") as temporary_directory:
        data_dir = Path(data_dir or temporary_directory)
        with running_command("serve", "--port", port, "--data-dir", data_dir, **settings) as command:
            url = command.output.splitlines()[0].split()[-1]
            yield Service(url, str(settings.get("redis", f"unix://{data_dir}/redis/socket")), data_dir, command)


def running_worker(redis_url: str, **settings: object) -> contextlib.AbstractContextManager[Command]:
    """Run `kernelpost worker` against `redis_url`."""
    return running_command("worker", "--redis", redis_url, **settings)
