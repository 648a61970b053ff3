"""The regression check. Its rules are tested with scripted timings, and its files with real jobs and wide margins."""

import json
from pathlib import Path

import pytest

from kernelpost.suite import regression_check

CASE = 'spec: "A: f32[n]; B = A * 2"\ninputs: {A: [1, 2]}\n'
BASELINE_OPTION = ("--baseline", "baseline.json")


@pytest.fixture(autouse=True)
def reduce_round_counts(monkeypatch):
    monkeypatch.setattr(regression_check, "FASTEST_ROUND_COUNT", 1)
    monkeypatch.setattr(regression_check, "MAX_ROUNDS", 3)
    monkeypatch.setattr(regression_check, "_ROUND_INTERVAL_S", 0)


def write_baseline(client, min_ms, noise=0):
    entries = {f"{device.target}: {device.name}": {"min_ms": min_ms, "noise": noise} for device in client.devices()}
    Path("baseline.json").write_text(json.dumps({"version": 1, "cases": {"a.yaml": entries}}))


@pytest.fixture
def scripted_rounds_ms(monkeypatch):
    """Return a list from which each round pops its time, instead of measuring it on a device."""
    remaining_ms = []
    monkeypatch.setattr(
        regression_check,
        "_time_one_round",
        lambda _runner, timed_case: timed_case.rounds_ms.append(remaining_ms.pop(0)),
    )
    return remaining_ms


@pytest.mark.parametrize(
    ("rounds", "recorded"),
    [
        pytest.param([1.0, 1.01, 0.99, 1.02, 1.0], "1 ms, noise 2%", id="stable timings"),
        pytest.param([2.0, 1.0, 2.1, 1.02, 5.0, 1.01, 1.05, 1.0], "1.01 ms, noise 4%", id="until five agree"),
        pytest.param([0.5, 1.0, 1.0, 1.1, 1.3, 2, 2, 2, 2], "1 ms, noise 30%", id="one fast outlier"),
    ],
)
def test_recorded_time_and_noise(cli, write_file, monkeypatch, scripted_rounds_ms, rounds, recorded):
    monkeypatch.setattr(regression_check, "FASTEST_ROUND_COUNT", 5)
    monkeypatch.setattr(regression_check, "MAX_ROUNDS", 9)
    scripted_rounds_ms += rounds
    assert (
        f"recorded {recorded}" in cli("test", write_file("a.yaml", CASE), *BASELINE_OPTION, "--update-baseline").stdout
    )
    assert not scripted_rounds_ms


@pytest.mark.parametrize(
    ("noise", "rounds", "status"),
    [
        pytest.param(0, [1.09], 0, id="within 10%"),
        pytest.param(0, [0.5], 0, id="faster"),
        pytest.param(0, [1.11] * 3, 1, id="over 10%"),
        pytest.param(0, [3, 2, 1], 0, id="temporary load"),
        pytest.param(0, [3, 1.5, 9], 1, id="load does not hide a slowdown"),
        pytest.param(0.3, [1.25], 0, id="within the noise"),
        pytest.param(0.3, [1.5] * 3, 1, id="over the noise"),
    ],
)
def test_verdicts_against_one_millisecond(cli, client, write_file, scripted_rounds_ms, noise, rounds, status):
    scripted_rounds_ms += rounds
    write_baseline(client, 1, noise)
    cli("test", write_file("a.yaml", CASE), *BASELINE_OPTION, status=status)
    assert not scripted_rounds_ms


def test_real_timings_are_compared(cli, client, write_file):
    write_file("a.yaml", CASE)
    write_baseline(client, 1e4)
    assert "against 1e+04 ms" in cli("test", "a.yaml", *BASELINE_OPTION).stdout
    write_baseline(client, 1e-9)
    original_text = Path("baseline.json").read_text()
    assert "error[slower]" in cli("test", "a.yaml", *BASELINE_OPTION, status=1).stdout
    assert Path("baseline.json").read_text() == original_text


def test_an_update_records_passed_cases_and_keeps_other_entries(cli, write_file, monkeypatch):
    other_device = {"cuda: Another GPU": {"min_ms": 1.0, "noise": 0.0}}
    write_file(
        "baseline.json",
        "\ufeff" + json.dumps({"version": 1, "cases": {"k/a.yaml": other_device, "b.yaml": other_device}}),
    )
    write_file("k/a.yaml", CASE)
    write_file("k/untimed.yaml", CASE + "benchmark: no")
    write_file("k/compiled.yaml", CASE + "run: no\ntarget: opencl")
    assert "has no entry for this case" in cli("test", "k", *BASELINE_OPTION, status=1).stdout

    write_file("k/wrong.yaml", CASE + "expect: {B: [0, 0]}")
    monkeypatch.chdir("k")
    cli("test", ".", "--baseline", "../baseline.json", "--update-baseline", status=1)
    cases = json.loads(Path("../baseline.json").read_text())["cases"]
    assert set(cases) == {"k/a.yaml", "b.yaml"} and cases["b.yaml"] == other_device
    assert cases["k/a.yaml"].pop("cuda: Another GPU")["min_ms"] == 1
    (entry,) = cases["k/a.yaml"].values()
    assert entry["min_ms"] > 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2, "timings": []}', "has format 2"),
        ("<<<<<<< HEAD", "is not a baseline"),
        ('{"name": "some other file"}', "`version` is required"),
        ('{"version": 1, "cases": {"a": {"d": {"min_ms": NaN, "noise": 0}}}}', "min_ms"),
    ],
)
def test_an_unreadable_baseline_is_not_overwritten(cli, write_file, content, message):
    path = write_file("baseline.json", content)
    assert message in cli("test", write_file("a.yaml", CASE), *BASELINE_OPTION, "--update-baseline", status=2).stderr
    assert path.read_text() == content


def test_a_missing_baseline_is_a_usage_error(cli, write_file):
    assert "--update-baseline" in cli("test", write_file("a.yaml", CASE), *BASELINE_OPTION, status=2).stderr
