"""Float operations that are one PTX instruction, and that NVRTC would not select unaided.

Invariant: each meets the contract of the portable expansion that it replaces.
"""

from kernelpost_compiler.ir.values import Value, call, call_verbatim
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32

RULES = ExpansionRegistry()
SM80_RULES = ExpansionRegistry()


def _call_ptx(instruction: str, **args: Value) -> Value:
    """Apply a float32 PTX `instruction` to `args`."""
    operands = ", ".join(f"%{number}" for number in range(len(args) + 1))
    inputs = ", ".join(f'"f"({name})' for name in args)
    body = f'float result;\nasm("{instruction}.f32 {operands};" : "=f"(result) : {inputs});\nreturn result;'
    return call_verbatim(instruction.replace(".", "_").lower(), body, **args)


RULES.register("limited", when=is_float32, inline=True)(lambda x, limit: _call_ptx("min", a=x, b=limit))
RULES.register("ratio", when=is_float32, inline=True)(lambda a, b: a * _call_ptx("rcp.approx.ftz", x=b))
SM80_RULES.register("maximum", when=is_float32, inline=True)(lambda a, b: _call_ptx("max.NaN", a=a, b=b))
SM80_RULES.register("minimum", when=is_float32, inline=True)(lambda a, b: _call_ptx("min.NaN", a=a, b=b))
SM80_RULES.register("relu", when=is_float32, inline=True)(lambda x: call("maximum", x, 0))
