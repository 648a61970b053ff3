"""Builds the FastAPI application. Every HTTP request passes through `RequestMiddleware` before any route."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from kernelpost_service import openapi, playground
from kernelpost_service.access import AccessControl
from kernelpost_service.metrics import Metrics
from kernelpost_service.middleware import RequestMiddleware
from kernelpost_service.problems import add_exception_handlers
from kernelpost_service.routes import batches, blobs, check, events, jobs, outputs, status
from kernelpost_service.settings import ServiceSettings
from kernelpost_service.submission.process_pool import ProcessPool
from kernelpost_store import Store


def create_app(settings: ServiceSettings) -> FastAPI:
    """Return the application. Its store is open only while its lifespan runs."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with Store(settings.redis, settings.store_limits) as app.state.store:
            yield

    app = FastAPIOffline(
        title="Kernelpost",
        version=version("kernelpost"),
        description="Compiles and runs tensor kernels on remote GPUs. Every error is a problem document (RFC 9457).",
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,  # Behind a proxy with TLS, the redirect would point to plain HTTP.
        redoc_url=None,
        static_url="/docs/assets",
        swagger_ui_parameters={"validatorUrl": None},  # Swagger UI would send the document to a validator's site.
    )
    app.state.settings = settings
    app.state.metrics = Metrics()
    app.state.process_pool = ProcessPool(settings.check_timeout_s)
    for module in (jobs, outputs, events, status, check, batches, blobs, playground):
        app.include_router(module.router)
    add_exception_handlers(app)
    app.add_middleware(RequestMiddleware, access=AccessControl(settings.api_keys), metrics=app.state.metrics)
    app.openapi = cache(partial(openapi.build_document, app, has_api_keys=bool(settings.api_keys)))  # type: ignore[method-assign]
    return app
