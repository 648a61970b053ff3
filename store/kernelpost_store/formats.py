"""Serializes tasks, results and events. Every release must be able to read what any earlier release stored.

A task or a result is a frame: the format version and the part count as little-endian uint32, each part's length as
uint64, and then the parts. The first part is JSON, and the others are tensor data.
"""

import struct
from itertools import accumulate, pairwise
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from kernelpost_schemas.diagnostics import Diagnostic, make_diagnostic
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.task import Task
from kernelpost_store.errors import NewerFormatError
from kernelpost_store.records import Event, Report, StoredData, StoredJob, Tensor
from kernelpost_store.routing import DeviceRequirements

FORMAT_VERSION = 1
_REQUIREMENTS_FIELD = "need"


class _OutputRecord(BaseModel):
    dtype: DType
    shape: tuple[int, ...]
    stored: StoredData | None
    """None if the data is inline, as the frame's next part."""


class _ResultRecord(BaseModel):
    report: Report
    outputs: dict[str, _OutputRecord]


def check_format(version: int | str | bytes) -> None:
    """Raise `NewerFormatError` if this release cannot read format `version`."""
    if int(version) > FORMAT_VERSION:
        raise NewerFormatError(
            f"a later release stored this record, in format {int(version)}", "upgrade every API process and worker"
        )


def _dump_json(model: BaseModel) -> bytes:
    """Serialize `model`, preserving NaN and infinities, which `model_dump_json` would write as null."""
    return to_json(model.model_dump(), inf_nan_mode="constants")


def _pack_frame(*parts: bytes) -> bytes:
    return b"".join((struct.pack(f"<II{len(parts)}Q", FORMAT_VERSION, len(parts), *map(len, parts)), *parts))


def _unpack_frame(frame: bytes) -> list[bytes]:
    version, part_count = struct.unpack_from("<II", frame)
    check_format(version)
    offsets = accumulate(struct.unpack_from(f"<{part_count}Q", frame, 8), initial=8 + 8 * part_count)
    return [frame[start:stop] for start, stop in pairwise(offsets)]


def pack_task(task: Task, inline_data: bytes) -> bytes:
    return _pack_frame(_dump_json(task), inline_data)


def unpack_task(frame: bytes) -> tuple[Task, bytes]:
    """Return the task and its inline data."""
    task_json, inline_data = _unpack_frame(frame)
    return Task.model_validate_json(task_json), inline_data


def pack_result(report: Report, outputs: dict[str, Tensor]) -> bytes:
    records = {
        name: _OutputRecord(dtype=dtype, shape=shape, stored=data if isinstance(data, StoredData) else None)
        for name, (dtype, shape, data) in outputs.items()
    }
    inline_parts = [tensor.data for tensor in outputs.values() if isinstance(tensor.data, bytes)]
    return _pack_frame(_dump_json(_ResultRecord(report=report, outputs=records)), *inline_parts)


def _unpack_result(frame: bytes) -> tuple[Report, dict[str, Tensor]]:
    parts = iter(_unpack_frame(frame))
    result = _ResultRecord.model_validate_json(next(parts))
    outputs = {
        name: Tensor(record.dtype, record.shape, record.stored or next(parts))
        for name, record in result.outputs.items()
    }
    return result.report, outputs


def unpack_job(serialized_job: bytes) -> StoredJob:
    """Parse the result of `serialize_job` in common.lua, and add the timings and diagnostics that the store knows."""
    state_json, _, frame = serialized_job.partition(b"\n")
    state = from_json(state_json)
    check_format(state["format"])
    report, outputs = _unpack_result(frame) if frame else (Report(), {})
    created_at = int(state["created"]) / 1e6
    started_at, ended_at = (int(state[name]) / 1e6 if name in state else None for name in ("started", "ended"))
    if dequeued_at := started_at or ended_at:
        report.timings.queue_ms = round((dequeued_at - created_at) * 1e3, 3)
    if ended_at:
        report.timings.total_ms = round((ended_at - created_at) * 1e3, 3)
    if "reason" in state:
        report.diagnostics.append(_make_failure_diagnostic(state))
    return StoredJob(
        id=state["id"],
        status=state["status"],
        created_at=created_at,
        started_at=started_at,
        ended_at=ended_at,
        attempts=int(state["attempts"]),
        phase=state.get("phase") or None,
        queue_position=state.get("queue_position"),
        waiting_for=_describe_wait(state) if "queue_position" in state else None,
        report=report,
        outputs=outputs,
    )


def _describe_requirements(state: dict[str, Any]) -> str:
    return DeviceRequirements.decode(state[_REQUIREMENTS_FIELD]).description


def _describe_wait(state: dict[str, Any]) -> str:
    """Return what a queued job is waiting for."""
    device = _describe_requirements(state)
    return f"{device} to be free" if state["worker_count"] else f"{device}, whose workers are all away"


def _make_failure_diagnostic(state: dict[str, Any]) -> Diagnostic:
    """Return the error of a job that failed without a worker's report: a queue timeout or too many lost attempts."""
    if state["reason"] == "timeout":
        message = f"the job waited longer than its `queue_timeout_s` for {_describe_requirements(state)}"
        return make_diagnostic("error", "timeout", message, hint="raise `queue_timeout_s`, or start more workers")
    message = f"the job was started {state['attempts']} times and never ended: the last time, {state['reason']}"
    return make_diagnostic(
        "error", "worker-lost", message, hint="it may need more memory than the worker's machine has"
    )


def unpack_events(event_log: bytes) -> list[Event]:
    """Parse lines from `format_event` in common.lua."""
    rows = (from_json(line) for line in event_log.splitlines())
    return [
        Event(number, int(time_us) / 1e6, status, phase or None, detail or None)
        for number, (time_us, status, phase, detail) in enumerate(rows, start=1)
    ]
