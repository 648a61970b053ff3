"""Reads and writes tensors in the user's `.npy`, `.npz`, `.safetensors` and `.json` files.

Of a binary file, only the header and the selected tensors are read, so the size and element type of the other tensors
do not matter. A file is written atomically.
"""

import io
import json
import mmap
import os
import re
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import pydantic_core
import safetensors.numpy

from kernelpost.errors import UsageError, convert_to_usage_error
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.task import Layout
from kernelpost_schemas.tensors import files
from kernelpost_schemas.tensors.convert import Array, get_dtype, get_raw_bytes
from kernelpost_schemas.tensors.npz import NpzArchive, is_zip_archive
from kernelpost_schemas.tensors.values import to_json

SUFFIXES = (".npy", ".npz", ".safetensors", ".json")
FILE_KINDS = "a .npy, .npz, .safetensors or .json file"
_FILE_AND_KEY = re.compile(f"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))})):(.+)", re.IGNORECASE)
_TENSOR_FORM_KEYS = {"fill", "random", "blob", "dtype"}
_MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors library. The service's lower limit does not apply, as no header is sent to it."""
_DESCRIPTION = "this file"


class TensorReference(NamedTuple):
    """A tensor in a file. Without `key`, it is the file's only tensor, or else the one with the input's name."""

    path: Path
    key: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `FILE` or `FILE:KEY`. The key starts after the file's suffix, so both parts may contain colons."""
        match = _FILE_AND_KEY.fullmatch(text)
        return cls(Path(match[1]), match[2].strip()) if match else cls(Path(text))


class TensorFile:
    """An open tensor file. `open_tensor_file` creates one."""

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self._path, self._stream = path, stream
        self._archive: NpzArchive | None = None
        self._entries: Mapping[str | None, Any]
        if path.suffix.lower() == ".json":
            self._entries = _parse_json_tensors(path, stream.read())
            return
        prefix = stream.read(12)
        if is_zip_archive(prefix):
            self._archive = NpzArchive(_DESCRIPTION, stream, _MAX_HEADER_BYTES)
            self._entries = self._archive.tensors
        else:
            prefix += stream.read(min(files.get_header_size(prefix), _MAX_HEADER_BYTES))
            self._entries = files.parse_header(_DESCRIPTION, prefix, stream.seek(0, os.SEEK_END), _MAX_HEADER_BYTES)

    @property
    def keys(self) -> list[str]:
        """The keys of the file's tensors. Empty for a file of one unnamed tensor."""
        return [key for key in self._entries if key is not None]

    def read(self, name: str, key: str | None = None) -> Any:
        """Return the tensor for the input `name`: an array, or from JSON, a tensor in any of a request's forms."""
        hint = f"select one with {self._path.name}:KEY" if key is None else None
        key = files.select_key(_DESCRIPTION, self._entries, name, key, hint)
        entry = files.select_tensor(_DESCRIPTION, self._entries, name, key)
        if not isinstance(entry, Layout):
            return entry
        if entry.untyped:
            raise UsageError(
                f"{self._path} does not say which 8-bit type it holds; save it as float32 or as .safetensors"
            )
        if self._archive:
            data = b"".join(self._archive.read_chunks(key))
        else:
            self._stream.seek(entry.offset)
            data = self._stream.read(entry.nbytes)
        return files.view_tensor(data, entry.model_copy(update={"offset": 0}))


@contextmanager
def open_tensor_file(path: Path) -> Iterator[TensorFile]:
    """Open `path`. Inside the context, an I/O or format error becomes a `UsageError` that names the file."""
    with convert_to_usage_error(path), path.open("rb") as stream:
        yield TensorFile(path, stream)


def read_tensor(reference: TensorReference, name: str) -> Any:
    """Read the tensor that `reference` selects for the input or expectation `name`."""
    with open_tensor_file(reference.path) as file:
        return file.read(name, reference.key)


def map_file(path: Path) -> list[bytes | memoryview]:
    """Return the bytes of `path` as chunks that are memory-mapped, so that an upload needs no copy of the file."""
    with convert_to_usage_error(path), path.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size == 0:  # An empty file or a pipe cannot be mapped.
            return [stream.read()]
        return [memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))]


def _parse_json_tensors(path: Path, data: bytes) -> Mapping[str | None, Any]:
    """Return an object of tensors as it is, and a single tensor under the key None."""
    try:
        value = json.loads(data, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as cause:
        raise UsageError(f"{path} is not valid JSON: {cause}") from None
    has_named_tensors = isinstance(value, dict) and not any(
        key in _TENSOR_FORM_KEYS and not isinstance(item, list | dict) for key, item in value.items()
    )
    return value if has_named_tensors else {None: value}


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key `{key}` is given twice")
    return dict(pairs)


def write_tensors(path: Path, tensors: Mapping[str, Array], *, named: bool) -> None:
    """Write `tensors` in the format of the suffix of `path`. Unless `named`, JSON holds the one tensor's values."""
    match path.suffix.lower():
        case ".npy":
            (array,) = tensors.values()
            replace_file(path, _encode_npy(array))
        case ".npz":
            replace_file(path, [_encode_npz(tensors)])
        case ".json":
            values = {name: to_json(array) for name, array in tensors.items()}
            replace_file(path, [pydantic_core.to_json(values if named else next(iter(values.values()))), b"\n"])
        case _:
            replace_file(path, [safetensors.numpy.save(dict(tensors))])


def _encode_npy(array: Array) -> list[bytes | memoryview]:
    """Return a `.npy` file's header and data. The format cannot name bfloat16 or fp8, so they widen to float32."""
    dtype = get_dtype(array)
    if dtype.is_narrow and dtype is not DType.FLOAT16:
        dtype = dtype.widened
    return [files.make_npy_header(dtype, array.shape), get_raw_bytes(array.astype(dtype.numpy, copy=False))]


def _encode_npz(tensors: Mapping[str, Array]) -> memoryview:
    """Return a `.npz` file. `numpy.savez` takes the names as keywords, and so cannot save an output named `file`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.writelines(_encode_npy(array))
    return buffer.getbuffer()


def replace_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Replace `path` atomically, keeping its mode. A special file, such as `/dev/stdout`, is written directly."""
    with convert_to_usage_error(path):
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                stream.writelines(chunks)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with temporary_path.open("wb") as stream:
                stream.writelines(chunks)
            if path.exists():
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
