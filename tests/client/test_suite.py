"""`kernelpost test`, and the GitHub action around it."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import urllib3
import yaml

from kernelpost import transport
from kernelpost_testing.polling import wait_until

ROOT = Path(__file__).parents[2]
DOUBLE = 'spec: "A: T[n]; B = A * 2"\ndtype: float32\ninputs: {A: [1, 2]}\n'
MISSPELLED = "# A comment.\nspec: |\n  A: f32[n]\n  B = sqroot(A) % 2\ninputs: {A: [1]}\n"


def read_junit_cases(path):
    cases = ElementTree.parse(path).iter("testcase")
    return {case.get("name"): [part.tag for part in case if part.tag != "system-out"] for case in cases}


def test_the_examples_pass(cli):
    stdout = cli("test", ROOT / "examples", "--target", "opencl").stdout
    assert stdout.count("PASSED") >= len(list((ROOT / "examples").glob("*.yaml"))) > 0


def test_a_matrix_with_files_passes(cli, write_file):
    write_file("suite/small.yml", DOUBLE + "matrix: {dtype: [float16, float32]}\nexpect: {B: b.json}")
    write_file("suite/b.json", "[2, 4]")
    write_file("suite/deep/large.yaml", 'spec: "A: f32[n]; B = A * 2"\ninputs: {A: ../a.npy}\nexpect: {B: ../b.npy}')
    np.save("suite/a.npy", np.arange(20_000))
    np.save("suite/b.npy", np.arange(20_000) * 2)
    assert "3 passed" in cli("test", "suite", "--junit", "reports/junit.xml").stdout
    names = ["suite/deep/large.yaml", "suite/small.yml[dtype=float16]", "suite/small.yml[dtype=float32]"]
    assert read_junit_cases("reports/junit.xml") == {name: [] for name in names}


def test_a_failure_is_status_1_and_the_other_cases_still_run(cli, write_file):
    write_file("a.yaml", MISSPELLED)
    write_file("b.yaml", DOUBLE + "expect: {B: [2, 5]}")
    write_file("c.yaml", DOUBLE)
    stdout = cli("test", ".", "--junit", "junit.xml", status=1).stdout
    assert "--> a.yaml:4\n    | B = sqroot(A) % 2\n    |     ^^^^^^" in stdout
    assert "error[mismatch]" in stdout and "1 passed, 2 failed" in stdout and "::error" not in stdout
    assert read_junit_cases("junit.xml") == {"a.yaml": ["failure"], "b.yaml": ["failure"], "c.yaml": []}


@pytest.mark.parametrize(
    ("case", "status", "message"),
    [
        (MISSPELLED + "expect_error: unknown-name", 0, "as expected"),
        (DOUBLE + "expect: {B: [0, 0]}\nexpect_error: mismatch", 0, "as expected"),
        (MISSPELLED + "expect_error: syntax", 1, "but it failed with `unknown-name`"),
        (DOUBLE + "expect_error: mismatch", 1, "but it succeeded"),
    ],
)
def test_expect_error_requires_that_error(cli, write_file, case, status, message):
    assert message in cli("test", write_file("a.yaml", case), status=status).stdout


def test_usage_errors_exit_with_status_2(cli, write_file):
    assert "needs --baseline" in cli("test", write_file("a.yaml", DOUBLE), "--update-baseline", status=2).stderr
    result = cli("test", write_file("b.yaml", DOUBLE + "expcet: {}"), "--junit", "j.xml", status=2)
    assert "--> b.yaml:4\n  hint: did you mean `expect`?" in result.stderr
    assert read_junit_cases("j.xml") == {"b.yaml": ["error"]}


def test_a_missing_device_is_status_3_unless_a_case_failed_too(cli, write_file):
    write_file("a.yaml", DOUBLE + "device: no such device")
    write_file("b.yaml", DOUBLE)
    assert "1 passed, 1 unavailable" in cli("test", ".", "--junit", "j.xml", status=3).stdout
    assert read_junit_cases("j.xml") == {"a.yaml": ["error"], "b.yaml": []}
    write_file("c.yaml", MISSPELLED)
    cli("test", ".", status=1)


def test_a_missing_service_is_status_3_and_is_tried_for_one_case_only(cli, write_file, unreachable_url, monkeypatch):
    retry_delays = []
    monkeypatch.setattr(transport, "sleep", retry_delays.append)
    case = write_file("a.yaml", DOUBLE + f"matrix: {{timeout_s: {list(range(1, 51))}}}")
    stdout = cli("test", case, "--url", unreachable_url, "--jobs", 1, status=3).stdout
    assert stdout.count("no service answers") == 1 and "50 unavailable" in stdout
    assert len(retry_delays) == 4


def test_github_gets_annotations_and_a_summary(cli, write_file):
    write_file("k/a,b.yaml", MISSPELLED + "name: <b>|x")
    summary = write_file("summary.md", "earlier\n")
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary), "GITHUB_WORKSPACE": str(Path.cwd())}
    stdout = cli("test", Path("k").resolve(), status=1, env=github).stdout
    (annotation,) = [line for line in stdout.splitlines() if line.startswith("::")]
    assert annotation.startswith("::error file=k/a%2Cb.yaml,line=4,title=")
    assert "%0A    | B = sqroot(A) %25 2%0A" in annotation
    assert summary.read_text().startswith("earlier\n### Kernelpost: 1 failed")
    assert r"\<b\>\|x | failed |" in summary.read_text()


def test_the_actions_last_step_runs_a_suite(service, write_file, tmp_path):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = {name: definition.get("default") for name, definition in action["inputs"].items()}
    inputs |= {"url": service.url, "paths": "my cases\n\n$(b).yaml\n", "junit": "j.xml"}
    step = action["runs"]["steps"][-1]
    variables = {name: inputs[value.strip("${ }").removeprefix("inputs.")] for name, value in step["env"].items()}
    write_file("my cases/a.yaml", DOUBLE)
    write_file("$(b).yaml", DOUBLE)
    write_file("kernelpost/bin/kernelpost", f'#!/bin/sh\nexec "{sys.executable}" -P -m kernelpost "$@"').chmod(0o755)
    environment = {**os.environ, **variables, "RUNNER_TEMP": str(tmp_path)}
    subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=environment, check=True)
    assert read_junit_cases("j.xml") == {"my cases/a.yaml": [], "$(b).yaml": []}


def test_an_interrupt_cancels_the_job_in_flight_and_starts_no_other(client, service, write_file):
    def get_newest_job_ids():
        return [job["id"] for job in urllib3.request("GET", f"{service.url}/v1/jobs").json()["jobs"]][:1]

    spec = "N: int64[n]; S[i] = sum(k ^ (k >> 3) for k in range(N[i]))"
    case = write_file("a.yaml", f'spec: "{spec}"\ninputs: {{N: [{2**62}]}}\nmatrix: {{timeout_s: [60, 61]}}')
    initial_ids = get_newest_job_ids()
    command = [sys.executable, "-m", "kernelpost", "test", case, "--jobs", "1"]
    # A test run in the background ignores SIGINT, and the child process would inherit that.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until(lambda: get_newest_job_ids() != initial_ids)
        (job_id,) = get_newest_job_ids()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert client.job(job_id, wait_s=20).status == "cancelled"
    assert get_newest_job_ids() == [job_id]
