"""Turns a definition into a stage, inferring its extents or checking them against its declaration.

Invariant: the stage has the declared dtype and shape, where those are given.
"""

import ast
from typing import NamedTuple

from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.conversions import as_term, convert_to_declared_type
from kernelpost_compiler.frontend.errors import format_count, map_collecting_errors
from kernelpost_compiler.frontend.evaluator import Evaluator
from kernelpost_compiler.frontend.sizes import Shape
from kernelpost_compiler.frontend.statements import AUTO, Definition
from kernelpost_compiler.frontend.values import Term, Trait, Value, check_rank
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import Stage
from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_error
from kernelpost_schemas.dtypes import DType


class DeclaredType(NamedTuple):
    """The dtype and shape in a tensor's declaration."""

    dtype: DType | None
    """None for `auto`, which declares the shape alone."""
    shape: Shape


def _apply_declared_dtype(builder: ProgramBuilder, name: str, value: Value, declared: DeclaredType | None) -> Term:
    """Return `value` in the declared dtype of the tensor `name`, or in its own type if none is declared."""
    if declared and declared.dtype:
        return convert_to_declared_type(builder, value, declared.dtype, name)
    return as_term(builder, value)


def build_indexed_stage(
    evaluator: Evaluator, definition: Definition, indices: list[ast.Name], declared: DeclaredType | None
) -> Stage:
    """Return the stage for `name[indices] = value`."""
    builder, scope, name = evaluator.builder, evaluator.scope, definition.name
    check_rank(len(indices), definition.span)
    if declared and len(declared.shape) != len(indices):
        axis_count = format_count(len(declared.shape), "axis", "axes")
        index_count = format_count(len(indices), "index", "indices")
        hint = f"a declaration has a dim for each index, as in `{name}: {declared.dtype or AUTO}[n]` for `{name}[i]`"
        message = f"`{name}` is declared with {axis_count}, but has {index_count}"
        raise make_error("shape-mismatch", message, definition.span, hint)
    for node in indices:
        if node.id in scope.variables:
            hint = "use two, and compare them: `D[i, j] = A[i] if i == j else 0`"
            message = f"the index `{node.id}` stands twice on the left"
            raise make_error("syntax", message, builder.source.get_span(node), hint)
        scope.add_index_variable(node, node.id)
    value = evaluator.evaluate_value(definition.value)
    if definition.value in evaluator.non_scalar_terms:
        raise _make_non_scalar_error(evaluator, definition)
    term = _apply_declared_dtype(builder, name, value, declared)
    shape = (
        declared.shape
        if declared
        else tuple(map_collecting_errors(lambda node: _infer_index_extent(evaluator, name, node), indices))
    )
    return Stage(
        name, term.dtype, shape, tuple(node.id for node in indices), term.get_element(()), span=definition.span
    )


def _make_non_scalar_error(evaluator: Evaluator, definition: Definition) -> DiagnosedError:
    """Return the error for an indexed definition whose value is not a scalar, at the subexpression that causes it."""
    node: ast.AST = definition.value
    while not isinstance(node, ast.Subscript):
        inner = next((child for child in ast.iter_child_nodes(node) if child in evaluator.non_scalar_terms), None)
        if inner is None:
            break
        node = inner
    non_scalar = evaluator.non_scalar_terms[node]
    message = f"an indexed definition gives one element, but {evaluator.builder.describe_shape(non_scalar)}"
    hint = f"give it an index for each axis, or define `{definition.name}` as a whole, with no indices"
    return make_error("shape-mismatch", message, non_scalar.span, hint)


def _infer_index_extent(evaluator: Evaluator, name: str, node: ast.Name) -> Poly:
    """Return the extent of the index variable `node`: that of the axes that it indexes directly, which must agree."""
    sizes, source = evaluator.builder.sizes, evaluator.source
    constraints = evaluator.extent_constraints[node.id]
    dims = [str(next(iter(evaluator.extent_constraints[axis]), ("extent",))[0]) for axis in evaluator.scope.variables]
    hint = f"declare the shape first: `{name}: {AUTO}[{', '.join(dims)}]`"
    if not constraints:
        message = f"nothing gives `{node.id}` an extent: it indexes no axis on its own, outside a branch"
        raise make_error("shape-mismatch", message, source.get_span(node), hint)
    extent, first_span = constraints[0]
    for other_extent, span in constraints:
        if not sizes.may_be_equal(extent, other_extent):
            other_use = f"{sizes.format_extent(other_extent)} in `{source.get_text(span)}`"
            first_use = f"{sizes.format_extent(extent)} in `{source.get_text(first_span)}`"
            message = f"`{node.id}` runs over {first_use}, but over {other_use}"
            raise make_error("shape-mismatch", message, span, f"if that is meant, {hint}")
    return extent


def build_whole_tensor_stage(
    evaluator: Evaluator, name: str, value: Value, declared: DeclaredType | None, span: Span
) -> Stage:
    """Return the stage for `name = value`. A scalar that reads no tensor is broadcast to the declared shape."""
    builder = evaluator.builder
    term = _apply_declared_dtype(builder, name, value, declared)
    shape = declared.shape if declared else term.shape
    is_constant_fill = not term.shape and Trait.READS_DATA not in term.traits
    if not is_constant_fill and (
        term.rank != len(shape) or not all(map(builder.sizes.may_be_equal, shape, term.shape, strict=True))
    ):
        expected = f"with shape {builder.sizes.format_shape(shape)}" if shape else "as a scalar"
        dims = f"[{', '.join(map(str, term.shape))}]" if term.shape else ""
        message = f"`{name}` is declared {expected}, but {builder.describe_shape(term)}"
        declared_dtype = declared.dtype if declared else None
        raise make_error(
            "shape-mismatch", message, term.span, f"declare it as `{name}: {declared_dtype or AUTO}{dims}`"
        )
    builder.check_shape(shape, span)
    if builder.stages and term.stored_tensor is builder.stages[-1] and term.stored_tensor.name.startswith(f"{name}."):
        body = builder.stages.pop().body  # in `Y = sum(X)`, the stage `Y.sum` becomes `Y` itself
    else:
        body = term.get_element(builder.get_axis_position(term.rank))
    return Stage(name, term.dtype, shape, builder.get_axis_names(len(shape)), body, span=span)
