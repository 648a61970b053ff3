"""The `tune` option: a coordinate-descent search over a plan's tuning parameters.

A candidate replaces the best one only if it is measurably faster and its outputs are correct.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelpost_compiler import reference
from kernelpost_schemas.benchmark import Tuning
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_workers.buffer_pool import POISON_BYTE, BufferPool
from kernelpost_workers.compile_cache import CompileCache, LoweredProgram
from kernelpost_workers.devices.base import CompileError, LaunchRefusedError
from kernelpost_workers.job_types import JobInput, ProgressCallback
from kernelpost_workers.loaded_plan import RunResult
from kernelpost_workers.timing.sampling import SamplingPolicy, collect_samples

log = logging.getLogger(__name__)

_POLICY = SamplingPolicy(warm_up_s=0.005, min_duration_s=0.02, max_duration_s=0.08, min_samples=3)
_TIMEOUT_FRACTION = 1 / 3
"""The part of the job's `timeout_s` that the search may use."""
_MAX_TIME_RATIO = 0.97
"""A candidate must take less than this fraction of the best time. A smaller gain is within the measurement noise."""


class _Trial(NamedTuple):
    parameters: dict[str, int]
    lowered: LoweredProgram
    median_ms: float


class Tuner:
    """One search, for one job."""

    def __init__(
        self, compile_cache: CompileCache, pool: BufferPool, job: JobInput, report_progress: ProgressCallback
    ) -> None:
        self._compile_cache, self._pool, self._job, self._report_progress = compile_cache, pool, job, report_progress
        self._timed_count, self._rejected_count = 0, 0

    def search_parameters(self) -> Tuning | None:
        """Return the best parameters, or None if the spec faults on these inputs, which the job's run then reports."""
        start_time = time.monotonic()
        deadline = start_time + _TIMEOUT_FRACTION * self._job.request.timeout_s
        default, self._default_result = self._run_trial({}, self._lower_candidate({}))
        if self._default_result.fault:
            return None
        self._best, self._timed_count = default, 1
        seen_plans = {_get_plan_key(default.lowered)}
        longest_trial_s = time.monotonic() - start_time
        for parameters in self._generate_candidates():
            if (trial_start_time := time.monotonic()) + longest_trial_s > deadline:
                break
            try:
                lowered = self._lower_candidate(parameters)
                if (plan_key := _get_plan_key(lowered)) not in seen_plans:
                    seen_plans.add(plan_key)
                    self._evaluate_candidate(parameters, lowered)
            except (DiagnosedError, CompileError, LaunchRefusedError) as error:
                log.info("The tuning candidate %s cannot run: %s", parameters, error)
                self._rejected_count += 1
            longest_trial_s = max(longest_trial_s, time.monotonic() - trial_start_time)

        return Tuning(
            knobs=self._omit_default_values(default.lowered),
            default_ms=default.median_ms if self._best.parameters else self._best.median_ms,
            best_ms=self._best.median_ms,
            candidates=self._timed_count,
            rejected=self._rejected_count,
        )

    def _omit_default_values(self, default: LoweredProgram) -> dict[str, int]:
        """Return the best parameters without those that have their `default` value, unless that changes the plan."""
        default_values = {name: parameter.value for name, parameter in default.plan.tuning_parameters.items()}
        changed = {name: value for name, value in self._best.parameters.items() if default_values.get(name) != value}
        is_same_plan = _get_plan_key(self._lower_candidate(changed)) == _get_plan_key(self._best.lowered)
        return changed if is_same_plan else self._best.parameters

    def _generate_candidates(self) -> Iterator[dict[str, int]]:
        """Yield the stored tuning, then vary one parameter of the best candidate at a time until none improves it."""
        yield dict(self._job.tuning)
        previous_best = None
        while previous_best != self._best.parameters:
            previous_best = self._best.parameters
            for name, parameter in self._best.lowered.plan.tuning_parameters.items():
                for value in parameter.candidates:
                    yield {**self._best.parameters, name: value}

    def _evaluate_candidate(self, parameters: dict[str, int], lowered: LoweredProgram) -> None:
        """Time a candidate, and make it the best one if it is faster and correct."""
        trial, result = self._run_trial(parameters, lowered)
        self._timed_count += 1
        if trial.median_ms < _MAX_TIME_RATIO * self._best.median_ms:
            # Time the best candidate again, in case the machine was under more load during its first trial.
            repeated_best, _ = self._run_trial(self._best.parameters, self._best.lowered)
            self._best = min(self._best, repeated_best, key=lambda trial: trial.median_ms)
        if trial.median_ms < _MAX_TIME_RATIO * self._best.median_ms:
            if self._is_correct(lowered, result):
                self._best = trial
            else:
                log.error("The tuning candidate %s gave wrong results", parameters)
                self._rejected_count += 1
        detail = f"candidate {self._timed_count}: {trial.median_ms:.4g} ms, best {self._best.median_ms:.4g} ms"
        self._report_progress("tune", detail)

    def _is_correct(self, lowered: LoweredProgram, result: RunResult) -> bool:
        """Return whether `result` equals the default plan's bit for bit, or else passes verification."""
        if result.fault:
            return False
        default_outputs = self._default_result.outputs
        if all(array.tobytes() == default_outputs[name].tobytes() for name, array in result.outputs.items()):
            return True
        verification, _ = reference.verify(
            lowered.program,
            self._job.inputs,
            result.outputs,
            precision=self._job.request.precision,
            against_reference=True,
            target=self._pool.device.target,
        )
        return verification.passed

    def _lower_candidate(self, parameters: Mapping[str, int]) -> LoweredProgram:
        job = self._job
        lowered, _ = self._compile_cache.lower_request(self._pool.device, job.request, job.shapes, parameters)
        return lowered

    def _run_trial(self, parameters: dict[str, int], lowered: LoweredProgram) -> tuple[_Trial, RunResult]:
        """Run a candidate once for its outputs, then repeatedly for its median time."""
        with self._compile_cache.load_plan(self._pool, lowered.plan) as loaded_plan:
            # Reused buffers hold the previous candidate's outputs, which would hide elements that this one omits.
            loaded_plan.fill_buffers(POISON_BYTE)
            result = loaded_plan.run_with_inputs(self._job.inputs)
            return _Trial(parameters, lowered, collect_samples(loaded_plan.time_kernels, _POLICY).median), result


def _get_plan_key(lowered: LoweredProgram) -> tuple[object, ...]:
    """Return a value that is equal for candidates that execute the same code with the same launches."""
    return lowered.plan.source, lowered.plan.launches
