"""A client for the HTTP API that does not use `kernelpost.Client`, so callers see the exact requests and responses."""

import contextlib
import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from kernelpost_testing.polling import wait_until

type JsonObject = dict[str, Any]

WAIT_HEADERS = {"Prefer": "wait=120"}
DOUBLE_SPEC = "A: float32[n]; B = A * 2"
DOUBLE_REQUEST: JsonObject = {"spec": DOUBLE_SPEC, "inputs": {"A": [1, 2]}}
ENDLESS_REQUEST: JsonObject = {
    "spec": "N: int64[n]; S[i] = sum(k ^ (k >> 3) for k in range(N[i]))",
    "inputs": {"N": [2**62]},
}
"""A job whose kernel runs until the job is cancelled or times out."""


class ApiClient(httpx.Client):
    """An `httpx.Client` for one service, with helpers for common calls."""

    def __init__(self, url: str, secret: str | None = None) -> None:
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        super().__init__(base_url=url, headers=headers, timeout=130, trust_env=False)

    def post_job(
        self,
        spec: str = DOUBLE_SPEC,
        inputs: Mapping[str, object] | None = None,
        *,
        files: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] = WAIT_HEADERS,
        **fields: object,
    ) -> httpx.Response:
        """Post a job, as a form if `files` is given, and return the response whatever its status."""
        request = json.dumps({"spec": spec, "inputs": inputs or {}, **fields})
        if files is None:
            return self.post("/v1/jobs", content=request, headers=headers)
        return self.post("/v1/jobs", files={"job": (None, request), **files}, headers=headers)

    def run_job(self, *args: Any, **fields: Any) -> JsonObject:
        """Call `post_job`, assert that the job succeeded, and return it."""
        response = self.post_job(*args, **fields)
        assert response.status_code == 200, response.text
        job: JsonObject = response.json()
        assert job["status"] == "succeeded", response.text
        return job

    def enqueue_job(self, request: JsonObject) -> str:
        """Submit `request` without waiting for it, and return the job's id."""
        response = self.post_job(**request, headers={})
        assert response.status_code == 202, response.text
        return str(response.json()["id"])

    def get_job(self, job_id: str, wait_s: float = 0) -> JsonObject:
        """Return the job once it has ended or `wait_s` seconds have passed."""
        job: JsonObject = self.get(f"/v1/jobs/{job_id}", headers={"Prefer": f"wait={wait_s}"}).json()
        return job

    def run_to_completion(self, request: JsonObject) -> JsonObject:
        """Submit `request` and return the job once it has ended, successfully or not."""
        return self.get_job(self.enqueue_job(request), 120)

    def wait_until_in_kernel(self, job_id: str, attempt: int = 1) -> None:
        """Wait until attempt number `attempt` of the job is in its `run` phase."""
        wait_until(lambda: (job := self.get_job(job_id))["phase"] == "run" and job["attempts"] == attempt)

    def start_endless_job(self, **fields: object) -> str:
        """Submit `ENDLESS_REQUEST` with additional `fields`, and return the job's id once its kernel runs."""
        job_id = self.enqueue_job(ENDLESS_REQUEST | fields)
        self.wait_until_in_kernel(job_id)
        return job_id

    @contextlib.contextmanager
    def occupy_device(self) -> Iterator[str]:
        """Keep a service's only worker busy with one job, so that later jobs stay queued. Yield that job's path."""
        assert self.get_metric("kernelpost_workers") == 1, "start the service with `workers=1`"
        job_id = self.enqueue_job(ENDLESS_REQUEST)
        try:
            self.wait_until_in_kernel(job_id)
            yield f"/v1/jobs/{job_id}"
        finally:
            self.delete(f"/v1/jobs/{job_id}")

    def assert_runs_jobs(self) -> None:
        """Assert that a small job gives the right result."""
        assert self.run_job(**DOUBLE_REQUEST)["outputs"]["B"]["data"] == [2, 4]

    def download_output(self, job: JsonObject, name: str = "B") -> NDArray[Any]:
        """Download the output `name` of `job` in the `npy` format."""
        array: NDArray[Any] = np.load(io.BytesIO(self.get(job["outputs"][name]["url"]).raise_for_status().content))
        return array

    def upload_blob(self, data: bytes) -> dict[str, str]:
        """Upload `data` as a blob, and return the input that refers to it."""
        sha256 = hashlib.sha256(data).hexdigest()
        self.put(f"/v1/blobs/{sha256}", content=data).raise_for_status()
        return {"blob": sha256}

    def get_metric(self, name: str) -> float:
        """Return the value of the sample `name`, which includes any labels, from `/metrics`."""
        (line,) = (line for line in self.get("/metrics").text.splitlines() if line.startswith(f"{name} "))
        return float(line.split()[-1])


def assert_problem(response: httpx.Response, status: int, code: str) -> JsonObject:
    """Assert that `response` is a problem document with this `status` and `code`, and return its first diagnostic."""
    content_type = response.headers["content-type"]
    assert (response.status_code, content_type) == (status, "application/problem+json"), response.text
    body = response.json()
    diagnostic: JsonObject = body["diagnostics"][0]
    assert (body["status"], body["code"], body["detail"]) == (status, code, diagnostic["message"]), response.text
    return diagnostic


def get_first_error(job: JsonObject) -> JsonObject:
    """Return the job's first diagnostic with the severity `error`."""
    diagnostics: list[JsonObject] = job["diagnostics"]
    return next(diagnostic for diagnostic in diagnostics if diagnostic["severity"] == "error")
