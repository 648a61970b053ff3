"""A backend can add templates, including ones that span several stages, without changes to shared code."""

from dataclasses import replace

import numpy as np
import pytest

from kernelpost_compiler import pipeline
from kernelpost_compiler.backends.selection import select_backend
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue
from kernelpost_compiler.ir.poly import unflatten_index
from kernelpost_compiler.ir.tensor import Reduce
from kernelpost_compiler.ir.walk import find_reads
from kernelpost_compiler.schedule.context import PatternMatch
from kernelpost_compiler.schedule.fusion import RowSpace
from kernelpost_testing.targets import GPU
from tests.compiler.programs import get_template_names, lower_spec

GATED = "X: f32[m, k]; G: f32[k, n]; U: f32[k, n]; A = X @ G; B = X @ U; Y = A * B; Z = Y + 1"
SIZES = {"m": 9, "k": 24, "n": 16}


def emit_one_block_per_element(group, lowering):
    """The emitter evaluates `group.producers` wherever the root reads them."""
    emitter, rows = Emitter(lowering, "gated", group), RowSpace.of(group.stages, lowering.sizes)
    emit_epilogue(emitter, rows, unflatten_index(emitter.emit_block_index(), rows.shape), 1)
    emitter.finish_kernel(lowering.sizes.count_elements(rows.shape))
    return True


def match_gated_products(program, lowering):
    reductions = {stage.name: stage for stage in program.stages if isinstance(stage.body, Reduce)}
    for stage in program.stages:
        producers = tuple(reductions[read.tensor] for read in find_reads(stage.body) if read.tensor in reductions)
        if len(producers) == 2:
            yield PatternMatch(producers, stage, lambda group: emit_one_block_per_element(group, lowering))


@pytest.fixture
def override_backend(monkeypatch):
    def override(**fields):
        monkeypatch.setattr(pipeline, "select_backend", lambda *args: replace(select_backend(*args), **fields))

    return override


def test_pattern_and_its_epilogue_become_one_correct_kernel(backend, override_backend):
    override_backend(pattern_matchers=[match_gated_products])
    spec = f"{GATED}; return Y, Z"
    plan = lower_spec(spec, backend.target, sizes=SIZES, trace=True)
    assert get_template_names(plan) == ["gated"]
    assert len(plan.allocations) == 5, "the producers must not be stored"
    random = np.random.default_rng(0)
    x, g, u = (random.integers(-4, 5, shape) for shape in [(9, 24), (24, 16), (24, 16)])
    outputs = backend.run(spec, {"X": x, "G": g, "U": u})
    np.testing.assert_array_equal(outputs["Z"], (x @ g) * (x @ u) + 1)


@pytest.mark.parametrize("ending", ["return Z, A", "S = A.T; return Z, S"])
def test_pattern_is_ignored_if_a_producer_is_used_outside_it(override_backend, ending):
    override_backend(pattern_matchers=[match_gated_products])
    assert "gated" not in get_template_names(lower_spec(f"{GATED}; {ending}", GPU, sizes=SIZES))


def test_first_accepting_template_is_used(override_backend):
    override_backend(templates=[lambda group, lowering: False, emit_one_block_per_element])
    assert get_template_names(lower_spec("X: f32[n]; Y = X + 1", GPU, sizes={"n": 8})) == ["gated"]


def test_group_that_every_template_declines_is_an_error(override_backend):
    override_backend(templates=[lambda group, lowering: False])
    with pytest.raises(AssertionError, match="declined the stages"):
        lower_spec("X: f32[n]; Y = X + 1", GPU, sizes={"n": 8})
