"""Prints the values of one statement, with temporaries for those that are shared or long.

Invariant: each shared value is printed once, so the source grows linearly with the IR.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from kernelpost_compiler.codegen.dialect import Dialect
from kernelpost_compiler.ir.ops import OPS, TypeRule
from kernelpost_compiler.ir.values import (
    Address,
    Buffer,
    Call,
    Constant,
    ExtractLanes,
    Function,
    Invoke,
    Load,
    Value,
    Var,
    get_operands,
)
from kernelpost_schemas.dtypes import DType

MAX_OPERAND_LENGTH = 90
TERNARY, BITWISE, COMPARISON, SHIFT, SUM, PRODUCT, UNARY = range(7)
"""How tightly an expression binds."""
_PRIMITIVES = {"quotient": "/", "remainder": "%", "shl": "<<", "shr": ">>"}
_OPERATORS = {name: op.c_name for name, op in OPS.items() if op.symbol and op.c_name} | _PRIMITIVES
_PRECEDENCE = {"+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "%": PRODUCT, "<<": SHIFT, ">>": SHIFT}


class ExpressionPrinter:
    def __init__(
        self,
        dialect: Dialect,
        roots: Iterable[Value],
        declare_temporary: Callable[[Value, str], str],
        require_helper: Callable[[Function], None],
    ) -> None:
        """`define` declares a temporary and gives its name; `need` is told each helper that is called."""
        self.dialect, self.declare_temporary, self.require_helper = dialect, declare_temporary, require_helper
        self._shared: set[Value] = set()
        seen, pending = set(), list(roots)
        while pending:
            value = pending.pop()
            if isinstance(value, Var | Constant):
                continue
            if value not in seen:
                seen.add(value)
                pending += get_operands(value)
            elif get_operands(value) and not isinstance(value, Address):
                self._shared.add(value)
        self._names: dict[Value, str] = {}

    def format_value(self, value: Value, min_precedence: int = TERNARY) -> str:
        """Return the text of `value`, in parentheses if its precedence is below `min_precedence`."""
        if value in self._names:
            return self._names[value]
        text, precedence = self._render(value)
        if value in self._shared:
            return self._bind_temporary(value, text)
        return text if precedence >= min_precedence else f"({text})"

    def _format_operand(self, value: Value, min_precedence: int = TERNARY) -> str:
        text = self.format_value(value, min_precedence)
        return (
            self._bind_temporary(value, text)
            if len(text) > MAX_OPERAND_LENGTH and not isinstance(value, Address)
            else text
        )

    def _bind_temporary(self, value: Value, text: str) -> str:
        self._names[value] = self.declare_temporary(value, text)
        return self._names[value]

    def format_as_variable(self, value: Value) -> str:
        """Return the name of a variable that holds `value`, so that its lanes can be extracted."""
        text = self.format_value(value)
        return text if text.isidentifier() else self._bind_temporary(value, text)

    def format_address(self, buffer: Buffer, offset: Value) -> str:
        """Return a pointer expression. A trailing constant is added last, so that adjacent accesses share the rest."""
        if self._ends_in_constant(offset):
            rest, last = get_operands(offset)
            return f"{self.format_address(buffer, rest)} + {self.format_value(last)}"
        text = self.format_value(offset, PRODUCT)
        return buffer.name if text == "0" else f"{buffer.name} + {text}"

    def _ends_in_constant(self, offset: Value) -> bool:
        is_sum = isinstance(offset, Call) and offset.op == "add" and offset not in self._shared
        return is_sum and isinstance(get_operands(offset)[1], Constant)

    def format_elements(self, buffer: Buffer, offset: Value) -> list[str]:
        """Return one lvalue for each lane of the vector `offset`."""
        name = self.format_as_variable(offset)
        return [f"{buffer.name}[{self.dialect.format_lanes(name, (lane,))}]" for lane in range(offset.lanes)]

    def _render(self, value: Value) -> tuple[str, int]:
        """Return the text of `value` and its precedence."""
        dialect = self.dialect
        match value:
            case Var():
                return value.name, UNARY
            case Constant():
                return self._format_constant(value), UNARY
            case Call(op="where", args=(condition, then, otherwise)):
                predicate = self._format_operand(condition, COMPARISON)
                predicate = (
                    dialect.format_mask(predicate, DType.BOOL, value.dtype, value.lanes)
                    if condition.lanes > 1
                    else predicate
                )
                return self._undo_promotion(
                    value,
                    f"{predicate} ? {self._format_operand(then, SHIFT)} : {self._format_operand(otherwise, SHIFT)}",
                    TERNARY,
                )
            case Call(op=op) if op in _OPERATORS:
                return self._render_operator(value, _OPERATORS[op])
            case Call():
                return dialect.format_call(value, [self._format_operand(arg) for arg in value.args]), UNARY
            case Invoke():
                self.require_helper(value.function)
                return f"{value.function.name}({', '.join([self._format_operand(arg) for arg in value.args])})", UNARY
            case ExtractLanes():
                text = dialect.format_lanes(self.format_as_variable(value.vector), value.lane_indices)
                return f"(bool){text}" if value.dtype is DType.BOOL and value.lanes == 1 else text, UNARY
            case Address():
                return self.format_address(value.buffer, value.offset), SUM
        assert isinstance(value, Load)
        if value.lanes == 1 and value.buffer.space == "private" and self._ends_in_constant(value.offset):
            return f"*({self.format_address(value.buffer, value.offset)})", UNARY
        if value.lanes == 1 or (value.offset.lanes > 1 and not dialect.is_c):
            return f"{value.buffer.name}[{self._format_operand(value.offset)}]", UNARY
        if value.offset.lanes > 1:
            elements = ", ".join(self.format_elements(value.buffer, value.offset))
            return (f"({dialect.format_type(value.dtype, value.lanes)})({elements})", UNARY)
        return dialect.format_vector_load(
            value.buffer, self.format_address(value.buffer, value.offset), value.lanes, value.aligned
        ), UNARY

    def _render_operator(self, value: Call, symbol: str) -> tuple[str, int]:
        if len(value.args) == 1:
            operand = self._format_operand(value.args[0], UNARY)
            symbol = "!" if value.dtype is DType.BOOL and value.lanes == 1 else symbol
            return self._undo_promotion(value, f"{symbol}({operand})" if operand[0] == "-" else symbol + operand, UNARY)
        compares = value.op in OPS and OPS[value.op].type_rule is TypeRule.COMPARE
        precedence = COMPARISON if compares else _PRECEDENCE.get(symbol, BITWISE)
        # C's order among comparisons, shifts and bitwise operators surprises, so those always get parentheses.
        operand_precedences = (
            (precedence, precedence + 1) if precedence >= SUM else (SUM, SUM) if compares else (UNARY, UNARY)
        )
        text = f" {symbol} ".join(
            [
                self._format_operand(arg, min_precedence)
                for arg, min_precedence in zip(value.args, operand_precedences, strict=True)
            ]
        )
        if compares and value.lanes > 1:
            return self.dialect.format_mask(text, value.args[0].dtype, DType.BOOL, value.lanes), precedence
        return self._undo_promotion(value, text, precedence)

    def _undo_promotion(self, value: Value, text: str, precedence: int) -> tuple[str, int]:
        """Undoes C's promotion of narrow scalars to int."""
        if self.dialect.is_c and value.lanes == 1 and value.dtype.is_integer and value.dtype.bits < 32:
            return f"({self.dialect.format_type(value.dtype)})({text})", UNARY
        return text, precedence

    def _format_constant(self, value: Constant) -> str:
        dialect, dtype = self.dialect, value.dtype
        if not dialect.is_c:
            return repr(value.value)
        if dtype is DType.BOOL:
            text = str(bool(value.value)).lower() if value.lanes == 1 else str(-int(value.value))
        elif dtype.is_float:
            text = _format_float_literal(float(value.value), dtype)
        else:
            ending = "u" * (dtype.kind == "uint" and dtype.bits >= 32) + dialect.long_suffix * (dtype.bits == 64)
            number = int(value.value)
            text = f"({number + 1}{ending} - 1)" if number == dtype.limits[0] < -(2**15) else f"{number}{ending}"
        needs_type = value.lanes > 1 or (dtype.is_integer and dtype.bits < 32)
        return f"({dialect.format_type(dtype, value.lanes)})({text})" if needs_type else text


def _format_float_literal(number: float, dtype: DType) -> str:
    with np.errstate(over="ignore"):
        rounded = dtype.numpy.type(number)
    if math.isfinite(rounded):
        return str(rounded) + "f" * (dtype is DType.FLOAT32)
    name = "NAN" if math.isnan(rounded) else "INFINITY" if rounded > 0 else "-INFINITY"
    return name if dtype is DType.FLOAT32 else f"(double)({name})"
