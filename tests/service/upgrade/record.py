"""Records a data directory with an earlier release, for `test_data_directory.py`.

    python -m tests.service.upgrade.record CHECKOUT tests/service/upgrade/COMMIT.tar.xz

The archive holds Redis's files as that release left them, and `recording.json` with that release's responses.
A committed archive is never regenerated: it represents data that users have.
"""

import hashlib
import json
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import redis

from kernelpost_testing.api import DOUBLE_SPEC, WAIT_HEADERS, ApiClient
from kernelpost_testing.service import running_service
from tests.support.tensors import encode_npy

SECRET = "secret"
API_KEYS = f"ann:{SECRET}"
LARGE_ARRAY = np.arange(400_000, dtype="f4") % 251  # Spans two chunks in Redis, and compresses well.
BLOB_ARRAY = np.arange(5, dtype="f4")
IDEMPOTENT_REQUEST = {
    "content": json.dumps({"spec": DOUBLE_SPEC, "inputs": {"A": [7]}}),
    "headers": {"Idempotency-Key": "once", **WAIT_HEADERS},
}


def record_tuning(api, database):
    """Tune requests until one has a schedule that beats the default. Return the request, its job and its Redis key."""
    for size in 1 << 14, 1 << 15, 1 << 13, 1 << 17:
        for spec in "A: float32[n]; B = tanh(A)", "A: float32[n]; B = sum(exp(A))", "A: float32[n]; B = cumsum(A)":
            request = {"spec": spec, "inputs": {"A": {"fill": 1}}, "sizes": {"n": size}}
            earlier_keys = set(database.keys("kernelpost:tuning:*"))
            job = api.run_job(**request, tune=True)
            if job["tuning"]["knobs"]:
                (key,) = set(database.keys("kernelpost:tuning:*")) - earlier_keys
                return request, job, key.decode()
    raise RuntimeError("the default schedule won for every request, so there is no tuning to record")


def record_ended_jobs(api, blob, tuned_job):
    """Run jobs of every kind to their end, and return the responses that describe them."""
    failed = api.post_job("A: float32[n]; B[i] = A[int32(A[i])]", {"A": [7]}).json()
    mismatched = api.post_job(inputs={"A": [1]}, expect={"B": [3]}).json()
    cancelled = api.post(f"/v1/jobs/{api.start_endless_job()}/cancel").json()
    assert [job["status"] for job in (failed, mismatched, cancelled)] == ["failed", "failed", "cancelled"]
    jobs = {
        "failed": failed,
        "mismatched": mismatched,
        "cancelled": cancelled,
        "detailed": api.run_job(
            "A: float16[n]; B = A * 2", {"A": [0.5, "NaN", 60000]}, verify=True, benchmark=True, artifacts=True
        ),
        "large": api.run_job(files={"A": encode_npy(LARGE_ARRAY)}),
        "blob": api.run_job(inputs={"A": blob}),
        "tuned": tuned_job,
        "idempotent": api.post("/v1/jobs", **IDEMPOTENT_REQUEST).raise_for_status().json(),
    }
    case = {"name": "double", "spec": "A: T[n]; B = A * 2", "inputs": {"A": [3]}, "matrix": {"dtype": ["f16", "i32"]}}
    return {
        "jobs": jobs,
        "events": {name: api.get(f"/v1/jobs/{job['id']}/events").text for name, job in jobs.items()},
        "output_digests": {
            output["url"]: hashlib.sha256(api.get(output["url"]).raise_for_status().content).hexdigest()
            for job in jobs.values()
            for output in job["outputs"].values()
        },
        "batch": api.post("/v1/batches", json=case, headers=WAIT_HEADERS).raise_for_status().json(),
        "blob": api.get(f"/v1/blobs/{blob['blob']}").raise_for_status().json(),
    }


def record_queued_jobs(api, blob):
    """Submit a job with each kind of input to a service without workers, and return their ids."""
    requests = {
        "inline": {"inputs": {"A": [1, 2]}, "expect": {"B": [2, 4]}},
        "generated": {"inputs": {"A": {"random": "normal", "seed": 3}}, "sizes": {"n": 4}},
        "file": {"files": {"A": encode_npy(LARGE_ARRAY)}},
        "blob": {"inputs": {"A": blob}},
    }
    return {
        name: api.post_job(**request, headers={}).raise_for_status().json()["id"] for name, request in requests.items()
    }


def main(checkout, archive_path):
    # The services import the release's packages, which precede this checkout's.
    source_roots = sorted({str(package.parent) for package in Path(checkout).absolute().glob("*/kernelpost*")})
    os.environ["PYTHONPATH"] = os.pathsep.join([*source_roots, os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        data_dir = Path(directory)
        recording = {"start_time": int(time.time())}
        with running_service(data_dir=data_dir, api_keys=API_KEYS) as service, ApiClient(service.url, SECRET) as api:
            blob = api.upload_blob(encode_npy(BLOB_ARRAY))
            request, tuned_job, key = record_tuning(api, redis.Redis.from_url(service.redis_url))
            recording |= {"tuned_request": request, "tuning_key": key, **record_ended_jobs(api, blob, tuned_job)}
        with (
            running_service(data_dir=data_dir, api_keys=API_KEYS, workers=0) as service,
            ApiClient(service.url, SECRET) as api,
        ):
            recording["queued_job_ids"] = record_queued_jobs(api, blob)
            recording["job_ids"] = [job["id"] for job in api.get("/v1/jobs").json()["jobs"]]
        recording["end_time"] = int(time.time())
        (data_dir / "recording.json").write_text(json.dumps(recording, indent=1))
        with tarfile.open(archive_path, "w:xz") as archive:
            for name in "recording.json", "redis/appendonlydir":
                archive.add(data_dir / name, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
