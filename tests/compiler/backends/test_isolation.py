"""Code outside `backends/` never tests which device it has."""

import ast
from pathlib import Path

import kernelpost_compiler

PACKAGE = Path(kernelpost_compiler.__file__).parent
DEVICE_ATTRIBUTES = {"language", "kind", "arch", "platform", "is_pocl"}


def find_device_tests(source):
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and node.attr in DEVICE_ATTRIBUTES
        if ast.unparse(node.value).endswith("target")
    ]


def test_device_tests_are_recognized():
    assert find_device_tests("lowering.target.kind == 'gpu' and reduction.kind") == ["lowering.target.kind"]


def test_shared_code_has_no_device_tests():
    paths = [
        path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in ("backends", "reference")
    ]
    assert len(paths) > 50
    assert {path.name: tests for path in paths if (tests := find_device_tests(path.read_text()))} == {}
