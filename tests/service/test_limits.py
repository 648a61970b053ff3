"""Exceeding any limit, and a full or unreachable Redis, gives a problem document that names the cause."""

import asyncio
import http.client
import json
import os
import signal
import time

import numpy as np
import pytest

from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.files import make_npy_header
from kernelpost_service.submission.process_pool import MAX_PROCESSES, ProcessPool
from kernelpost_testing.api import DOUBLE_SPEC, WAIT_HEADERS, ApiClient, assert_problem
from kernelpost_testing.polling import wait_until
from kernelpost_testing.redis_server import running_redis
from kernelpost_testing.service import running_service
from tests.support.tensors import encode_npy

MIB = 1 << 20
FORM_CONTENT_TYPE = "multipart/form-data; boundary=b"


def make_part_header(name):
    return f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode()


def send_incomplete_request(api, method, path, headers, start=b""):
    """Send headers and the first chunk `start` of a body that never ends. Return the status and the error code."""
    connection = http.client.HTTPConnection(api.base_url.host, api.base_url.port, timeout=30)
    connection.putrequest(method, path)
    for name, value in {"Authorization": api.headers["authorization"], **headers}.items():
        connection.putheader(name, value)
    connection.endheaders(b"%x\r\n%b\r\n" % (len(start), start) if start else None)
    response = connection.getresponse()
    body = json.loads(response.read())
    connection.close()
    return response.status, body["code"]


@pytest.mark.parametrize(
    ("method", "path", "content_type"),
    [
        ("POST", "/v1/jobs", "application/json"),
        ("POST", "/v1/jobs", FORM_CONTENT_TYPE),
        ("POST", "/v1/check", "application/json"),
        ("POST", "/v1/batches", "application/json"),
        ("PUT", "/v1/blobs/" + "0" * 64, "application/octet-stream"),
    ],
)
def test_an_excessive_content_length_is_rejected_before_the_body(red, method, path, content_type):
    headers = {"Content-Type": content_type, "Content-Length": str(1 << 40)}
    assert send_incomplete_request(red, method, path, headers) == (413, "limit-exceeded")


@pytest.mark.parametrize(
    ("content_type", "start"),
    [
        ("application/json", b" " * (MIB + 1)),
        (FORM_CONTENT_TYPE, make_part_header("job") + b" " * (MIB + 100)),
        (FORM_CONTENT_TYPE, make_part_header("A") + make_npy_header(DType.INT8, (1 << 40,)) + bytes(MIB)),
        (FORM_CONTENT_TYPE, make_part_header("A") + make_npy_header(DType.INT8, (1,)) + bytes(5 * MIB)),
    ],
    ids=["json", "job part", "a file's header", "a file's data"],
)
def test_a_chunked_body_is_rejected_when_it_exceeds_the_limit(red, content_type, start):
    headers = {"Content-Type": content_type, "Transfer-Encoding": "chunked"}
    assert send_incomplete_request(red, "POST", "/v1/jobs", headers, start) == (413, "limit-exceeded")


@pytest.mark.parametrize(
    ("method", "path", "content_type", "start"),
    [
        ("POST", "/v1/check", "application/json", b""),
        (
            "POST",
            "/v1/jobs",
            FORM_CONTENT_TYPE,
            make_part_header("A") + make_npy_header(DType.INT8, (3 * MIB,)) + bytes(2 * MIB),
        ),
    ],
    ids=["before its first byte", "within a file"],
)
def test_a_stalled_body_times_out(red, method, path, content_type, start):
    headers = {"Content-Type": content_type, "Transfer-Encoding": "chunked"}
    assert send_incomplete_request(red, method, path, headers, start) == (408, "timeout")


def test_a_slow_body_does_not_time_out(red):
    def yield_slowly():
        for chunk in b'{"spec"', b": ", json.dumps(DOUBLE_SPEC).encode(), b"}":
            time.sleep(0.6)
            yield chunk

    assert red.post("/v1/check", content=yield_slowly()).status_code == 200


def test_one_key_cannot_occupy_the_whole_process_pool():
    async def run_blue_while_red_saturates_the_pool():
        process_pool = ProcessPool(timeout_s=600)
        endless = [
            asyncio.create_task(process_pool.run_function("red", signal.pause)) for _ in range(2 * MAX_PROCESSES)
        ]
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(process_pool.run_function("blue", os.getpid), 60)
        finally:
            for task in endless:
                task.cancel()
            await asyncio.gather(*endless, return_exceptions=True)

    assert asyncio.run(run_blue_while_red_saturates_the_pool()) != os.getpid()


def test_the_spec_is_measured_in_bytes(red):
    spec = DOUBLE_SPEC + " #" + "é" * ((4096 - len(DOUBLE_SPEC) - 2) // 2)
    red.run_job(spec, {"A": [1]})
    assert "4 KiB" in assert_problem(red.post_job(spec + "!", {"A": [1]}), 413, "limit-exceeded")["message"]


def test_inputs_and_outputs_count_together(red):
    red.run_job(inputs={"A": {"fill": 1}}, sizes={"n": MIB // 2})
    assert_problem(red.post_job(inputs={"A": {"fill": 1}}, sizes={"n": MIB // 2 + 1}), 413, "limit-exceeded")
    assert_problem(red.post_job("A: i8[n]; B[i, j] = A[i] * A[j]", {"A": [0] * 3000}), 413, "limit-exceeded")


def test_nesting_depth_and_rank_are_limited(red):
    assert_problem(red.post_job("A: f32[n]; B = " + "-" * 300 + "A", {"A": [1]}), 422, "limit-exceeded")
    assert_problem(red.post_job("A: f32[1, 1, 1, 1, 1, 1, 1, 1, 1]; B = A", {"A": {"fill": 1}}), 422, "limit-exceeded")


def test_batch_limits_apply_to_the_expanded_matrix(red):
    def make_batch(count, inputs):
        matrix = {"timeout_s": list(range(1, count + 1))}
        return red.post("/v1/batches", json={"jobs": [{"spec": DOUBLE_SPEC, "inputs": inputs}] * 2, "matrix": matrix})

    assert "8 jobs" in assert_problem(make_batch(5, {"A": [1]}), 413, "limit-exceeded")["message"]
    assert "/v1/blobs" in assert_problem(make_batch(4, {"A": [0] * 100_000}), 413, "limit-exceeded")["hint"]


def test_unfinished_jobs_are_limited_per_key(red, blue):
    with red.occupy_device():
        *accepted, rejected = (red.post_job(inputs={"A": [1]}, headers={}) for _ in range(8))
        assert_problem(rejected, 429, "limit-exceeded")
        assert int(rejected.headers["retry-after"]) > 0
        assert blue.post_job(inputs={"A": [1]}, headers={}).status_code == 202
    assert red.get(accepted[-1].headers["location"], headers=WAIT_HEADERS).json()["status"] == "succeeded"


def test_a_large_output_expires_before_its_job(red):
    job = red.run_job(inputs={"A": {"fill": 1}}, sizes={"n": 400_000})
    url = job["outputs"]["B"]["url"]
    wait_until(lambda: red.get(url).status_code != 200, interval_s=0.3)
    assert_problem(red.get(url), 410, "expired")
    assert red.get(f"/v1/jobs/{job['id']}").json() == job


def test_a_compressed_body_is_rejected(red):
    assert_problem(red.post("/v1/jobs", content=b"\x1f\x8b", headers={"Content-Encoding": "gzip"}), 415, "bad-request")


def test_responses_without_a_worker_and_while_redis_is_full_or_down():
    with (
        running_redis() as redis,
        running_service(redis=redis.url, workers=0, check_timeout_s=0.01) as service,
        ApiClient(service.url) as api,
    ):
        assert_problem(api.get("/readyz"), 503, "no-device")
        assert_problem(api.post_job(inputs={"A": [1]}), 503, "no-device")
        assert api.post("/v1/check", json={"spec": DOUBLE_SPEC}).status_code == 200
        long_spec = ["X0: f32[n]", *(f"X{k + 1} = X{k} + 1" for k in range(10_000))]
        assert (
            "0.01 s"
            in assert_problem(api.post("/v1/check", json={"spec": long_spec}), 422, "limit-exceeded")["message"]
        )

        redis.client.config_set("maxmemory", 1)
        full = api.post_job(files={"A": encode_npy(np.ones(MIB, "f4"))})
        assert_problem(full, 503, "limit-exceeded")
        assert "retry-after" in full.headers

        redis.kill()
        for response in (
            api.get("/readyz"),
            api.get("/v1/jobs/x"),
            api.get("/v1/devices"),
            api.post_job(inputs={"A": [1]}),
        ):
            assert "Redis" in assert_problem(response, 503, "unavailable")["message"]
        assert (api.get("/healthz").status_code, api.get_metric("kernelpost_redis_up")) == (200, 0)

        redis.start()
        assert api.get("/v1/jobs").json()["jobs"] == []


def test_a_disconnect_discards_the_partial_upload(api):
    before = api.get_metric("kernelpost_stored_bytes")
    connection = http.client.HTTPConnection(api.base_url.host, api.base_url.port)
    start = make_part_header("A") + make_npy_header(DType.INT8, (20 * MIB,)) + bytes(10 * MIB)
    connection.request("POST", "/v1/jobs", start, {"Content-Type": FORM_CONTENT_TYPE, "Content-Length": str(20 * MIB)})
    wait_until(lambda: api.get_metric("kernelpost_stored_bytes") > before + MIB)
    connection.close()
    wait_until(lambda: api.get_metric("kernelpost_stored_bytes") < before + MIB, timeout_s=20)
