"""Runs every example in docs/language.md and docs/numerics.md with the reference evaluator and on each device."""

import json
import math
import re

import numpy as np
import pytest

from kernelpost_compiler.frontend import DIRECTIVES, FUNCTION_NAMES, get_declared_inputs
from kernelpost_compiler.ir.ops import OPS
from kernelpost_schemas.diagnostics import DiagnosedError
from tests.support.specs import MANUAL, MANUAL_SPECS, NUMERICS, NUMERICS_SPECS, evaluate_spec, get_errors

parametrize_examples = pytest.mark.parametrize(
    "spec", MANUAL_SPECS + NUMERICS_SPECS, ids=lambda spec: spec.splitlines()[-1].split()[0]
)


def parse_annotations(spec):
    """Return the inputs, expected outputs, job options and expected error that the comments in `spec` give."""
    assignments = re.findall(r"^(\w+).*?# = ([^#\n]*)", spec, re.MULTILINE)
    values = {name: eval(text, {"inf": math.inf, "nan": math.nan}) for name, text in assignments}
    inputs = {tensor.name: values.pop(tensor.name) for tensor in get_declared_inputs(spec, None)}
    options = re.search(r"# job: (.*)", spec)
    return (
        inputs,
        values,
        json.loads(options[1]) if options else {},
        next(iter(find_expected_diagnostics(spec, "error")), None),
    )


def find_expected_diagnostics(spec, severity):
    """Return the code and line of each `# error: code` or `# warning: code` comment with this `severity`."""
    return [(match[1], spec[: match.start()].count("\n") + 1) for match in re.finditer(rf"# {severity}: (.*)", spec)]


def assert_outputs_equal(actual, expected):
    np.testing.assert_equal({name: array.tolist() for name, array in actual.items()}, expected)


@parametrize_examples
def test_example_with_the_reference_evaluator(spec):
    inputs, outputs, options, failure = parse_annotations(spec)
    if failure:
        with pytest.raises(DiagnosedError) as caught:
            evaluate_spec(spec, inputs, **options)
        assert [(diagnostic.code, diagnostic.line) for diagnostic in caught.value.diagnostics] == [failure]
    else:
        assert_outputs_equal(evaluate_spec(spec, inputs, **options), outputs)


@parametrize_examples
def test_example_on_a_device(device, spec):
    inputs, outputs, options, failure = parse_annotations(spec)
    if failure:
        diagnostic = device.run_expecting_error(spec, inputs, **options)
        assert (diagnostic.code, diagnostic.line) == failure
        return
    outcome = device.run_job(spec, inputs, verify=True, **options)
    assert not outcome.failed, outcome.diagnostics
    assert_outputs_equal(outcome.outputs, outputs)
    if spec in NUMERICS_SPECS:
        warnings = [diagnostic for diagnostic in outcome.diagnostics if diagnostic.severity == "warning"]
        assert [
            (warning.code, warning.line) for warning in warnings if warning.code != "device-accuracy"
        ] == find_expected_diagnostics(spec, "warning")


def test_documented_accuracy_matches_the_operation_table():
    rows = re.findall(r"^\| (`.*) \| (\d+) \|$", NUMERICS, re.MULTILINE)
    documented_ulps = {name: int(ulps) for names, ulps in rows for name in re.findall(r"\w+", names)}
    assert documented_ulps == {op.name: op.ulps for op in OPS.values() if op.ulps}


def test_documented_hint_matches_the_actual_hint():
    assert f"``{get_errors(MANUAL_SPECS[-1])[0].hint}``" in MANUAL


def test_every_function_and_directive_is_documented():
    assert [name for name in (*FUNCTION_NAMES, *DIRECTIVES) if not re.search(rf"[`.]{name}[`(]", MANUAL)] == []
