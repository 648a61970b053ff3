"""Discovers devices in a child process, so that the parent never loads a driver and survives a crash in one."""

import signal
from contextlib import closing

from kernelpost_workers.devices import Discovery, discover_devices
from kernelpost_workers.processes import Channel, describe_exit_status, spawn_module


class DiscoveryProcess:
    """Starts discovering the devices of `target`, or of every target, as soon as it is constructed."""

    def __init__(self, target: str | None) -> None:
        self._process, channel_socket = spawn_module(__name__, signal.SIGKILL)
        self._channel = Channel(channel_socket)
        self._channel.send(target)

    def wait_for_result(self) -> Discovery:
        """Return the devices and reap the child. If it crashed, return no devices, with the exit status as reason."""
        with closing(self._channel):
            try:
                discovery: Discovery = self._channel.receive()
            except EOFError, ConnectionError:
                exit_description = describe_exit_status(self._process.wait())
                reason = f"The search for devices {exit_description}; check the drivers with `clinfo`."
                discovery = Discovery((), None, {"opencl": reason, "cuda": reason})
        self._process.kill()
        self._process.wait()
        return discovery


if __name__ == "__main__":
    channel = Channel.connect_to_parent()
    channel.send(discover_devices(channel.receive()))
