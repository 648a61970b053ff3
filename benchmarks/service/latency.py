"""Measures a cached job of 1,024 float16 values through Kernelpost and through FastAPI + Celery.

    python -m benchmarks.service.latency [--jobs 1000] [--fsync always]

Each has a Redis of its own with the same append-only file, one API process and one worker on the same OpenCL device.
They alternate in short rounds, so that background load affects them equally.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import uvloop

from benchmarks.service.http_client import (
    Connection,
    Response,
    check_small_job_responses,
    get_median_ms,
    get_percentile_ms,
    print_table,
)
from kernelpost_testing.processes import find_free_port
from kernelpost_testing.redis_server import running_redis
from kernelpost_testing.service import running_service

CLIENT_COUNT = 8
ROUND_COUNT = 10
WARM_UP_JOBS = 100
PEER_MODULE = "benchmarks.service.celery_peer"


@dataclass
class Deployment:
    name: str
    url: str
    sequential_responses: list[Response] = field(default_factory=list)
    throughputs: list[float] = field(default_factory=list)


@contextlib.contextmanager
def running_kernelpost(fsync: str) -> Iterator[Deployment]:
    with running_redis(appendonly="yes", appendfsync=fsync) as redis, running_service(redis=redis.url) as service:
        yield Deployment("Kernelpost", service.url)


@contextlib.contextmanager
def running_celery(fsync: str, pool: str) -> Iterator[Deployment]:
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(running_redis(appendonly="yes", appendfsync=fsync))
        port = find_free_port()
        worker = f"celery -q -A {PEER_MODULE}:queue worker -P {pool} -c 1"
        worker += " --without-gossip --without-mingle --without-heartbeat"
        api = f"uvicorn {PEER_MODULE}:api --port {port} --log-level warning --timeout-keep-alive 600"
        environment = os.environ | {"PEER_REDIS": f"redis+socket://{redis.socket}", "C_FORCE_ROOT": "1"}
        for command in worker, api:
            process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *command.split()], env=environment))
            stack.callback(process.terminate)
        yield Deployment(f"FastAPI + Celery, {pool} pool", f"http://127.0.0.1:{port}")


async def connect_with_retries(url: str) -> Connection:
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(ConnectionError):
                return await Connection.connect(url)
            await asyncio.sleep(0.1)


async def run_jobs_sequentially(url: str, job_count: int) -> list[Response]:
    with contextlib.closing(await connect_with_retries(url)) as connection:
        return [await connection.run_small_job() for _ in range(job_count)]


async def measure_throughput(url: str, job_count: int) -> float:
    """Return the jobs per second that `CLIENT_COUNT` concurrent clients achieve."""
    start_time = time.perf_counter()
    response_lists = await asyncio.gather(
        *(run_jobs_sequentially(url, job_count // CLIENT_COUNT) for _ in range(CLIENT_COUNT))
    )
    seconds = time.perf_counter() - start_time
    responses = [response for response_list in response_lists for response in response_list]
    check_small_job_responses(responses)
    return len(responses) / seconds


async def measure_deployments(deployments: list[Deployment], job_count: int) -> None:
    for deployment in deployments:
        await measure_throughput(deployment.url, WARM_UP_JOBS)
    for _ in range(ROUND_COUNT):
        for deployment in deployments:
            deployment.sequential_responses += await run_jobs_sequentially(deployment.url, job_count // ROUND_COUNT)
            deployment.throughputs.append(await measure_throughput(deployment.url, 2 * job_count // ROUND_COUNT))
    for deployment in deployments:
        check_small_job_responses(deployment.sequential_responses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1000, help="sequential jobs; twice as many from 8 clients")
    parser.add_argument("--fsync", choices=["always", "everysec"], default="always", help="Redis's `appendfsync`")
    options = parser.parse_args()
    with (
        running_celery(options.fsync, "prefork") as prefork,
        running_celery(options.fsync, "solo") as solo,
        running_kernelpost(options.fsync) as kernelpost,
    ):
        uvloop.run(measure_deployments([kernelpost, prefork, solo], max(options.jobs, ROUND_COUNT * CLIENT_COUNT)))
    rows = []
    for deployment in kernelpost, prefork, solo:
        latency, throughput = get_median_ms(deployment.sequential_responses), statistics.median(deployment.throughputs)
        speedups = (
            latency / get_median_ms(kernelpost.sequential_responses),
            statistics.median(kernelpost.throughputs) / throughput,
        )
        p99_ms = get_percentile_ms(deployment.sequential_responses, 99)
        rows.append(
            (
                deployment.name,
                f"{latency:.2f}",
                f"{p99_ms:.2f}",
                f"{throughput:.0f}",
                "{:.2f}, {:.2f}".format(*speedups),
            )
        )
    headings = (
        f"appendfsync {options.fsync}",
        "Median ms",
        "p99 ms",
        f"Jobs/s, {CLIENT_COUNT} clients",
        "Kernelpost's speedup: latency, throughput",
    )
    print_table(headings, rows)


if __name__ == "__main__":
    main()
