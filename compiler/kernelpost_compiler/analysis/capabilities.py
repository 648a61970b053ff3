"""The optional device capabilities that a program depends on, and the diagnostics about them.

Invariant: a program that a device cannot compute to the specified accuracy gets an error or a warning.
"""

from typing import Literal

from kernelpost_compiler.ir.tensor import Apply, Bitcast, Cast, Expr, Program, Tensor
from kernelpost_compiler.ir.walk import iter_nodes
from kernelpost_compiler.options import HalfStrategy, Options
from kernelpost_compiler.target import Target
from kernelpost_schemas.diagnostics import Diagnostic, Span, make_diagnostic, make_error
from kernelpost_schemas.dtypes import DType

type Capability = Literal["float64", "subnormals", "exact_division"]

_STRATEGY_DESCRIPTIONS: dict[HalfStrategy, str] = {
    "native": "float16 uses the device's half type, with half arithmetic where that gives the same bits",
    "promote": "float16 is kept in memory only, and the device converts it on load and store",
    "software": "float16 is kept as 16-bit integers, which integer code converts",
}
_ACCURACY_WARNINGS: dict[Capability, str] = {
    "subnormals": "this device flushes float32 subnormals to zero",
    "exact_division": "this device does not round float32 division and square roots correctly",
}


def _list_typed_nodes(program: Program) -> list[Tensor | Expr]:
    return [*program.inputs, *program.stages, *iter_nodes(*(stage.body for stage in program.stages))]


def get_required_capabilities(program: Program) -> dict[Capability, Span | None]:
    """Return the optional capabilities that affect `program`, each with the span of its first use."""
    capabilities: dict[Capability, Span | None] = {}
    for node in _list_typed_nodes(program):
        if node.dtype is DType.FLOAT64:
            capabilities.setdefault("float64", node.span)
        elif isinstance(node, Apply) and node.dtype.is_float:
            capabilities.setdefault("subnormals", node.span)
            if node.op in ("div", "floordiv", "sqrt"):
                capabilities.setdefault("exact_division", node.span)
    return capabilities


def check_capabilities(program: Program, target: Target) -> list[Diagnostic]:
    """Return a warning for each accuracy-related capability that `target` lacks. Raise if it lacks float64."""
    warnings = []
    for capability, span in get_required_capabilities(program).items():
        if capability == "float64" and not target.float64:
            raise make_error("unsupported", "this device has no float64", span, "use float32, or another device")
        if not getattr(target, capability):
            warnings.append(make_diagnostic("warning", "device-accuracy", _ACCURACY_WARNINGS[capability], span))
    return warnings


def select_f16_strategy(program: Program, target: Target, options: Options) -> tuple[HalfStrategy, list[Diagnostic]]:
    """Return the float16 strategy, and the note that describes it if `program` uses float16."""
    half_nodes = [node for node in _list_typed_nodes(program) if node.dtype is DType.FLOAT16]
    strategy = options.f16 if options.f16 != "auto" else "native"
    if strategy == "native" and not target.native_half:
        if options.f16 == "native" and half_nodes:
            hint = 'leave `f16` at "auto", which gives the same results'
            raise make_error("unsupported", "this device has no native float16", half_nodes[0].span, hint)
        strategy = "promote"
    if not half_nodes:
        return strategy, []
    message = f"{_STRATEGY_DESCRIPTIONS[strategy]}; {_describe_roundings(program, half_nodes, options)}"
    return strategy, [make_diagnostic("note", "f16-legalized", message, half_nodes[0].span)]


def _describe_roundings(program: Program, half_nodes: list[Tensor | Expr], options: Options) -> str:
    if options.precision == "strict":
        return "every operation is rounded to float16, but sums accumulate in float32"
    casts = [node for node in half_nodes if isinstance(node, Bitcast) or (isinstance(node, Cast) and node.explicit)]
    lines = sorted({node.span.line for node in casts if node.span})
    outputs = [node.name for node in half_nodes if isinstance(node, Tensor) and node.name in program.outputs]
    locations = [*(f"on line {line}" for line in lines), *(f"in the output `{name}`" for name in outputs)]
    listed = ", ".join(locations[:8]) + (f" and in {len(locations) - 8} more places" if len(locations) > 8 else "")
    rounding = f"values are rounded {listed}" if locations else "nothing is rounded to float16"
    return f"arithmetic is that of float32, and {rounding}"
