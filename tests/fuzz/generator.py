"""Generates a random, well-typed job from a seed."""

import ast
from collections.abc import Iterable

from tests.fuzz.case import Case
from tests.fuzz.indexed import define_convolution, define_indexed, define_matmul
from tests.fuzz.spec_builder import SpecBuilder
from tests.fuzz.whole_tensor import define_whole_tensor

STATEMENT_WEIGHTS = {define_whole_tensor: 10, define_indexed: 9, define_matmul: 1.2, define_convolution: 0.5}


def generate_case(seed: int, scale: float = 1) -> Case:
    """`scale` multiplies the maximum iteration count of one statement."""
    builder = SpecBuilder(seed, scale)
    for _ in range(builder.choose_option({1: 3, 2: 4, 3: 3, 4: 1, 6: 0.5})):
        builder.choose_option(STATEMENT_WEIGHTS)(builder)
    lines = builder.declarations + builder.statements
    if builder.draw_bool(0.4):
        outputs = [tensor.name for tensor in builder.defined_tensors[:-1] if builder.draw_bool(0.7)] + [
            builder.defined_tensors[-1].name
        ]
        lines.append(f"return {', '.join(outputs)}")
    options = {
        "dtype": builder.float_dtype,
        "precision": builder.choose_option({"wide": 2, "strict": 1}),
        "f16": builder.choose_option({"auto": 3, "native": 1, "promote": 2, "software": 2}),
    }
    if builder.draw_bool(0.25):
        options["tuning"] = seed
    return remove_unused_declarations(Case("\n".join(lines), builder.inputs, dict(builder.sizes), options))


def remove_unused_declarations(case: Case) -> Case:
    """Return `case` without the inputs and sizes that no statement uses."""
    statements = ast.parse(case.spec).body
    declared = {
        statement: statement.target.id
        for statement in statements
        if isinstance(statement, ast.AnnAssign) and not statement.value
    }
    used = _collect_names(statement for statement in statements if statement not in declared)
    kept = [statement for statement in statements if statement not in declared or declared[statement] in used]
    inputs = {name: array for name, array in case.inputs.items() if name in used}
    sizes = {name: size for name, size in case.sizes.items() if name in _collect_names(kept)}
    return Case("\n".join(map(ast.unparse, kept)), inputs, sizes, case.options)


def _collect_names(statements: Iterable[ast.stmt]) -> set[str]:
    return {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
