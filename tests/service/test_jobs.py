"""The life cycle of a job over HTTP."""

import json
import uuid

import numpy as np
import pytest

from kernelpost_testing.api import DOUBLE_SPEC, WAIT_HEADERS, assert_problem
from tests.support.tensors import encode_npy


def parse_events(response):
    """Return the id and the data of each server-sent event in `response`."""
    frames = [
        dict(line.split(": ", 1) for line in frame.splitlines()) for frame in response.text.split("\n\n") if frame
    ]
    return [(int(frame["id"]), json.loads(frame["data"])) for frame in frames if "id" in frame]


def test_submit_then_wait_then_read_the_same_job(api):
    accepted = api.post_job(inputs={"A": [1.5, "inf"]}, headers={})
    assert accepted.status_code == 202
    job = api.get(accepted.headers["location"], headers=WAIT_HEADERS).json()
    assert (job["id"], job["status"], job["attempts"]) == (accepted.json()["id"], "succeeded", 1)
    assert job["outputs"]["B"]["data"] == [3, "Infinity"]
    assert api.get(accepted.headers["location"]).json() == job


@pytest.mark.parametrize(
    ("prefer", "status"),
    [
        ("respond-async, wait=100", 200),
        ('Wait = "100"', 200),
        ("wait=" + "9" * 400, 200),
        ("wait=soon", 202),
        ("wait=0", 202),
    ],
)
def test_syntax_variants_of_the_prefer_header(api, prefer, status):
    assert api.post_job(inputs={"A": [1]}, headers={"Prefer": prefer}).status_code == status


def test_a_job_that_fails_within_the_wait_is_a_200(api):
    response = api.post_job("A: float32[n]; B[i] = A[int32(A[i])]", {"A": [7]})
    assert (response.status_code, response.json()["status"]) == (200, "failed")
    assert "failed" in assert_problem(api.get(response.headers["location"] + "/outputs/B"), 404, "not-found")["message"]


def test_queued_and_running_jobs(red):
    with red.occupy_device() as running:
        first, second = (red.post_job(inputs={"A": [1]}, headers={"Prefer": "wait=0.05"}) for _ in "12")
        assert (second.status_code, second.json()["status"]) == (202, "queued")
        assert second.json()["queue"]["position"] == 2
        assert second.json()["queue"]["waiting_for"]
        assert_problem(red.get(second.headers["location"] + "/outputs/B"), 409, "not-ready")
        assert red.post(first.headers["location"] + "/cancel").json()["status"] == "cancelled"
        with red.stream("GET", running + "/events") as event_stream:
            red.post(running + "/cancel")
            event_stream.read()
        assert parse_events(event_stream)[-1][1]["status"] == "cancelled"
    assert red.get(second.headers["location"], headers=WAIT_HEADERS).json()["status"] == "succeeded"
    assert red.post(second.headers["location"] + "/cancel").json()["status"] == "succeeded"


def test_events_resume_and_end(api):
    url = api.post_job(inputs={"A": [1]}, headers={}).headers["location"] + "/events"
    response = api.get(url)
    assert response.headers["content-type"].startswith("text/event-stream")
    numbers, data = zip(*parse_events(response), strict=True)
    assert numbers == tuple(range(1, len(numbers) + 1))
    assert list(dict.fromkeys(event["status"] for event in data)) == ["queued", "running", "succeeded"]
    assert parse_events(api.get(url, headers={"Last-Event-ID": "2"})) == parse_events(response)[2:]
    assert api.get(url, headers={"Last-Event-ID": str(numbers[-1])}).status_code == 204


def test_delete_removes_a_job_and_its_data(api):
    job = api.run_job(inputs={"A": {"fill": 1}}, sizes={"n": 1 << 20})
    before, url = api.get_metric("kernelpost_stored_bytes"), f"/v1/jobs/{job['id']}"
    assert api.delete(url).status_code == 204
    assert api.get_metric("kernelpost_stored_bytes") <= before - (4 << 20)
    for response in (
        api.get(url),
        api.delete(url),
        api.post(url + "/cancel"),
        api.get(url + "/events"),
        api.get(url + "/outputs/B"),
    ):
        assert_problem(response, 404, "not-found")


def test_pages_list_each_job_once_newest_first(api):
    job_ids = [api.run_job(inputs={"A": [x]})["id"] for x in range(5)]
    first = api.get("/v1/jobs", params={"limit": 3}).json()
    second = api.get("/v1/jobs", params={"limit": 2, "cursor": first["next"]}).json()
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == job_ids[::-1]
    assert "`limit`" in assert_problem(api.get("/v1/jobs?limit=0"), 422, "bad-request")["message"]


@pytest.mark.parametrize("size", [3, 400_000])
def test_resubmitting_a_form_is_idempotent(api, size):
    headers = {"Idempotency-Key": uuid.uuid4().hex, **WAIT_HEADERS}
    first, repeated, other = (
        api.post_job(files={"A": encode_npy(np.full(size, x, "f4"))}, headers=headers) for x in (1, 1, 2)
    )
    assert (repeated.status_code, repeated.json()["id"]) == (200, first.json()["id"])
    assert "Idempotency-Key" in assert_problem(other, 422, "bad-request")["message"]


def test_a_rejected_request_does_not_consume_its_idempotency_key(api):
    headers = {"Idempotency-Key": uuid.uuid4().hex, **WAIT_HEADERS}
    assert_problem(api.post_job(headers=headers), 422, "bad-input")
    api.run_job(inputs={"A": [1]}, headers=headers)


def test_json_as_curl_and_editors_send_it(api):
    text = json.dumps({"spec": DOUBLE_SPEC, "inputs": {"A": [float("nan"), 1]}}, indent=2).replace("\n", "\r\n")
    headers = {"Content-Type": "application/x-www-form-urlencoded", **WAIT_HEADERS}
    assert api.post("/v1/jobs", content=text.encode("utf-8-sig"), headers=headers).json()["outputs"]["B"]["data"] == [
        "NaN",
        2,
    ]
    assert "UTF-16" in assert_problem(api.post("/v1/jobs", content=text.encode("utf-16")), 422, "bad-request")["hint"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[1]", b"null", b"\xff", b'{"spec": "\\ud800"}', b"[" * 100_000, b'{"spec": NaN}'],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_body_is_rejected(api, body):
    assert_problem(api.post("/v1/jobs", content=body), 422, "bad-request")


def test_the_no_device_error_lists_the_available_devices(api):
    response = api.post_job(inputs={"A": [1]}, device="abacus")
    assert api.get("/v1/devices").json()["devices"][0]["name"] in assert_problem(response, 503, "no-device")["message"]


def test_compiling_needs_no_inputs(api):
    job = api.run_job(target="opencl", run=False, artifacts=True)
    assert job["artifacts"]["source"]
    assert job["outputs"] == {}
    assert '"run": false' in assert_problem(api.post_job(inputs={"A": [1]}, arch="sm_90"), 422, "bad-request")["hint"]
