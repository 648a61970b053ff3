"""Compares the client-side CPU time of the store's connection pool with that of redis-py's client, pool and scripts.

    python -m benchmarks.service.redis_client [--calls 500] [--rounds 15]

Both run the same scripts on an empty Redis, in alternating rounds. Unlike wall time, CPU time excludes Redis's work
and is little affected by other load on the machine.
"""

import argparse
import statistics
import time
from collections import defaultdict

import uvloop
from redis.asyncio import BlockingConnectionPool, Redis

from benchmarks.service.http_client import print_table
from kernelpost_store.connection import MAX_CONNECTIONS, RedisConnectionPool, make_script_call
from kernelpost_testing.redis_server import running_redis

# The API sends single scripts. A worker sends pipelines of two: it finishes one job and claims the next.
SCRIPT_COUNTS = {"One script": 1, "A pipeline of two scripts": 2}


async def compare_clients(url: str, call_count: int, round_count: int) -> None:
    command = make_script_call("read_jobs", {"owner": "", "ids": ["0" * 32]})
    script_arguments = command.arguments[3:]  # After EVALSHA, the digest and the key count.
    pool = RedisConnectionPool(url)
    client = Redis.from_pool(
        BlockingConnectionPool.from_url(url, protocol=2, socket_timeout=None, max_connections=MAX_CONNECTIONS)
    )
    script = client.register_script(command.script_source)

    async def call_with_store_pool(script_count: int) -> list[object]:
        return await pool.send_commands(*[command] * script_count)

    async def call_with_redis_py(script_count: int) -> list[object]:
        if script_count == 1:
            return [await script(args=script_arguments)]
        pipeline = client.pipeline(transaction=False)
        for _ in range(script_count):
            await script(args=script_arguments, client=pipeline)
        return await pipeline.execute()

    rows = []
    for name, script_count in SCRIPT_COUNTS.items():
        samples_us = defaultdict(list)
        for _ in range(round_count):
            for call in call_with_store_pool, call_with_redis_py:
                if await call(script_count) != [[b""]] * script_count:
                    raise SystemExit(f"{call.__name__} returned an unexpected reply")
                start_time = time.process_time()
                for _ in range(call_count):
                    await call(script_count)
                samples_us[call].append(1e6 * (time.process_time() - start_time) / call_count)
        rows.append((name, *(f"{statistics.median(samples):.0f}" for samples in samples_us.values())))
    await pool.close()
    await client.aclose()
    print_table(("Median CPU time, µs", "RedisConnectionPool", "redis-py"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with running_redis() as redis:
        uvloop.run(compare_clients(redis.url, options.calls, options.rounds))


if __name__ == "__main__":
    main()
