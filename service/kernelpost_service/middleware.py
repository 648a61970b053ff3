"""Authenticates each request, converts uncaught exceptions to problem documents, and logs and measures it once."""

import logging
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelpost_schemas.diagnostics import DiagnosedError, make_diagnostic
from kernelpost_service.access import AccessControl
from kernelpost_service.metrics import Metrics
from kernelpost_service.problems import make_error_response, make_problem_response

logger = logging.getLogger(__name__)

_CLIENT_CLOSED_STATUS = 499  # Only logged, as in nginx.
_INTERNAL_ERROR = make_diagnostic("error", "internal", "the service failed on this request; its log has the details")


class RequestMiddleware:
    """Pure ASGI middleware. Starlette's `BaseHTTPMiddleware` would add a task and a queue to each request."""

    def __init__(self, app: ASGIApp, access: AccessControl, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, status = time.perf_counter(), 0

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            scope["kernelpost.owner"] = self._access.authenticate_request(scope["path"], Headers(scope=scope))
            await self._app(scope, receive, send_and_record_status)
        except ClientDisconnect:
            status = status or _CLIENT_CLOSED_STATUS
        except Exception as error:
            if status:
                raise  # The status was sent. Uvicorn closes the connection, so the client sees a truncated body.
            if not isinstance(error, DiagnosedError):
                logger.exception("request failed", extra={"path": scope["path"]})
            response = (
                make_error_response(error)
                if isinstance(error, DiagnosedError)
                else make_problem_response(500, [_INTERNAL_ERROR])
            )
            await response(scope, receive, send_and_record_status)
        finally:
            self._record_request(scope, status or _CLIENT_CLOSED_STATUS, time.perf_counter() - start_time)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        """Update the metrics and write the log line. Metric labels use the route's template, never the raw path."""
        route = getattr(scope.get("route"), "path", None)
        method = scope["method"]
        self._metrics.record_request(f"{method} {route}" if route and status != 405 else "other", status, seconds)
        level = logging.DEBUG if method in ("GET", "HEAD") and status < 400 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {
                "method": method,
                "path": scope["path"][:200],
                "status": status,
                "ms": round(1e3 * seconds, 2),
                "key": scope.get("kernelpost.owner") or None,
                "job": scope.get("kernelpost.job") or scope.get("path_params", {}).get("job_id"),
            }
            logger.log(level, "request", extra=fields)
