"""Reads the worker pools and the store's metrics.

Submissions use a snapshot that is up to a second old, but no job is rejected for lack of a device without a fresh one.
"""

import math
import time
from collections import Counter
from functools import lru_cache
from itertools import batched

from kernelpost_schemas.devices import DeviceInfo
from kernelpost_schemas.jobs import FINAL_STATUSES
from kernelpost_store.connection import RedisConnectionPool
from kernelpost_store.errors import NoDeviceError
from kernelpost_store.records import Limits, StoreMetrics, WorkerPool
from kernelpost_store.routing import DeviceRequirements, select_pools

_CACHE_TTL_S = 1.0


@lru_cache(maxsize=256)
def _parse_device(device_json: bytes) -> DeviceInfo | None:
    return DeviceInfo.model_validate_json(device_json) if device_json else None


class Registry:
    def __init__(self, redis: RedisConnectionPool, limits: Limits) -> None:
        self._redis = redis
        self._limits = limits
        self._cached_metrics: StoreMetrics | None = None
        self._cache_time = -math.inf

    async def get_metrics(self) -> StoreMetrics:
        """Read the metrics from Redis, and cache them."""
        reply = await self._redis.run_script("read_metrics", {})
        pool_rows, counter_items, worker_count, queued_count, running_count, max_memory, machine_memory = reply
        counters = Counter({name.decode(): int(value) for name, value in batched(counter_items, 2, strict=True)})
        self._cached_metrics = StoreMetrics(
            pools=[
                WorkerPool(queue.decode(), _parse_device(device_json), live_count, queue_length, wait_us / 1e6)
                for queue, device_json, live_count, queue_length, wait_us in sorted(pool_rows)
            ],
            live_worker_count=worker_count,
            queued_job_count=queued_count,
            running_job_count=running_count,
            stored_bytes=counters["bytes"],
            budget_bytes=self._limits.stored_bytes or 2 * max_memory // 3 or machine_memory // 3 or 1 << 32,
            ended_job_counts={status: counters[status] for status in sorted(FINAL_STATUSES)},
            retry_count=counters["retries"],
            queue_seconds=counters["queue_us"] / 1e6,
            run_seconds=counters["run_us"] / 1e6,
        )
        self._cache_time = time.monotonic()
        return self._cached_metrics

    async def get_pools(self) -> list[WorkerPool]:
        """Read the worker pools from Redis."""
        return (await self.get_metrics()).pools

    async def get_cached_metrics(self) -> StoreMetrics:
        """Return metrics that are at most `_CACHE_TTL_S` old. This saves most submissions a round trip."""
        if self._cached_metrics and time.monotonic() - self._cache_time < _CACHE_TTL_S:
            return self._cached_metrics
        return await self.get_metrics()

    async def select_queues(self, requirements: DeviceRequirements) -> list[str]:
        """Return the queues in which a job should wait, or raise `NoDeviceError`."""
        try:
            pools = select_pools(requirements, (await self.get_cached_metrics()).pools)
        except NoDeviceError:
            pools = select_pools(requirements, await self.get_pools())
        return [pool.queue for pool in pools]
