"""A supervisor's handle to one executor process. After a timeout, a crash or a cancellation, the process is dead."""

import asyncio
import contextlib
import os
import signal
import tempfile
from typing import Any

from pydantic_core import from_json

from kernelpost_store import Lease, Phase
from kernelpost_workers.execution.messages import ExecutorConfig, ExecutorReply
from kernelpost_workers.processes import describe_exit_status, encode_message, receive_message, spawn_module

EXECUTOR_MODULE = "kernelpost_workers.execution.executor"
_STARTUP_TIMEOUT_S = 120
_PIPE_CAPACITY_BYTES = 16 * os.sysconf("SC_PAGE_SIZE")
"""A read of this size empties the pipe, so it never ends inside a line."""


class ExecutorLostError(Exception):
    """The executor exited, or did not start in time. The message is a clause about the job's executor."""


class ExecutorHandle:
    """Spawns an executor. A handle is never restarted: after `kill_process`, create a new one."""

    def __init__(self, redis_url: str, device_address: str, model_key: str) -> None:
        self._is_killed = False
        self._writer: asyncio.StreamWriter | None = None
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="kernelpost-", ignore_cleanup_errors=True)
        # Phases go through a separate pipe that is only polled, so reporting one causes no context switch.
        self._phase_read_fd, phase_write_fd = os.pipe()
        os.set_blocking(self._phase_read_fd, False)
        self._config = ExecutorConfig(redis_url, device_address, model_key, phase_write_fd)
        self._process, self._socket = spawn_module(
            EXECUTOR_MODULE, signal.SIGKILL, pass_fds=[phase_write_fd], env={"TMPDIR": self._temporary_directory.name}
        )
        os.close(phase_write_fd)

    @property
    def is_alive(self) -> bool:
        return not self._is_killed and self._process.poll() is None

    async def wait_until_ready(self) -> None:
        """Configure the executor and wait until it has opened its device. Raise `ExecutorLostError` if it cannot."""
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket, limit=1 << 20)
        try:
            await self._send_request(self._config, _STARTUP_TIMEOUT_S)
        except TimeoutError:
            raise ExecutorLostError(f"its executor did not start in {_STARTUP_TIMEOUT_S} s") from None

    async def execute_lease(self, lease: Lease) -> ExecutorReply:
        """Run the leased job. Raise `TimeoutError` after its timeout, or `ExecutorLostError` after a crash."""
        reply: ExecutorReply = await self._send_request(lease, lease.timeout_s)
        return reply

    def read_new_phases(self) -> list[Phase]:
        """Return the phases that have started since the previous call, without blocking."""
        try:
            lines = b"" if self._is_killed else os.read(self._phase_read_fd, _PIPE_CAPACITY_BYTES)
        except BlockingIOError:
            return []
        return [Phase(*from_json(line)) for line in lines.splitlines()]

    async def _send_request(self, message: object, timeout_s: float) -> Any:
        """Send `message` and return the reply. On any failure, kill the process before raising."""
        assert self._writer
        try:
            async with asyncio.timeout(timeout_s):
                if not self._writer.is_closing():
                    self._writer.write(encode_message(message))
                return await receive_message(self._reader)
        except EOFError, ConnectionError:
            raise ExecutorLostError(f"its executor {describe_exit_status(await self.kill_process())}") from None
        except TimeoutError, asyncio.CancelledError:
            await self.kill_process()
            raise

    async def kill_process(self) -> int:
        """Kill the executor and any compiler that it spawned. Return its exit status once the device is free."""
        if not self._is_killed:
            self._is_killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            (self._writer or self._socket).close()
            os.close(self._phase_read_fd)
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.005)
        self._temporary_directory.cleanup()
        return status
