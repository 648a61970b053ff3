"""Routes for devices, health checks and metrics. `/healthz` and `/metrics` respond even while Redis is down."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kernelpost_schemas.status import DeviceList, Health, LiveDevice
from kernelpost_service import openapi
from kernelpost_service.http_errors import make_http_error
from kernelpost_service.metrics import Metrics
from kernelpost_service.request_context import make_json_response
from kernelpost_store import Store, StoreError

router = APIRouter(tags=["service"])


@router.get("/v1/devices", response_model=DeviceList, responses=openapi.COMMON_ERRORS)
async def list_devices(request: Request) -> Response:
    """Each model of device that a live worker serves."""
    store: Store = request.app.state.store
    live_pools = [pool for pool in await store.registry.get_pools() if pool.live_worker_count]
    devices = [
        LiveDevice(**dict(pool.device), workers=pool.live_worker_count, queued=pool.queued_job_count)
        for pool in live_pools
        if pool.device
    ]
    return make_json_response(
        DeviceList(devices=devices, compiles_cuda=any(pool.device is None for pool in live_pools))
    )


@router.get("/healthz", response_model=Health, responses=openapi.describe_errors(403))
@router.head("/healthz", include_in_schema=False)
async def is_alive() -> Response:
    """Answers while this process does."""
    return make_json_response(Health())


@router.get("/readyz", response_model=Health, responses=openapi.describe_errors(403, 503))
@router.head("/readyz", include_in_schema=False)
async def is_ready(request: Request) -> Response:
    """Succeeds when Redis answers and a worker is alive."""
    store: Store = request.app.state.store
    if not any(pool.live_worker_count for pool in await store.registry.get_pools()):
        raise make_http_error(503, "no-device", "no worker is alive", "start one: kernelpost worker --redis URL")
    return make_json_response(Health())


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}} | openapi.describe_errors(401, 403),
)
async def get_metrics(request: Request) -> Response:
    """Prometheus metrics. While Redis is down, only this process's own."""
    store: Store = request.app.state.store
    request_metrics: Metrics = request.app.state.metrics
    try:
        store_metrics = await store.get_metrics()
    except StoreError:
        store_metrics = None
    return Response(request_metrics.render_text(store_metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)
