"""Reads and writes the baseline file, which holds the recorded time of each case on each device.

Every later release reads format version 1. An update keeps all other entries, and never overwrites an unreadable file.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from kernelpost.errors import UsageError, convert_to_usage_error
from kernelpost.suite.cases import Case
from kernelpost.tensor_files import replace_file
from kernelpost_schemas.jobs import DeviceUsed
from kernelpost_schemas.validation import diagnose_validation_error

FORMAT_VERSION = 1
_NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Timing(BaseModel):
    """The recorded time of one case on one device."""

    min_ms: _NonNegativeFloat
    noise: _NonNegativeFloat
    """The fraction of `min_ms` by which the slowest of the fastest rounds exceeded it."""


class _FileHeader(BaseModel):
    version: int


class _FileContent(_FileHeader):
    cases: dict[str, dict[str, Timing]]


class Baseline:
    """The entries of the baseline file at `path`."""

    def __init__(self, path: Path, *, must_exist: bool) -> None:
        self.path = path
        if must_exist and not path.exists():
            raise UsageError(f"there is no baseline {path}; record it with --update-baseline")
        self._content = self._read_file()

    def _read_file(self) -> _FileContent:
        """Return the file's content, which is empty if the file does not exist."""
        if not self.path.exists():
            return _FileContent(version=FORMAT_VERSION, cases={})
        with convert_to_usage_error(self.path):
            text = self.path.read_text(encoding="utf-8-sig")
        try:
            version = _FileHeader.model_validate_json(text).version
            if version > FORMAT_VERSION:
                raise UsageError(
                    f"{self.path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade kernelpost"
                )
            return _FileContent.model_validate_json(text)
        except ValidationError as validation_error:
            first_error = validation_error.errors()[0]
            reason = (
                diagnose_validation_error(validation_error)[0].message if first_error["loc"] else first_error["msg"]
            )
            raise UsageError(f"{self.path} is not a baseline: {reason}") from None

    def _get_keys(self, case: Case, device: DeviceUsed) -> tuple[str, str]:
        """Return the case's key and the device's. The case's path is relative to the baseline, not the working
        directory.
        """
        path = Path(os.path.relpath(case.path.resolve(), self.path.parent.resolve()))
        return path.as_posix() + case.label, f"{device.target}: {device.name}"

    def get_timing(self, case: Case, device: DeviceUsed) -> Timing | None:
        """Return the recorded timing of `case` on `device`, or None."""
        case_key, device_key = self._get_keys(case, device)
        return self._content.cases.get(case_key, {}).get(device_key)

    def save_timings(self, entries: Iterable[tuple[Case, DeviceUsed, Timing]]) -> None:
        """Add or replace `entries` and rewrite the file atomically."""
        self._content = self._read_file()  # A concurrent run for another device may have updated the file.
        for case, device, timing in entries:
            case_key, device_key = self._get_keys(case, device)
            rounded = Timing(min_ms=float(f"{timing.min_ms:.4g}"), noise=round(timing.noise, 3))
            self._content.cases.setdefault(case_key, {})[device_key] = rounded
        text = json.dumps(self._content.model_dump(), indent=2, sort_keys=True, ensure_ascii=False)
        replace_file(self.path, [text.encode(), b"\n"])
