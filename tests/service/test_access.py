"""API keys, and the `Host` and `Origin` checks of a service without keys."""

import json

import pytest
from pydantic import ValidationError

from kernelpost_service.settings import ServiceSettings
from kernelpost_testing.api import WAIT_HEADERS, ApiClient, assert_problem
from kernelpost_testing.polling import wait_until
from tests.support.tensors import encode_npy


@pytest.mark.parametrize(
    "authorization", [None, "Bearer", "Bearer red-secre", "Bearer red:red-secret", "Basic red-secret"]
)
def test_every_route_requires_a_key(keyed_service, authorization):
    with ApiClient(keyed_service.url) as api:
        api.headers.update({"Authorization": authorization} if authorization else {})
        for path, operations in api.get("/openapi.json").json()["paths"].items():
            for method in operations if path not in ("/healthz", "/readyz") else ():
                response = api.request(method, path)
                assert_problem(response, 401, "unauthorized")
                assert response.headers["www-authenticate"] == "Bearer"


def test_health_checks_and_pages_are_public(keyed_service):
    with ApiClient(keyed_service.url) as api:
        for path in "/", "/healthz", "/readyz", "/docs", "/docs/assets/swagger-ui.css", "/playground/catalog.json":
            assert api.get(path, headers={"Host": "kernels.example"}).status_code == 200, path


def test_jobs_batches_and_blobs_are_isolated_by_key(keyed_service, red, blue):
    blob = red.upload_blob(encode_npy([4.0]))
    job = red.run_job(inputs={"A": blob})
    url = f"/v1/jobs/{job['id']}"
    batch = red.post("/v1/batches", json={"spec": "B = 1"}, headers=WAIT_HEADERS).headers["location"]
    for path in url, url + "/events", url + "/outputs/B", batch, f"/v1/blobs/{blob['blob']}":
        assert_problem(blue.get(path), 404, "not-found")
    assert_problem(blue.post(url + "/cancel"), 404, "not-found")
    assert_problem(blue.delete(url), 404, "not-found")
    assert_problem(blue.post_job(inputs={"A": blob}), 404, "bad-input")
    assert job["id"] not in blue.get("/v1/jobs").text
    with ApiClient(keyed_service.url, "red-spare") as same_name:
        assert same_name.get(url).json() == job


def test_idempotency_keys_are_scoped_to_their_owner(red, blue):
    headers = {"Idempotency-Key": "shared", **WAIT_HEADERS}
    assert (
        red.run_job(inputs={"A": [1]}, headers=headers)["id"] != blue.run_job(inputs={"A": [1]}, headers=headers)["id"]
    )


def test_the_log_names_the_job_and_the_key_but_no_secret(keyed_service, red):
    job_id = red.run_job(inputs={"A": [1]})["id"]

    def get_request_log_lines():
        lines = (json.loads(line) for line in keyed_service.command.log.splitlines() if job_id in line)
        return [line for line in lines if line["message"] == "request"]

    (line,) = wait_until(get_request_log_lines)
    assert (line["job"], line["key"], line["status"]) == (job_id, "red", 200)
    assert "red-secret" not in keyed_service.command.log + keyed_service.command.output + red.get("/metrics").text


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:8000"])
def test_without_keys_loopback_names_are_served(api, host):
    assert api.get("/v1/jobs", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Host": "127.0.0.1.other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "["},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
    ],
)
def test_without_keys_cross_site_requests_are_rejected(api, headers):
    assert_problem(api.get("/v1/jobs", headers=headers), 403, "forbidden")


@pytest.mark.parametrize(
    "fields",
    [
        {"host": "0.0.0.0"},
        {"host": "", "api_keys": " , "},
        {"api_keys": "hunter2"},
        {"api_keys": "a:hunter2,b:hunter2"},
    ],
)
def test_unsafe_settings_are_rejected_without_revealing_a_secret(fields, monkeypatch):
    monkeypatch.delenv("KERNELPOST_API_KEYS", raising=False)
    with pytest.raises(ValidationError, match="KERNELPOST_API_KEYS") as error_info:
        ServiceSettings(**fields)
    assert "hunter2" not in str(error_info.value)
