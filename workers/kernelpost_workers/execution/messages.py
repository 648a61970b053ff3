"""The messages between a supervisor and its executor. Importing this module loads no driver and no compiler pass.

The supervisor sends an `ExecutorConfig`, and the executor replies with None once it is ready. After that, the
executor replies to each `Lease` with one `ExecutorReply`.
"""

from typing import NamedTuple

from kernelpost_store import Result


class ExecutorConfig(NamedTuple):
    redis_url: str
    device_address: str
    model_key: str
    """The device model under which tunings are stored."""
    phase_pipe_fd: int
    """The write end of a pipe that takes one JSON line at the start of each phase."""


class ExecutorReply(NamedTuple):
    result: Result
    driver_failed: bool
    """Whether the executor must be replaced before the next job."""
