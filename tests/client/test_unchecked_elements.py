"""The count of unchecked elements, and `unverifiable`, in every report of a verdict.

The jobs are real. Most tests replace the verification as the client receives it, so that the exact text of a report
does not depend on the reference evaluator.
"""

import json
import pickle
from xml.etree import ElementTree

import pytest

import kernelpost
from kernelpost.transport import Transport
from kernelpost_schemas.batches import Batch
from kernelpost_schemas.diagnostics import make_diagnostic
from kernelpost_schemas.jobs import Job
from kernelpost_schemas.verification import OutputVerification, Verification

SPEC = "A: f32[n]; B = A * 2"
CASE = f'# A comment.\nspec: "{SPEC}"\ninputs: {{A: [1, 2]}}\n'
DETAILS = "`B`: 0 mismatched and 1,200 unchecked of 5,000; max error 0.25, max tolerance 0.5"


@pytest.fixture
def override_verification(monkeypatch):
    """Return a function that gives each succeeded job 1,200 unchecked elements, and optionally an error."""
    request_model = Transport.request_model

    def override(error_code=None, max_tolerance=0.5):
        output = OutputVerification(
            elements=5000, mismatches=0, unbounded=1200, max_ulp=3, max_abs_error=0.25, max_tolerance=max_tolerance
        )

        def request_modified_model(*arguments, **options):
            model = request_model(*arguments, **options)
            for job in [entry.job for entry in model.jobs] if isinstance(model, Batch) else [model]:
                if isinstance(job, Job) and job.status == "succeeded":
                    job.verification = Verification(passed=not error_code, outputs={"B": output})
                    if error_code:
                        job.status, job.diagnostics = "failed", [make_diagnostic("error", error_code, "no bound")]
            return model

        monkeypatch.setattr(Transport, "request_model", request_modified_model)

    return override


def run_on_github(cli, write_file, status):
    """Run `CASE`, and returns standard output, the one annotation, the step summary and the JUnit test case."""
    summary = write_file("summary.md", "")
    environment = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}
    stdout = cli("test", write_file("a.yaml", CASE), "--junit", "junit.xml", env=environment, status=status).stdout
    (annotation,) = (line for line in stdout.splitlines() if line.startswith("::"))
    return stdout, annotation, summary.read_text(), ElementTree.parse("junit.xml").find(".//testcase")


def test_results_and_batches_have_the_count(client, override_verification):
    assert client.run(SPEC, {"A": [1]}, verify=True).unchecked_elements == 0
    override_verification()
    result = client.run(SPEC, {"A": [1]})
    assert result.unchecked_elements == 1200 and "1,200 unchecked elements" in repr(result)
    batch = client.run_batch([{"spec": SPEC, "inputs": {"A": [1]}}] * 2)
    assert batch.unchecked_elements == 2400 and "2,400 unchecked elements" in repr(batch)


@pytest.mark.parametrize(("max_tolerance", "cell"), [(0.5, "0.5"), (None, "-")])
def test_run_prints_the_count_and_the_tolerance(cli, override_verification, max_tolerance, cell):
    override_verification(max_tolerance=max_tolerance)
    lines = cli("run", "-", "-i", "A=[1]", input=SPEC).stdout.splitlines()
    assert lines[0].endswith("1,200 unchecked elements")
    assert ["B", "reference", "0", "1,200", "3", "0.25", cell] in map(str.split, lines)


def test_a_passed_case_reports_the_count_everywhere(cli, write_file, override_verification):
    override_verification()
    stdout, annotation, summary, junit_case = run_on_github(cli, write_file, status=0)
    assert f"PASSED  a.yaml  1,200 unchecked elements\n  {DETAILS}" in stdout
    assert "1 passed, 1,200 unchecked elements in" in stdout
    assert annotation.startswith("::warning file=a.yaml,line=2,") and annotation.endswith(DETAILS)
    assert "1 passed, 1,200 unchecked elements" in summary and "| a.yaml | passed | 1,200 |" in summary
    assert junit_case.find("properties/property").attrib == {"name": "unchecked_elements", "value": "1200"}
    assert junit_case.find("system-out").text == DETAILS


def test_an_unverifiable_case_fails(cli, write_file, override_verification):
    override_verification("unverifiable")
    stdout, annotation, summary, junit_case = run_on_github(cli, write_file, status=1)
    assert "FAILED  a.yaml  1,200 unchecked elements\nerror[unverifiable]" in stdout
    assert annotation.startswith("::error ") and annotation.endswith(DETAILS)
    assert "| a.yaml | failed | 1,200 |" in summary
    assert junit_case.find("failure").text.endswith(DETAILS)
    assert "as expected" in cli("test", write_file("b.yaml", CASE + "expect_error: unverifiable")).stdout


def test_an_unverifiable_job_keeps_its_outputs(cli, client, write_file, override_verification):
    override_verification("unverifiable")
    with pytest.raises(kernelpost.JobError) as caught:
        client.run(SPEC, {"A": [1]})
    assert (caught.value.code, caught.value.result.outputs["B"].tolist()) == ("unverifiable", [2])
    assert str(pickle.loads(pickle.dumps(caught.value))).endswith(DETAILS)
    output_file = write_file("b.json", "")
    assert "1,200 unchecked" in cli("run", "-", "-i", "A=[1]", "-o", f"B={output_file}", input=SPEC, status=1).stdout
    assert json.loads(output_file.read_text()) == [2]


def test_the_counts_of_the_real_reference_evaluator_are_reported(cli, client, write_file):
    # For a tiny A, the divisor may be zero within the accuracy of `exp`, so that element has no error bound.
    spec = "A: f32[n]; B = 1 / (exp(A) - 1)"
    cases = f'spec: "{spec}"\nmatrix:\n  inputs.A: [[1e-9, 1, 2], [1e-9, 1e-9, 2]]'
    stdout = cli("test", write_file("a.yaml", cases), status=1).stdout
    assert "1 passed, 1 failed, 3 unchecked elements" in stdout
    assert "error[unverifiable]" in stdout and "max tolerance" in stdout
    with pytest.raises(kernelpost.JobError) as caught:
        client.run(spec, {"A": [1e-9, 1e-9, 2]}, verify=True)
    assert (caught.value.code, caught.value.result.unchecked_elements) == ("unverifiable", 2)
    assert caught.value.result.outputs["B"][2] == pytest.approx(0.156518, rel=1e-5)
