"""Helper functions that use Clang's extensions to OpenCL C, which PoCL accepts."""

from kernelpost_compiler.ir.values import Function, Value, Var, call_verbatim
from kernelpost_schemas.dtypes import DType

AVX512 = "defined(__AVX512F__)"


def emit_preprocessor_branch(condition: str, expression: str, otherwise: str) -> str:
    """Return a helper body with an `#if`, for features that only the device's compiler knows it has."""
    return f"#if {condition}\nreturn {expression};\n#else\n{otherwise}\n#endif"


def call_per_lane(name: str, **args: Value) -> Value:
    """Apply the device's scalar function `name` to each lane. It indexes vectors, which needs Clang."""
    first = next(iter(args))
    body = f"return {name}({', '.join(args)});"
    if (lanes := args[first].lanes) > 1:
        step = f"{first}[lane] = {name}({', '.join(f'{arg}[lane]' for arg in args)});"
        body = f"#pragma unroll 1\nfor (int lane = 0; lane < {lanes}; lane++)\n    {step}\nreturn {first};"
    return call_verbatim(f"scalar_{name}", body, **args)


def call_any_lane(mask: Value) -> Value:
    """Return whether any lane of `mask` is true. It needs Clang; PoCL's own `any` branches every few lanes."""
    if mask.lanes == 1:
        return mask
    body = emit_preprocessor_branch(
        "__has_builtin(__builtin_reduce_or)", "__builtin_reduce_or(mask) < 0", "return any(mask);"
    )
    return Function(f"any_of_{mask.lanes}", (Var(DType.BOOL, mask.lanes, "mask"),), DType.BOOL, 1, body)(mask)
