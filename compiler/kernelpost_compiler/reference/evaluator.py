"""Evaluates an expression over a block of indices. The rules of `precision` are applied here and nowhere else."""

import copy
import random
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from kernelpost_compiler.ir.ops import OPS
from kernelpost_compiler.ir.tensor import Apply, Bitcast, Branch, Cast, Const, Expr, Index, Program, Read, Reduce
from kernelpost_compiler.ir.walk import FreeSymbols, get_children, iter_nodes
from kernelpost_compiler.reference import conversions, intervals
from kernelpost_compiler.reference.operand_rounding import OperandRules
from kernelpost_compiler.reference.reductions import evaluate_reduction
from kernelpost_compiler.reference.sampling import Sampler
from kernelpost_compiler.reference.scope import Scope
from kernelpost_compiler.reference.tensors import TensorReader, make_input_reader, read_elements
from kernelpost_compiler.reference.value import Array, Rules, Value, logical_not, make_exact, select_values
from kernelpost_compiler.reference.warning_log import WarningLog, get_conversion_masks, get_operation_masks
from kernelpost_schemas.dtypes import DType


class Evaluator:
    """Evaluates both sides of every branch and raises nothing: `faults` finds what a kernel must report.

    With a `seed`, values carry sampled deviations. With a `log`, warnings are counted.
    """

    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, Array],
        rules: Rules,
        log: WarningLog | None = None,
        seed: int | None = None,
    ) -> None:
        self.program, self.inputs, self.rules, self.log = program, inputs, rules, log
        self.shapes = {name: program.evaluate_shape(tensor) for name, tensor in program.tensors.items()}
        self.sizes = {name: size for name, size in program.sizes.items() if size is not None}
        # As arrays, sizes can be divided by zero on a side of a branch that is not taken.
        self._size_arrays = {name: np.array([size]) for name, size in self.sizes.items()}
        self.readers: dict[str, TensorReader] = {
            tensor.name: make_input_reader(inputs[tensor.name], tensor.dtype) for tensor in program.inputs
        }
        self.free = FreeSymbols()
        self.operand_rules = OperandRules(program, rules, self.free)
        self.final_operations: set[Expr] = set()
        """Operations that produce an output. An expectation is rounded as they round, so they need no slack for it."""
        all_nodes = [*iter_nodes(*[stage.body for stage in program.stages])]
        use_counts = Counter(child for node in all_nodes for child in get_children(node))
        self._shared_nodes = {node for node, count in use_counts.items() if count > 1}
        self._generator = None if seed is None else random.Random(seed)
        self._node_seeds = {node: self._generator.getrandbits(31) for node in all_nodes} if self._generator else {}

    def fork(self) -> Evaluator:
        """A copy for another thread. It has its own log and noise, so no result depends on the threads' timing."""
        fork = copy.copy(self)
        fork.log = None if self.log is None else WarningLog()
        fork._generator = self._generator and random.Random(self._generator.getrandbits(64))
        return fork

    def evaluate(self, expr: Expr, scope: Scope) -> Value:
        if expr in scope.cache:
            return scope.cache[expr]
        value = self._evaluate_node(expr, scope)
        if not self.rules.subnormals:
            value = conversions.permit_flush_to_zero(value)
        if expr in self._shared_nodes:
            scope.cache[expr] = value
        return value

    def evaluate_constant(self, expr: Expr) -> int | None:
        """The value of an integer that depends on sizes alone, and None for any other expression."""
        if isinstance(expr, Const | Index) and self.free[expr] <= self.sizes.keys():
            return int(self.evaluate(expr, Scope((1,), {})).best[0])
        return None

    def evaluate_index(self, expr: Expr, scope: Scope, tensor_name: str) -> Value:
        """Evaluates an index of a tensor, and warns if one read from data is negative."""
        index = self.evaluate(expr, scope)
        if not isinstance(expr, Const | Index):
            subject = f"an index of `{tensor_name}`"
            self.report_warnings(expr, scope, subject, expr.dtype, lambda: {"negative-index": index.best < 0})
        return index

    def get_sampler(self, expr: Expr) -> Sampler | None:
        """The noise source of the node `expr`, if this evaluation is sampled."""
        return None if self._generator is None else Sampler(self._node_seeds.get(expr, 0), self._generator, self.rules)

    def report_warnings(
        self, expr: Expr, scope: Scope, subject: str, dtype: DType, get_masks: Callable[[], Mapping[str, Array]]
    ) -> None:
        """Counts the warnings that `get_masks` gives by code, each value of `expr` once."""
        if self.log is None or scope.quiet:
            return
        for code, mask in get_masks().items():
            if mask.any():
                count = int(np.count_nonzero(mask & scope.find_reached(mask.shape).best))
                self.log.add(code, subject, dtype, expr.span, count, is_repeat=not scope.revisited <= self.free[expr])

    def convert_value(self, value: Value, dtype: DType, expr: Expr, scope: Scope, subject: str, source: Expr) -> Value:
        """Converts `value`, the result of `source`, to `dtype`. Warnings name `subject` at the position of `expr`."""
        result = conversions.convert_value(value, dtype, outward=self._get_rules(expr).expectation)
        if result is value:
            return value
        self.report_warnings(expr, scope, subject, dtype, partial(get_conversion_masks, value.best, result.best))
        is_function = isinstance(source, Apply) and (OPS[source.op].ulps or source.op == "fma")
        is_already_rounded = self.rules.strict and source is not expr
        if self.rules.bounds and is_function and dtype.is_narrow and source.dtype is dtype and not is_already_rounded:
            result = conversions.widen_by_one_ulp(result, dtype)
        sampler = self.get_sampler(expr)
        return sampler.propagate_rounding(value, result) if sampler else result

    def _get_rules(self, expr: Expr) -> Rules:
        is_final = expr in self.final_operations and not (isinstance(expr, Apply) and OPS[expr.op].ulps)
        return replace(self.rules, expectation=False) if is_final else self.rules

    def _get_rounded_type(self, dtype: DType) -> DType:
        """The type to which an operation of type `dtype` rounds."""
        return dtype if self.rules.strict else dtype.widened

    def _evaluate_node(self, expr: Expr, scope: Scope) -> Value:
        match expr:
            case Const() if expr.dtype.is_float:
                literal = make_exact(np.array([expr.value], np.float64))
                return self.convert_value(literal, self._get_rounded_type(expr.dtype), expr, scope, "a literal", expr)
            case Const():
                return make_exact(np.array([expr.value], expr.dtype.numpy))
            case Index():
                if (name := expr.poly.name) and name in scope.variables:
                    return make_exact(scope.variables[name])
                return make_exact(np.atleast_1d(expr.poly.evaluate_arrays({**self._size_arrays, **scope.variables})))
            case Read():
                return self._read_tensor(expr, scope)
            case Apply():
                return self._apply_operation(expr, scope)
            case Cast():
                dtype = expr.dtype if expr.explicit else self._get_rounded_type(expr.dtype)
                value = self.evaluate(expr.value, scope)
                return self.convert_value(value, dtype, expr, scope, "a conversion", expr.value)
            case Bitcast():
                return self._apply_bitcast(expr, scope)
            case Branch():
                condition = self.evaluate(expr.condition, scope)
                then = self.evaluate(expr.then, scope.add_guard(condition))
                otherwise = self.evaluate(expr.otherwise, scope.add_guard(logical_not(condition)))
                return select_values(condition, then, otherwise)
        assert isinstance(expr, Reduce), f"the reference cannot evaluate a {type(expr).__name__} node"
        return evaluate_reduction(self, expr, scope)

    def _read_tensor(self, expr: Read, scope: Scope) -> Value:
        indices = [self.evaluate_index(index, scope, expr.tensor) for index in expr.indices]
        if 0 in self.shapes[expr.tensor]:
            return make_exact(np.zeros(1, expr.dtype.widened.numpy))
        return read_elements(self.readers[expr.tensor], self.shapes[expr.tensor], indices, expr.wraps)

    def _apply_operation(self, expr: Apply, scope: Scope) -> Value:
        op = intervals.adjust_accuracy(OPS[expr.op], expr.dtype, self.rules)
        if op.name == "pow" and isinstance(expr.args[1], Const) and expr.args[1].value == 2:
            op = replace(op, numpy=lambda base, _: base * base)  # NumPy's general power is ten times slower.
        args = [self.evaluate(arg, scope) for arg in expr.args]
        subject, dtype = f"`{op.symbol or op.name}`", self._get_rounded_type(expr.dtype)
        result = intervals.apply_operation(op, args, self._get_rules(expr))
        if sampler := self.get_sampler(expr):
            result = sampler.propagate_operation(op, args, result)
        get_masks = partial(get_operation_masks, op.name, [arg.best for arg in args], result.best)
        self.report_warnings(expr, scope, subject, dtype, get_masks)
        return self.convert_value(result, dtype, expr, scope, subject, expr) if dtype.is_narrow else result

    def _apply_bitcast(self, expr: Bitcast, scope: Scope) -> Value:
        source = expr.value
        if isinstance(source, Read) and source.tensor in self.inputs and 0 not in self.shapes[source.tensor]:
            # Reading the input's memory as the new type keeps a NaN's payload.
            reader = make_input_reader(self.inputs[source.tensor].view(expr.dtype.numpy), expr.dtype)
            indices = [self.evaluate_index(index, scope, source.tensor) for index in source.indices]
            return read_elements(reader, self.shapes[source.tensor], indices, source.wraps)
        value = self.convert_value(self.evaluate(source, scope), source.dtype, expr, scope, "`bitcast`", source)
        return conversions.bitcast_value(value, source.dtype, expr.dtype, bounds=self.rules.bounds)
