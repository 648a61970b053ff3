"""`Store`, the package's entry point. It holds no state that Redis lacks, so any number of processes can open one."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Self

from kernelpost_schemas.devices import DeviceInfo
from kernelpost_store.admission import Admission
from kernelpost_store.batches import Batches
from kernelpost_store.connection import RedisConnectionPool, make_command
from kernelpost_store.errors import NoDeviceError, StoreError
from kernelpost_store.jobs import Jobs
from kernelpost_store.records import Limits, StoreMetrics
from kernelpost_store.registry import Registry
from kernelpost_store.routing import DeviceRequirements, select_pools
from kernelpost_store.subscriber import Subscriber
from kernelpost_store.tensors import Tensors
from kernelpost_store.tunings import Tunings
from kernelpost_store.worker_queue import LEASE_S, WorkerQueue

_SWEEP_INTERVAL_S = 1


class Store:
    """Connects on first use and reconnects as needed. As a context manager, it also sweeps once a second."""

    def __init__(self, url: str, limits: Limits | None = None) -> None:
        limits = limits or Limits()
        self._redis = redis = RedisConnectionPool(url)
        self._subscriber = Subscriber(redis)
        self._sweep_task: asyncio.Task[None] | None = None
        self.registry = Registry(redis, limits)
        self.tensors = Tensors(redis, self.registry, limits)
        self.tunings = Tunings(redis)
        admission = Admission(redis, self.registry, self.tensors, limits)
        self.jobs = Jobs(redis, admission, self._subscriber)
        self.batches = Batches(redis, admission, self.jobs)

    async def __aenter__(self) -> Self:
        self._sweep_task = asyncio.create_task(self._sweep_forever())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._sweep_task:
            self._sweep_task.cancel()
            await asyncio.wait([self._sweep_task])
        await self._subscriber.close()
        await self._redis.close()

    async def check_server(self) -> None:
        """Raise a `StoreError` unless Redis responds, is version 7 or later, is not a cluster, and evicts no keys."""
        (reply,) = await self._redis.send_commands(make_command("INFO"))
        info = dict(line.split(":", 1) for line in reply.decode(errors="replace").splitlines() if ":" in line)
        if int(info["redis_version"].partition(".")[0]) < 7 or info.get("cluster_enabled") == "1":
            raise StoreError("this Redis cannot keep jobs", "use Redis 7 or later, not as a cluster")
        if info.get("maxmemory", "0") != "0" and info.get("maxmemory_policy") != "noeviction":
            raise StoreError(
                "Redis would evict jobs when it is full", "run `redis-cli config set maxmemory-policy noeviction`"
            )
        await self.get_metrics()  # Fails if this user may not run scripts.

    def create_worker_queue(
        self, physical_device: str, pools: Mapping[str, DeviceInfo | None], lease_s: float = LEASE_S
    ) -> WorkerQueue:
        """Return a new worker's interface. `pools` maps each queue that it serves to its device, preferred first."""
        return WorkerQueue(self._redis, physical_device, pools, lease_s)

    def release_waiters(self) -> None:
        """End all current and future waits and event streams, so that a server can shut down."""
        self._subscriber.release_waiters()

    async def get_metrics(self) -> StoreMetrics:
        return await self.registry.get_metrics()

    async def sweep_records(self) -> None:
        """Apply queue timeouts and expiry, retry jobs with expired leases, and reroute jobs with no live worker."""
        has_more, unserved_groups = await self._redis.run_script("sweep_records", {})
        while has_more:
            has_more, unserved_groups = await self._redis.run_script("sweep_records", {"force": True})
        if unserved_groups:
            await self._reroute_jobs(unserved_groups)

    async def _sweep_forever(self) -> None:
        while True:
            with contextlib.suppress(StoreError):
                await self.sweep_records()
            await asyncio.sleep(_SWEEP_INTERVAL_S)

    async def _reroute_jobs(self, unserved_groups: list[list[bytes]]) -> None:
        """Move the jobs of each (queue, encoded requirements) pair to the best live pools, if there are any."""
        pools = await self.registry.get_pools()
        for queue, requirements in unserved_groups:
            with contextlib.suppress(NoDeviceError):
                best_pools = select_pools(DeviceRequirements.decode(requirements), pools)
                new_queues = [pool.queue for pool in best_pools if pool.live_worker_count]
                if new_queues and queue.decode() not in new_queues:
                    args = {"queue": queue, "requirements": requirements, "new_queues": " ".join(new_queues)}
                    await self._redis.run_script("reroute_jobs", args)
