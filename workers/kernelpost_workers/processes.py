"""Spawns child processes that cannot outlive their parent, and exchanges length-prefixed pickles with them."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

_LENGTH_PREFIX_BYTES = 8


def spawn_process(
    command: Sequence[str],
    death_signal: signal.Signals,
    *,
    channel_socket: socket.socket | None = None,
    pass_fds: Sequence[int] = (),
    env: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """Start `command`, which receives `death_signal` when the calling thread (not only its process) ends.

    The child has its own process group, so a terminal's Ctrl-C does not reach it. `channel_socket` becomes its
    standard input, and `env` is added to its environment.
    """
    launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("parent_death_signal.py"))]
    return subprocess.Popen(
        [*launcher, str(os.getpid()), str(death_signal.value), *command],
        stdin=channel_socket.fileno() if channel_socket else subprocess.DEVNULL,
        pass_fds=pass_fds,
        env={**os.environ, **(env or {})},
        process_group=0,
    )


def spawn_module(
    module: str, death_signal: signal.Signals, *, pass_fds: Sequence[int] = (), env: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run `python -m module`. Return the process and a socket whose peer it opens with `Channel.connect_to_parent`."""
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        command = [sys.executable, "-P", "-m", module]
        process = spawn_process(command, death_signal, channel_socket=child_socket, pass_fds=pass_fds, env=env)
    return process, parent_socket


def describe_exit_status(status: int) -> str:
    """Return a predicate for a sentence about a process with this `Popen.returncode`: "was killed by SIGKILL"."""
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def encode_message(message: object) -> bytes:
    """Return `message` as a length-prefixed pickle."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_PREFIX_BYTES) + body


async def receive_message(reader: asyncio.StreamReader) -> Any:
    """Read one message. Raise `EOFError` if the peer has closed the socket."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_PREFIX_BYTES))
    return pickle.loads(await reader.readexactly(length))


class Channel:
    """Blocking message transport over a socket, for a process or thread without an event loop."""

    def __init__(self, channel_socket: socket.socket) -> None:
        self._socket = channel_socket
        self._reader = channel_socket.makefile("rb")

    @classmethod
    def connect_to_parent(cls) -> Self:
        """Open the channel that `spawn_module` passed as standard input."""
        return cls(socket.socket(fileno=os.dup(sys.stdin.fileno())))

    def send(self, message: object) -> None:
        self._socket.sendall(encode_message(message))

    def receive(self) -> Any:
        """Block until a message arrives. Raise `EOFError` if the peer has closed the socket."""
        length = int.from_bytes(self._reader.read(_LENGTH_PREFIX_BYTES))
        return pickle.loads(self._reader.read(length))

    def close(self) -> None:
        self._reader.close()
        self._socket.close()
