"""Runs jobs while workers, executors, APIs and Redis are killed, frozen and restarted at random.

    python -m benchmarks.faults [--jobs 2000] [--faults 64] [--seed 0]

It fails unless every accepted job ends exactly once, with the right result, and does not change afterwards.
"""

import argparse
import sys
import time

from kernelpost_testing.api import ApiClient
from kernelpost_testing.cluster import Cluster, running_cluster
from kernelpost_testing.fault_injection import run_jobs_under_faults
from kernelpost_testing.polling import wait_until


def measure_failover_time(cluster: Cluster) -> float:
    """Return the seconds from killing a worker during a job until the other worker starts that job."""
    api = ApiClient(cluster.urls[0])
    cluster.commands["worker 1"].stop()
    job_id = api.start_endless_job(timeout_s=600)
    cluster.start_command("worker 1")
    cluster.commands["worker 0"].process.kill()
    kill_time = time.monotonic()
    wait_until(lambda: api.get_job(job_id)["attempts"] >= 2, interval_s=0.05)
    elapsed_s = time.monotonic() - kill_time
    api.post(f"/v1/jobs/{job_id}/cancel")
    return elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with running_cluster() as cluster:
        statistics, violations = run_jobs_under_faults(cluster, options.jobs, options.faults, options.seed)
        statistics["seconds until a killed worker's job restarts"] = round(measure_failover_time(cluster), 1)
    rows = (f"| {name} | {value} |" for name, value in statistics.items())
    print("| Statistic | Value |\n|---|---|", *rows, sep="\n")
    sys.exit("\n".join(violations) or None)


if __name__ == "__main__":
    main()
