"""The OpenAPI document, `/docs`, `/metrics` and the examples in docs/api.md."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpost_testing.api import WAIT_HEADERS, assert_problem


def test_docs_load_nothing_from_another_host(api):
    page = api.get("/docs").text
    addresses = re.findall(r'(?:src|href)="(.*?)"', page)
    assert len(addresses) >= 2
    assert "://" not in page
    assert all(api.get(address).status_code == 200 for address in addresses)


def test_every_reference_in_the_document_resolves(api):
    response = api.get("/openapi.json")
    assert (
        set(re.findall(r'"#/components/schemas/(.*?)"', response.text))
        <= response.json()["components"]["schemas"].keys()
    )


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/batches", "/v1/check"])
def test_the_examples_work(api, path):
    examples = api.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    compiles_cuda = api.get("/v1/devices").json()["compiles_cuda"]
    for example in (example["value"] for example in examples["examples"].values()):
        if compiles_cuda or example.get("target") != "cuda":
            response = api.post(path, json=example, headers=WAIT_HEADERS)
            assert (response.status_code, response.json().get("status", "succeeded")) == (200, "succeeded"), (
                response.text
            )


def test_responses_to_fuzzed_requests_conform_to_the_document(service, tmp_path):
    # A well-formed request may still hold a wrong spec, or ask for a device that is not there (503).
    # A 500 still fails the test, because no operation documents it.
    pytest.importorskip("schemathesis")
    options = (
        "--checks all --exclude-checks positive_data_acceptance,not_a_server_error --phases fuzzing -n 10 --seed 1"
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json", *options.split()]
    run = subprocess.run([*command, "--suppress-health-check=all"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_an_unknown_path_or_method_returns_a_problem_document(api):
    assert_problem(api.get("/v1/job"), 404, "not-found")
    assert_problem(api.get("/v1/jobs/"), 404, "not-found")
    response = api.put("/v1/jobs")
    assert_problem(response, 405, "bad-request")
    assert response.headers["allow"] == "GET, POST"


def test_metrics_count_jobs_and_keep_ids_out_of_labels(api):
    ended = 'kernelpost_jobs_ended_total{status="succeeded"}'
    before = api.get_metric(ended)
    job_id = api.run_job(inputs={"A": [1]})["id"]
    api.get(f"/v1/jobs/{job_id}")
    api.get(f"/{job_id}")
    assert api.get_metric(ended) > before
    assert api.get_metric('kernelpost_http_requests_total{call="GET /v1/jobs/{job_id}",status="200"}') >= 1
    assert job_id not in api.get("/metrics").text
    assert api.get_metric("kernelpost_workers") >= 1


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_commands_in_the_api_docs_work(service, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("http://127.0.0.1:8000", service.url)
    script = script.replace("curl ", "curl -sS --fail --noproxy '*' ").replace("python ", f"{sys.executable} ")
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, text=True)
    assert output.count('"status":"succeeded"') == script.count("/v1/jobs") > 0
    assert 'tests="4" failures="0" errors="0"' in output
