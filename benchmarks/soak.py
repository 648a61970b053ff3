"""Measures each process's memory over many jobs with many distinct specs, and Redis's after the jobs expire.

    python -m benchmarks.soak [--jobs 20000] [--specs 500]

The run has ten cycles, each of which uses every spec. Memory should therefore grow only during the first cycle.
"""

import argparse
import re
import time
from pathlib import Path

import redis

from kernelpost_testing.api import ApiClient
from kernelpost_testing.polling import wait_until
from kernelpost_testing.service import running_service
from kernelpost_workers.supervision.executor_handle import EXECUTOR_MODULE
from kernelpost_workers.supervision.worker_group import WORKER_GROUP_MODULE

RETENTION_S = 5
MIB = 1 << 20


def read_resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def run_job(api: ApiClient, job_number: int, spec_number: int) -> None:
    """Run and check one job. Sizes vary, and one job in a hundred has an output of several chunks."""
    size = 1 << 20 if job_number % 100 == 99 else 1024 + 64 * (job_number % 16)
    request = {
        "spec": f"A: float32[n]; B = A * 2 + {spec_number}",
        "inputs": {"A": {"fill": job_number}},
        "sizes": {"n": size},
    }
    job = api.post("/v1/jobs", json=request, headers={"Prefer": "wait=120"}).json()
    if job.get("status") != "succeeded" or job["outputs"]["B"]["data"] not in (
        None,
        [2 * job_number + spec_number] * size,
    ):
        raise SystemExit(f"job {job_number} failed or has an incorrect output: {job.get('diagnostics')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--specs", type=int, default=500)
    options = parser.parse_args()
    jobs_per_cycle = options.jobs // 10
    with running_service(keep_jobs_s=RETENTION_S, keep_large_tensors_s=RETENTION_S, log_level="warning") as service:
        api, database = ApiClient(service.url), redis.Redis.from_url(service.redis_url)
        worker_pids = [service.command.find_descendants(module)[0] for module in (WORKER_GROUP_MODULE, EXECUTOR_MODULE)]
        start_time = time.monotonic()

        def print_row(label: object) -> None:
            memory = [
                *map(read_resident_mib, (service.process.pid, *worker_pids)),
                database.info()["used_memory"] / MIB,
            ]
            cells = (
                label,
                f"{time.monotonic() - start_time:.0f}",
                *(f"{mib:.1f}" for mib in memory),
                database.dbsize(),
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)

        print(
            "| Jobs | Seconds | API MiB | Supervisor MiB | Executor MiB | Redis MiB | Redis keys |\n" + "|---" * 7 + "|"
        )
        print_row(0)
        for job_number in range(options.jobs):
            run_job(api, job_number, spec_number=job_number % jobs_per_cycle * options.specs // jobs_per_cycle)
            if (job_number + 1) % jobs_per_cycle == 0:
                print_row(job_number + 1)
        wait_until(lambda: "kernelpost_stored_bytes 0.0" in api.get("/metrics").text, 10 * RETENTION_S, interval_s=1)
        print_row("expired")


if __name__ == "__main__":
    main()
