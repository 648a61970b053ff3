"""Runs the reference on a spec body whose inputs are declared from arrays."""

import numpy as np

from kernelpost_compiler import frontend, reference

f16, f32, f64 = np.float16, np.float32, np.float64
i8, i32, i64 = np.int8, np.int32, np.int64
inf, nan = np.inf, np.nan


def make_normal(*shape, dtype=f32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def make_whole_numbers(*shape, dtype=f32, seed=0):
    """Small whole numbers, whose sums are exact."""
    return np.random.default_rng([seed, *shape]).integers(-9, 10, shape).astype(dtype)


def declare_inputs(body, inputs):
    """The spec, with a first line that declares each input as it is."""
    types = [f"{name}: {a.dtype.name}{list(a.shape) if a.shape else ''}" for name, a in inputs.items()]
    return "; ".join(types) + "\n" + body


def make_program(body, inputs):
    return frontend.check(declare_inputs(body, inputs), shapes={name: array.shape for name, array in inputs.items()})


def evaluate(body, precision="wide", **inputs):
    """The reference's `Y`."""
    return reference.evaluate(make_program(body, inputs), inputs, precision)["Y"]


def verify(body, inputs, actual, **options):
    """What `verify` says of a kernel that gave `actual` for `Y`: that output's figures, and the diagnostics."""
    checked = make_program(body, inputs)
    actual = np.asarray(actual).astype(checked.tensors["Y"].dtype.numpy)
    verification, diagnostics = reference.verify(checked, inputs, {"Y": actual}, **options)
    assert verification.passed == all(diagnostic.severity != "error" for diagnostic in diagnostics)
    return verification.outputs["Y"], diagnostics


def is_accepted(body, inputs, actual, **options):
    return not verify(body, inputs, actual, **options)[0].mismatches


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
