"""Reads `.npz` archives, compressed or not.

Members are decompressed chunk by chunk and only on request, so memory use does not depend on the compression ratio.
Nothing is ever unpickled.
"""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from kernelpost_schemas.diagnostics import make_error
from kernelpost_schemas.task import Layout
from kernelpost_schemas.tensors.files import (
    MAX_HEADER_BYTES,
    MAX_NPY_HEADER_BYTES,
    SAVE_HINT,
    Bytes,
    TensorIndex,
    make_corrupt_file_error,
    parse_npy_header,
)

_CHUNK_BYTES = 1 << 20
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""The two that NumPy writes. For the others, `zipfile` does not bound the output of one read."""


def is_zip_archive(prefix: Bytes) -> bool:
    """Return whether a file that starts with `prefix` is a zip archive."""
    return bytes(prefix[:4]) in _ZIP_SIGNATURES


class _BoundedReader:
    """A seekable stream that refuses a single read of over `max_bytes`.

    `zipfile` reads the central directory in one call and builds an object for each entry. This bounds that memory.
    """

    def __init__(self, description: str, stream: IO[bytes], max_bytes: int) -> None:
        self._description, self._stream, self._max_bytes = description, stream, max_bytes
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    def read(self, size: int = -1, /) -> bytes:
        if size > self._max_bytes:
            message = f"{self._description} has a directory of {size:,} bytes, over the limit of {self._max_bytes:,}"
            raise make_error("limit-exceeded", message)
        return self._stream.read(size)


class NpzArchive:
    """The `.npy` members of the zip archive in `stream`, which the caller closes.

    `tensors` is keyed as `numpy.load` keys it, and each layout's offset is relative to the start of its member.
    """

    def __init__(self, description: str, stream: IO[bytes], max_directory_bytes: int = MAX_HEADER_BYTES) -> None:
        self._description = description
        with self._translate_zip_errors():
            self._archive = zipfile.ZipFile(_BoundedReader(description, stream, max_directory_bytes))
            self._members: dict[str | None, zipfile.ZipInfo] = {
                member.filename.removesuffix(".npy"): member
                for member in self._archive.infolist()
                if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
            }
            if not self._members:
                message = f"{description} is a zip archive with no `.npy` file in it, as a PyTorch `.pt` file is"
                raise make_error("bad-input", message, hint=SAVE_HINT)
            self.tensors: TensorIndex = {}
            for key, member in self._members.items():
                member_description = f"`{str(key)[:100]}` in {description}"
                if member.compress_type not in _COMPRESSION_METHODS:
                    message = f"{member_description} is compressed with another method than deflate"
                    raise make_error("bad-input", message, hint="save it with `numpy.savez_compressed`")
                with self._archive.open(member) as member_stream:
                    prefix = member_stream.read(MAX_NPY_HEADER_BYTES)
                self.tensors[key] = parse_npy_header(member_description, prefix, member.file_size)

    def read_chunks(self, key: str | None) -> Iterator[bytes]:
        """Yield the data of the supported tensor `key`, without its header: exactly `layout.nbytes` bytes in all."""
        layout = self.tensors[key]
        assert isinstance(layout, Layout), f"the tensor {key!r} has an unsupported element type"
        with self._translate_zip_errors(), self._archive.open(self._members[key]) as member_stream:
            member_stream.read(layout.offset)
            byte_count = 0
            while chunk := member_stream.read(_CHUNK_BYTES):
                byte_count += len(chunk)
                yield chunk
        if byte_count != layout.nbytes:
            reason = f"`{str(key)[:100]}` holds {byte_count:,} bytes of data, but its shape takes {layout.nbytes:,}"
            raise make_corrupt_file_error(self._description, reason)

    @contextmanager
    def _translate_zip_errors(self) -> Iterator[None]:
        """Convert each exception that `zipfile` raises for a corrupt or encrypted archive into a diagnostic."""
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError) as cause:
            reason = f"its zip structure cannot be read ({str(cause)[:200] or 'it ends early'})"
            raise make_corrupt_file_error(self._description, reason) from None
