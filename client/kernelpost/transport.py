"""Sends HTTP requests with retries. Every failure is raised as a `KernelpostError`, and no redirect is followed."""

import random
import ssl
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from time import sleep

import urllib3
from pydantic import BaseModel, ValidationError
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, InvalidHeader, LocationParseError, ProtocolError, SSLError

from kernelpost.errors import AccessError, KernelpostError, RequestError, UnavailableError, UsageError
from kernelpost_schemas.problems import Problem

type Body = bytes | Sequence[bytes | memoryview]
"""One buffer, or several that are sent in order without being copied."""

_CONNECT_TIMEOUT_S = 10
_READ_TIMEOUT_S = 60
_INITIAL_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5
_POOL_SIZE = 64
_CHUNK_BYTES = 256 << 10
_RETRYABLE_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class Transport:
    """A thread-safe connection pool for one service.

    A failed request is retried up to `max_retries` times. Delays that the service requests with `Retry-After` do not
    count as retries, and may total `busy_timeout_s`.
    """

    def __init__(self, url: str, api_key: str | None, max_retries: int, busy_timeout_s: float) -> None:
        address = _parse_service_url(url)
        self.url = address.url.rstrip("/")
        self._max_retries = max_retries
        self._busy_timeout_s = busy_timeout_s
        self._headers = {"User-Agent": "kernelpost"}
        if api_key := (api_key or "").strip():
            if not (api_key.isascii() and api_key.isprintable()):
                raise UsageError("the API key holds a line break or a character outside ASCII")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._pool = _create_pool(address)

    def close(self) -> None:
        self._pool.clear()

    def request[T](
        self,
        method: str,
        path: str,
        read_response: Callable[[BaseHTTPResponse], T],
        body: Body | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """Send a request and return `read_response` of its successful response. The request must be idempotent."""
        all_headers = {**self._headers, **(headers or {})}
        if body is not None:
            body = _split_into_chunks([body] if isinstance(body, bytes) else body)
            all_headers["Content-Length"] = str(sum(map(len, body)))
        failure_count, waited_s = 0, 0.0
        while True:
            delay_s = None
            try:
                response = self._send_once(method, path, body, all_headers)
                if response.status < HTTPStatus.MULTIPLE_CHOICES:
                    return read_response(response)
                client_error = self._make_response_error(response)
                if response.status not in _RETRYABLE_STATUSES or client_error.code == "no-device":
                    raise client_error
                delay_s = _get_retry_after_s(response)
            except HTTPError as cause:
                client_error = self._make_connection_error(cause)
                if isinstance(cause, SSLError) and isinstance(cause.args[0], ssl.SSLCertVerificationError):
                    advice = "name its authority's file in SSL_CERT_FILE"
                    raise UnavailableError(f"{self.url} is not trusted ({cause}); {advice}") from None
            if delay_s is None:
                failure_count += 1
                delay_s = min(_INITIAL_BACKOFF_S * 2**failure_count, _MAX_BACKOFF_S) * random.uniform(0.5, 1)
            else:
                waited_s += delay_s
            if failure_count > self._max_retries or waited_s > self._busy_timeout_s:
                raise client_error
            sleep(delay_s)

    def request_model[M: BaseModel](
        self,
        model_class: type[M],
        method: str,
        path: str,
        body: Body | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> M:
        """Send a request and parse the JSON response as `model_class`."""
        try:
            return model_class.model_validate_json(self.request(method, path, read_response_body, body, headers))
        except ValidationError:
            raise UnavailableError(f"{self.url} does not answer as a Kernelpost service; check the URL") from None

    def download(self, path: str, destination: memoryview) -> None:
        """Read the body of `GET path` into `destination`. A body of another length causes a retry."""

        def copy_body(response: BaseHTTPResponse) -> None:
            received_bytes = 0
            for chunk in response.stream(_CHUNK_BYTES):
                if received_bytes + len(chunk) <= len(destination):
                    destination[received_bytes : received_bytes + len(chunk)] = chunk
                received_bytes += len(chunk)
            if received_bytes != len(destination):
                sizes = f"received {received_bytes:,} bytes, expected {len(destination):,}"
                raise ProtocolError(f"download of {path} has the wrong size: {sizes}")

        self.request("GET", path, copy_body)

    def stream_lines(self, path: str, headers: Mapping[str, str]) -> Iterator[bytes]:
        """Yield the lines of `GET path` as they arrive. A broken connection ends the iteration silently."""
        response = self.request("GET", path, lambda response: response, headers=headers)
        try:
            pending = b""
            while chunk := response.read1():
                *complete_lines, pending = (pending + chunk).split(b"\n")
                yield from complete_lines
        except HTTPError:
            return
        finally:
            response.close()
            response.release_conn()

    def _send_once(self, method: str, path: str, body: Body | None, headers: dict[str, str]) -> BaseHTTPResponse:
        """Send the request with no retry, and return the response with its body unread."""
        # urllib3 applies its connect timeout to sending too, and a busy service may stall a long upload.
        connect_timeout_s = _READ_TIMEOUT_S if body and len(body) > 1 else _CONNECT_TIMEOUT_S
        # No redirect is followed: it would drop the body, or take the key to another host.
        return self._pool.urlopen(
            method,
            self.url + path,
            body=body,
            headers=headers,
            redirect=False,
            retries=False,
            preload_content=False,
            timeout=urllib3.Timeout(connect=connect_timeout_s, read=_READ_TIMEOUT_S),
        )

    def _make_connection_error(self, cause: HTTPError) -> UnavailableError:
        """Return the error for a connection that failed or broke."""
        reason = getattr(cause.__cause__, "strerror", None) or cause.args[-1]
        advice = "start one with `kernelpost serve`, or set KERNELPOST_URL"
        return UnavailableError(f"no service answers at {self.url} ({reason}); {advice}")

    def _make_response_error(self, response: BaseHTTPResponse) -> KernelpostError:
        """Return the error for an unsuccessful response, with the diagnostics of its problem document."""
        try:
            problem = Problem.model_validate_json(response.read())
        except ValidationError:
            redirect = f", pointing to {location}" if (location := response.get_redirect_location()) else ""
            text = f"{self.url} answers {response.status} {response.reason}{redirect}, and not as a Kernelpost service"
            return AccessError(text) if response.status == HTTPStatus.UNAUTHORIZED else UnavailableError(text)
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return AccessError(problem.diagnostics)
        if response.status in _RETRYABLE_STATUSES:
            return UnavailableError(problem.diagnostics)
        return RequestError(problem.diagnostics)


def read_response_body(response: BaseHTTPResponse) -> bytes:
    return response.read()


def _split_into_chunks(buffers: Iterable[bytes | memoryview]) -> list[memoryview]:
    """Split `buffers` into views of up to `_CHUNK_BYTES`.

    A socket's timeout applies to a whole send call, so one large send could time out on a slow link.
    """
    return [
        memoryview(buffer)[offset : offset + _CHUNK_BYTES]
        for buffer in buffers
        for offset in range(0, len(buffer), _CHUNK_BYTES)
    ]


def _parse_service_url(url: str) -> urllib3.util.Url:
    """Parse an HTTP or HTTPS base URL. Raise if it has credentials, a query or a fragment."""
    try:
        address = urllib3.util.parse_url(url.strip())
    except LocationParseError:
        address = urllib3.util.Url()
    if address.auth:
        raise UsageError("the URL holds a user or password; give the key as `api_key` or KERNELPOST_API_KEY")
    if address.scheme not in ("http", "https") or not address.host or address.query or address.fragment:
        raise UsageError(f"`{url}` is not a service's URL, which looks like http://host:8000")
    return address


def _create_pool(address: urllib3.util.Url) -> urllib3.PoolManager:
    """Return a connection pool that uses the environment's proxy, unless `address` is a loopback address."""
    proxy = urllib.request.getproxies().get(str(address.scheme))
    is_local = address.host in ("localhost", "127.0.0.1", "[::1]")
    if not proxy or is_local or urllib.request.proxy_bypass(str(address.netloc)):
        return urllib3.PoolManager(maxsize=_POOL_SIZE)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    credentials = urllib.parse.unquote(urllib3.util.parse_url(proxy).auth or "") or None
    return urllib3.ProxyManager(
        proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=credentials), maxsize=_POOL_SIZE
    )


def _get_retry_after_s(response: BaseHTTPResponse) -> float | None:
    """Return the delay in the `Retry-After` header, or None if that is missing or invalid."""
    try:
        seconds = urllib3.Retry().get_retry_after(response)
    except InvalidHeader:
        return None
    return None if seconds is None else max(seconds, _INITIAL_BACKOFF_S)
