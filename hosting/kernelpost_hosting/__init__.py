"""Sets up and starts a service, its Redis and its workers: the commands `serve`, `worker` and `install-cuda`.

This module imports only the standard library, so the command line can load it without the extra `server`.
"""

import importlib.util

_SERVER_MODULES = ("cachetools", "fastapi", "fastapi_offline", "pyopencl", "redis", "scipy", "uvicorn", "uvloop")


class HostingError(Exception):
    """A command cannot start. The message gives the cause and the fix."""


def require_server_extra() -> None:
    """Raise `HostingError` with the install command if a package of the extra `server` is missing."""
    if missing := [name for name in _SERVER_MODULES if not importlib.util.find_spec(name)]:
        raise HostingError(
            f"Only the client is installed ({missing[0]} is missing); run `pip install 'kernelpost[server]'`."
        )
