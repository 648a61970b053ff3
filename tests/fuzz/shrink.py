"""Reduces a failing case to a smaller one that fails in the same way."""

import ast
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kernelpost_compiler import frontend
from kernelpost_schemas.diagnostics import DiagnosedError
from tests.fuzz.case import Case
from tests.fuzz.generator import remove_unused_declarations


def shrink_case(case: Case, still_fails: Callable[[Case], bool], timeout_s: float) -> Case:
    """Apply simplifications that preserve `still_fails`, until none does or `timeout_s` has passed."""
    deadline, start_index = time.monotonic() + timeout_s, 0
    while time.monotonic() < deadline:
        for index, candidate in enumerate(_iterate_simplifications(case)):
            if time.monotonic() > deadline:
                return case
            if index >= start_index and (candidate := _truncate_inputs(candidate)) and still_fails(candidate):
                case, start_index = candidate, index
                break
        else:
            if not start_index:
                return case
            start_index = 0
    return case


def _iterate_simplifications(case: Case) -> Iterator[Case]:
    """Yield variants of `case` with fewer statements, a simpler expression, a smaller size or one option less."""
    lines = case.spec.splitlines()
    for end in range(len(case.inputs) + 1, len(lines)):
        yield replace(case, spec="\n".join(lines[:end]))
    for index in reversed(range(len(case.inputs), len(lines))):
        yield replace(case, spec="\n".join(lines[:index] + lines[index + 1 :]))
    tree = ast.parse(case.spec)
    for index, node in enumerate(ast.walk(tree)):
        for operand in _get_operands(node):
            clone = copy.deepcopy(tree)
            yield replace(case, spec=ast.unparse(_NodeReplacer(list(ast.walk(clone))[index], operand).visit(clone)))
    for name, size in case.sizes.items():
        for smaller_size in sorted({1, 2, 16, 17, size // 2}):
            if smaller_size < size:
                yield replace(case, sizes=case.sizes | {name: smaller_size})
    for option in case.options.keys() - {"dtype"}:
        yield replace(case, options={name: value for name, value in case.options.items() if name != option})


def _get_operands(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return node.args
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.IfExp | ast.BoolOp | ast.Compare):
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return []


class _NodeReplacer(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self.old, self.new = old, new

    def visit(self, node: ast.AST) -> ast.AST:
        return self.new if node is self.old else self.generic_visit(node)


def _truncate_inputs(case: Case) -> Case | None:
    """Return `case` with its inputs sliced to their declared shapes, or None if its spec is invalid."""
    case = remove_unused_declarations(case)
    try:
        program = frontend.check(case.spec, dtype=case.options["dtype"], sizes=case.sizes)
        shapes = {tensor.name: program.evaluate_shape(tensor) for tensor in program.inputs}
        inputs = {name: np.array(case.inputs[name][tuple(map(slice, shape))]) for name, shape in shapes.items()}
    except DiagnosedError, KeyError, IndexError:
        return None
    return replace(case, inputs=inputs)
