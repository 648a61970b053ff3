"""Authenticates requests. With API keys, every non-public path needs one; without, only loopback callers are served."""

import hashlib
import hmac
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from kernelpost_service.http_errors import make_http_error
from kernelpost_service.settings import ApiKey, is_loopback

_PUBLIC_PATHS = frozenset({"/", "/healthz", "/readyz", "/docs", "/openapi.json", "/favicon.ico"})
_PUBLIC_PREFIXES = ("/docs/", "/playground/")
_KEYS_HINT = "to serve others, set KERNELPOST_API_KEYS"


class AccessControl:
    def __init__(self, keys: Sequence[ApiKey]) -> None:
        self._digests = [(_hash_secret(key.secret.get_secret_value()), key.name) for key in keys]

    def authenticate_request(self, path: str, headers: Headers) -> str | None:
        """Return the owner whose jobs the request may access, or raise a 401 or 403 error.

        The owner is the key's name, "" if the service has no keys, or None on a public path.
        """
        if not self._digests:
            _reject_cross_site_request(headers)
            return ""
        if path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES):
            return None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise make_http_error(
                401, "unauthorized", "this service needs an API key", "send `Authorization: Bearer SECRET`"
            )
        request_digest = _hash_secret(secret.strip())
        # Every key is compared in constant time, so the response time reveals nothing about any secret.
        names = [name for digest, name in self._digests if hmac.compare_digest(digest, request_digest)]
        if not names:
            raise make_http_error(401, "unauthorized", "the API key is wrong", "send the secret alone, without `name:`")
        return names[0]


def _hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def _reject_cross_site_request(headers: Headers) -> None:
    """Raise a 403 error for a foreign `Origin` (cross-site request forgery) or `Host` (DNS rebinding)."""
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    if not _is_loopback_host(host):
        raise make_http_error(403, "forbidden", "without API keys, `Host` must name the loopback interface", _KEYS_HINT)
    if origin is not None and origin.lower() != f"http://{host}":
        raise make_http_error(
            403, "forbidden", "without API keys, only the service's own pages may call it", _KEYS_HINT
        )


@lru_cache(maxsize=16)
def _is_loopback_host(host: str) -> bool:
    """Return whether a `Host` header, with or without a port, names the loopback interface."""
    try:
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
