"""A minimal HTTP client, and helpers for reports. It shares the CPU with the service, so it does little work."""

import asyncio
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import httptools
import numpy as np

SMALL_VALUES = np.random.default_rng(0).standard_normal(1024).astype(np.float16)
SMALL_JOB = json.dumps({"spec": "A: float16[n]; B = A * 2", "inputs": {"A": SMALL_VALUES.tolist()}}).encode()
WAIT_HEADER = "Prefer: wait=120"


class Response(NamedTuple):
    status: int
    body: bytes
    seconds: float

    def json(self) -> Any:
        return json.loads(self.body)


class Connection(asyncio.Protocol):
    """One keep-alive connection, with one request in flight at a time."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._response_complete: asyncio.Future[None] = asyncio.Future()

    @classmethod
    async def connect(cls, url: str) -> Self:
        address = urlsplit(url)
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(cls, address.hostname or "", address.port or 80))[1]

    async def send_request(self, request_line: str, body: bytes = b"", *headers: str) -> Response:
        """Send `request_line`, such as "GET /healthz", and return the response with its latency."""
        header_lines = (
            f"{request_line} HTTP/1.1",
            "Host: localhost",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
        )
        self._chunks, self._response_complete = [], asyncio.Future()
        start_time = time.perf_counter()
        self._transport.write("\r\n".join((*header_lines, *headers, "", "")).encode() + body)
        await self._response_complete
        return Response(self._parser.get_status_code(), b"".join(self._chunks), time.perf_counter() - start_time)

    async def run_small_job(self) -> Response:
        return await self.send_request("POST /v1/jobs", SMALL_JOB, WAIT_HEADER)

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if not self._response_complete.done():
            self._response_complete.set_exception(error or ConnectionResetError())

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._response_complete.set_result(None)


def check_small_job_responses(responses: Sequence[Response]) -> None:
    """Exit unless every response to `SMALL_JOB` is correct. Call it outside the timed region."""
    expected = (SMALL_VALUES * np.float16(2)).tolist()
    for response in responses:
        if response.status != 200 or response.json().get("outputs", {}).get("B", {}).get("data") != expected:
            raise SystemExit(f"incorrect response: {response.status} {response.body[:500]!r}")


def get_median_ms(responses: Sequence[Response]) -> float:
    return 1e3 * statistics.median(response.seconds for response in responses)


def get_percentile_ms(responses: Sequence[Response], percent: float) -> float:
    return 1e3 * float(np.percentile([response.seconds for response in responses], percent))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
