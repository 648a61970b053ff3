"""Gives routes a request's owner, its common headers and the service's state. The owner is already authenticated."""

import re
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel

from kernelpost_schemas.diagnostics import make_error
from kernelpost_service.settings import ServiceSettings
from kernelpost_store import Store

MAX_IDEMPOTENCY_KEY_LENGTH = 255
_WAIT_PREFERENCE = re.compile(r'(?:^|[,;])\s*wait\s*=\s*"?([0-9]*\.?[0-9]+)', re.IGNORECASE)


class RequestContext:
    """Each route constructs this itself, because FastAPI's dependency injection would add 10% to a small job's time."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.owner: str = request.scope["kernelpost.owner"]
        self.store: Store = request.app.state.store
        self.settings: ServiceSettings = request.app.state.settings

    @property
    def wait_s(self) -> float:
        """The seconds in `Prefer: wait`, up to `max_wait_s`. A malformed preference is ignored (RFC 7240)."""
        match = _WAIT_PREFERENCE.search(",".join(self.request.headers.getlist("prefer")))
        return min(float(match[1]), self.settings.max_wait_s) if match else 0

    @property
    def idempotency_key(self) -> str | None:
        key = self.request.headers.get("idempotency-key")
        if key is not None and not 0 < len(key) <= MAX_IDEMPOTENCY_KEY_LENGTH:
            raise make_error("bad-request", f"`Idempotency-Key` must have 1 to {MAX_IDEMPOTENCY_KEY_LENGTH} characters")
        return key

    def set_logged_job_id(self, job_id: str) -> None:
        """Add `job_id` to this request's log line."""
        self.request.scope["kernelpost.job"] = job_id


def make_json_response(body: BaseModel, status: int = 200, **headers: Any) -> Response:
    """Serialize `body` directly. Returning the model would make FastAPI validate it a second time."""
    return Response(body.model_dump_json(), status, headers, "application/json")
