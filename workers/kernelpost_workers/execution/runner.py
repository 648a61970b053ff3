"""Takes one job through tuning, lowering, compilation, execution, benchmarking and verification on one device.

Every failure becomes a diagnostic of the job: `Runner.run_job` does not raise.
"""

import logging

import numpy as np

from kernelpost_compiler import reference
from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, make_diagnostic, make_error
from kernelpost_schemas.jobs import Artifacts, DeviceUsed, PrintedStage
from kernelpost_schemas.request import JobOptions
from kernelpost_workers.buffer_pool import BufferPool
from kernelpost_workers.compile_cache import CompileCache, LoweredProgram
from kernelpost_workers.devices import nvrtc, open_device
from kernelpost_workers.devices.base import (
    CompiledModule,
    CompileError,
    Compiler,
    DeviceError,
    LaunchRefusedError,
    UnavailableError,
)
from kernelpost_workers.job_types import JobInput, Outcome, ProgressCallback
from kernelpost_workers.loaded_plan import LoadedPlan
from kernelpost_workers.timing.benchmark import benchmark_plan
from kernelpost_workers.timing.roofline import Roofline
from kernelpost_workers.timing.tuning import Tuner

log = logging.getLogger(__name__)

_INTERNAL_ERROR_HINT = "this is a bug in Kernelpost; please report it with the request"
_WARM_UP_SPEC = "X: float16[n]; Y = softmax(X)"


def _ignore_progress(phase: str, detail: str) -> None:
    pass


class Runner:
    def __init__(self, address: str | None, *, pool_capacity_bytes: int | None = None) -> None:
        """Open the device at `address`. With None, the runner can only compile for CUDA.

        `pool_capacity_bytes` limits the device memory that stays allocated between jobs.
        """
        self.device = open_device(address) if address else None
        self._compile_cache = CompileCache()
        self._pool = BufferPool(self.device, pool_capacity_bytes) if self.device else None
        self._roofline = Roofline(self._compile_cache, self._pool) if self._pool else None

    def warm_up(self) -> None:
        """Run a small job, so that the first real one does not include the compiler's initialization."""
        request = JobOptions(spec=_WARM_UP_SPEC, sizes={"n": 64}, run=self.device is not None)
        self.run_job(JobInput(request=request, inputs={"X": np.zeros(64, np.float16)}))

    def run_job(self, job: JobInput, report_progress: ProgressCallback = _ignore_progress) -> Outcome:
        """Run `job`, or only compile it if its request says so. A failure is the outcome's first diagnostic."""
        outcome = Outcome()
        try:
            if job.request.run:
                self._execute_job(job, outcome, report_progress)
            else:
                self._compile_job(job, outcome, report_progress)
        except Exception as exception:
            outcome.diagnostics[:0] = diagnose_exception(exception)
            outcome.driver_failed = isinstance(exception, DeviceError)
        return outcome

    def _compile_job(self, job: JobInput, outcome: Outcome, report_progress: ProgressCallback) -> None:
        """Compile for this runner's device, or with NVRTC if the request names an architecture or another target."""
        request, device = job.request, self.device
        compiler: Compiler
        if device and not request.arch and request.target in ("auto", device.info.target):
            compiler, outcome.device = device, DeviceUsed(name=device.info.name, target=device.info.target)
        else:
            architecture = int(request.arch.removeprefix("sm_")) if request.arch else nvrtc.DEFAULT_ARCHITECTURE
            compiler = nvrtc.get_compiler(architecture)
            outcome.device = DeviceUsed(name=f"NVRTC for sm_{architecture}", target="cuda")
        self._compile_plan(compiler, self._lower_job(compiler, job, outcome), outcome, report_progress)

    def _execute_job(self, job: JobInput, outcome: Outcome, report_progress: ProgressCallback) -> None:
        """Run every phase that the request asks for, recording each result in `outcome`."""
        request, device, pool, roofline = job.request, self.device, self._pool, self._roofline
        if not (device and pool and roofline):
            raise make_error("no-device", "this worker has no device; it only compiles")
        outcome.device = DeviceUsed(name=device.info.name, target=device.info.target)
        if request.tune:
            report_progress("tune", "")
            outcome.tuning = Tuner(self._compile_cache, pool, job, report_progress).search_parameters()

        program, plan = lowered = self._lower_job(device, job, outcome)
        with pool.acquire_buffers(plan.allocations) as buffers:
            module = self._compile_plan(device, lowered, outcome, report_progress)
            loaded_plan = LoadedPlan(device, plan, module, buffers)
            report_progress("run", "")
            try:
                outputs, fault, device_timings = loaded_plan.run_with_inputs(job.inputs)
            except LaunchRefusedError as launch_error:
                if any(stage.schedule for stage in program.stages):
                    raise make_error(
                        "bad-schedule", f"the device cannot launch this schedule ({launch_error})"
                    ) from None
                raise
            timings = outcome.timings
            timings.upload_ms, timings.kernel_ms, timings.download_ms, deferred_compile_ms = device_timings
            timings.compile_ms += deferred_compile_ms
            outcome.cached &= not (deferred_compile_ms or request.tune)
            if fault:
                raise DiagnosedError(reference.locate_fault(program, job.inputs, request.precision) or fault)
            outcome.outputs = outputs
            if request.benchmark:
                report_progress("benchmark", "")
                outcome.benchmark = benchmark_plan(loaded_plan, roofline, device_timings.kernel_ms)

        if request.verify or job.expected:
            report_progress("verify", "")
            outcome.verification, diagnostics = reference.verify(
                program,
                job.inputs,
                outputs,
                precision=request.precision,
                against_reference=request.verify,
                expect=job.expected or None,
                tolerance=request.tolerance,
                input_underflows=job.underflows,
                target=device.target,
            )
            outcome.diagnostics[:0] = diagnostics

    def _lower_job(self, compiler: Compiler, job: JobInput, outcome: Outcome) -> LoweredProgram:
        """Lower the job's spec, and record the time, the compiler's notes and the artifacts in `outcome`."""
        tuning = outcome.tuning.knobs if outcome.tuning else job.tuning
        lowered, outcome.timings.lower_ms = self._compile_cache.lower_request(compiler, job.request, job.shapes, tuning)
        plan = lowered.plan
        outcome.diagnostics += plan.diagnostics
        if outcome.device:
            outcome.device.f16 = plan.f16
        if job.request.artifacts:
            stages = [PrintedStage(name=name, text=text) for name, text in plan.stages]
            outcome.artifacts = Artifacts(stages=stages, source=plan.source)
        return lowered

    def _compile_plan(
        self, compiler: Compiler, lowered: LoweredProgram, outcome: Outcome, report_progress: ProgressCallback
    ) -> CompiledModule:
        """Compile the plan's source, and record the time and the artifacts in `outcome`."""
        timings, artifacts = outcome.timings, outcome.artifacts
        if timings.lower_ms:
            report_progress("compile", "")
        try:
            module, timings.compile_ms = self._compile_cache.compile_source(compiler, lowered.plan.source)
        except CompileError as compile_error:
            if artifacts:
                artifacts.log = str(compile_error)
            raise
        outcome.cached = not (timings.lower_ms or timings.compile_ms)
        if artifacts:
            artifacts.ptx, artifacts.log, artifacts.kernels = module.ptx, module.log, list(module.resources)
        return module


def diagnose_exception(exception: Exception) -> tuple[Diagnostic, ...]:
    """Return the diagnostics that report `exception` to the user. Log its traceback if it is an internal error."""
    match exception:
        case DiagnosedError():
            return exception.diagnostics
        case UnavailableError():
            return (make_diagnostic("error", "no-device", str(exception)),)
        case MemoryError():
            return (make_diagnostic("error", "limit-exceeded", "the job needs more memory than the worker has"),)
        case CompileError():
            message = "the device's compiler rejected the generated code"
        case LaunchRefusedError():
            message = f"the device refused to launch the generated code ({exception})"
        case DeviceError():
            message = f"the device failed while it ran the job ({exception})"
        case _:
            message = f"the worker failed with {type(exception).__name__}"
    log.error(message, exc_info=exception)
    return (make_diagnostic("error", "internal", message, hint=_INTERNAL_ERROR_HINT),)
