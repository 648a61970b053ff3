"""Restarts a child process whenever it exits, until it is stopped. At most one instance runs at a time."""

import logging
import signal
import subprocess
import threading
from collections.abc import Callable

from kernelpost_workers.processes import describe_exit_status

log = logging.getLogger(__name__)

_RESTART_DELAY_S = 0.5
_KILL_TIMEOUT_S = 5


class ProcessRestarter:
    """Calls `start_process` on a dedicated thread, because a child is signalled when its spawning thread ends."""

    def __init__(self, name: str, start_process: Callable[[], subprocess.Popen[bytes]]) -> None:
        self.has_exited = threading.Event()
        """Set once the child has exited at least once."""
        self._name = name
        self._start_process = start_process
        self._process: subprocess.Popen[bytes] | None = None
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._restart_until_stopped, name=name, daemon=True)
        self._thread.start()

    def _restart_until_stopped(self) -> None:
        while not self._stop_requested.is_set():
            self._process = process = self._start_process()
            if self._stop_requested.is_set():
                process.terminate()
            status = process.wait()
            self.has_exited.set()
            if not self._stop_requested.wait(_RESTART_DELAY_S):
                log.warning("%s %s; starting it again", self._name, describe_exit_status(status))

    def stop(self, *signals_with_timeouts: tuple[signal.Signals, float]) -> None:
        """Send each signal in turn, and wait up to its timeout in seconds for the child to exit. SIGKILL comes last."""
        self._stop_requested.set()
        for signal_number, timeout_s in (*signals_with_timeouts, (signal.SIGKILL, _KILL_TIMEOUT_S)):
            if self._process:
                self._process.send_signal(signal_number)
            self._thread.join(timeout_s)
