"""Checks a spec's statements in order, and builds the program.

Invariant: checking continues after an invalid statement, so that all independent errors are reported together.
"""

import ast
from dataclasses import replace

from kernelpost_compiler.frontend import definitions
from kernelpost_compiler.frontend.binding import SizeBinding
from kernelpost_compiler.frontend.builder import ProgramBuilder
from kernelpost_compiler.frontend.errors import (
    ErrorCollector,
    make_suppressed_error,
    map_collecting_errors,
    suggest_similar_name,
)
from kernelpost_compiler.frontend.evaluator import Evaluator
from kernelpost_compiler.frontend.expressions import ExpressionEvaluator
from kernelpost_compiler.frontend.schedules import LoopNest
from kernelpost_compiler.frontend.scope import Scope
from kernelpost_compiler.frontend.statements import (
    AUTO,
    Declaration,
    Definition,
    InvalidStatement,
    ParsedSpec,
    Return,
    ScheduleCall,
    Statement,
    find_value_names,
)
from kernelpost_compiler.frontend.values import as_poly, check_rank, is_constant
from kernelpost_compiler.ir.tensor import Program, Stage, Tensor
from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_diagnostic, make_error
from kernelpost_schemas.dtypes import DType


class Checker:
    """The state of one pass over a spec. Call either `find_inputs` or `make_program`, once."""

    def __init__(self, parsed_spec: ParsedSpec, dtype: DType | None, binding: SizeBinding) -> None:
        self._binding = binding
        self._parsed_spec, self._errors = parsed_spec, ErrorCollector()
        self._builder = ProgramBuilder(parsed_spec.source, {**dict.fromkeys(parsed_spec.sizes), **binding.values})
        self._scope = Scope(parsed_spec, self._builder.sizes, dtype)
        self._inputs: list[Tensor] = []
        self._declarations: dict[str, definitions.DeclaredType] = {}
        self._declaration_spans: dict[str, Span] = {}
        self._definitions: dict[str, Definition] = {}
        self._loop_nests: dict[str, LoopNest | None] = {}
        """None for a tensor after an invalid directive, because its later directives cannot be checked."""
        self._return_statement: Return | None = None
        self._outputs: list[str] = []

    def find_inputs(self) -> tuple[Tensor, ...]:
        """Return the inputs, checking only their declarations and the constants that their dims use."""
        required_names: set[str] = set()
        required_statements: list[Statement] = []
        for statement in reversed(self._parsed_spec.statements):
            if isinstance(statement, InvalidStatement):
                expressions = []
            elif isinstance(statement, Declaration) and statement.name not in self._parsed_spec.defined:
                expressions = statement.dims
            elif isinstance(statement, Definition) and statement.name in required_names:
                expressions = [statement.value]
            else:
                continue
            required_names.update(name.id for expression in expressions for name in find_value_names(expression))
            required_statements.append(statement)
        for statement in reversed(required_statements):
            self._check_statement(statement)
        self._errors.raise_errors()
        return tuple(self._inputs)

    def make_program(self) -> Program:
        """Check all statements and return the program, or raise `DiagnosedError`."""
        for statement in self._parsed_spec.statements:
            self._check_statement(statement)
        for name, size in self._binding.unmatched_sizes.items():
            with self._errors.collect_errors():
                self._check_unmatched_size(name, size)
        self._errors.raise_errors()
        if not self._return_statement:
            unread = [name for name in self._definitions if name not in self._scope.used_names]
            self._outputs = [name for name in unread if name in self._scope.tensors] or unread
        if not self._outputs:
            example = f"result = {self._inputs[0].name} * 2" if self._inputs else "A: float32[n]; B = A * 2"
            span = self._inputs[-1].span if self._inputs else Span(1, 1, 1, 2)
            raise make_error("syntax", "the spec computes nothing", span, f"define a tensor, as in `{example}`")
        for name in self._outputs:
            if name in self._scope.constants:
                value, span = self._scope.constants[name], self._definitions[name].span
                self._builder.stages.append(
                    definitions.build_whole_tensor_stage(self._begin_statement(name), name, value, None, span)
                )
        stages = [
            replace(stage, schedule=tuple(nest.directives)) if (nest := self._loop_nests.get(stage.name)) else stage
            for stage in self._builder.stages
        ]
        sizes, notes = self._builder.sizes.values, tuple(self._builder.notes)
        return Program(tuple(self._inputs), tuple(stages), tuple(self._outputs), sizes, notes)

    def _begin_statement(self, name: str) -> Evaluator:
        """Reset the per-statement state, and return an evaluator for a statement about the tensor `name`."""
        self._builder.begin_definition(name)
        self._scope.variables = {}
        return ExpressionEvaluator(self._builder, self._scope)

    def _check_statement(self, statement: Statement) -> None:
        """Check one statement, recording its errors instead of raising them."""
        try:
            match statement:
                case Definition():
                    self._check_definition(statement)
                case Declaration():
                    self._check_declaration(statement)
                case ScheduleCall():
                    self._check_schedule_call(statement)
                case Return():
                    self._check_return(statement)
                case InvalidStatement():
                    self._scope.invalid_names.update(statement.names)
                    raise DiagnosedError(*statement.diagnostics)
        except DiagnosedError as failure:
            if isinstance(statement, Definition | Declaration):
                self._scope.invalid_names.add(statement.name)
            self._errors.add(failure)

    def _check_declaration(self, statement: Declaration) -> None:
        """Record a declaration. If the spec never defines the name, it becomes an input."""
        name, span = statement.name, statement.span
        if name in self._declaration_spans:
            message = f"`{name}` is already declared on line {self._declaration_spans[name].line}"
            raise make_error("syntax", message, span, "each name is declared once")
        if name in self._definitions:
            message = f"`{name}` is declared after its definition on line {self._definitions[name].span.line}"
            raise make_error("syntax", message, span, "move the declaration above it")
        self._declaration_spans[name] = span
        evaluator = self._begin_statement(name)
        is_auto = isinstance(statement.dtype, ast.Name) and statement.dtype.id == AUTO
        dtype = None if is_auto else self._scope.resolve_dtype(statement.dtype)
        check_rank(len(statement.dims), span)
        for dim_name in (
            dim_name for dim in statement.dims for dim_name in find_value_names(dim) if dim_name.id == name
        ):
            message = f"`{name}` names both a tensor and its size"
            raise make_error(
                "shape-mismatch", message, self._parsed_spec.source.get_span(dim_name), "rename one of them"
            )
        shape = tuple(map_collecting_errors(lambda dim: evaluator.evaluate_extent(dim, "a dim"), statement.dims))
        for dim, extent in zip(statement.dims, shape, strict=True):
            self._builder.check_shape([extent], self._parsed_spec.source.get_span(dim))
        self._declarations[name] = definitions.DeclaredType(dtype, shape)
        if dtype:
            self._builder.rounded_tensors.add(name)
        if name in self._parsed_spec.defined:
            return
        if not dtype:
            message = f"`{name}` has no definition to take its type from"
            raise make_error(
                "type-mismatch", message, self._parsed_spec.source.get_span(statement.dtype), "write `float32`"
            )
        tensor = Tensor(name, dtype, shape, span=span)
        self._binding.check_input(tensor, self._builder.sizes)
        self._inputs.append(tensor)
        self._scope.tensors[name] = tensor

    def _check_definition(self, statement: Definition) -> None:
        """Add a definition as a stage, or as a named constant if it is undeclared and uses only literals and sizes."""
        name, span = statement.name, statement.span
        if name in self._definitions:
            message = f"`{name}` is already defined on line {self._definitions[name].span.line}"
            raise make_error("syntax", message, span, "each name is defined once: give this value a name of its own")
        self._definitions[name] = statement
        if self._return_statement:
            message = f"`{name}` is defined after the `return` on line {self._return_statement.span.line}"
            raise make_error("syntax", message, span, "move the `return` to the end")
        evaluator, declared = self._begin_statement(name), self._declarations.get(name)
        if name in self._declaration_spans and not declared:
            raise make_suppressed_error()
        try:
            if statement.indices is not None:
                stage = definitions.build_indexed_stage(evaluator, statement, statement.indices, declared)
            else:
                value = evaluator.evaluate_value(statement.value)
                if not declared and is_constant(value):
                    self._scope.constants[name] = value
                    return
                stage = definitions.build_whole_tensor_stage(evaluator, name, value, declared, span)
        except DiagnosedError:
            if declared and declared.dtype:  # the declaration suffices to check later reads
                self._scope.tensors[name] = Tensor(name, declared.dtype, declared.shape)
            raise
        self._builder.stages.append(stage)
        self._scope.tensors[name] = stage

    def _check_schedule_call(self, statement: ScheduleCall) -> None:
        """Apply a schedule directive to its tensor's loop nest."""
        name, span = statement.tensor.id, self._parsed_spec.source.get_span(statement.tensor)
        if name in self._scope.invalid_names or self._loop_nests.get(name, True) is None:
            raise make_suppressed_error()
        nest, self._loop_nests[name] = self._loop_nests.get(name), None
        evaluator = self._begin_statement(name)
        if nest is None:
            stage = self._scope.tensors.get(name)
            if stage is None and name not in self._scope.constants and name not in self._builder.sizes.values:
                self._scope.resolve_name(statement.tensor)
            if not isinstance(stage, Stage) or self._definitions[name].indices is None:
                message = f"`{name}` has no loops to schedule"
                hint = "a schedule names the indices of a definition such as `B[i] = A[i] * 2`"
                raise make_error("bad-schedule", message, span, hint)
            nest = LoopNest(stage, evaluator)
        nest.apply_directive(statement)
        self._loop_nests[name] = nest

    def _check_return(self, statement: Return) -> None:
        """Record the outputs that `statement` names."""
        if self._return_statement:
            message = f"there is already a `return` on line {self._return_statement.span.line}"
            raise make_error("syntax", message, statement.span, "name all the outputs in one, as in `return a, b`")
        self._return_statement = statement
        self._begin_statement("")
        for node, value in zip(
            statement.names, map_collecting_errors(self._scope.resolve_name, statement.names), strict=True
        ):
            if node.id not in self._scope.tensors and node.id not in self._scope.constants:
                hint = f"define one, as in `result = {node.id}`, and return that"
                raise make_error("type-mismatch", f"`{node.id}` is not a tensor", value.span, hint)
        self._outputs = list(dict.fromkeys(node.id for node in statement.names))

    def _check_unmatched_size(self, name: str, value: int) -> None:
        """Check an entry of the job's `sizes` that names no size: it is unused, or must equal the spec's constant."""
        span = self._parsed_spec.defined.get(name) or self._parsed_spec.declared.get(name)
        if not span:
            message = f'the job\'s "sizes" sets `{name}`, which the spec does not use'
            self._builder.add_note(
                make_diagnostic(
                    "warning", "unused-size", message, None, suggest_similar_name(name, self._parsed_spec.sizes)
                )
            )
            return
        poly = as_poly(self._scope.constants[name]) if name in self._scope.constants else None
        if poly is None or self._builder.sizes.evaluate(poly) != value:
            message = f'the job\'s "sizes" sets `{name}` to {value}, but the spec defines `{name}` itself'
            raise make_error("shape-mismatch", message, span, "remove one of the two")
