"""The playground, the web page at `/`. Apart from its static files and its catalog, it uses only the public API."""

from kernelpost_service.playground.routes import router

__all__ = ["router"]
