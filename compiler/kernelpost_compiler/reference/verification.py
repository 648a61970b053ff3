"""Evaluates a program, and checks a kernel's outputs against that evaluation or against the user's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.options import Precision
from kernelpost_compiler.reference.comparison import Comparison
from kernelpost_compiler.reference.conversions import widen_array
from kernelpost_compiler.reference.evaluator import Evaluator
from kernelpost_compiler.reference.faults import find_fault
from kernelpost_compiler.reference.hoisting import hoist_reductions
from kernelpost_compiler.reference.sampling import needs_sampling
from kernelpost_compiler.reference.scope import Box, iter_boxes
from kernelpost_compiler.reference.stages import iter_output_boxes
from kernelpost_compiler.reference.value import (
    Array,
    Rules,
    Value,
    find_permitted,
    make_exact,
    make_interval,
    select_values,
)
from kernelpost_compiler.reference.warning_log import WarningLog
from kernelpost_compiler.target import Target
from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic
from kernelpost_schemas.tensors.convert import convert_tensor
from kernelpost_schemas.verification import Against, Tolerance, Verification

MAX_SAMPLING_ROUNDS = 4
"""A few samples may underestimate an element's tolerance, so one that narrowly fails gets new ones this often."""
MAX_RETRIED_GROSS_MISMATCHES = 8
"""An underestimate just before a step, as in `floor` or `argmax`, gives a gross mismatch, but only a rare one."""


@np.errstate(all="ignore")
def evaluate(program: Program, inputs: Mapping[str, Array], precision: Precision = "wide") -> dict[str, Array]:
    """The outputs, with each function and each sum computed in float64 and rounded once."""
    rules = Rules(strict=precision == "strict")
    evaluator = Evaluator(_prepare_program(program, inputs, rules), inputs, rules)
    tensors = program.tensors
    outputs = {name: np.empty(evaluator.shapes[name], tensors[name].dtype.numpy) for name in program.outputs}
    for name, box, value in iter_output_boxes(evaluator, outputs):
        np.atleast_1d(outputs[name])[box] = value.best
    return outputs


@np.errstate(all="ignore")
def verify(
    program: Program,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    *,
    precision: Precision = "wide",
    against_reference: bool = True,
    expect: Mapping[str, Array] | None = None,
    tolerance: Mapping[str, Tolerance] | None = None,
    input_underflows: Mapping[str, int] | None = None,
    target: Target | None = None,
) -> tuple[Verification, list[Diagnostic]]:
    """Checks `outputs`. The diagnostics are an error for each output that fails, then the warnings and notes.

    The intervals are wider for a `target` that flushes subnormals or divides inexactly.
    Raises `DiagnosedError` if the program has a run-time fault, since the outputs then mean nothing.
    """
    rules = Rules(strict=precision == "strict", fast=precision == "fast", bounds=True)
    if target is not None:
        rules = replace(rules, subnormals=target.subnormals, exact_division=target.exact_division)
    comparisons: dict[str, Comparison] = {}
    log, tensors = WarningLog(), program.tensors
    program = _prepare_program(program, inputs, rules) if against_reference else hoist_reductions(program)
    checker = _OutputChecker(program, inputs, outputs, tolerance or {})
    if against_reference:
        for name, count in (input_underflows or {}).items():
            log.add("underflow", f"the input `{name}`", tensors[name].dtype, tensors[name].span, count)
        comparisons = checker.compare_with_reference(rules, log)
    for name, comparison in checker.compare_with_expectations(rules, expect or {}).items():
        if comparison.mismatch_count or name not in comparisons or not comparisons[name].mismatch_count:
            comparisons[name] = comparison
    errors = [comparison.make_mismatch_error() for comparison in comparisons.values() if comparison.mismatch_count]
    unchecked = [each.make_unchecked_diagnostic() for each in comparisons.values() if each.unchecked_count]
    errors += [diagnostic for diagnostic in unchecked if diagnostic.severity == "error"]
    notes = [diagnostic for diagnostic in unchecked if diagnostic.severity != "error"]
    reports = {name: comparison.make_report() for name, comparison in comparisons.items()}
    return Verification(passed=not errors, outputs=reports), errors + log.make_diagnostics() + notes


def _prepare_program(program: Program, inputs: Mapping[str, Array], rules: Rules) -> Program:
    """The program with its reductions hoisted. Raises `DiagnosedError` if it has a run-time fault."""
    hoisted = hoist_reductions(program)
    # The hoisted program is quicker to search, but only the original has the user's positions and no false faults.
    if (hoisted is program or find_fault(hoisted, inputs, rules)) and (fault := find_fault(program, inputs, rules)):
        raise DiagnosedError(fault)
    return hoisted


class _OutputChecker:
    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        tolerances: Mapping[str, Tolerance],
    ) -> None:
        self._program, self._tensors = program, program.tensors
        self._inputs, self._outputs, self._tolerances = inputs, outputs, tolerances

    def compare_with_reference(self, rules: Rules, log: WarningLog) -> dict[str, Comparison]:
        return self._compare([*self._program.outputs], "reference", rules, lambda comparison, box, value: value, log)

    def compare_with_expectations(self, rules: Rules, expect: Mapping[str, Array]) -> dict[str, Comparison]:
        """The program is evaluated only for floats that are not equal, to find how far apart they may be."""
        expected = {
            name: np.atleast_1d(convert_tensor(name, array, self._tensors[name].dtype, allow_overflow=True).array)
            for name, array in expect.items()
        }
        comparisons = {name: self._make_comparison(name, "expect") for name in expect}
        for name, comparison in comparisons.items():
            for box in iter_boxes(self._outputs[name].shape):
                comparison.add_box(box, make_exact(widen_array(expected[name][box], comparison.tensor.dtype)))

        def get_permitted(comparison: Comparison, box: Box, value: Value) -> Value:
            """The interval where it contains the expected element too, and otherwise that element alone."""
            best = widen_array(expected[comparison.tensor.name][box], comparison.tensor.dtype)
            # An element that equals the expected one is checked, however wide its interval is.
            is_equal = (comparison.get_actual(box) == best) | (np.isnan(comparison.get_actual(box)) & np.isnan(best))
            is_plausible = find_permitted(value, best) & ~(is_equal & ~np.isfinite(value.high - value.low))
            permitted = select_values(make_exact(is_plausible), value, make_exact(best))
            return make_interval(best, permitted.low, permitted.high, permitted.maybe_nan)

        inexact_names = [
            name
            for name, comparison in comparisons.items()
            if comparison.mismatch_count and comparison.tensor.dtype.is_float and comparison.tolerance is None
        ]
        return comparisons | self._compare(inexact_names, "expect", replace(rules, expectation=True), get_permitted)

    def _make_comparison(self, name: str, against: Against, previous: Comparison | None = None) -> Comparison:
        return Comparison(self._tensors[name], self._outputs[name], against, self._tolerances.get(name), previous)

    def _compare(
        self,
        names: list[str],
        against: Against,
        rules: Rules,
        get_permitted: Callable[[Comparison, Box, Value], Value],
        log: WarningLog | None = None,
    ) -> dict[str, Comparison]:
        """Compares the outputs `names`, again with new samples for as long as one fails only narrowly."""
        comparisons: dict[str, Comparison] = {}
        is_sampled = not self._tolerances.keys() >= {*names} and needs_sampling(self._program, rules)
        for seed in range(MAX_SAMPLING_ROUNDS if is_sampled else 1):
            if not names:
                break
            comparisons |= {name: self._make_comparison(name, against, comparisons.get(name)) for name in names}
            evaluator = Evaluator(
                self._program, self._inputs, rules, None if seed else log, seed if is_sampled else None
            )
            for name, box, value in iter_output_boxes(evaluator, names):
                comparison = comparisons[name]
                comparison.add_box(box, get_permitted(comparison, box, replace(value, deviations=())))
            names = [name for name in names if _may_pass_with_new_samples(comparisons[name])]
        return comparisons


def _may_pass_with_new_samples(comparison: Comparison) -> bool:
    is_marginal = comparison.gross_mismatch_count <= MAX_RETRIED_GROSS_MISMATCHES
    return comparison.mismatch_count > 0 and comparison.tolerance is None and is_marginal
