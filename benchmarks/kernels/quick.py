"""Times workloads in this process without peers, for work on the templates. It does not need PyTorch.

python -m benchmarks.kernels.quick softmax --dtypes float16 --sizes large --parameter NAME=VALUE --dim r=64
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.kernels.cases import Case, add_selection_arguments, select_cases
from benchmarks.kernels.device_selection import select_device
from benchmarks.kernels.inputs import InputCache
from benchmarks.kernels.kernelpost_adapter import make_job
from kernelpost_compiler import reference
from kernelpost_workers.buffer_pool import BufferPool
from kernelpost_workers.compile_cache import CompileCache
from kernelpost_workers.devices import open_device
from kernelpost_workers.job_types import JobInput
from kernelpost_workers.timing.benchmark import WARM_POLICY
from kernelpost_workers.timing.sampling import collect_samples
from kernelpost_workers.timing.tuning import Tuner


def _parse_assignment(text: str) -> tuple[str, int]:
    name, value = text.split("=")
    return name, int(value)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_selection_arguments(parser)
    parser.add_argument("--parameter", action="append", type=_parse_assignment, default=[], metavar="NAME=VALUE")
    parser.add_argument("--dim", action="append", type=_parse_assignment, default=[], metavar="NAME=VALUE")
    parser.add_argument("--sweep", action="store_true", help="also time the other values of each tuning parameter")
    parser.add_argument("--tune", action="store_true", help="search for the best tuning parameters first")
    parser.add_argument("--verify", action="store_true", help="compare with the reference evaluation")
    parser.add_argument("--source", action="store_true", help="print the generated source and the launches")
    return parser.parse_args()


def _measure_job(
    cache: CompileCache, pool: BufferPool, job: JobInput, parameters: dict[str, int], options: argparse.Namespace
) -> str:
    (program, plan), lower_ms = cache.lower_request(pool.device, job.request, job.shapes, parameters)
    if options.source:
        print(plan.source, *(f"// {launch[:3]}" for launch in plan.launches), sep="\n")
    module, compile_ms = cache.compile_source(pool.device, plan.source)
    with cache.load_plan(pool, plan) as loaded_plan:
        result = loaded_plan.run_with_inputs(job.inputs)
        median_ms = collect_samples(loaded_plan.time_kernels, WARM_POLICY).median
    notes = [f"{name}={parameter.value}" for name, parameter in plan.tuning_parameters.items()]
    notes += [f"registers={kernel.registers}" for kernel in module.resources if kernel.registers]
    notes += [f"SPILLS={kernel.spill_bytes}" for kernel in module.resources if kernel.spill_bytes]
    if options.verify:
        verification, _ = reference.verify(
            program,
            job.inputs,
            result.outputs,
            precision=job.request.precision,
            against_reference=True,
            target=pool.device.target,
        )
        notes.append("verified" if verification.passed else "WRONG")
    return (
        f"{median_ms:9.4f} ms {plan.traffic_bytes / median_ms / 1e6:7.1f} GB/s "
        f"{plan.flops / median_ms / 1e6:9.1f} GFLOP/s  "
        f"lower {lower_ms:3.0f} compile {compile_ms + result.timings.deferred_compile_ms:4.0f} ms  "
        f"{len(plan.launches)} launches  {' '.join(notes)}"
    )


def _print_case(cache: CompileCache, pool: BufferPool, case: Case, job: JobInput, options: argparse.Namespace) -> None:
    parameters = dict(options.parameter)
    if options.tune and (tuning := Tuner(cache, pool, job, lambda phase, detail: None).search_parameters()):
        print(f"{case}: {tuning}")
        parameters = tuning.knobs
    print(f"{case!s:40}", _measure_job(cache, pool, job, parameters, options), flush=True)
    if options.sweep:
        (_, plan), _ = cache.lower_request(pool.device, job.request, job.shapes, parameters)
        for name, parameter in plan.tuning_parameters.items():
            for value in sorted(set(parameter.candidates) - {parameter.value}):
                measurement = _measure_job(cache, pool, job, parameters | {name: value}, options)
                print(f"{f'{name}={value}':>40}", measurement, flush=True)


def main() -> None:
    options = _parse_arguments()
    device = open_device(select_device(options.target).address)
    cache, pool = CompileCache(), BufferPool(device)
    has_failure = False
    with tempfile.TemporaryDirectory() as directory:
        input_cache = InputCache(Path(directory))
        for case in select_cases(options, device.info.kind == "gpu"):
            try:
                description = input_cache.describe_case(
                    replace(case, size_overrides=dict(options.dim)), device.info.name
                )
                _print_case(cache, pool, case, make_job(description), options)
            except Exception as error:
                has_failure = True
                print(f"{case!s:40} FAILED {error!r:.2000}")
    sys.exit(1 if has_failure else 0)


if __name__ == "__main__":
    main()
