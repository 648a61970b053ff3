"""One worker: it claims jobs for one physical device, renews their leases and passes them to an executor.

It runs at most one job at a time and never calls a driver, so a hung kernel cannot delay a lease renewal.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from kernelpost_schemas.devices import DeviceInfo
from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_store import HEARTBEAT_S, NVRTC_QUEUE, Lease, Phase, Report, Result, Store, StoreError
from kernelpost_workers.devices import DiscoveredDevice
from kernelpost_workers.supervision.executor_handle import ExecutorHandle, ExecutorLostError

log = logging.getLogger(__name__)

_RENEWAL_INTERVAL_S = 0.1
"""How often a running job's lease is renewed. A renewal also publishes new phases and detects a cancellation."""
_CLAIM_TIMEOUT_S = 2.0
_EXECUTOR_RETRY_INTERVAL_S = 2.0
_STORE_RETRY_INTERVAL_S = 0.2
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


def _get_machine_id() -> str:
    """Return an id that all containers of a machine share, and that differs between machines with one host name."""
    return _BOOT_ID_PATH.read_text() if _BOOT_ID_PATH.exists() else socket.gethostname()


def _make_timeout_result(lease: Lease, phases: Sequence[Phase]) -> Result:
    phase_clause = f", in its `{phases[-1].name}` phase" if phases else ""
    message = f"the job was stopped after its `timeout_s` of {lease.timeout_s:g} s{phase_clause}"
    timeout_error = make_diagnostic("error", "timeout", message, hint="raise `timeout_s`, or give the job less to do")
    return Result.from_report(Report(diagnostics=[timeout_error]), {})


class Supervisor:
    def __init__(self, store: Store, redis_url: str, devices: Sequence[DiscoveredDevice], *, has_nvrtc: bool) -> None:
        """`devices` are one physical device as each runtime reports it, the preferred runtime first.

        The first device's executor starts at once, and each other's at its first job.
        """
        self.startup_finished = asyncio.Event()
        """Set after the first attempt to open the device, whose result is `is_available`."""
        self.is_available = False
        self._store, self._redis_url, self._has_nvrtc = store, redis_url, has_nvrtc
        self._executors_by_address: dict[str, ExecutorHandle] = {}
        self._is_draining = False
        self._is_busy = False
        self._claim_task: asyncio.Task[None] | None = None
        self._select_devices(devices)

    def _select_devices(self, devices: Sequence[DiscoveredDevice]) -> None:
        """Set the devices whose queues this worker serves. This must precede its first heartbeat."""
        self.devices = list(devices)
        self._devices_by_queue = {device.info.model_key: device for device in devices}
        pools: dict[str, DeviceInfo | None] = {queue: device.info for queue, device in self._devices_by_queue.items()}
        if self._has_nvrtc:
            pools[NVRTC_QUEUE], self._devices_by_queue[NVRTC_QUEUE] = None, devices[0]
        self._queue = self._store.create_worker_queue(_get_machine_id() + devices[0].physical_id, pools)
        self._log = logging.LoggerAdapter(log, {"worker": self._queue.worker_id})

    def drain(self) -> None:
        """Make `run` return once the current job has ended."""
        self._is_draining = True
        if not self._is_busy:
            self.stop()

    def stop(self) -> None:
        """Make `run` return now. The current job goes back to the front of its queue."""
        self._is_draining = True
        if self._claim_task and not self._claim_task.cancelling():
            self._claim_task.cancel()

    async def run(self) -> None:
        """Process jobs until `drain` or `stop`, then kill the executors and deregister the worker."""
        self._claim_task = asyncio.create_task(self._claim_jobs())
        heartbeat_task = asyncio.create_task(self._send_heartbeats())
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await self._claim_task
        finally:
            heartbeat_task.cancel()
            for executor in self._executors_by_address.values():
                await executor.kill_process()
            with contextlib.suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self._queue.deregister_worker(), 1)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if self.is_available and not self._is_draining:
                with contextlib.suppress(StoreError):
                    await self._queue.send_heartbeat()

    async def _claim_jobs(self) -> None:
        while not self._is_draining:
            await self._wait_for_primary_executor()
            lease = await self._retry_store_call(partial(self._queue.claim_job, _CLAIM_TIMEOUT_S))
            self._is_busy = True
            while lease:
                lease = await self._process_lease(lease)
            self._is_busy = False

    async def _wait_for_primary_executor(self) -> None:
        """Wait until the first device's executor is ready. Heartbeats stop meanwhile, so jobs go to other workers.

        At startup, a runtime that cannot open the device is dropped if another runtime also reports that device.
        """
        while True:
            try:
                await self._get_or_start_executor(self.devices[0])
                break
            except ExecutorLostError as error:
                self.is_available = False
                device_info = self.devices[0].info
                self._log.error("cannot use %s through %s: %s", device_info.name, device_info.target, error)
                if len(self.devices) > 1 and not self.startup_finished.is_set():
                    self._select_devices(self.devices[1:])
                else:
                    self.startup_finished.set()
                    await asyncio.sleep(_EXECUTOR_RETRY_INTERVAL_S)
        if not self.is_available:
            await self._retry_store_call(self._queue.send_heartbeat)
            self.is_available = True
            self.startup_finished.set()

    async def _get_or_start_executor(self, device: DiscoveredDevice) -> ExecutorHandle:
        executor = self._executors_by_address.get(device.address)
        if executor and executor.is_alive:
            return executor
        if executor:
            await executor.kill_process()
        executor = ExecutorHandle(self._redis_url, device.address, device.info.model_key)
        self._executors_by_address[device.address] = executor
        await executor.wait_until_ready()
        return executor

    async def _process_lease(self, lease: Lease) -> Lease | None:
        """Run one attempt and record its result. Return the next lease if the same store call claimed one."""
        start_time, log_fields = time.monotonic(), {"worker": self._queue.worker_id, "job": lease.job_id}
        phases: list[Phase] = []
        attempt = asyncio.create_task(self._run_attempt(lease, phases))
        try:
            published_count = await self._renew_lease_until_done(lease, attempt, phases)
        finally:
            if attempt.cancel():
                await asyncio.wait([attempt])
        if attempt.cancelled():
            log.info("job stopped: it was cancelled, or its lease expired", extra=log_fields)
            return None
        try:
            result, is_executor_reusable = attempt.result()
        except ExecutorLostError as error:
            log.warning("attempt lost: %s", error, extra=log_fields)
            await self._retry_store_call(partial(self._queue.abandon_attempt, lease, str(error)))
            return None
        claim_next = is_executor_reusable and not self._is_draining
        finish_job = partial(self._queue.finish_job, lease, result, phases[published_count:], claim=claim_next)
        next_lease = await self._retry_store_call(finish_job)
        elapsed_ms = round((time.monotonic() - start_time) * 1e3, 1)
        log.info("job failed" if result.failed else "job succeeded", extra={**log_fields, "elapsed_ms": elapsed_ms})
        return next_lease

    async def _run_attempt(self, lease: Lease, phases: list[Phase]) -> tuple[Result, bool]:
        """Return the job's result, and whether its executor can run another job. Append its last phases to `phases`."""
        executor = await self._get_or_start_executor(self._devices_by_queue[lease.queue])
        try:
            result, driver_failed = await executor.execute_lease(lease)
        except TimeoutError:
            return _make_timeout_result(lease, phases), False
        phases += executor.read_new_phases()
        if driver_failed:
            await executor.kill_process()
        return result, not driver_failed

    async def _renew_lease_until_done(self, lease: Lease, attempt: asyncio.Task[object], phases: list[Phase]) -> int:
        """Renew `lease` until `attempt` ends or the lease is lost. Return how many of `phases` were published."""
        published_count = 0
        while not (await asyncio.wait([attempt], timeout=_RENEWAL_INTERVAL_S))[0]:
            if executor := self._executors_by_address.get(self._devices_by_queue[lease.queue].address):
                phases += executor.read_new_phases()
            new_phases = phases[published_count:]
            with contextlib.suppress(StoreError):
                if not await self._queue.renew_lease(lease, new_phases):
                    break
                published_count += len(new_phases)
        return published_count

    async def _retry_store_call[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Repeat `operation` until the store accepts it. Log only the first failure."""
        has_logged = False
        while True:
            try:
                return await operation()
            except StoreError as error:
                if not has_logged:
                    self._log.warning("%s; trying again", error)
                has_logged = True
                await asyncio.sleep(_STORE_RETRY_INTERVAL_S)
