"""Waits for a condition by polling it. Every wait has a timeout, so a condition that never holds fails the caller."""

import time
from collections.abc import Callable


def wait_until[T](condition: Callable[[], T | None], timeout_s: float = 60, interval_s: float = 0.02) -> T:
    """Call `condition` every `interval_s` seconds and return its first truthy result."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the condition is still false after {timeout_s} s")
        time.sleep(interval_s)
    return value
