"""Routes for batches. If any job of a batch is rejected, none is queued."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from kernelpost_schemas.batches import Batch
from kernelpost_service import openapi
from kernelpost_service.http_errors import make_not_found_error
from kernelpost_service.request_context import RequestContext, make_json_response
from kernelpost_service.submission import validation
from kernelpost_service.submission.bodies import read_json_body
from kernelpost_service.submission.dispatch import run_validation, upload_large_tensors
from kernelpost_service.views import BatchRecord, make_batch_junit, make_batch_view
from kernelpost_store import Idempotency

router = APIRouter(prefix="/v1/batches", tags=["batches"], responses=openapi.COMMON_ERRORS)

BatchFormat = Annotated[
    Literal["json", "junit"] | None,
    Query(alias="format", description="Without it, `Accept: application/xml` asks for JUnit."),
]


@router.post(
    "",
    status_code=202,
    response_model=Batch,
    response_description="All the jobs are accepted.",
    responses={202: {"content": openapi.JUNIT_CONTENT}}
    | {200: {"model": Batch, "description": "All ended within the wait.", "content": openapi.JUNIT_CONTENT}}
    | openapi.SUBMIT_ERRORS,
    openapi_extra={"requestBody": openapi.BATCH_BODY, "parameters": [openapi.PREFER, openapi.IDEMPOTENCY_KEY]},
)
async def submit_batch(request: Request, output_format: BatchFormat = None) -> Response:
    """Queues all of the jobs, or if any is refused, none."""
    context = RequestContext(request)
    batch = await _get_existing_batch(context, await _admit_batch(context))
    response = _make_batch_response(
        context, batch, output_format, 200 if context.wait_s and batch.status != "running" else 202
    )
    response.headers["Location"] = f"/v1/batches/{batch.id}"
    return response


@router.get(
    "/{batch_id}",
    response_model=Batch,
    responses={200: {"content": openapi.JUNIT_CONTENT}} | openapi.describe_errors(404, 422),
    openapi_extra={"parameters": [openapi.PREFER]},
)
async def get_batch(request: Request, batch_id: str, output_format: BatchFormat = None) -> Response:
    """The verdict and each job, or with `Prefer: wait`, the same when all have ended or the wait has."""
    context = RequestContext(request)
    return _make_batch_response(context, await _get_existing_batch(context, batch_id), output_format, 200)


async def _admit_batch(context: RequestContext) -> str:
    """Read, validate and queue the request's batch, and return its id."""
    idempotency_key = context.idempotency_key
    body = await read_json_body(context)
    named_submissions = await run_validation(context, validation.validate_batch, body)
    submissions = [await upload_large_tensors(context, submission) for _, submission in named_submissions]
    record = BatchRecord(names=[name for name, _ in named_submissions]).model_dump_json().encode()
    idempotency = Idempotency(idempotency_key, f"batch:{body.compute_digest()}") if idempotency_key else None
    return await context.store.batches.submit(context.owner, submissions, record, idempotency)


async def _get_existing_batch(context: RequestContext, batch_id: str) -> Batch:
    """Return the batch after any `Prefer: wait`, or raise a 404 error."""
    stored = await context.store.batches.get(context.owner, batch_id, context.wait_s)
    if stored is None:
        raise make_not_found_error("batch", batch_id)
    return make_batch_view(stored)


def _make_batch_response(context: RequestContext, batch: Batch, output_format: str | None, status: int) -> Response:
    """Return `batch` as JSON or JUnit XML, by `output_format` or else by the `Accept` header."""
    accepts_xml = context.request.headers.get("accept", "").startswith(("application/xml", "text/xml"))
    if output_format == "junit" or (output_format is None and accepts_xml):
        return Response(make_batch_junit(batch), status, media_type="application/xml")
    return make_json_response(batch, status)
