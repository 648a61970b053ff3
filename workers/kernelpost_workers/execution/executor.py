"""The process that owns a device: it fetches a job's tensors, runs the job and stores its large outputs.

It never changes a job's state in Redis. Only its supervisor does, so killing an executor loses no job.
"""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache, partial

import uvloop
from pydantic_core import to_json

from kernelpost_schemas import logs
from kernelpost_schemas.task import Payload, Source
from kernelpost_schemas.tensors import sources
from kernelpost_schemas.tensors.convert import ConvertedTensor, get_dtype, get_raw_bytes
from kernelpost_store import Lease, Report, Result, Store, StoredData, Tensor, UnavailableError, unpack_task
from kernelpost_workers.execution import self_check
from kernelpost_workers.execution.messages import ExecutorConfig, ExecutorReply
from kernelpost_workers.execution.runner import Runner, diagnose_exception
from kernelpost_workers.job_types import Array, JobInput, Outcome, compute_tuning_key
from kernelpost_workers.processes import Channel

_MAX_INLINE_OUTPUT_BYTES = 1 << 16
"""An output up to this size is stored in its job's record, until they total `_MAX_INLINE_TOTAL_BYTES`."""
_MAX_INLINE_TOTAL_BYTES = 1 << 25
_RETRY_INTERVAL_S = 0.2


class Executor:
    def __init__(self, config: ExecutorConfig) -> None:
        self._config = config
        self._store = Store(config.redis_url)
        self._event_loop = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self_check_failure = self_check.find_failure(config.device_address)
        self._runner = Runner(config.device_address)
        self_check.disable_unverified_templates(self._runner, self_check_failure)
        self._runner.warm_up()
        self._get_cached_tuning = lru_cache(maxsize=1024)(self._fetch_tuning)

    def execute_lease(self, lease: Lease) -> ExecutorReply:
        """Run the leased job. Any exception becomes a diagnostic in the reply."""
        outcome, outputs = Outcome(), {}
        try:
            job = self._load_job(lease)
            outcome = self._runner.run_job(job, self._report_progress)
            if outcome.tuning:
                key = compute_tuning_key(job.request, job.shapes)
                self._call_store(partial(self._store.tunings.put, self._config.model_key, key, outcome.tuning.knobs))
            outputs = self._store_outputs(outcome.outputs)
        except Exception as exception:
            outcome.diagnostics[:0] = diagnose_exception(exception)
        report = Report(**{name: getattr(outcome, name) for name in Report.model_fields})
        return ExecutorReply(Result.from_report(report, outputs), outcome.driver_failed)

    def _load_job(self, lease: Lease) -> JobInput:
        """Decode the lease's task, and load its tensors and its stored tuning."""
        task, inline_data = unpack_task(lease.task)
        inputs = {name: self._load_tensor(name, source, inline_data) for name, source in task.inputs.items()}
        expected = {
            name: self._load_tensor(name, source, inline_data, allow_overflow=True)
            for name, source in task.expect.items()
        }
        job = JobInput(
            request=task.options,
            inputs={name: tensor.array for name, tensor in inputs.items()},
            underflows={name: tensor.underflows for name, tensor in inputs.items()},
            expected={name: tensor.array for name, tensor in expected.items()},
        )
        if lease.tuning_generation and not task.options.tune:
            tuning = self._get_cached_tuning(compute_tuning_key(task.options, job.shapes), lease.tuning_generation)
            return dataclasses.replace(job, tuning=tuning)
        return job

    def _fetch_tuning(self, key: str, _generation: int) -> Mapping[str, int]:
        """Read a tuning from the store. `_generation` counts stored tunings, so a new one invalidates the cache."""
        return self._call_store(partial(self._store.tunings.get, self._config.model_key, key))

    def _load_tensor(
        self, name: str, source: Source, inline_data: bytes, *, allow_overflow: bool = False
    ) -> ConvertedTensor:
        """Generate, decode or fetch a tensor, and convert it to its declared dtype."""
        payload = source.origin
        if not (isinstance(payload, Payload) and payload.key):
            return sources.load_tensor(name, source, inline_data, allow_overflow=allow_overflow)
        self._report_progress("fetch", name)
        # The stored file may contain many tensors, so only this one's byte range is read.
        file_prefix = StoredData(payload.key, payload.offset + payload.nbytes)
        data = self._call_store(partial(self._store.tensors.read, file_prefix, payload.offset))
        rebased_source = source.model_copy(update={"origin": payload.model_copy(update={"offset": 0})})
        return sources.load_tensor(name, rebased_source, data, allow_overflow=allow_overflow)

    def _store_outputs(self, outputs: Mapping[str, Array]) -> dict[str, Tensor]:
        """Return small outputs inline, and the others as references to the tensor store."""
        tensors, inline_bytes = {}, 0
        for name, array in outputs.items():
            data: bytes | StoredData
            if array.nbytes <= min(_MAX_INLINE_OUTPUT_BYTES, _MAX_INLINE_TOTAL_BYTES - inline_bytes):
                data = bytes(get_raw_bytes(array))
                inline_bytes += array.nbytes
            else:
                self._report_progress("store", name)
                data = self._call_store(partial(self._store.tensors.put, get_raw_bytes(array), reserved=True))
            tensors[name] = Tensor(get_dtype(array), array.shape, data)
        return tensors

    def _call_store[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation`, retrying for as long as Redis is unavailable. The supervisor enforces the job's timeout."""

        async def retry_operation() -> T:
            while True:
                with contextlib.suppress(UnavailableError):
                    return await operation()
                await asyncio.sleep(_RETRY_INTERVAL_S)

        return self._event_loop.run(retry_operation())

    def _report_progress(self, phase: str, detail: str) -> None:
        # Truncation keeps the line under PIPE_BUF, so that the write is atomic.
        os.write(self._config.phase_pipe_fd, to_json((phase[:40], detail[:200], time.monotonic())) + b"\n")


class _JobIdFilter(logging.Filter):
    """Adds the running job's id to every log record."""

    job_id: str | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        record.job = self.job_id
        return True


def main() -> None:
    # A service manager signals every process of a unit, but only the supervisor may stop an executor.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logs.configure_logging()
    logging.getLogger().handlers[0].addFilter(job_id_filter := _JobIdFilter())
    channel = Channel.connect_to_parent()
    executor = Executor(channel.receive())
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        channel.send(None)
        while True:
            lease: Lease = channel.receive()
            job_id_filter.job_id = lease.job_id
            channel.send(executor.execute_lease(lease))


if __name__ == "__main__":
    main()
