"""Parses a multipart body into a stream of events. Unlike Starlette's parser, it never spools a part to disk."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from kernelpost_schemas.diagnostics import make_error


class PartStart(NamedTuple):
    name: str


class PartEnd:
    """Marks the end of the current part."""


type MultipartEvent = PartStart | memoryview | PartEnd


class _EventCollector:
    """Records the parser's synchronous callbacks as events, for a caller that must await the store."""

    def __init__(self) -> None:
        self.events: list[MultipartEvent] = []
        self.is_complete = False
        self._header_name, self._disposition = b"", b""

    def on_header_begin(self) -> None:
        self._header_name = b""

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition += data[start:end]

    def on_headers_finished(self) -> None:
        name = parse_options_header(self._disposition)[1].get(b"name")
        if not name:
            raise FormParserError("a part has no name")
        self.events.append(PartStart(name.decode(errors="replace")))
        self._disposition = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.events.append(memoryview(data)[start:end])

    def on_part_end(self) -> None:
        self.events.append(PartEnd())

    def on_end(self) -> None:
        self.is_complete = True

    def create_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_begin": self.on_header_begin,
                "on_header_field": self.on_header_field,
                "on_header_value": self.on_header_value,
                "on_headers_finished": self.on_headers_finished,
                "on_part_data": self.on_part_data,
                "on_part_end": self.on_part_end,
                "on_end": self.on_end,
            },
        )


async def parse_multipart(content_type: str, chunks: AsyncIterator[bytes]) -> AsyncIterator[MultipartEvent]:
    """Yield a `PartStart`, the data chunks and a `PartEnd` for each part. Raise for a malformed or truncated body."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        hint = "let the HTTP library set `Content-Type`"
        raise make_error("bad-request", "the multipart `Content-Type` has no boundary", hint=hint)
    collector = _EventCollector()
    try:
        parser = collector.create_parser(boundary)
        async for chunk in chunks:
            parser.write(chunk)
            events, collector.events = collector.events, []
            for event in events:
                yield event
    except FormParserError as parse_error:
        raise make_error("bad-request", f"the multipart body cannot be read: {parse_error}") from None
    if not collector.is_complete:
        raise make_error("bad-request", "the multipart body ends before its closing boundary")
