"""Batches, and checking a spec."""

import uuid
from xml.etree import ElementTree

from kernelpost_schemas.batches import Batch, BatchEntry
from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_schemas.jobs import Job
from kernelpost_schemas.verification import OutputVerification, Verification
from kernelpost_service.views import make_batch_junit
from kernelpost_testing.api import WAIT_HEADERS, assert_problem

CASE = {"spec": "A: T[n]; B = A * 2", "inputs": {"A": [100]}, "expect": {"B": [200]}}


def test_a_matrix_expands_to_named_jobs(api):
    response = api.post(
        "/v1/batches", json={**CASE, "name": "double", "matrix": {"dtype": ["f16", "i32"]}}, headers=WAIT_HEADERS
    )
    batch = response.json()
    assert (response.status_code, batch["status"], batch["counts"]) == (200, "succeeded", {"succeeded": 2})
    assert [entry["name"] for entry in batch["jobs"]] == ["double[dtype=f16]", "double[dtype=i32]"]
    assert [api.download_output(entry["job"]).dtype for entry in batch["jobs"]] == ["float16", "int32"]
    api.delete(f"/v1/jobs/{batch['jobs'][0]['job']['id']}")
    assert api.get(response.headers["location"]).json()["status"] == "failed"


def test_one_failure_fails_the_batch_and_shows_in_junit(api):
    jobs = [CASE, {**CASE, "name": "<wrong>", "expect": {"B": [201]}}]
    accepted = api.post("/v1/batches", json={"jobs": jobs, "matrix": {"dtype": ["f32"]}})
    assert accepted.status_code == 202
    url = accepted.headers["location"]
    assert api.get(url, headers=WAIT_HEADERS).json()["status"] == "failed"
    report = api.get(url, params={"format": "junit"})
    assert report.content == api.get(url, headers={"Accept": "application/xml"}).content
    passed, failed = ElementTree.fromstring(report.content).iter("testcase")
    assert (passed.find("failure"), failed.get("name")) == (None, "<wrong>[dtype=f32]")
    assert "mismatch" in failed.find("failure").text


def test_a_batch_with_an_invalid_job_queues_none(api):
    newest = api.get("/v1/jobs?limit=1").json()["jobs"]
    response = api.post("/v1/batches", json={**CASE, "matrix": {"dtype": ["f32", "int8"]}})
    assert assert_problem(response, 422, "bad-input")["message"].startswith(
        "job 1[dtype=int8]: in `expect`, `B[0]` is 200"
    )
    assert api.get("/v1/jobs?limit=1").json()["jobs"] == newest
    assert "`jobs`" in assert_problem(api.post("/v1/batches", json={"job": [CASE]}), 422, "bad-request")["hint"]


def test_resubmitting_a_large_batch_is_idempotent(api):
    body = {**CASE, "dtype": "f32", "matrix": {"timeout_s": list(range(60, 260))}}
    headers = {"Idempotency-Key": uuid.uuid4().hex, **WAIT_HEADERS}
    first, repeated = (api.post("/v1/batches", json=body, headers=headers).json() for _ in "12")
    assert (repeated["id"], repeated["counts"]) == (first["id"], {"succeeded": 200})


def test_check_describes_inputs_outputs_and_sizes(api):
    spec = "X: T[n]; W: int8[k]; Y: T[n - k + 1]; Y[i] = sum(X[i + j] * W[j] for j in range(k))"
    unbound = api.post("/v1/check", json={"spec": spec, "sizes": {"k": 3}}).json()
    assert unbound["inputs"]["X"] == {"dtype": "float32", "dims": ["n"], "shape": [None]}
    assert (unbound["sizes"], unbound["uses_dtype"]) == ({"n": None, "k": 3}, True)
    bound = api.post("/v1/check", json={"spec": spec, "dtype": "half", "sizes": {"n": 10}, "inputs": {"W": [1, 2]}})
    assert bound.json()["outputs"] == {"Y": {"dtype": "float16", "dims": ["n + 1 - k"], "shape": [9]}}


def test_check_gives_notes_and_errors_with_their_lines(api):
    checked = api.post("/v1/check", json={"spec": "A: int32[n]; B = sqrt(A)"}).json()
    assert ([entry["code"] for entry in checked["diagnostics"]], checked["uses_dtype"]) == (["int-promoted"], False)
    long_spec = ["A: f32[n]", *(f"B{k} = A + {k}" for k in range(500)), "C = sqr(A)"]
    entry = assert_problem(api.post("/v1/check", json={"spec": long_spec}), 422, "unknown-name")
    assert (entry["line"], entry["column"]) == (502, 5)


def test_a_batch_reports_unchecked_elements_in_json_and_junit():
    output = OutputVerification(elements=9, mismatches=0, unbounded=4, max_ulp=0, max_abs_error=0, max_tolerance=0.5)
    passed = Job(id="a", status="succeeded", verification=Verification(passed=True, outputs={"B": output}))
    failed = passed.model_copy(
        update={"status": "failed", "diagnostics": [make_diagnostic("error", "unverifiable", "")]}
    )
    entries = [BatchEntry(name="job", job=job) for job in (passed, failed)]
    batch = Batch(id="b", status="failed", counts={}, jobs=entries)
    assert batch.model_dump()["unchecked_elements"] == 8
    cases = ElementTree.fromstring(make_batch_junit(batch)).iter("testcase")
    for case, tag in zip(cases, ("system-out", "failure"), strict=True):
        assert case.find("properties/property").get("value") == "4"
        assert case.find(tag).text.endswith("4 unchecked of 9; max error 0, max tolerance 0.5")
