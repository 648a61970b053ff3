"""Runs the application under uvicorn. On shutdown, every waiting client receives a response."""

import contextlib
import gc
import resource
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from kernelpost_service.app import create_app
from kernelpost_service.settings import ServiceSettings

_GRACEFUL_SHUTDOWN_S = 10
# Longer than the idle timeout of common clients and load balancers. They then close first, and never send a request on
# a connection that the server is closing.
_KEEP_ALIVE_S = 75


class _Server(uvicorn.Server):
    """Adds a readiness callback, and ends long polls and event streams before the graceful shutdown."""

    def __init__(self, app: FastAPI, settings: ServiceSettings, on_ready: Callable[[], None] | None) -> None:
        config = uvicorn.Config(
            app,
            host=settings.host,
            port=settings.port,
            loop="uvloop",
            http="httptools",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_S,
        )
        super().__init__(config)
        self._app, self._on_ready = app, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # Otherwise each full collection traverses all imported modules and stalls every request.
        if self.started and self._on_ready:
            self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.store.release_waiters()
        await super().shutdown(sockets)


def run(
    settings: ServiceSettings, listener: socket.socket | None = None, on_ready: Callable[[], None] | None = None
) -> None:
    """Serve until SIGINT or SIGTERM, on `listener` if given. Call `on_ready` once connections are accepted.

    On shutdown, waiting clients receive their jobs' current state, and transfers have `_GRACEFUL_SHUTDOWN_S` to finish.
    """
    # Each waiting client holds a file descriptor, and the usual soft limit is 1,024. macOS rejects its own hard limit.
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    _Server(create_app(settings), settings, on_ready).run([listener] if listener else None)
