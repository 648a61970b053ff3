"""Converts exceptions to responses. Every error response is a problem document (RFC 9457) with diagnostics."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, make_diagnostic
from kernelpost_schemas.problems import PROBLEM_MEDIA_TYPE, Problem
from kernelpost_schemas.validation import diagnose_error_details
from kernelpost_service.http_errors import HttpError, NoContent
from kernelpost_store import ExpiredError, KeyReusedError, StoreError, TooManyJobsError

_STORE_STATUSES: dict[type[StoreError], int] = {TooManyJobsError: 429, KeyReusedError: 422, ExpiredError: 410}


def make_problem_response(
    status: int, diagnostics: Sequence[Diagnostic], headers: Mapping[str, str] | None = None
) -> Response:
    """Return a problem document whose `code` and `detail` are those of the first error in `diagnostics`."""
    first_error = next((entry for entry in diagnostics if entry.severity == "error"), diagnostics[0])
    title = HTTPStatus(status).phrase
    body = Problem(
        title=title, status=status, detail=first_error.message, code=first_error.code, diagnostics=list(diagnostics)
    )
    return Response(body.model_dump_json(), status, headers, PROBLEM_MEDIA_TYPE)


def make_error_response(error: DiagnosedError) -> Response:
    """Return the problem document for `error`, with the status and headers for its type."""
    status, headers = 422, {}
    if isinstance(error, HttpError):
        status = error.status
    elif isinstance(error, StoreError):
        status = _STORE_STATUSES.get(type(error), 503)
        if error.retry_after_s:
            headers["Retry-After"] = str(error.retry_after_s)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif status == 408:
        headers["Connection"] = "close"
    return make_problem_response(status, error.diagnostics, headers)


def add_exception_handlers(app: FastAPI) -> None:
    """Replace FastAPI's default error responses with problem documents."""

    @app.exception_handler(DiagnosedError)
    async def handle_diagnosed_error(_: Request, error: DiagnosedError) -> Response:
        return make_error_response(error)

    @app.exception_handler(NoContent)
    async def handle_no_content(_request: Request, _error: NoContent) -> Response:
        return Response(status_code=204)

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_parameter(_: Request, error: RequestValidationError) -> Response:
        return make_problem_response(
            422, diagnose_error_details({**entry, "loc": entry["loc"][1:]} for entry in error.errors())
        )

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        code = "not-found" if error.status_code == 404 else "bad-request"
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail.lower()}"
        entry = make_diagnostic("error", code, message, hint="/docs lists the calls")
        headers = dict(error.headers or {})
        # Starlette's `Allow` header lists only the methods of the first route that matches the path.
        if methods := app.openapi()["paths"].get(getattr(request.scope.get("route"), "path", None)):
            headers["Allow"] = ", ".join(sorted(map(str.upper, methods)))
        return make_problem_response(error.status_code, [entry], headers)
