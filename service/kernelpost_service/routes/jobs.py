"""Routes that submit, read, list, cancel and delete jobs. Another owner's job is a 404."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from kernelpost_schemas.jobs import Job, JobPage
from kernelpost_service import openapi
from kernelpost_service.http_errors import make_not_found_error
from kernelpost_service.request_context import RequestContext, make_json_response
from kernelpost_service.submission import validation
from kernelpost_service.submission.bodies import read_job_body
from kernelpost_service.submission.dispatch import run_validation, upload_large_tensors
from kernelpost_service.views import make_job_summary, make_job_view
from kernelpost_store import Idempotency, StoredJob

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], responses=openapi.COMMON_ERRORS)


async def get_existing_job(context: RequestContext, job_id: str, wait_s: float = 0) -> StoredJob:
    """Return the job after waiting up to `wait_s` seconds for it to end, or raise a 404 error."""
    stored = await context.store.jobs.get(context.owner, job_id, wait_s)
    if stored is None:
        raise make_not_found_error("job", job_id)
    return stored


@router.post(
    "",
    status_code=202,
    response_model=Job,
    response_description="The job is accepted, and will not be lost.",
    responses={200: {"model": Job, "description": "The job ended within the wait."}, **openapi.SUBMIT_ERRORS},
    openapi_extra={"requestBody": openapi.JOB_BODY, "parameters": [openapi.PREFER, openapi.IDEMPOTENCY_KEY]},
)
async def submit_job(request: Request) -> Response:
    """Checks a job and queues it. With `Prefer: wait`, a job that ends in time is a 200, also when it failed."""
    context = RequestContext(request)
    idempotency_key, wait_s = context.idempotency_key, context.wait_s
    body = await read_job_body(context, compute_checksums=idempotency_key is not None)
    try:
        submission = await upload_large_tensors(context, await run_validation(context, validation.validate_job, body))
    except BaseException:
        await body.discard_files(context.store)
        raise
    idempotency = Idempotency(idempotency_key, body.compute_digest()) if idempotency_key else None
    del body  # Frees the request's JSON before a long wait.
    stored = await context.store.jobs.submit(context.owner, submission, idempotency, wait_s)
    context.set_logged_job_id(stored.id)
    return make_json_response(
        make_job_view(stored), 200 if wait_s and stored.has_ended else 202, location=f"/v1/jobs/{stored.id}"
    )


@router.get("", response_model=JobPage, responses=openapi.describe_errors(422))
async def list_jobs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    cursor: Annotated[str, Query(max_length=100, description="`next` of the page before.")] = "",
) -> Response:
    """The key's jobs, newest first."""
    context = RequestContext(request)
    page = await context.store.jobs.get_page(context.owner, limit, cursor or None)
    return make_json_response(JobPage(jobs=[make_job_summary(job) for job in page.jobs], next=page.cursor))


@router.get(
    "/{job_id}",
    response_model=Job,
    responses=openapi.describe_errors(404),
    openapi_extra={"parameters": [openapi.PREFER]},
)
async def get_job(request: Request, job_id: str) -> Response:
    """The job as it is now, or with `Prefer: wait`, when it ends or the wait does."""
    context = RequestContext(request)
    return make_json_response(make_job_view(await get_existing_job(context, job_id, context.wait_s)))


@router.post("/{job_id}/cancel", response_model=Job, responses=openapi.describe_errors(404))
async def cancel_job(request: Request, job_id: str) -> Response:
    """Stops a queued or running job. One that has ended stays as it is."""
    context = RequestContext(request)
    stored = await context.store.jobs.cancel(context.owner, job_id)
    if stored is None:
        raise make_not_found_error("job", job_id)
    return make_json_response(make_job_view(stored))


@router.delete("/{job_id}", status_code=204, responses=openapi.describe_errors(404))
async def delete_job(request: Request, job_id: str) -> None:
    """Cancels the job if it has not ended, and removes it with its data."""
    context = RequestContext(request)
    if not await context.store.jobs.delete(context.owner, job_id):
        raise make_not_found_error("job", job_id)
