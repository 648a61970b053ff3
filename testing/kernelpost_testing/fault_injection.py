"""Runs jobs on a `Cluster` while its processes are killed and frozen at random.

It checks the service's main invariant: every accepted job ends exactly once, with the right result, and does not change
afterwards.
"""

import contextlib
import io
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, get_args

import httpx
import numpy as np

from kernelpost_testing.api import JsonObject
from kernelpost_testing.cluster import Cluster, Component, Fault

_SPEC = "A: int64[n]; N: int64[1]; S = sum(k ^ (k >> 3) for k in range(N[0])); B = A * 3; return B, S"
_FINAL_STATUSES = ("succeeded", "failed", "cancelled")
_TIMEOUT_S = 300
_FREEZE_DURATIONS_S = (0.5, 3, 13)  # The last is longer than a lease.


class FaultRun(NamedTuple):
    statistics: dict[str, object]
    violations: list[str]
    """One description for each violation of the invariant."""


def _get_loop_length(job_number: int) -> int:
    """Return the job's `N`: one job in ten runs long enough for a fault to interrupt its kernel."""
    return 1 << 30 if job_number % 10 == 0 else 8


def _has_large_tensors(job_number: int) -> bool:
    """Return whether the job is the one in ten whose tensors span several chunks in Redis."""
    return job_number % 10 == 5


def _make_input(job_number: int) -> np.ndarray:
    return np.full(200_000 if _has_large_tensors(job_number) else 4, job_number)


class _RetryingClient:
    """Sends each request to a random API, and retries it as a user's client would."""

    def __init__(self, urls: list[str]) -> None:
        self._urls = urls
        self._http = httpx.Client(timeout=8, trust_env=False)

    def send_request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Retry after transport errors and 503 responses, and raise for any other error status."""
        deadline = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                response = self._http.request(method, random.choice(self._urls) + path, **options)
                if response.status_code != 503:
                    return response.raise_for_status()
            time.sleep(0.2)
        raise TimeoutError(f"no response to {method} {path} within {_TIMEOUT_S} s")

    def run_job(self, job_number: int) -> JsonObject:
        """Submit a job under an idempotency key, and return it as it first appears with a final status."""
        inputs = {"N": [_get_loop_length(job_number)]}
        files = {}
        if _has_large_tensors(job_number):
            np.save(file := io.BytesIO(), _make_input(job_number))
            files["A"] = ("a.npy", file.getvalue())
        else:
            inputs["A"] = _make_input(job_number).tolist()
        parts = {"job": (None, json.dumps({"spec": _SPEC, "inputs": inputs})), **files}
        accepted = self.send_request("POST", "/v1/jobs", files=parts, headers={"Idempotency-Key": str(job_number)})
        path, deadline = f"/v1/jobs/{accepted.json()['id']}", time.monotonic() + _TIMEOUT_S
        while True:
            job: JsonObject = self.send_request("GET", path, headers={"Prefer": "wait=5"}).json()
            if job["status"] in _FINAL_STATUSES or time.monotonic() > deadline:
                return job

    def find_violation(self, job_number: int, job: JsonObject) -> str | None:
        """Describe what is wrong with `job`, the result of `run_job`, or return None. Call it after the last fault."""
        path = f"/v1/jobs/{job['id']}"
        if job["status"] != "succeeded":
            return f"{job['status']}: {job['diagnostics']}"
        if self.send_request("GET", path).json() != job:
            return "the job changed after it had ended"
        lines = self.send_request("GET", f"{path}/events").text.splitlines()
        history = [json.loads(line.removeprefix("data:"))["status"] for line in lines if line.startswith("data:")]
        if [status for status in history if status in _FINAL_STATUSES] != history[-1:]:
            return f"expected one final status, as the last event; the events are {history}"
        # For a length that is a power of two, k ^ (k >> 3) is a permutation of range(length).
        length = _get_loop_length(job_number)
        if job["outputs"]["S"]["data"] != length * (length - 1) // 2:
            return "the output `S` is wrong"
        values = np.frombuffer(self.send_request("GET", f"{path}/outputs/B?format=raw").content, np.int64)
        return None if np.array_equal(values, 3 * _make_input(job_number)) else "the output `B` is wrong"

    def count_listed_jobs(self) -> int:
        count = 0
        cursor: str | None = ""
        while cursor is not None:
            page = self.send_request("GET", "/v1/jobs", params={"limit": 1000, "cursor": cursor}).json()
            count, cursor = count + len(page["jobs"]), page["next"]
        return count


def _plan_faults(count: int, rng: random.Random) -> list[Fault]:
    """Return `count` faults in random order, in which each component is killed and frozen equally often."""
    kinds = [(component, freezes) for freezes in (False, True) for component in get_args(Component.__value__)]
    selected = [kinds[index % len(kinds)] for index in range(count)]
    rng.shuffle(selected)
    return [
        Fault(component, rng.randrange(2), rng.choice(_FREEZE_DURATIONS_S) if freezes else None)
        for component, freezes in selected
    ]


def run_jobs_under_faults(cluster: Cluster, job_count: int, fault_count: int, seed: int) -> FaultRun:
    """Split the jobs into `fault_count` groups, and inject one fault while each group runs."""
    faults, client = _plan_faults(fault_count, random.Random(seed)), _RetryingClient(cluster.urls)
    command_locks = {name: threading.Lock() for name in ("Redis", *cluster.commands)}

    def inject_fault(fault: Fault) -> None:
        if (busy_replica := cluster.find_busy_worker()) is not None:
            fault = fault._replace(replica=busy_replica)
        with command_locks[fault.command_name]:
            cluster.inject_fault(fault)

    start_time, jobs, injections = time.monotonic(), [], []
    with ThreadPoolExecutor(32) as client_threads, ThreadPoolExecutor(2) as fault_threads:
        for job_numbers, fault in zip(np.array_split(np.arange(job_count), fault_count), faults, strict=True):
            futures = [client_threads.submit(client.run_job, int(job_number)) for job_number in job_numbers]
            injections.append(fault_threads.submit(inject_fault, fault))
            jobs += [future.result() for future in futures]
            # At most two faults overlap: this group's and the next group's.
            for injection in injections[:-1]:
                injection.result()
        injections[-1].result()
        elapsed_s = time.monotonic() - start_time
        findings = list(client_threads.map(client.find_violation, range(job_count), jobs))
    violations = [f"job {job_number}: {finding}" for job_number, finding in enumerate(findings) if finding]
    if (listed_count := client.count_listed_jobs()) != job_count:
        violations.append(f"{listed_count} jobs are listed, expected {job_count}")
    fault_counts = Counter(f"{fault.component} {'frozen' if fault.freeze_s else 'killed'}" for fault in faults)
    statistics: dict[str, object] = {
        "jobs accepted": job_count,
        "ended once, correct and unchanged": findings.count(None),
        "started more than once": sum(job["attempts"] > 1 for job in jobs),
        **dict(sorted(fault_counts.items())),
        "seconds": round(elapsed_s),
    }
    return FaultRun(statistics, violations)
