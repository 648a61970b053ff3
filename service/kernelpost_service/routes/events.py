"""Streams a job's progress as server-sent events. An event's id is its position in the job's log, so streams resume."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from kernelpost_schemas.jobs import JobEvent
from kernelpost_service import openapi
from kernelpost_service.http_errors import NoContent
from kernelpost_service.request_context import RequestContext
from kernelpost_service.routes.jobs import get_existing_job
from kernelpost_store import Event

router = APIRouter(tags=["jobs"], responses=openapi.COMMON_ERRORS)


async def _open_event_stream(
    request: Request,
    response: Response,
    job_id: str,
    last_event_id: Annotated[int, Header(ge=0, description="Resumes after the event with this `id`.")] = 0,
) -> AsyncIterator[Event]:
    """Return the job's events after `last_event_id`.

    This is a dependency because FastAPI sends the status 200 before it starts a streaming route.
    """
    context = RequestContext(request)
    job = await get_existing_job(context, job_id)
    stream_events = partial(context.store.jobs.stream_events, context.owner, job_id, last_event_id)
    if job.has_ended and not [event async for event in stream_events()]:
        raise NoContent  # Only a 204 stops a browser's EventSource from reconnecting.
    response.headers["Cache-Control"] = "no-store"
    return stream_events()


@router.get(
    "/v1/jobs/{job_id}/events",
    response_class=EventSourceResponse,
    responses={
        200: {"description": "Each event's data is a `JobEvent`.", "content": openapi.EVENTS_CONTENT},
        204: {"description": "The job has ended, and its last event was already sent."},
        **openapi.describe_errors(404, 422),
    },
)
async def follow_job(
    events: Annotated[AsyncIterator[Event], Depends(_open_event_stream)],
) -> AsyncIterator[ServerSentEvent]:
    """An event for each status and phase, from the first. The stream closes after the job's last."""
    async for event in events:
        data = JobEvent(status=event.status, phase=event.phase, detail=event.detail)
        yield ServerSentEvent(id=str(event.number), data=data)
