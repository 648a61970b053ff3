"""The Kernelpost client.

It imports no service, worker or compiler code. Each public name is loaded on first use, so the command line starts
quickly.
"""

from kernelpost.defaults import DEFAULT_URL
lazy import kernelpost.te as te
lazy import kernelpost.topi as topi
lazy from kernelpost.client import Client
lazy from kernelpost.errors import (
    AccessError,
    KernelpostError,
    RequestError,
    UnavailableError,
    UnsupportedError,
    UsageError,
    WaitTimeoutError,
)
lazy from kernelpost.result import JobCancelledError, JobError, Result
lazy from kernelpost.te.function import build

__all__ = [
    "DEFAULT_URL",
    "AccessError",
    "Client",
    "JobCancelledError",
    "JobError",
    "KernelpostError",
    "RequestError",
    "Result",
    "UnavailableError",
    "UnsupportedError",
    "UsageError",
    "WaitTimeoutError",
    "build",
    "te",
    "topi",
]
