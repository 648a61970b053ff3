"""Verifies that tensor IR is well typed and well scoped. A failure is a bug in the compiler, never in a spec."""

from collections.abc import Mapping

from kernelpost_compiler.ir.ops import OPS, TypeRule
from kernelpost_compiler.ir.schedule import Bind, Fuse, Reorder, Split, Unroll, Vectorize
from kernelpost_compiler.ir.tensor import (
    Apply,
    Bitcast,
    Branch,
    Cast,
    Const,
    Expr,
    Index,
    Named,
    Program,
    Read,
    Reduce,
    Require,
    Scan,
    Scatter,
    Stage,
    Tensor,
)
from kernelpost_compiler.ir.tensor_text import format_expr
from kernelpost_compiler.ir.walk import get_children
from kernelpost_schemas.dtypes import DType

_ALLOWED_KINDS = {
    TypeRule.NUMBER: ("int", "uint", "float"),
    TypeRule.FLOAT: ("float",),
    TypeRule.CLASSIFY: ("float",),
    TypeRule.BITS: ("bool", "int", "uint"),
    TypeRule.INTEGER: ("int", "uint"),
}


def verify_program(program: Program) -> None:
    """Raise `AssertionError`, naming the stage and the violated rule, if `program` is ill-formed."""
    sizes = frozenset(program.sizes)
    earlier: dict[str, Tensor] = {}
    for tensor in (*program.inputs, *program.stages):
        _require(tensor.name not in earlier, f"{tensor.name}: defined twice")
        _require(
            all(dim.symbols <= sizes for dim in tensor.shape),
            f"{tensor.name}: its shape depends on a symbol that is not a size",
        )
        if isinstance(tensor, Stage):
            _StageVerifier(tensor, earlier, sizes).verify_stage()
        earlier[tensor.name] = tensor
    _require(len(set(program.outputs)) == len(program.outputs) > 0, "outputs are missing or repeated")
    _require(all(name in earlier for name in program.outputs), "an output is not defined")


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise AssertionError(rule)


class _StageVerifier:
    def __init__(self, stage: Stage, earlier: Mapping[str, Tensor], sizes: frozenset[str]) -> None:
        self._stage, self._earlier, self._sizes = stage, earlier, sizes
        self._seen: set[tuple[Expr, frozenset[str]]] = set()

    def verify_stage(self) -> None:
        stage, body = self._stage, self._stage.body
        self._require(len(stage.axes) == len(stage.shape), "there is not one axis for each extent", body)
        self._require(body.dtype is stage.dtype, f"the stage is {stage.dtype} and its body {body.dtype}", body)
        scope: frozenset[str] = frozenset()
        for axis in stage.axes:
            scope = self._add_to_scope(scope, axis, body)
        if isinstance(body, Scan | Scatter):
            self._require(
                body.dtype is body.body.dtype and not body.dtype.is_narrow,
                "the accumulator must have the type of the terms, and not be narrow",
                body,
            )
        if isinstance(body, Scan):
            self._require(body.axis in stage.axes, "the scan's axis is not an axis of the stage", body)
            self._verify_expr(body.body, scope)
        elif isinstance(body, Scatter):
            self._require(
                bool(stage.axes) and body.key.dtype.is_integer, "a scatter needs a row axis and integer keys", body
            )
            self._require(body.extent.symbols <= self._sizes, "the extent depends on a symbol that is not a size", body)
            self._verify_expr(body.key, frozenset([body.var]))
            self._verify_expr(body.body, self._add_to_scope(scope, body.var, body) - {stage.axes[0]})
        else:
            self._verify_expr(body, scope)
        self._check_schedule()

    def _require(self, condition: bool, rule: str, expr: Expr) -> None:
        if not condition:
            raise AssertionError(f"{self._stage.name}: {rule}, in {format_expr(expr)[:300]}")

    def _add_to_scope(self, scope: frozenset[str], name: str, expr: Expr) -> frozenset[str]:
        self._require(name not in scope and name not in self._sizes, f"`{name}` shadows a size or variable", expr)
        return scope | {name}

    def _verify_expr(self, expr: Expr, scope: frozenset[str]) -> None:
        if (expr, scope) in self._seen:
            return
        self._seen.add((expr, scope))
        self._require(self._is_well_typed(expr), f"a {expr.dtype} {type(expr).__name__} is ill-formed", expr)
        if isinstance(expr, Index):
            unknown = expr.poly.symbols - scope - self._sizes
            self._require(not unknown, f"{sorted(unknown)} not in scope", expr)
        elif isinstance(expr, Reduce):
            if expr.default:
                self._verify_expr(expr.default, scope)
            for loop in expr.loops:
                self._verify_expr(loop.start, scope)
                self._verify_expr(loop.stop, scope)
                scope = self._add_to_scope(scope, loop.var, expr)
                if loop.condition:
                    self._verify_expr(loop.condition, scope)
            self._verify_expr(expr.body, scope)
        else:
            for child in get_children(expr):
                self._verify_expr(child, scope)

    def _is_well_typed(self, expr: Expr) -> bool:
        dtype = expr.dtype
        match expr:
            case Const():
                return dtype.is_float or (dtype.limits[0] <= expr.value <= dtype.limits[1] and expr.value % 1 == 0)
            case Index():
                return dtype is DType.INT64
            case Read():
                self._require(expr.tensor in self._earlier, f"`{expr.tensor}` is read before it is defined", expr)
                tensor = self._earlier[expr.tensor]
                ranks_agree = len(expr.indices) == len(expr.wraps) == len(tensor.shape)
                return ranks_agree and dtype is tensor.dtype and all(i.dtype.is_integer for i in expr.indices)
            case Apply():
                return _is_well_typed_apply(expr)
            case Cast():
                return True
            case Bitcast():
                return dtype.bits == expr.value.dtype.bits
            case Branch():
                return expr.condition.dtype is DType.BOOL and dtype is expr.then.dtype is expr.otherwise.dtype
            case Reduce():
                return _is_well_typed_reduce(expr)
            case Named():
                return dtype is expr.value.dtype
            case Require():
                return expr.condition.dtype is DType.BOOL and dtype is expr.value.dtype
        return False  # a scan or a scatter is a stage's whole body

    def _check_schedule(self) -> None:
        loops = set(self._stage.axes)
        for directive in self._stage.schedule:
            created: set[str] = set()
            match directive:
                case Split():
                    used, created = {directive.loop}, {directive.outer, directive.inner}
                case Fuse():
                    used, created = {directive.outer, directive.inner}, {directive.fused}
                case Reorder():
                    used = set(directive.loops)
                case Bind() | Unroll() | Vectorize():
                    used = {directive.loop}
            _require(
                used <= loops and not created & (loops | self._sizes), f"{self._stage.name}: misplaced {directive}"
            )
            if created:
                loops = (loops - used) | created


def _is_well_typed_apply(expr: Apply) -> bool:
    op = OPS.get(expr.op)
    types = [arg.dtype for arg in expr.args]
    if op is None or len(types) != op.arity or (op.type_rule is TypeRule.WHERE and types.pop(0) is not DType.BOOL):
        return False
    result = DType.BOOL if op.type_rule in (TypeRule.COMPARE, TypeRule.CLASSIFY) else types[0]
    allowed = op.type_rule not in _ALLOWED_KINDS or types[0].kind in _ALLOWED_KINDS[op.type_rule]
    return allowed and len(set(types)) == 1 and expr.dtype is result


def _is_well_typed_reduce(expr: Reduce) -> bool:
    for loop in expr.loops:
        if not loop.step or loop.start.dtype is not DType.INT64 or loop.stop.dtype is not DType.INT64:
            return False
        if loop.condition and loop.condition.dtype is not DType.BOOL:
            return False
    if not expr.loops or (expr.default and (expr.kind not in ("max", "min") or expr.default.dtype is not expr.dtype)):
        return False
    if expr.kind in ("argmax", "argmin"):
        return len(expr.loops) == 1 and expr.dtype is DType.INT64
    if expr.kind in ("sum", "prod") and (expr.dtype.is_narrow or expr.dtype is DType.BOOL):
        return False
    return expr.dtype is expr.body.dtype and (expr.kind not in ("any", "all") or expr.dtype is DType.BOOL)
