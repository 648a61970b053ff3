"""Mutation test: `verify` and `expect` pass a kernel's real result, and fail every mutant that is materially wrong."""

import re

import ml_dtypes
import numpy as np
import pytest

from kernelpost_compiler import frontend, reference
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.request import JobRequest
from kernelpost_schemas.tensors.generate import generate_tensor
from tests.support.specs import EXAMPLES

MAX_COMPILED_STAGES = 16
"""A deeper program takes PoCL many seconds to compile, so the reference's result stands for the kernel's."""
NORMAL = {"random": "normal"}
POSITIVE = {"random": "uniform", "low": 0, "high": 1}
LAYERS = {
    "norm": "layer_norm({x}) @ W{n} * 0.036",
    "residual": "{x} + gelu(rms_norm({x}) @ W{n} * 0.036) @ W{n}.T * 0.036",
    "attention": "{x} + softmax(layer_norm({x}) @ W{n} @ layer_norm({x}).T * 0.0013, axis=1) @ layer_norm({x})",
}


def make_stack(layer, depth, dtype):
    lines = ["x0: T[4, 768]", *(f"W{n}: T[768, 768]" for n in range(depth))]
    lines += [f"x{n + 1} = {LAYERS[layer].format(x=f'x{n}', n=n)}" for n in range(depth)]
    names = ["x0", *(f"W{n}" for n in range(depth))]
    inputs = {name: NORMAL | {"seed": seed} for seed, name in enumerate(names)}
    return {"spec": "\n".join(lines), "dtype": dtype, "inputs": inputs}


def iter_requests():
    for name, case in EXAMPLES.items():
        fields = {field: case[field] for field in ("spec", "sizes", "inputs") if field in case}
        if "inputs" in case and "expect_error" not in case:
            for dtype in case.get("matrix", {}).get("dtype", [case.get("dtype")]):
                yield pytest.param(fields | {"dtype": dtype}, id=f"{name}-{dtype}")
    for body in ("sum(X)", "sum(X, axis=0)", "sum(sin(X), axis=1)", "cumsum(X, axis=1)", "X @ X.T", "var(X, axis=1)"):
        for data in (NORMAL, POSITIVE):
            request = {"spec": f"X: float32[3, 100003]; Y = {body}", "inputs": {"X": data}}
            yield pytest.param(request, id=f"{body}-{data['random']}")
    for depth in range(1, 13):
        yield pytest.param(make_stack("norm", depth, "float32"), id=f"norm-{depth}-float32")
    for layer, dtype in [
        ("norm", "float16"),
        ("residual", "float32"),
        ("residual", "bfloat16"),
        ("attention", "float32"),
    ]:
        yield pytest.param(make_stack(layer, 12, dtype), id=f"{layer}-12-{dtype}")


def make_inputs(request):
    explicit = {name: value for name, value in request.inputs.items() if isinstance(value, list | int | float)}
    shapes = {name: np.shape(value) for name, value in explicit.items()}
    program = frontend.check(request.spec, dtype=request.dtype, sizes=request.sizes, shapes=shapes)
    return program, {
        tensor.name: np.asarray(explicit[tensor.name], np.float64).astype(tensor.dtype.numpy)
        if tensor.name in explicit
        else generate_tensor(
            tensor.name, request.inputs[tensor.name], tensor.dtype, program.evaluate_shape(tensor)
        ).array
        for tensor in program.inputs
    }


def iter_mutants(request, program, inputs, outputs, rng):
    """Yields a description and the outputs of each mutant."""
    float_inputs = [tensor.name for tensor in program.inputs if tensor.dtype.is_float and inputs[tensor.name].ndim]
    for name in rng.choice(float_inputs, min(len(float_inputs), 1)):
        array, truncated = inputs[name], inputs[name].copy()
        truncated[..., -1 - array.shape[-1] // 200 :] = 0
        yield f"{name} without its tail", reference.evaluate(program, inputs | {name: truncated})
        yield f"{name} transposed", reference.evaluate(program, inputs | {name: array.T.reshape(array.shape)})
    edits = {r"axis=-?1": lambda match: "axis=0", r"(?<![\w.])\d+\.\d+": lambda match: repr(float(match[0]) * 1.003)}
    for pattern, edit in edits.items():
        for match in rng.permutation([*re.finditer(pattern, request.spec)])[:1]:
            spec = request.spec[: match.start()] + edit(match) + request.spec[match.end() :]
            try:
                shapes = {name: array.shape for name, array in inputs.items()}
                mutant = frontend.check(spec, dtype=request.dtype, sizes=request.sizes, shapes=shapes)
            except DiagnosedError:
                continue
            yield f"{match[0]} changed", reference.evaluate(mutant, inputs)
    for name, array in outputs.items():
        wrong, index = array.copy(), rng.choice(np.flatnonzero(np.isfinite(array)))
        wrong.flat[index] += 1.3 * get_threshold(array).flat[index]
        yield f"one element of {name}", outputs | {name: wrong}


def get_threshold(correct):
    """The error at each element beyond which a result must fail: 0.1% of the RMS, or 4 ULPs in a narrow type."""
    if not DType(correct.dtype.name).is_float:
        return np.full(correct.shape, 0.8)
    values = correct.astype(np.float64)
    rms = np.sqrt(np.mean(np.square(values[np.isfinite(values)])))
    if correct.itemsize >= 4:
        return np.full(correct.shape, 1e-3 * rms)
    return 4 * float(ml_dtypes.finfo(correct.dtype).eps) * 2 ** np.floor(np.log2(np.maximum(rms, np.abs(values))))


@pytest.mark.parametrize("fields", [*iter_requests()])
def test_every_materially_wrong_mutant_fails(opencl, fields):
    request = JobRequest(**fields)
    program, inputs = make_inputs(request)
    if len(program.stages) <= MAX_COMPILED_STAGES:
        outputs = opencl.run(request.spec, inputs, dtype=request.dtype, sizes=request.sizes)
    else:
        outputs = reference.evaluate(program, inputs)
    verification, diagnostics = reference.verify(program, inputs, outputs)
    assert verification.passed, diagnostics
    assert not any(report.unbounded for report in verification.outputs.values())

    caught_count = 0
    for index, (description, mutant) in enumerate(
        iter_mutants(request, program, inputs, outputs, np.random.default_rng(0))
    ):
        if any(mutant[name].shape != array.shape for name, array in outputs.items()):
            continue
        errors = {name: np.abs(mutant[name].astype(np.float64) - array) for name, array in outputs.items()}
        if any((errors[name] > get_threshold(array)).any() for name, array in outputs.items()):
            if index % 2:
                verification, _ = reference.verify(program, inputs, outputs, against_reference=False, expect=mutant)
            else:
                verification, _ = reference.verify(program, inputs, mutant)
            assert not verification.passed, description
            caught_count += 1
    assert caught_count
