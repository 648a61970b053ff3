"""The processes that validate large requests. One owner can occupy at most half of them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

import anyio
import anyio.to_process

from kernelpost_service.http_errors import make_http_error

MAX_PROCESSES = 4
MAX_PROCESSES_PER_OWNER = 2


class ProcessPool:
    """A call acquires its owner's semaphore before the pool's, so one owner's backlog does not delay another."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._owner_semaphores = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_PROCESSES_PER_OWNER))
        self._pool_semaphore = asyncio.Semaphore(MAX_PROCESSES)

    async def run_function[R](self, owner: str, function: Callable[[], R]) -> R:
        """Call `function` in a pool process and return its result. Kill the process on timeout or cancellation."""
        try:
            async with self._owner_semaphores[owner], self._pool_semaphore:
                with anyio.fail_after(self._timeout_s):
                    # AnyIO's default limiter has one slot per core, and waiting for it would count toward the timeout.
                    return await anyio.to_process.run_sync(function, cancellable=True, limiter=anyio.CapacityLimiter(1))
        except TimeoutError:
            message = f"checking the request took more than {self._timeout_s:g} s"
            raise make_http_error(422, "limit-exceeded", message) from None
        except anyio.BrokenWorkerProcess:
            message = "the process that was checking the request died"
            raise make_http_error(503, "unavailable", message, "send it again") from None
