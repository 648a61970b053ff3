"""Defines a fuzz case, and runs one on a device against the reference evaluator."""

import json
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelpost_compiler import frontend, reference
from kernelpost_compiler.options import Options
from kernelpost_compiler.pipeline import lower_program
from kernelpost_schemas.diagnostics import DiagnosedError
from kernelpost_schemas.tensors.convert import Array
from tests.support.kernels import DeviceHarness

FAULT_CODES = ("index-out-of-bounds", "division-by-zero", "empty-reduction")


@dataclass(frozen=True)
class Case:
    spec: str
    inputs: dict[str, Array]
    sizes: dict[str, int]
    options: dict[str, Any] = field(default_factory=dict)
    """The job's fields, and optionally `tuning`, a seed that selects the values of the tuning parameters."""

    def __str__(self) -> str:
        lines = [self.spec, f"# sizes={self.sizes} {json.dumps(self.options)}"]
        for name, array in self.inputs.items():
            values = (array.astype(np.float64) if "float" in array.dtype.name else array).ravel()
            lines.append(f"# {name} = {values[:12].tolist()}" + (" ..." if values.size > 12 else ""))
        return "\n".join(lines)


@dataclass(frozen=True)
class CaseResult:
    kind: str
    """`agreed`, `faults agreed`, or the kind of failure."""
    detail: str = ""
    element_count: int = 0
    unchecked_count: int = 0

    @property
    def failed(self) -> bool:
        return not self.kind.endswith("agreed")


def run_case(harness: DeviceHarness, case: Case) -> CaseResult:
    """Run `case` on the harness's device, and compare its outputs or its fault with the reference's."""
    options = dict(case.options)
    if options.get("f16") == "native" and not harness.target.native_half:
        options["f16"] = "auto"
    shapes = {name: array.shape for name, array in case.inputs.items()}
    try:
        program = frontend.check(case.spec, dtype=options.get("dtype"), sizes=case.sizes, shapes=shapes)
    except DiagnosedError as error:
        return CaseResult(f"rejected, {error.diagnostics[0].code}", error.diagnostics[0].message)
    precision = options.get("precision", "wide")
    if "tuning" in options:
        parameters = lower_program(
            program, harness.target, Options(precision=precision, f16=options.get("f16", "auto"))
        ).tuning_parameters
        choose = random.Random(options["tuning"]).choice
        options["tuning"] = {name: choose(parameter.candidates) for name, parameter in parameters.items()}
    outcome = harness.run_job(case.spec, case.inputs, sizes=case.sizes, **options)
    if outcome.failed:
        first_error = next(diagnostic for diagnostic in outcome.diagnostics if diagnostic.severity == "error")
        if first_error.code not in FAULT_CODES:
            return CaseResult(first_error.code, first_error.message)
        if reference.locate_fault(program, case.inputs, precision) is None:
            return CaseResult("false fault", first_error.message)
        return CaseResult("faults agreed")
    try:
        verification, diagnostics = reference.verify(program, case.inputs, outcome.outputs, precision=precision)
    except DiagnosedError as fault:
        return CaseResult("missed fault", str(fault))
    if any(report.mismatches for report in verification.outputs.values()):
        return CaseResult("mismatch", f"{diagnostics[0].message}; {diagnostics[0].hint.partition(';')[0]}")
    reports = verification.outputs.values()
    return CaseResult(
        "agreed", "", sum(report.elements for report in reports), sum(report.unbounded for report in reports)
    )
