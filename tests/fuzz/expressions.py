"""Generates random expressions of a given dtype. A subclass generates the leaves: whole tensors or indexed reads."""

from collections.abc import Callable

from kernelpost_compiler.ir.ops import FUNCTIONS, TypeRule
from kernelpost_schemas.dtypes import DType
from tests.fuzz.spec_builder import FLOATS, INTEGERS, SpecBuilder

type Production = Callable[[DType, int], str]
"""Generates an expression from its dtype and its maximum depth."""

FLOAT_FUNCTIONS = [op for op in FUNCTIONS.values() if op.type_rule in (TypeRule.ANY, TypeRule.NUMBER, TypeRule.FLOAT)]
INTEGER_FUNCTIONS = [
    op for op in FUNCTIONS.values() if op.type_rule in (TypeRule.ANY, TypeRule.NUMBER, TypeRule.INTEGER)
]
FLOAT_LITERALS = ("0.5", "2", "-1.5", "0.1", "3.0", "1e-3", "0.0", "-0.0", "1", "(1 - 0.9)", "pi", "100")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


def get_sum_dtype(dtype: DType) -> DType:
    return dtype if dtype.is_float else DType.UINT64 if dtype.kind == "uint" else DType.INT64


def get_reduction_dtype(kind: str, dtype: DType) -> DType:
    if kind in ("sum", "prod"):
        return get_sum_dtype(dtype)
    if kind in ("mean", "var"):
        return dtype if dtype.is_float else DType.FLOAT32
    return {"any": DType.BOOL, "all": DType.BOOL, "argmax": DType.INT64, "argmin": DType.INT64}.get(kind, dtype)


def format_cast(text: str, source: DType, dtype: DType) -> str:
    """Return the expression `text` of type `source`, cast to `dtype` if that differs."""
    return text if source is dtype else f"{dtype}({text})"


def _get_promotable_dtypes(dtype: DType) -> list[DType]:
    """Return the other dtypes whose promotion with `dtype` is `dtype`."""
    if dtype.is_float:
        return INTEGERS + [other for other in FLOATS if other.bits < dtype.bits and not dtype.is_narrow]
    return [other for other in INTEGERS if other.bits < dtype.bits and dtype.kind in ("int", other.kind)]


class ExpressionGenerator:
    def __init__(self, builder: SpecBuilder) -> None:
        self.builder = builder

    def generate_leaf(self, dtype: DType) -> str:
        raise NotImplementedError

    def get_production_weights(self, dtype: DType) -> dict[Production, float]:
        """Return the methods that can generate an expression of `dtype`, with their weights."""
        if dtype is DType.BOOL:
            return {
                self.generate_comparison: 8,
                self.generate_logical_operation: 3,
                self.generate_float_predicate: 1,
                self.generate_cast: 1,
                self.generate_where: 1,
            }
        return {
            self.generate_arithmetic: 10,
            self.generate_call: 7,
            self.generate_cast: 2,
            self.generate_where: 2,
            self.generate_bitcast: 0.5,
        }

    def generate_expression(self, dtype: DType, depth: int) -> str:
        """The result is never a bare literal, so its type is `dtype` in any context."""
        if depth <= 0 or self.builder.draw_bool(0.1):
            return self.generate_leaf(dtype)
        return self.builder.choose_option(self.get_production_weights(dtype))(dtype, depth - 1)

    def generate_second_operand(self, dtype: DType, depth: int) -> str:
        """Return an operand whose promotion with `dtype` is `dtype`. It may be a literal."""
        builder = self.builder
        if builder.draw_bool(0.25) and dtype is not DType.BOOL:
            return self.generate_literal(dtype)
        promotable_dtypes = _get_promotable_dtypes(dtype)
        return self.generate_expression(
            builder.choose_option(promotable_dtypes) if promotable_dtypes and builder.draw_bool(0.12) else dtype,
            depth - builder.draw_bool(0.5),
        )

    def generate_literal(self, dtype: DType) -> str:
        builder = self.builder
        if dtype.is_float:
            size = builder.choose_option(builder.sizes).text
            return builder.choose_option(
                {builder.choose_option(FLOAT_LITERALS): 20, f"rsqrt({size} + 1)": 2, "inf": 0.4, "nan": 0.1}
            )
        value = builder.choose_option((1, 2, 3, 7, 8, 31, 100, -1, -3, -8, *dtype.limits))
        return f"({value if value >= dtype.limits[0] else -value})"

    def generate_operands(self, dtype: DType, depth: int, arity: int) -> list[str]:
        operands = [
            self.generate_expression(dtype, depth),
            *[self.generate_second_operand(dtype, depth) for _ in range(arity - 1)],
        ]
        if self.builder.draw_bool(0.3):
            self.builder.random.shuffle(operands)
        return operands

    def generate_arithmetic(self, dtype: DType, depth: int) -> str:
        builder = self.builder
        if builder.draw_bool(0.06):
            return f"({'-' if dtype.is_float else builder.choose_option('-~')}{self.generate_expression(dtype, depth)})"
        dtype_operators = {"/": 4, "**": 1} if dtype.is_float else dict.fromkeys(("&", "|", "^", "<<", ">>", "**"), 1.5)
        symbol = builder.choose_option({"+": 8, "-": 5, "*": 8, "//": 1, "%": 1} | dtype_operators)
        left, right = self.generate_operands(dtype, depth, 2)
        if symbol in ("//", "%") and dtype.is_integer and not builder.should_allow_fault():
            left, right = (
                self.generate_expression(dtype, depth),
                builder.choose_option((f"({self.generate_expression(dtype, depth)} | 1)", "3", "4", "7")),
            )
        if symbol == "**" and builder.draw_bool(0.6):
            left, right = (
                self.generate_expression(dtype, depth),
                builder.choose_option(("2", "3", "0.5", "-1") if dtype.is_float else "023"),
            )
        return f"(({left}) ** {right})" if symbol == "**" else f"({left} {symbol} {right})"

    def generate_call(self, dtype: DType, depth: int) -> str:
        op = self.builder.choose_option(FLOAT_FUNCTIONS if dtype.is_float else INTEGER_FUNCTIONS)
        takes_integer = (
            dtype is DType.FLOAT32 and op.type_rule is TypeRule.FLOAT and op.arity == 1 and self.builder.draw_bool(0.1)
        )
        operands = self.generate_operands(
            self.builder.choose_option(INTEGERS) if takes_integer else dtype, depth, op.arity
        )
        if op.name in ("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "acosh") and self.builder.draw_bool(0.6):
            operands = [f"abs({operands[0]}) + 1"]
        return f"{op.name}({', '.join(operands)})"

    def generate_cast(self, dtype: DType, depth: int) -> str:
        return f"{dtype}({self.generate_expression(self.builder.choose_dtype(), depth)})"

    def generate_bitcast(self, dtype: DType, depth: int) -> str:
        source = self.builder.choose_option([other for other in FLOATS + INTEGERS if other.bits == dtype.bits])
        return f"bitcast({self.generate_expression(source, depth)}, {dtype})"

    def generate_where(self, dtype: DType, depth: int) -> str:
        condition = self.generate_expression(DType.BOOL, depth)
        return f"where({condition}, {', '.join(self.generate_operands(dtype, depth, 2))})"

    def generate_comparison(self, _: DType, depth: int) -> str:
        builder, dtype = self.builder, self.builder.choose_dtype()
        left, right = self.generate_operands(dtype, depth, 2)
        chained = (
            f" {builder.choose_option(COMPARISONS)} {self.generate_expression(dtype, 0)}"
            if builder.draw_bool(0.1)
            else ""
        )
        if chained:
            left, right = self.generate_expression(dtype, depth), self.generate_expression(dtype, 0)
        return f"({left} {builder.choose_option(COMPARISONS)} {right}{chained})"

    def generate_logical_operation(self, dtype: DType, depth: int) -> str:
        operator = self.builder.choose_option(("&", "|", "^", "~", "and", "or", "not"))
        if operator in ("~", "not"):
            return f"({operator} {self.generate_expression(dtype, depth)})"
        return f"({self.generate_expression(dtype, depth)} {operator} {self.generate_expression(dtype, depth)})"

    def generate_float_predicate(self, _: DType, depth: int) -> str:
        predicate = self.builder.choose_option(("isnan", "isinf", "isfinite"))
        return f"{predicate}({self.generate_expression(self.builder.choose_float_dtype(), depth)})"
