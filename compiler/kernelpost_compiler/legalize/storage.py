"""Storage legalization: narrow floats become unsigned integers of their width, and bools in memory become bytes.

It runs after vectorization, so each conversion has the lanes of the access beside it.

Invariant: afterwards no value or buffer has a narrow float type.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from kernelpost_compiler.ir.kernel import Block, For, If, Kernel, Statement, Store, map_block
from kernelpost_compiler.ir.values import (
    Address,
    Buffer,
    Call,
    Constant,
    Function,
    Load,
    Value,
    make_rewriter,
    replace_operands,
)
from kernelpost_compiler.legalize.narrow_floats import FloatConversions, make_round_to_odd
from kernelpost_schemas.dtypes import DType

_DATA_MOVEMENT_OPS = ("where", "broadcast", "join", "shuffle_xor")


def legalize_storage(kernel: Kernel, conversions: FloatConversions) -> Kernel:
    body = map_block(
        kernel.body, make_rewriter(lambda old, args: _legalize_value(old, args, conversions)), _get_storage_buffer
    )
    return replace(kernel, buffers=tuple(map(_get_storage_buffer, kernel.buffers)), body=_store_bools_as_bytes(body))


@cache
def _get_widening(conversions: FloatConversions, narrow: DType, lanes: int) -> Function:
    return conversions.make_widening(narrow, lanes)


@cache
def _get_narrowing(conversions: FloatConversions, narrow: DType, lanes: int) -> Function:
    return conversions.make_narrowing(narrow, lanes)


def _get_storage_buffer(buffer: Buffer) -> Buffer:
    return (
        replace(buffer, dtype=buffer.dtype.unsigned) if buffer.dtype.is_narrow or buffer.dtype is DType.BOOL else buffer
    )


def _legalize_value(old: Value, args: tuple[Value, ...], conversions: FloatConversions) -> Value:
    """Return `old`, whose legalized operands are `args`, without narrow float types."""
    dtype, lanes = old.dtype, old.lanes
    match old:
        case Load() | Address():
            buffer = _get_storage_buffer(old.buffer)
            if buffer is old.buffer:
                return replace_operands(old, args)
            new = replace(old, dtype=buffer.dtype, buffer=buffer, offset=args[0])
            return new.ne(0) if dtype is DType.BOOL else new
        case Call(op="cast", args=(source,)) if source.dtype.is_narrow or dtype.is_narrow:
            value = _get_widening(conversions, source.dtype, lanes)(args[0]) if source.dtype.is_narrow else args[0]
            if not dtype.is_narrow:
                return value.cast(dtype)
            is_exact_in_float32 = value.dtype is DType.FLOAT32 or value.dtype.bits <= 16
            return _get_narrowing(conversions, dtype, lanes)(
                value.cast(DType.FLOAT32) if is_exact_in_float32 else make_round_to_odd(value.dtype, lanes)(value)
            )
        case Call(op="bitcast"):
            return args[0].bitcast(dtype.unsigned if dtype.is_narrow else dtype)
        case Call(op=op) if dtype.is_narrow and op not in _DATA_MOVEMENT_OPS:
            return conversions.make_half_arithmetic(op, lanes)(*args)
        case Constant() if dtype.is_narrow:
            return Constant(dtype.unsigned, lanes, int(np.array(old.value, dtype.numpy).view(dtype.unsigned.numpy)))
    new_value = replace_operands(old, args)
    return replace(new_value, dtype=dtype.unsigned) if dtype.is_narrow else new_value


def _store_bools_as_bytes(block: Block) -> Block:
    def legalize_statement(statement: Statement) -> Statement:
        match statement:
            case Store(value=value) if value.dtype is DType.BOOL:
                return replace(statement, value=value.cast(DType.UINT8))
            case For():
                return replace(statement, body=_store_bools_as_bytes(statement.body))
            case If():
                return If(statement.condition, *map(_store_bools_as_bytes, (statement.then, statement.otherwise)))
        return statement

    return tuple(map(legalize_statement, block))
