"""Lowers a typed program to a plan, as one flat list of passes.

Invariant: lowering is pure and deterministic, and depends on the device only through its `Backend` and `Target`.
"""

from functools import partial

from kernelpost_compiler.analysis.capabilities import check_capabilities, select_f16_strategy
from kernelpost_compiler.analysis.cost import count_flops, count_traffic_bytes
from kernelpost_compiler.backends.base import KernelPass, TensorPass
from kernelpost_compiler.backends.selection import select_backend
from kernelpost_compiler.codegen.dialect import Dialect
from kernelpost_compiler.codegen.printer import print_kernels
from kernelpost_compiler.integer_math import round_up
from kernelpost_compiler.ir.kernel import Kernel
from kernelpost_compiler.ir.kernel_verify import verify_kernel
from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.ir.tensor_text import format_program
from kernelpost_compiler.ir.tensor_verify import verify_program
from kernelpost_compiler.legalize.expand import expand_operations
from kernelpost_compiler.legalize.storage import legalize_storage
from kernelpost_compiler.options import Options
from kernelpost_compiler.passes.assume_sizes import assume_unbound_sizes, format_assumed_sizes
from kernelpost_compiler.passes.guard import insert_guards
from kernelpost_compiler.passes.hoist_reductions import hoist_reductions
from kernelpost_compiler.passes.inline import inline_stages
from kernelpost_compiler.passes.legalize_compute import legalize_compute
from kernelpost_compiler.passes.prune import prune_stages
from kernelpost_compiler.passes.reshape_reductions import reshape_reductions
from kernelpost_compiler.passes.simplify import simplify_program
from kernelpost_compiler.passes.unreshape import unreshape_outputs
from kernelpost_compiler.plan import Launch, Plan, Pointer, TensorMap
from kernelpost_compiler.schedule.context import FAULT_FLAG, LoweringContext
from kernelpost_compiler.schedule.group import Dispatch
from kernelpost_compiler.schedule.memory_plan import MemoryPlan
from kernelpost_compiler.schedule.scheduler import match_patterns, schedule_program
from kernelpost_compiler.target import Target


class _Trace:
    """If `enabled`, verifies and prints the IR after each pass."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.entries: list[tuple[str, str]] = []

    def record_program(self, pass_name: str, program: Program) -> Program:
        if self.enabled:
            verify_program(program)
            self.entries.append((pass_name, format_program(program)))
        return program

    def record_kernels(self, pass_name: str, kernels: list[Kernel]) -> list[Kernel]:
        if self.enabled:
            for kernel in kernels:
                verify_kernel(kernel)
            self.entries.append((pass_name, print_kernels(kernels, Dialect())))
        return kernels


def lower_program(program: Program, target: Target, options: Options) -> Plan:
    """Return the plan that runs `program`. Raise `DiagnosedError` if `target` cannot run it or its schedule."""
    trace = _Trace(options.trace)
    source_comment = format_assumed_sizes(program)
    typed = program = prune_stages(assume_unbound_sizes(trace.record_program("type check", program)))
    warnings = check_capabilities(program, target)
    f16, f16_notes = select_f16_strategy(program, target, options)
    backend = select_backend(target, f16)
    language = backend.language

    tensor_passes: dict[str, TensorPass] = {
        "legalize compute": partial(legalize_compute, precision=options.precision, native_half=f16 == "native"),
        "simplify": simplify_program,
        "guard": insert_guards,
        "hoist reductions": hoist_reductions,
        "inline": inline_stages,
        **backend.tensor_passes,
        **(backend.fast_passes if options.precision == "fast" else {}),
        "unreshape": unreshape_outputs,
    }
    for name, tensor_pass in tensor_passes.items():
        program = trace.record_program(name, tensor_pass(program))

    lowering = LoweringContext(
        program, target, options, f16, backend.heuristics, language.intrinsics, backend.templates, reshape_reductions
    )
    match_patterns(program, lowering, backend.pattern_matchers)
    program = trace.record_program("reshape reductions", reshape_reductions(program, lowering))
    schedule_program(program, lowering)
    for dispatch_pass in backend.dispatch_passes:
        dispatch_pass(lowering)
    kernels = trace.record_kernels("schedule", [dispatch.kernel for dispatch in lowering.dispatches])

    kernel_passes: dict[str, KernelPass] = {
        **backend.kernel_passes,
        "legalize storage": partial(legalize_storage, conversions=language.conversions),
        "expand": partial(expand_operations, backend_registries=language.expansions),
    }
    for name, kernel_pass in kernel_passes.items():
        kernels = trace.record_kernels(name, list(map(kernel_pass, kernels)))

    memory, declared = lowering.memory, typed.tensors
    outputs = [lowering.tensors[name] for name in program.outputs]
    persistent_tensors = [*program.inputs, *outputs, *([FAULT_FLAG] if lowering.faults else [])]
    memory.allocate_all(persistent_tensors, [dispatch.tensors for dispatch in lowering.dispatches])
    return Plan(
        source=source_comment + print_kernels(kernels, language.make_dialect()),
        allocations=tuple(round_up(size, language.allocation_multiple) for size in memory.allocations),
        inputs={tensor.name: memory.get_placement(tensor) for tensor in program.inputs},
        outputs={
            tensor.name: memory.get_placement(tensor)._replace(shape=typed.evaluate_shape(declared[tensor.name]))
            for tensor in outputs
        },
        launches=tuple(_make_launch(dispatch, memory) for dispatch in lowering.dispatches),
        fault_flag=memory.get_placement(FAULT_FLAG) if lowering.faults else None,
        faults=tuple(lowering.faults),
        f16=f16,
        diagnostics=(*program.diagnostics, *warnings, *f16_notes, *lowering.notes),
        tuning_parameters=lowering.tuning_parameters,
        flops=count_flops(typed),
        traffic_bytes=count_traffic_bytes(typed),
        stages=tuple(trace.entries),
    )


def _make_launch(dispatch: Dispatch, memory: MemoryPlan) -> Launch:
    pointers = [Pointer(memory.get_placement(tensor).allocation) for tensor in dispatch.tensors]
    tensor_maps = [TensorMap(memory.get_placement(tensor), layout) for tensor, layout in dispatch.tensor_maps]
    kernel = dispatch.kernel
    return Launch(
        kernel.name, dispatch.grid, kernel.block, (*tensor_maps, *pointers, *dispatch.scalars), dispatch.shared_bytes
    )
