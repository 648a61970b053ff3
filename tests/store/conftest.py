"""Fixtures for the store's tests. Each test starts with an empty Redis."""

import time

import pytest

from kernelpost_store import Store
from kernelpost_testing.redis_server import running_redis
from tests.support.store import CPU, register_worker


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def _redis_server():
    with running_redis() as server:
        yield server


@pytest.fixture
def redis(_redis_server):
    _redis_server.client.flushall()
    return _redis_server


@pytest.fixture
async def store(redis):
    """A store without the background sweep. Tests call the `sweep` fixture instead."""
    store = Store(redis.url)
    yield store
    await store.close()


@pytest.fixture
async def worker(store):
    return await register_worker(store, CPU)


@pytest.fixture
def sweep(redis, store):
    """A function that sweeps at once, bypassing the rate limit and the grace period."""

    async def run_sweep():
        redis.client.hset("kernelpost:sweeps", mapping={"last": int((time.time() - 1) * 1e6), "grace": 0})
        await store.sweep_records()

    return run_sweep
