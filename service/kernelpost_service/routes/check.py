"""The route that checks a spec. It needs no worker and stores nothing."""

from fastapi import APIRouter, Request, Response

from kernelpost_schemas.check import CheckResult
from kernelpost_service import openapi
from kernelpost_service.request_context import RequestContext, make_json_response
from kernelpost_service.submission import validation
from kernelpost_service.submission.bodies import read_json_body
from kernelpost_service.submission.dispatch import run_validation

router = APIRouter(tags=["specs"], responses=openapi.COMMON_ERRORS)


@router.post(
    "/v1/check",
    response_model=CheckResult,
    responses=openapi.describe_errors(404, 408, 413, 415, 422),
    openapi_extra={"requestBody": openapi.CHECK_BODY},
)
async def check_spec(request: Request) -> Response:
    """Parses and types a spec. The body is a job request in which inputs, sizes and `dtype` may be left out."""
    context = RequestContext(request)
    return make_json_response(await run_validation(context, validation.check_spec, await read_json_body(context)))
