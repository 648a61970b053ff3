"""Measures the service with many waiting clients, and with a long queue.

    python -m benchmarks.service.concurrency [--waiters 1000] [--queued 10000]

An endless job occupies the device while other jobs are queued. It is then cancelled, and the others must succeed.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import time
from collections.abc import AsyncIterator

import uvloop

from benchmarks.service.http_client import (
    SMALL_JOB,
    WAIT_HEADER,
    Connection,
    check_small_job_responses,
    get_median_ms,
    get_percentile_ms,
    print_table,
)
from kernelpost_testing.api import ENDLESS_REQUEST, ApiClient
from kernelpost_testing.service import running_service

SEGMENT_COUNT = 5


@contextlib.asynccontextmanager
async def occupy_device(connection: Connection) -> AsyncIterator[None]:
    """Run an endless job for the duration of the block."""
    endless_response = await connection.send_request(
        "POST /v1/jobs", json.dumps({**ENDLESS_REQUEST, "timeout_s": 600}).encode(), "Prefer: wait=2"
    )
    yield
    await connection.send_request(f"POST /v1/jobs/{endless_response.json()['id']}/cancel")


async def count_queued_jobs(connection: Connection) -> int:
    return int(sum(device["queued"] for device in (await connection.send_request("GET /v1/devices")).json()["devices"]))


async def measure_waiting_clients(url: str, count: int) -> None:
    """Hold `count` long polls open, and measure `/healthz` and then the time to complete all their jobs."""
    control = await Connection.connect(url)
    async with occupy_device(control):
        clients = [await Connection.connect(url) for _ in range(count)]
        pending_responses = asyncio.gather(*(client.run_small_job() for client in clients))
        while await count_queued_jobs(control) < count and not pending_responses.done():
            await asyncio.sleep(0.1)
        health_responses = [await control.send_request("GET /healthz") for _ in range(200)]
    release_time = time.perf_counter()
    responses = await pending_responses
    seconds = time.perf_counter() - release_time
    check_small_job_responses(responses)
    headings = (
        "Waiting clients",
        "Correct responses",
        "/healthz meanwhile, median ms",
        "From the cancel to the last response, s",
    )
    print_table(
        headings, [(f"{count:,}", f"{len(responses):,}", f"{get_median_ms(health_responses):.2f}", f"{seconds:.1f}")]
    )


async def measure_long_queue(url: str, count: int) -> None:
    """Queue `count` jobs, and report the submission latency for each range of queue lengths."""
    connection, rows, segment_length = await Connection.connect(url), [], count // SEGMENT_COUNT
    async with occupy_device(connection):
        for start in range(0, count, segment_length):
            responses = [await connection.send_request("POST /v1/jobs", SMALL_JOB) for _ in range(segment_length)]
            if any(response.status != 202 for response in responses):
                raise SystemExit("a job was rejected")
            queue_lengths = f"{start:,} to {await count_queued_jobs(connection):,}"
            rows.append((queue_lengths, f"{get_median_ms(responses):.2f}", f"{get_percentile_ms(responses, 99):.2f}"))
    check_small_job_responses(
        [await connection.send_request(f"GET /v1/jobs/{responses[-1].json()['id']}", b"", WAIT_HEADER)]
    )
    print_table(("Jobs in the queue", "Submit, median ms", "p99 ms"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--waiters", type=int, default=1000)
    parser.add_argument("--queued", type=int, default=10_000)
    options = parser.parse_args()
    with running_service(workers=1, max_jobs_per_key=10**6) as service, ApiClient(service.url) as api:
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        uvloop.run(measure_waiting_clients(service.url, options.waiters))
        print()
        uvloop.run(measure_long_queue(service.url, options.queued))
        succeeded, failed = (
            api.get_metric(f'kernelpost_jobs_ended_total{{status="{status}"}}') for status in ("succeeded", "failed")
        )
        print(f"\n{succeeded:,.0f} jobs succeeded and {failed:,.0f} failed.")


if __name__ == "__main__":
    main()
