"""Parses JSON into job requests. A batch's matrix is expanded lazily, so its limits apply before memory is used."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json, to_json

from kernelpost_schemas.batches import MAX_NAME_LENGTH
from kernelpost_schemas.diagnostics import DiagnosedError, make_error
from kernelpost_schemas.matrix import iterate_variants
from kernelpost_schemas.request import JobRequest, StrictModel
from kernelpost_schemas.validation import validate_model
from kernelpost_service.http_errors import HttpError, format_byte_count, make_http_error, make_too_large_error
from kernelpost_service.settings import RequestLimits

_EXAMPLE_HINT = 'a request looks like {"spec": "A: float32[n]; B = A * 2", "inputs": {"A": [1, 2]}}'


class _CaseOutline(BaseModel):
    """A case before its matrix is expanded, when even `spec` may be missing."""

    model_config = ConfigDict(extra="allow")

    name: str | None = Field(default=None, max_length=MAX_NAME_LENGTH)
    matrix: dict[str, Any] = Field(default_factory=dict)


class _BatchOutline(StrictModel):
    jobs: list[_CaseOutline] = Field(min_length=1)
    matrix: dict[str, Any] = Field(default_factory=dict)


def parse_json(text: bytes) -> Any:
    """Parse UTF-8 JSON, which may have a byte-order mark and bare NaN or Infinity tokens."""
    try:
        return from_json(text.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
    except ValueError as parse_error:
        if not text:
            raise make_error("bad-request", "the body is empty", hint=_EXAMPLE_HINT) from None
        hint = "the body must be UTF-8, and looks like UTF-16" if b"\0" in text[:4] else _EXAMPLE_HINT
        raise make_error("bad-request", f"the body is not JSON in UTF-8: {parse_error}", hint=hint) from None


def parse_job_request(fields: Any, limits: RequestLimits) -> JobRequest:
    """Validate `fields` as a job request, including the spec's size and the use of `arch`."""
    request = validate_model(JobRequest, fields)
    size = len(request.spec.encode())
    if size > limits.spec_bytes:
        raise make_too_large_error(f"the spec has {format_byte_count(size)}", limits.spec_bytes)
    if request.arch:
        if request.run or request.target == "opencl":
            hint = 'add `"run": false` and `"target": "cuda"`, or choose a card with `device`'
            raise make_error("bad-request", "`arch` is for compiling CUDA without running it", hint=hint)
        request.target = "cuda"
    return request


def parse_batch_requests(fields: Any, limits: RequestLimits) -> list[tuple[str, JobRequest]]:
    """Return the name and request of each job of a batch. A body without `jobs` is a single case."""
    is_case = isinstance(fields, dict) and "jobs" not in fields and bool(fields.keys() & {"spec", "matrix"})
    outline = validate_model(_BatchOutline, {"jobs": [fields]} if is_case else fields)
    named_requests: list[tuple[str, JobRequest]] = []
    size = 0
    for name, variant in _expand_cases(outline, limits.batch_jobs):
        size += len(to_json(variant))
        if size > limits.batch_bytes:
            hint = "upload a tensor that many jobs use to /v1/blobs"
            raise make_too_large_error("the batch's jobs, each written out as JSON", limits.batch_bytes, hint)
        if len(named_requests) == limits.batch_jobs:
            raise make_http_error(
                413, "limit-exceeded", f"the batch has more than the limit of {limits.batch_jobs:,} jobs"
            )
        with prefixing_diagnostics(name):
            named_requests.append((name, parse_job_request(variant, limits)))
    return named_requests


def _expand_cases(outline: _BatchOutline, limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and fields of each job: one for each case and combination of matrix values."""
    for position, case in enumerate(outline.jobs, 1):
        name = case.name or f"job {position}"
        with prefixing_diagnostics(name):
            for label, fields in iterate_variants(
                {**(case.model_extra or {}), "matrix": outline.matrix | case.matrix}, limit
            ):
                yield name + label, fields


@contextmanager
def prefixing_diagnostics(job_name: str) -> Iterator[None]:
    """Prefix `job_name` to each diagnostic that the block raises, and keep the error's HTTP status."""
    try:
        yield
    except DiagnosedError as job_error:
        prefixed = (
            entry.model_copy(update={"message": f"{job_name}: {entry.message}"}) for entry in job_error.diagnostics
        )
        raise HttpError(job_error.status if isinstance(job_error, HttpError) else 422, *prefixed) from None
