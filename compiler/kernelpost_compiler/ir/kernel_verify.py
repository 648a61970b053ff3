"""Verifies that kernel IR is well typed and well scoped. A failure is a bug in the compiler, never in a spec."""

from kernelpost_compiler.ir.kernel import (
    Allocate,
    Assign,
    Block,
    Copy,
    For,
    If,
    Kernel,
    Let,
    Store,
    get_statement_values,
)
from kernelpost_compiler.ir.values import Address, Buffer, Call, ExtractLanes, Invoke, Load, Value, Var, iter_subvalues
from kernelpost_schemas.dtypes import DType

type _Scope = dict[str, tuple[DType, int] | Buffer]
_MIXED_OPERAND_OPS = ("where", "broadcast", "join", "shuffle_xor")


def verify_kernel(kernel: Kernel) -> None:
    scope: _Scope = {buffer.name: buffer for buffer in kernel.buffers}
    _verify_block(
        kernel.body, scope | {var.name: _get_type(var) for var in (*kernel.tensor_maps, *kernel.scalars)}, kernel
    )


def _get_type(value: Value) -> tuple[DType, int]:
    return value.dtype, value.lanes


def _verify_block(block: Block, outer: _Scope, kernel: Kernel) -> None:
    scope = dict(outer)
    for statement in block:
        for value in iter_subvalues(*get_statement_values(statement)):
            _verify_value(value, scope)
        match statement:
            case Let(var=var, value=value) | Assign(var=var, value=value):
                assert _get_type(var) == _get_type(value), (
                    f"{var.name}: expected {_get_type(var)}, got {_get_type(value)}"
                )
                assert (var.name in scope) == isinstance(statement, Assign), (
                    f"{var.name} must be declared exactly once, before it is assigned"
                )
                scope[var.name] = _get_type(var)
            case Allocate(buffer=buffer):
                scope[buffer.name] = buffer
            case Store(buffer=buffer, value=Value(dtype=dtype)) | Copy(target=buffer, source=Buffer(dtype=dtype)):
                assert scope.get(buffer.name) == buffer, f"{buffer.name} is not in scope"
                assert buffer.dtype is dtype, f"{dtype} is stored to {buffer}"
                assert buffer.space != "global" or buffer.name in kernel.written, f"{buffer.name} is read-only"
            case For(var=var):
                assert _get_type(var) == _get_type(statement.start) == _get_type(statement.stop), (
                    f"the bounds of {var.name} differ"
                )
                _verify_block(statement.body, scope | {var.name: _get_type(var)}, kernel)
            case If():
                assert _get_type(statement.condition) == (DType.BOOL, 1), (
                    f"if: expected a scalar bool condition, got {_get_type(statement.condition)}"
                )
                _verify_block(statement.then, scope, kernel)
                _verify_block(statement.otherwise, scope, kernel)


def _verify_value(value: Value, scope: _Scope) -> None:
    match value:
        case Var():
            assert scope.get(value.name) == _get_type(value), f"{value.name} is not in scope as {_get_type(value)}"
        case Load(buffer=buffer, offset=offset) | Address(buffer=buffer, offset=offset):
            assert scope.get(buffer.name) == buffer, f"{buffer.name} is not in scope"
            assert offset.dtype.is_integer and offset.lanes in (1, value.lanes), (
                f"{buffer.name}: expected an integer offset of 1 or {value.lanes} lanes, got {_get_type(offset)}"
            )
        case ExtractLanes():
            assert max(value.lane_indices) < value.vector.lanes, (
                f"lanes {value.lane_indices} exceed a vector of {value.vector.lanes}"
            )
        case Invoke(function=function, args=args):
            assert list(map(_get_type, args)) == list(map(_get_type, function.params)), (
                f"{function.name}: the argument types {list(map(_get_type, args))} differ from its parameters"
            )
        case Call(op="where", args=(condition, then, otherwise)):
            assert condition.dtype is DType.BOOL and _get_type(then) == _get_type(otherwise) == _get_type(value), (
                f"where: expected a bool and two of {_get_type(value)}; got {list(map(_get_type, value.args))}"
            )
        case Call(op=op, args=args) if op not in _MIXED_OPERAND_OPS:
            assert all(_get_type(arg) == (args[0].dtype, value.lanes) for arg in args), (
                f"{op}: expected operands of one type, got {list(map(_get_type, args))}"
            )
