"""The store's exceptions. Each carries one diagnostic, whose message is safe to show to a user."""

from kernelpost_schemas.diagnostics import DiagnosedError, make_diagnostic


class StoreError(DiagnosedError):
    code = "internal"
    retry_after_s: int | None = None
    """The suggested delay before a retry, or None if the same call cannot succeed later."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(make_diagnostic("error", self.code, message, hint=hint))


class UnavailableError(StoreError):
    """Redis is unreachable, is still loading its data, or rejects this client."""

    code = "unavailable"
    retry_after_s = 1


class FullError(StoreError):
    """The queue, the storage budget or Redis's memory is at its limit."""

    code = "limit-exceeded"
    retry_after_s = 5


class TooManyJobsError(StoreError):
    """An owner would exceed its limit on unfinished jobs."""

    code = "limit-exceeded"
    retry_after_s = 1


class NoDeviceError(StoreError):
    """No worker pool meets a job's device requirements."""

    code = "no-device"
    retry_after_s = 30


class KeyReusedError(StoreError):
    """An idempotency key was reused with a different request body."""

    code = "bad-request"


class ExpiredError(StoreError):
    """A tensor is no longer stored."""

    code = "expired"


class NewerFormatError(StoreError):
    """A record has a format version that only a later release can read."""


def make_storage_full_error(required_bytes: int, budget_bytes: int) -> FullError:
    return FullError(
        f"{required_bytes:,} more bytes would pass the service's storage budget of {budget_bytes:,} bytes",
        "delete finished jobs, or wait until they expire",
    )


def make_expired_error() -> ExpiredError:
    return ExpiredError("the tensor's data has expired or was deleted", "upload it or run its job again")
