"""The CPU-bound part of a request: parsing, checking and converting. It does no I/O, so a pool process can run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelpost_schemas.check import CheckResult
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import BlobRef, JobRequest
from kernelpost_service.settings import RequestLimits
from kernelpost_service.submission.binding import bind_tensors, make_submission
from kernelpost_service.submission.files import TensorFile
from kernelpost_service.submission.parsing import (
    parse_batch_requests,
    parse_job_request,
    parse_json,
    prefixing_diagnostics,
)
from kernelpost_store import Submission

MAX_EVENT_LOOP_SPEC_LENGTH = 2048
"""A spec up to this long is checked in a few milliseconds."""


class OffloadRequiredError(Exception):
    """The validation is too slow for the event loop, and must be repeated in the process pool."""


class BlobLookupRequiredError(Exception):
    """The validation must be repeated with the blobs whose digests are this exception's arguments."""


@dataclass(frozen=True, slots=True)
class RawRequest:
    """All inputs of a validation function. It is picklable."""

    json: bytes
    files: Mapping[str, TensorFile]
    blobs: Mapping[str, TensorFile]
    limits: RequestLimits
    on_event_loop: bool


def validate_job(raw_request: RawRequest) -> Submission:
    request = parse_job_request(parse_json(raw_request.json), raw_request.limits)
    _check_preconditions(raw_request, [request])
    return make_submission(
        request,
        bind_tensors(request, raw_request.files, raw_request.blobs, require_complete=request.run),
        raw_request.limits,
    )


def validate_batch(raw_request: RawRequest) -> list[tuple[str, Submission]]:
    """Return the name and submission of each job of a batch."""
    if raw_request.on_event_loop:
        raise OffloadRequiredError  # A short matrix can expand to thousands of jobs.
    requests = parse_batch_requests(parse_json(raw_request.json), raw_request.limits)
    _check_preconditions(raw_request, [request for _, request in requests])
    named_submissions = []
    for name, request in requests:
        with prefixing_diagnostics(name):
            bound = bind_tensors(request, {}, raw_request.blobs, require_complete=request.run)
            named_submissions.append((name, make_submission(request, bound, raw_request.limits)))
    return named_submissions


def check_spec(raw_request: RawRequest) -> CheckResult:
    """Check a request in which inputs, sizes and `dtype` may be missing."""
    request = parse_job_request(parse_json(raw_request.json), raw_request.limits)
    _check_preconditions(raw_request, [request])
    request.dtype = request.dtype or DType.FLOAT32
    return bind_tensors(request, raw_request.files, raw_request.blobs, require_complete=False).signature.checked


def _check_preconditions(raw_request: RawRequest, requests: Sequence[JobRequest]) -> None:
    """Raise `OffloadRequiredError` for long specs, or `BlobLookupRequiredError` for blobs that are not loaded."""
    if raw_request.on_event_loop and sum(len(request.spec) for request in requests) > MAX_EVENT_LOOP_SPEC_LENGTH:
        raise OffloadRequiredError
    tensors = (tensor for request in requests for tensor in (*request.inputs.values(), *request.expect.values()))
    missing = {tensor.blob for tensor in tensors if isinstance(tensor, BlobRef)} - raw_request.blobs.keys()
    if missing:
        raise BlobLookupRequiredError(*sorted(missing))
