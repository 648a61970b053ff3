"""The Python client of the service's HTTP API. A retried submission never creates a second job."""

import contextlib
import functools
import hashlib
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from kernelpost.arrays import is_tensor, to_array
from kernelpost.defaults import DEFAULT_URL
from kernelpost.encoding import JSON_MEDIA_TYPE, encode_job_body, encode_json, encode_safetensors, encode_tensors
from kernelpost.errors import KernelpostError, RequestError, UsageError, WaitTimeoutError, convert_to_usage_error
from kernelpost.result import BatchResult, Result, get_job_path
from kernelpost.tensor_files import map_file, read_tensor
from kernelpost.transport import Transport, read_response_body
from kernelpost_schemas.batches import Batch
from kernelpost_schemas.check import CheckResult
from kernelpost_schemas.jobs import FINAL_STATUSES, Job, JobEvent
from kernelpost_schemas.status import DeviceList, LiveDevice
from kernelpost_schemas.tensors.convert import Array

type Spec = str | Sequence[str]
type ProgressCallback = Callable[[JobEvent], None]

_INITIAL_WAIT_S = 1
"""Short, because the job cannot be cancelled or report progress until the first response gives its id."""
_MAX_WAIT_S = 25
"""The longest long poll. It is below the idle timeout of common proxies."""


class Client:
    """A thread-safe connection to a service.

    A request is retried up to `retries` times when the connection fails, and for up to `patience_s` seconds while the
    service responds with `Retry-After`.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retries: int = 4, patience_s: float = 120
    ) -> None:
        url = url or os.environ.get("KERNELPOST_URL") or DEFAULT_URL
        api_key = os.environ.get("KERNELPOST_API_KEY") if api_key is None else api_key
        self._transport = Transport(url, api_key, retries, patience_s)
        self.url = self._transport.url

    def run(
        self,
        spec: Spec,
        inputs: Mapping[str, Any] | None = None,
        *,
        download: bool = True,
        on_progress: ProgressCallback | None = None,
        **job_fields: Any,
    ) -> Result:
        """Submit a job and wait until it ends. Raise unless it succeeds. Ctrl-C cancels the job."""
        job = self.submit(spec, inputs, wait_s=_INITIAL_WAIT_S, **job_fields)
        try:
            return self.wait(job, download=download, on_progress=on_progress)
        except KeyboardInterrupt:
            with contextlib.suppress(KernelpostError):
                self.cancel(job)
            raise

    def submit(
        self,
        spec: Spec,
        inputs: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        wait_s: int = 0,
        **job_fields: Any,
    ) -> Result:
        """Queue a job, and return its state once it has ended or `wait_s` seconds, at most 25, have passed."""
        body, content_type = encode_job_body(_make_request_fields(spec, inputs, job_fields))
        with _attach_spec_to_errors(spec) as text:
            job = self._transport.request_model(
                Job, "POST", "/v1/jobs", body, _make_submit_headers(content_type, idempotency_key, wait_s)
            )
        return Result(job, self._transport, text)

    def job(self, job: Result | str, wait_s: int = 0) -> Result:
        """Return the job's state after waiting up to `wait_s` seconds for it to end. A failed job does not raise."""
        return self._request_job(job, "GET", headers=_make_wait_headers(wait_s))

    def wait(
        self,
        job: Result | str,
        timeout: float | None = None,
        *,
        download: bool = True,
        on_progress: ProgressCallback | None = None,
    ) -> Result:
        """Wait until the job ends, and raise unless it succeeded. Without `download`, each output is fetched on use."""
        poll_waits = _iterate_poll_waits(timeout, f"job {_get_job_id(job)}")
        result = job if isinstance(job, Result) else self.job(job)
        if on_progress and not result.ended and timeout is None:
            for event in self.events(result):
                on_progress(event)
        while not result.ended:
            result = self.job(result, next(poll_waits))
            if on_progress and timeout is not None:
                on_progress(JobEvent(status=result.status, phase=result.job.phase))
        result.raise_for_status()
        if download:
            result.outputs.download()
        return result

    def events(self, job: Result | str) -> Iterator[JobEvent]:
        """Yield each change of the job's status and phase, from its first. A broken stream is resumed."""
        headers: dict[str, str] = {}
        while True:
            fields: dict[str, str] = {}
            for line in self._transport.stream_lines(f"{get_job_path(_get_job_id(job))}/events", headers):
                name, _, value = line.decode().rstrip("\r").partition(":")
                fields[name] = value.strip()
                if not line.strip() and "data" in fields:
                    headers["Last-Event-ID"] = fields.get("id", "")
                    event = JobEvent.model_validate_json(fields.pop("data"))
                    yield event
                    if event.status in FINAL_STATUSES:
                        return
            time.sleep(_INITIAL_WAIT_S)

    def cancel(self, job: Result | str) -> Result:
        """Cancel a job and return its state. A job that has ended is unchanged."""
        return self._request_job(job, "POST", "/cancel")

    def delete(self, job: Result | str) -> None:
        """Remove a job and its tensors from the service."""
        self._transport.request("DELETE", get_job_path(_get_job_id(job)), read_response_body)

    def check(self, spec: Spec, inputs: Mapping[str, Any] | None = None, **job_fields: Any) -> CheckResult:
        """Parse and type a spec without a worker, and return its signature. Raise `RequestError` if it is invalid."""
        body = encode_json(
            encode_tensors(_make_request_fields(spec, inputs, job_fields), lambda _, array: self.upload(array))
        )
        with _attach_spec_to_errors(spec):
            return self._transport.request_model(
                CheckResult, "POST", "/v1/check", body, {"Content-Type": JSON_MEDIA_TYPE}
            )

    def devices(self) -> list[LiveDevice]:
        """Return the devices that have a live worker."""
        return self._transport.request_model(DeviceList, "GET", "/v1/devices").devices

    def upload(self, tensor: Any) -> dict[str, str]:
        """Store an array, or the `.npy`, `.npz` or `.safetensors` file at a path, and returns a reference to it.

        The reference is an input for any number of jobs. `reference | {"tensor": KEY}` selects one tensor of a file.
        """
        if isinstance(tensor, str | os.PathLike):
            buffers = map_file(Path(tensor))
        elif is_tensor(tensor):
            with convert_to_usage_error():
                buffers = encode_safetensors(to_array("tensor", tensor))
        else:
            kind = type(tensor).__name__
            raise UsageError(f"`upload` takes an array or a file's path, not {kind}; numpy.asarray makes an array")
        digest = hashlib.sha256()
        for buffer in buffers:
            digest.update(buffer)
        headers = {"Content-Type": "application/octet-stream"}
        self._transport.request("PUT", f"/v1/blobs/{digest.hexdigest()}", read_response_body, buffers, headers)
        return {"blob": digest.hexdigest()}

    def submit_batch(
        self,
        jobs: Iterable[Mapping[str, Any]],
        matrix: Mapping[str, Sequence[Any]] | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> BatchResult:
        """Queue all of `jobs` or none. Each is a request's fields, optionally with a `name` and its own `matrix`."""
        uploads_by_id: dict[int, tuple[Array, dict[str, str]]] = {}

        def upload_once(_: str, array: Array) -> dict[str, str]:
            if id(array) not in uploads_by_id:
                # Keeping a reference to the array prevents another object from reusing its id.
                uploads_by_id[id(array)] = array, self.upload(array)
            return uploads_by_id[id(array)][1]

        read_once = functools.cache(read_tensor)
        encoded_jobs = [encode_tensors(job, upload_once, read_once) for job in jobs]
        body = encode_json({"jobs": encoded_jobs, "matrix": matrix or {}})
        batch = self._transport.request_model(
            Batch, "POST", "/v1/batches", body, _make_submit_headers(JSON_MEDIA_TYPE, idempotency_key)
        )
        return BatchResult(batch, self._transport)

    def wait_batch(self, batch: BatchResult | str, timeout: float | None = None) -> BatchResult:
        """Wait until every job has ended. A failed job does not raise, and outputs are fetched on use."""
        batch_id = batch if isinstance(batch, str) else batch.id
        poll_waits = _iterate_poll_waits(timeout, f"batch {batch_id}")
        while True:
            path = f"/v1/batches/{quote(batch_id, safe='')}"
            current = self._transport.request_model(Batch, "GET", path, headers=_make_wait_headers(next(poll_waits)))
            if current.status != "running":
                return BatchResult(current, self._transport)

    def run_batch(
        self, jobs: Iterable[Mapping[str, Any]], matrix: Mapping[str, Sequence[Any]] | None = None
    ) -> BatchResult:
        """Submit a batch and wait until every job has ended."""
        return self.wait_batch(self.submit_batch(jobs, matrix))

    def close(self) -> None:
        """Close the pooled connections."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def _request_job(
        self, job: Result | str, method: str, action: str = "", headers: Mapping[str, str] | None = None
    ) -> Result:
        """Send a request to the job's URL followed by `action`, and return the job in the response."""
        current = self._transport.request_model(Job, method, get_job_path(_get_job_id(job)) + action, headers=headers)
        return Result(current, self._transport, "" if isinstance(job, str) else job.spec)


def _get_job_id(job: Result | str) -> str:
    return job if isinstance(job, str) else job.id


def _make_request_fields(spec: Spec, inputs: Mapping[str, Any] | None, job_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the arguments into one mapping of request fields, omitting those that are None."""
    if isinstance(spec, os.PathLike):
        raise UsageError("`spec` is the spec's text, not a path; pass path.read_text()")
    fields = {"spec": spec, "inputs": inputs, **job_fields}
    return {name: value for name, value in fields.items() if value is not None}


def _make_wait_headers(seconds: int) -> dict[str, str]:
    """Return the header that asks the service to hold its response for up to `seconds` until the job ends."""
    return {"Prefer": f"wait={min(seconds, _MAX_WAIT_S)}"} if seconds else {}


def _make_submit_headers(content_type: str, idempotency_key: str | None, wait_s: int = 0) -> dict[str, str]:
    """Return the headers of a submission. On a retry, the idempotency key makes the service return the first job."""
    key = str(idempotency_key or secrets.token_hex(16))
    if not (key.isascii() and key.isprintable()):
        raise UsageError("`idempotency_key` holds a line break or a character outside ASCII")
    return {"Content-Type": content_type, "Idempotency-Key": key, **_make_wait_headers(wait_s)}


def _iterate_poll_waits(timeout: float | None, description: str) -> Iterator[int]:
    """Yield the whole seconds to wait in each long poll. Raise `WaitTimeoutError` once `timeout` has passed."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        remaining_s = max(deadline - time.monotonic(), 0)
        if remaining_s < 1:
            time.sleep(min(remaining_s, 0.05))
        yield int(min(remaining_s, _MAX_WAIT_S))
        if time.monotonic() >= deadline:
            raise WaitTimeoutError(f"{description} has not ended after {timeout:g} s")


@contextlib.contextmanager
def _attach_spec_to_errors(spec: Spec) -> Iterator[str]:
    """Provide the spec's text, and attach it to a `RequestError` so that the error shows the offending line."""
    text = get_spec_text(spec)
    try:
        yield text
    except RequestError as request_error:
        request_error.spec = text
        raise


def get_spec_text(spec: Any) -> str:
    """Return a spec, given as a string or a list of lines, as one string. Any other value gives an empty string."""
    if isinstance(spec, list | tuple):
        return "\n".join(str(line).removesuffix("\n") for line in spec)
    return spec if isinstance(spec, str) else ""
