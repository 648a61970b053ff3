"""Serves the data directories that earlier releases wrote, and checks that nothing in them is lost or changed.

Each `COMMIT.tar.xz` here was written by `record.py`.
"""

import asyncio
import hashlib
import json
import re
import tarfile
import time
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import redis

from kernelpost_store import Store
from kernelpost_testing.api import ApiClient
from kernelpost_testing.service import running_service
from tests.service.upgrade.record import API_KEYS, BLOB_ARRAY, IDEMPOTENT_REQUEST, LARGE_ARRAY, SECRET

pytestmark = pytest.mark.opencl

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
DOWNTIME_S = 60
LONGEST_RETENTION_S = 91 * 24 * 3600
TIMESTAMP = re.compile(rb"\b(\d{10})(\d{3}|\d{6})\b")  # Seconds, then milliseconds or microseconds.


def shift_timestamps(data, recording, offset_s):
    """Add `offset_s` to every time in an append-only file. The times keep their length, so the file stays valid."""

    def shift_timestamp(match):
        seconds = int(match[1])
        is_timestamp = recording["start_time"] - 60 <= seconds <= recording["end_time"] + LONGEST_RETENTION_S
        return b"%d%b" % (seconds + offset_s, match[2]) if is_timestamp else match[0]

    return TIMESTAMP.sub(shift_timestamp, data)


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def upgraded(request, tmp_path_factory):
    """Today's service on an archive's data. Records expire, so the data is made to look `DOWNTIME_S` seconds old."""
    data_dir = tmp_path_factory.mktemp("data")
    with tarfile.open(request.param) as archive:
        archive.extractall(data_dir)
    recording = json.loads((data_dir / "recording.json").read_text())
    offset_s = int(time.time()) - DOWNTIME_S - recording["end_time"]
    for path in data_dir.glob("redis/appendonlydir/*.aof"):
        path.write_bytes(shift_timestamps(path.read_bytes(), recording, offset_s))
    with running_service(data_dir=data_dir, api_keys=API_KEYS) as service, ApiClient(service.url, SECRET) as api:
        yield SimpleNamespace(api=api, recording=recording, offset_s=offset_s, service=service)


def assert_contains(actual, expected, offset_s, path="the response"):
    """Assert that `actual` has everything in the recorded JSON `expected`. A later release may add fields."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_contains(actual[name], value, offset_s, f"{path}.{name}")
    elif isinstance(expected, list):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, offset_s, f"{path}[{index}]")
    elif path.endswith(".created_at"):
        assert datetime.fromisoformat(actual) - timedelta(seconds=offset_s) == datetime.fromisoformat(expected), path
    elif path.endswith((".queue_ms", ".total_ms")):
        # These are differences of timestamps as floats, whose rounding depends on the offset.
        assert actual == pytest.approx(expected, abs=0.002), path
    else:
        assert actual == expected, path


def parse_event_data(stream):
    return [json.loads(line.removeprefix("data:")) for line in stream.splitlines() if line.startswith("data:")]


def test_the_first_release_has_an_archive():
    assert "374e5a3.tar.xz" in [path.name for path in ARCHIVES]


def test_all_jobs_are_listed_in_order(upgraded):
    expected_ids = upgraded.recording["job_ids"]
    listed_ids = [job["id"] for job in upgraded.api.get("/v1/jobs").json()["jobs"]]
    assert [job_id for job_id in listed_ids if job_id in expected_ids] == expected_ids


def test_ended_jobs_and_their_events_are_unchanged(upgraded):
    for name, job in upgraded.recording["jobs"].items():
        assert_contains(upgraded.api.get_job(job["id"]), job, upgraded.offset_s, name)
        events = parse_event_data(upgraded.api.get(f"/v1/jobs/{job['id']}/events").text)
        assert_contains(events, parse_event_data(upgraded.recording["events"][name]), upgraded.offset_s, name)


def test_outputs_are_unchanged(upgraded):
    for url, digest in upgraded.recording["output_digests"].items():
        assert hashlib.sha256(upgraded.api.get(url).content).hexdigest() == digest, url
    assert np.array_equal(upgraded.api.download_output(upgraded.recording["jobs"]["large"]), 2 * LARGE_ARRAY)


def test_queued_jobs_run(upgraded):
    inputs = {
        "inline": np.float32([1, 2]),
        "generated": np.random.default_rng(3).standard_normal(4).astype("f4"),
        "file": LARGE_ARRAY,
        "blob": BLOB_ARRAY,
    }
    for name, array in inputs.items():
        job = upgraded.api.get_job(upgraded.recording["queued_job_ids"][name], wait_s=120)
        assert job["status"] == "succeeded", job
        assert np.array_equal(upgraded.api.download_output(job), 2 * array), name


def test_the_batch_is_unchanged(upgraded):
    batch = upgraded.recording["batch"]
    assert_contains(upgraded.api.get(f"/v1/batches/{batch['id']}").json(), batch, upgraded.offset_s)


def test_the_blob_is_unchanged_and_usable(upgraded):
    blob = upgraded.recording["blob"]
    assert_contains(upgraded.api.get(f"/v1/blobs/{blob['sha256']}").json(), blob, upgraded.offset_s)
    job = upgraded.api.run_job(inputs={"A": {"blob": blob["sha256"]}})
    assert job["outputs"]["B"]["data"] == (2 * BLOB_ARRAY).tolist()


def test_the_idempotency_key_returns_the_recorded_job(upgraded):
    response = upgraded.api.post("/v1/jobs", **IDEMPOTENT_REQUEST)
    assert response.json()["id"] == upgraded.recording["jobs"]["idempotent"]["id"]


def test_the_tuning_is_unchanged_and_workers_read_it(upgraded):
    recorded_key = upgraded.recording["tuning_key"]
    recorded_model, _, request_digest = recorded_key.removeprefix("kernelpost:tuning:").rpartition(":")
    # A tuning belongs to a device model, and this machine's may differ from the recording's.
    database = redis.Redis.from_url(upgraded.service.redis_url)
    for model in database.hkeys("kernelpost:pools"):
        if model.decode() != recorded_model:
            database.copy(recorded_key, f"kernelpost:tuning:{model.decode()}:{request_digest}")

    # Reading a tuning resets its time to live.
    expiry_time = database.expiretime(recorded_key)
    upgraded.api.run_job(**upgraded.recording["tuned_request"], target="opencl")
    assert max(map(database.expiretime, database.keys(f"kernelpost:tuning:*:{request_digest}"))) > expiry_time > 0

    async def read_tuning():
        async with Store(upgraded.service.redis_url) as store:
            return await store.tunings.get(recorded_model, request_digest)

    assert asyncio.run(read_tuning()) == upgraded.recording["jobs"]["tuned"]["tuning"]["knobs"] != {}
