"""Runs the fuzzer on a few seeds and tests its generator and shrinker. `python -m tests.fuzz.run` runs many seeds."""

import numpy as np
import pytest

from kernelpost_compiler import frontend, reference
from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.tensor import Apply, Program, Reduce
from kernelpost_compiler.ir.walk import iter_nodes
from kernelpost_compiler.reference import scope
from tests.fuzz.case import Case, run_case
from tests.fuzz.generator import generate_case
from tests.fuzz.shrink import shrink_case
from tests.support.kernels import DeviceHarness

SCALE = 0.02


def check_case(case: Case) -> Program:
    shapes = {name: array.shape for name, array in case.inputs.items()}
    return frontend.check(case.spec, dtype=case.options["dtype"], sizes=case.sizes, shapes=shapes)


@pytest.mark.parametrize("seed", range(20))
def test_kernels_match_the_reference(backend: DeviceHarness, seed: int) -> None:
    case = generate_case(seed, SCALE)
    result = run_case(backend, case)
    assert not result.failed, f"{result}\n{case}"


def test_generator_covers_the_language() -> None:
    stages = [stage for seed in range(600) for stage in check_case(generate_case(seed, SCALE / 10)).stages]
    nodes = list(iter_nodes(*[stage.body for stage in stages]))
    assert {node.op for node in nodes if isinstance(node, Apply)} == OPS.keys()
    assert len({node.kind for node in nodes if isinstance(node, Reduce)}) == 8
    assert {"Scan", "Scatter", "Branch", "Bitcast"} <= {type(node).__name__ for node in nodes}
    assert len({type(directive) for stage in stages for directive in stage.schedule}) == 6


def test_reference_is_independent_of_its_block_size(monkeypatch: pytest.MonkeyPatch) -> None:
    for seed in range(100):
        case = generate_case(seed, SCALE / 10)
        program, precision = check_case(case), case.options["precision"]
        if reference.locate_fault(program, case.inputs, precision) is None:
            outputs = reference.evaluate(program, case.inputs, precision)
            with monkeypatch.context() as patch:
                patch.setattr(scope, "BLOCK_SIZE", 300)
                assert reference.verify(program, case.inputs, outputs, precision=precision)[0].passed, str(case)


def test_shrinking_keeps_only_the_failing_operation() -> None:
    spec = "A: f32[n]\nB: f32[n]\nC = A * B + 1\nD = exp(tanh(A) - B) * 2\nE = sum(D) + sum(C)"
    case = Case(spec, dict.fromkeys("AB", np.ones(50, np.float32)), {"n": 50}, {"dtype": None})
    shrunk_case = shrink_case(case, lambda case: "tanh" in case.spec, timeout_s=60)
    assert (shrunk_case.spec, shrunk_case.inputs["A"].shape) == ("A: f32[n]\nD = tanh(A)", (0,))
