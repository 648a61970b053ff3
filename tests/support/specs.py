"""Helpers that check a spec and run it with the reference evaluator, without a device."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import ArrayLike

from kernelpost_compiler import frontend, reference
from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.ir.tensor_verify import verify_program
from kernelpost_compiler.options import Precision
from kernelpost_schemas import yaml_text
from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.convert import Array

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    path.stem: yaml_text.parse_first_document(path.read_bytes()) for path in sorted(ROOT.glob("examples/*.yaml"))
}
MANUAL = (ROOT / "docs" / "language.md").read_text(encoding="utf-8")
NUMERICS = (ROOT / "docs" / "numerics.md").read_text(encoding="utf-8")
MANUAL_SPECS, NUMERICS_SPECS = (re.findall(r"```python\n(.*?)```", page, re.DOTALL) for page in (MANUAL, NUMERICS))


def check_spec(
    spec: str, dtype: str | None = None, sizes: Mapping[str, int] | None = None, **shapes: tuple[int, ...]
) -> Program:
    """Type-check `spec`, and return its program after running the IR verifier on it."""
    program = frontend.check(spec, dtype=dtype and DType(dtype), sizes=sizes or {}, shapes=shapes)
    verify_program(program)
    return program


def get_errors(
    spec: str, dtype: str | None = None, sizes: Mapping[str, int] | None = None, **shapes: tuple[int, ...]
) -> tuple[Diagnostic, ...]:
    """Return the diagnostics of `spec`, which must be invalid."""
    with pytest.raises(DiagnosedError) as raised:
        check_spec(spec, dtype, sizes, **shapes)
    assert raised.value.diagnostics
    return raised.value.diagnostics


def evaluate_spec(
    spec: str,
    inputs: Mapping[str, ArrayLike],
    dtype: str | None = None,
    sizes: Mapping[str, int] | None = None,
    precision: Precision = "wide",
) -> dict[str, Array]:
    """Return the reference evaluator's outputs by name. Inputs are cast to their declared dtypes."""
    program = check_spec(spec, dtype, sizes, **{name: np.shape(values) for name, values in inputs.items()})
    frontend.require_bound_sizes(program)
    arrays = {tensor.name: np.asarray(inputs[tensor.name], tensor.dtype.numpy) for tensor in program.inputs}
    outputs = reference.evaluate(program, arrays, precision)
    assert all(outputs[name].shape == program.evaluate_shape(program.tensors[name]) for name in outputs)
    return outputs
