"""The C printer that all dialects share.

Invariant: each helper function is printed once, before its first use.
"""

from collections.abc import Iterable, Sequence
from itertools import count

from kernelpost_compiler.codegen.dialect import Dialect
from kernelpost_compiler.codegen.expressions import SUM, ExpressionPrinter
from kernelpost_compiler.ir.kernel import (
    Allocate,
    Assign,
    Barrier,
    Block,
    Copy,
    For,
    If,
    InlineCode,
    Kernel,
    Let,
    Statement,
    Store,
    get_statement_values,
)
from kernelpost_compiler.ir.values import Function, Value, Var

INDENT = "    "


def print_kernels(kernels: Sequence[Kernel], dialect: Dialect) -> str:
    """Return one source file: the prelude, the helper functions that are called, and `kernels`."""
    helpers: dict[str, str] = {}
    printed = [_Printer(dialect, helpers).format_kernel(kernel) for kernel in kernels]
    body = "\n".join([*helpers.values(), *printed])
    return f"{dialect.format_prelude(body)}\n{body}".lstrip()


class _Printer:
    """Prints one kernel or one helper function."""

    def __init__(self, dialect: Dialect, helpers: dict[str, str]) -> None:
        self.dialect, self.helpers = dialect, helpers
        self.lines: list[str] = []
        self.depth = 1
        self.numbers = count()

    def format_kernel(self, kernel: Kernel) -> str:
        pointers = [self.dialect.format_pointer(buffer, buffer.name in kernel.written) for buffer in kernel.buffers]
        self._print_block(kernel.body)
        params = f",\n{INDENT}".join(
            [
                *map(self.dialect.format_tensor_map, kernel.tensor_maps),
                *pointers,
                *map(self._format_declaration, kernel.scalars),
            ]
        )
        return self._format_definition(f"{self.dialect.format_kernel_head(kernel)}(\n{INDENT}{params})")

    def format_helper(self, function: Function) -> str:
        if isinstance(function.body, str):
            self.lines = [INDENT + line for line in function.body.splitlines()]
        else:
            self._add_line(f"return {self._make_expression_printer([function.body]).format_value(function.body)};")
        result, params = (
            self.dialect.format_type(function.dtype, function.lanes),
            map(self._format_declaration, function.params),
        )
        return self._format_definition(f"{self.dialect.helper_prefix}{result} {function.name}({', '.join(params)})")

    def _format_definition(self, head: str) -> str:
        return "\n".join([head, "{", *self.lines, "}\n"])

    def _format_declaration(self, var: Var) -> str:
        return f"{self.dialect.format_type(var.dtype, var.lanes)} {var.name}"

    def _add_line(self, text: str) -> None:
        self.lines.append(INDENT * self.depth + text)

    def _make_expression_printer(self, roots: Iterable[Value]) -> ExpressionPrinter:
        return ExpressionPrinter(self.dialect, roots, self._declare_temporary, self._require_helper)

    def _declare_temporary(self, value: Value, text: str) -> str:
        var = Var(value.dtype, value.lanes, f"t{next(self.numbers)}")
        self._add_line(f"{self._format_declaration(var)} = {text};")
        return var.name

    def _require_helper(self, function: Function) -> None:
        if function.name not in self.helpers:
            self.helpers[function.name] = _Printer(self.dialect, self.helpers).format_helper(function)

    def _print_block(self, block: Block) -> None:
        for statement in block:
            self._print_statement(statement, self._make_expression_printer(get_statement_values(statement)))

    def _print_nested(self, head: str, block: Block) -> None:
        self._add_line(head + " {")
        self.depth += 1
        self._print_block(block)
        self.depth -= 1

    def _print_statement(self, statement: Statement, values: ExpressionPrinter) -> None:
        dialect, text = self.dialect, values.format_value
        match statement:
            case Let(var=var, value=value):
                self._add_line(f"{self._format_declaration(var)} = {text(value)};")
            case Assign(var=var, value=value):
                self._add_line(f"{var.name} = {text(value)};")
            case Allocate(buffer=buffer):
                self._add_line(dialect.format_array(buffer))
            case Store():
                self._print_store(statement, values)
            case Copy(target=target, source=source):
                target_address, start = (
                    values.format_address(target, statement.target_offset),
                    values.format_address(source, statement.source_offset),
                )
                self._add_line(dialect.format_copy(target, target_address, source, start, statement.length))
            case For(var=var, step=step, unroll=unroll):
                start, stop = text(statement.start), text(statement.stop, SUM)
                if unroll is not None:
                    self._add_line(f"#pragma unroll {unroll or ''}".rstrip())
                advance = f"{var.name}++" if step == 1 else f"{var.name} += {step}"
                self._print_nested(
                    f"for ({self._format_declaration(var)} = {start}; {var.name} < {stop}; {advance})", statement.body
                )
                self._add_line("}")
            case If():
                self._print_nested(f"if ({text(statement.condition)})", statement.then)
                if statement.otherwise:
                    self._print_nested("} else", statement.otherwise)
                self._add_line("}")
            case Barrier():
                self._add_line(dialect.barrier)
            case InlineCode():
                for line in statement.template.format(*map(text, statement.args)).splitlines():
                    self._add_line(line)

    def _print_store(self, store: Store, values: ExpressionPrinter) -> None:
        buffer, offset, value = store.buffer, store.offset, store.value
        if value.lanes == 1 or (offset.lanes > 1 and not self.dialect.is_c):
            self._add_line(f"{buffer.name}[{values.format_value(offset)}] = {values.format_value(value)};")
        elif offset.lanes == 1:
            address, text = values.format_address(buffer, offset), values.format_value(value)
            self._add_line(
                self.dialect.format_vector_store(buffer, address, text, value.lanes, store.aligned, store.streaming)
            )
        else:
            vector = values.format_as_variable(value)
            for lane, element in enumerate(values.format_elements(buffer, offset)):
                self._add_line(f"{element} = {self.dialect.format_lanes(vector, (lane,))};")
