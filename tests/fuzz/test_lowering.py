"""Lowers random specs for several targets without a device, at sizes too large to run."""

import math
import os
import random
from dataclasses import replace

import pytest

from kernelpost_compiler import frontend
from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
from kernelpost_compiler.options import Options
from kernelpost_compiler.pipeline import lower_program
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_testing.targets import CPU
from tests.fuzz.generator import generate_case

SEED_COUNT = int(os.environ.get("LOWERING_SEEDS", "150"))
TARGETS = {
    "sm_90": replace(make_cuda_target(90), compute_units=132, shared_bytes=227 * 1024),
    "OpenCL GPU": replace(make_cuda_target(75), language="opencl", arch=0, max_threads=256, parameter_bytes=1024),
    "many cores": replace(CPU, compute_units=64, vector_bytes=32),
}


@pytest.mark.parametrize("name", TARGETS)
def test_passes_keep_the_ir_valid_and_launches_within_limits(name: str) -> None:
    target, lowered_count = TARGETS[name], 0
    for seed in range(SEED_COUNT):
        case, choose = generate_case(seed, 0.002), random.Random(seed).choice
        sizes = {size: choose((value, 2, 8, 96, 1021, 4096, 2**16, 1_000_003)) for size, value in case.sizes.items()}
        try:
            program = frontend.check(case.spec, dtype=case.options["dtype"], sizes=sizes)
            if any(math.prod(program.evaluate_shape(tensor)) > 2**33 for tensor in program.tensors.values()):
                continue
            plan = lower_program(program, target, Options(precision=case.options["precision"], trace=True))
        except DiagnosedError:  # the new sizes conflict, or exceed the schedule's limits
            continue
        except Exception as error:
            error.add_note(f"seed {seed}, sizes {sizes}\n{case.spec}")
            raise
        lowered_count += 1
        for launch in plan.launches:
            assert all(0 < extent <= limit for extent, limit in zip(launch.grid, target.max_grid, strict=True)), seed
            assert math.prod(launch.block) <= target.max_threads, seed
            assert launch.shared_bytes <= target.shared_bytes, seed
    assert lowered_count > SEED_COUNT // 3
