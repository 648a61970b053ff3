"""The `tune` option."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from kernelpost_workers import compile_cache
from kernelpost_workers.timing import tuning
from kernelpost_workers.timing.sampling import SampleSummary

SUM = "A: f32[n]; total = sum(A)"


@pytest.fixture
def timed_plans(monkeypatch):
    """Limit the tuner to five candidates, and time the second distinct plan at 1 ms and all others at 2 ms.

    The fixture's value is the list of distinct `(source, launches)` pairs, in the order in which they were timed.
    """
    plan_keys = []
    generate_candidates = tuning.Tuner._generate_candidates

    def collect_fake_samples(time_kernels, policy):
        plan = time_kernels.__self__.plan
        if (plan_key := (plan.source, plan.launches)) not in plan_keys:
            plan_keys.append(plan_key)
        time_ms = 1 if plan_keys.index(plan_key) == 1 else 2
        return SampleSummary(time_ms, time_ms, 0, 5)

    monkeypatch.setattr(tuning, "collect_samples", collect_fake_samples)
    monkeypatch.setattr(tuning, "_TIMEOUT_FRACTION", 1)
    monkeypatch.setattr(
        tuning.Tuner, "_generate_candidates", lambda self: itertools.islice(generate_candidates(self), 5)
    )
    return plan_keys


def test_tuning_keeps_the_fastest_candidate_and_later_jobs_can_use_it(device, timed_plans):
    inputs, events = {"A": np.arange(200_000) % 7}, []
    outcome = device.run_job(SUM, inputs, tune=True, artifacts=True, progress=lambda *event: events.append(event))
    assert outcome.outputs["total"] == inputs["A"].sum()
    result = outcome.tuning
    assert result.knobs and (result.default_ms, result.best_ms, result.rejected) == (2, 1, 0)
    assert len([phase for phase, detail in events if phase == "tune"]) == result.candidates
    assert device.run_job(SUM, inputs, tuning=result.knobs, artifacts=True).artifacts.source == timed_plans[1][0]


def test_a_fast_candidate_with_wrong_outputs_is_rejected(opencl, timed_plans, monkeypatch):
    lower_program = compile_cache.lower_program

    def lower_candidates_without_launches(program, target, options):
        plan = lower_program(program, target, options)
        return replace(plan, launches=()) if options.tuning else plan

    monkeypatch.setattr(compile_cache, "lower_program", lower_candidates_without_launches)
    outcome = opencl.run_job(SUM, {"A": np.ones(200_001)}, tune=True)
    assert (outcome.tuning.knobs, outcome.tuning.rejected) == ({}, 1) and outcome.outputs["total"] == 200_001


def test_tuning_stays_within_its_time_limit(opencl):
    assert opencl.run_job(SUM, {"A": np.ones(200_000)}, tune=True, timeout_s=0.01).tuning.candidates == 1


def test_tuning_a_job_that_faults_reports_the_fault(opencl):
    assert opencl.run_expecting_error("A: i32[n]; B = 1 // A", {"A": [0]}, tune=True).code == "division-by-zero"
