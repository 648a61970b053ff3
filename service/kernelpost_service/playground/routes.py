"""Serves the page, its static files and its catalog.

The page's Content-Security-Policy allows no other host and no inline script.
"""

import secrets
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from kernelpost_service.playground.catalog import build_catalog

PACKAGE_DIRECTORY = Path(__file__).parent
STATIC_DIRECTORY = PACKAGE_DIRECTORY / "static"
EDITOR_BUNDLE = STATIC_DIRECTORY / "vendor" / "codemirror.js"

# Trusted Types with no policy make the browser reject every API that parses a string as markup or code.
# The nonce is for the one style sheet that CodeMirror writes.
CSP_TEMPLATE = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
# Browsers revalidate each file, so that an upgrade never mixes old modules with new.
RESPONSE_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}

router = APIRouter(include_in_schema=False)
_static_files = StaticFiles(directory=STATIC_DIRECTORY)


@router.get("/")
def get_page() -> Response:
    """Return index.html with a new nonce."""
    nonce = secrets.token_urlsafe()
    html = (PACKAGE_DIRECTORY / "index.html").read_text(encoding="utf-8").replace("{nonce}", nonce)
    return HTMLResponse(html, headers={**RESPONSE_HEADERS, "Content-Security-Policy": CSP_TEMPLATE.format(nonce=nonce)})


@router.get("/playground/catalog.json")
def get_catalog() -> Response:
    """Return the catalog as JSON."""
    body = build_catalog(has_editor=EDITOR_BUNDLE.exists()).model_dump_json()
    return Response(body, media_type="application/json", headers=RESPONSE_HEADERS)


@router.get("/playground/{path:path}")
async def get_static_file(path: str, request: Request) -> Response:
    """Return a file under `STATIC_DIRECTORY`, or 304 if the browser's copy is current."""
    response = await _static_files.get_response(path, request.scope)
    response.headers.update(RESPONSE_HEADERS)
    return response
