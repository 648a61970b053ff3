"""Translates a parsed module to one C file: its functions and the tables that driver/abi.h describes."""

import math
from collections.abc import Iterable

from . import bulk_copy, cluster, compare, control, convert, floating, integer, mbarrier, memory, warp  # noqa: F401
from .layout import Frame, ModuleLayout, assign_offsets, get_c_type
from .op import encode_number, translate_instruction
from .parse import BITS, Label, Module, Name, PtxError, Variable
from .wgmma import find_accumulators

STATIC_SHARED_LIMIT = 48 * 1024
CONSTANT_LIMIT = 64 * 1024
INLINED_ACCESS_LIMIT = 100  # beyond this, inlining the address checks costs gcc more than it saves


def format_array(type_: str, rows: Iterable[object]) -> str:
    """Return a C compound literal: an array of `type_` with the initializers `rows`."""
    return f"(const {type_}[]){{{', '.join(map(str, rows))}}}"


def format_dimensions(sizes: list[int]) -> str:
    """Return a Dim3 initializer. Omitted `sizes` are 1, and [0] stands for an absent directive."""
    return "{{{}, {}, {}}}".format(*sizes, 1, 1) if sizes[0] else "{0}"


def format_signature(frame: Frame) -> str:
    function = frame.function
    params = [] if function.is_kernel else [f"u8 *{frame.get_c_name(v)}" for v in function.results + function.params]
    return f"static void {frame.layout.function_names[function.name]}({', '.join(['Thread *t', *params])})"


def define_function(frame: Frame) -> str:
    """Return the C definition of the function of `frame`, and record in `frame` what it uses."""
    function, sites = frame.function, frame.layout.site_lines
    frame.accumulators = find_accumulators(function)
    body = [
        f"{frame.get_c_name(s)}:;" if isinstance(s, Label) else translate_instruction(frame, s) for s in function.body
    ]
    prologue = [format_signature(frame) + " {", "u32 carry = 0, local_top = t->local_top;"]
    if count := len(frame.accumulators):
        prologue.append(f"u32 accumulators[{count}] = {{[0 ... {count - 1}] = (u32)POISON}};")
    for symbol, name in frame.names.items():
        if isinstance(symbol, Label) or symbol in function.results + function.params:
            continue
        if symbol.space == "reg":
            c = "u" + get_c_type(symbol.type)[1:]
            prologue.append(f"{c} {name} = {'1' if symbol.type == 'pred' else f'({c})POISON'};")
        elif symbol.space == "param":
            prologue.append(f"u8 {name}[{symbol.size}] __attribute__((aligned(16)));")

    if frame.locals or frame.callees:  # a caller checks the stack too, in case it recurses
        offsets, size = assign_offsets(list(frame.locals))
        align = max([1, *(v.align for v in frame.locals)])
        sites.append(next(s.line for s in function.body if not isinstance(s, Label)))
        prologue.append(f"u64 locals = sim_local_push(t, {size}, {align}, {len(sites) - 1});")
        for variable, offset in offsets.items():
            name = frame.get_c_name(variable)
            prologue.append(f"u64 {name}_address = locals + {offset};")
            if variable.space == "param":
                copy = f"*locate_access(t, LOCAL, {name}_address + i, 1, STORE, {len(sites) - 1}) = {name}[i];"
                prologue.append(f"for (u32 i = 0; i < {variable.size}; i++) {copy}")
    return "\n".join([*prologue, *body, "leave: t->local_top = local_top;", "}"])


def describe_kernel(frame: Frame, frames: dict[str, Frame]) -> str:
    """Return a kernel's KernelInfo initializer, which covers its callees. Call it after `define_function`."""
    kernel, layout = frame.function, frame.layout
    reachable_names = [kernel.name]
    for name in reachable_names:
        reachable_names.extend(callee for callee in frames[name].callees if callee not in reachable_names)
    reachable_frames = [frames[name] for name in reachable_names]

    variables = list(dict.fromkeys(v for f in reachable_frames for v in f.shared))
    _, static_shared = assign_offsets([v for v in variables if not v.extern])
    if static_shared > STATIC_SHARED_LIMIT:
        raise PtxError(f"{kernel.name} uses too much shared data ({static_shared} bytes, {STATIC_SHARED_LIMIT} max)")
    shared = [(layout.get_shared_index(v), v.size, v.align) for v in variables if not v.extern]
    if any(v.extern for v in variables):
        shared.append((0, 0, layout.dynamic_align))

    offsets, param_bytes = assign_offsets(kernel.params)
    limit = 32764 if layout.module.sm >= 70 and layout.module.version >= 81 else 4096
    if param_bytes > limit:
        raise PtxError(f"{kernel.name} uses too much parameter space ({param_bytes} bytes, {limit} max)")

    required = kernel.tuning.get("reqntid", [0])
    if "reqnctapercluster" in kernel.tuning and layout.module.sm < 90:
        raise PtxError(f".reqnctapercluster of {kernel.name} requires .target sm_90 or higher")
    fields = [
        f'"{kernel.name}"',
        layout.function_names[kernel.name],
        int(any(f.cooperative for f in reachable_frames)),
        static_shared,
        sum(assign_offsets(list(f.locals))[1] for f in reachable_frames),
        math.prod(kernel.tuning.get("maxntid", required)),
        int(any(f.compact_shared for f in reachable_frames)),
        min([max(f.increased_register_count for f in reachable_frames) or 256, *kernel.tuning.get("maxnreg", [])]),
        max([1, *kernel.tuning.get("minnctapersm", [])]),
        format_dimensions(required),
        format_dimensions(kernel.tuning.get("reqnctapercluster", [0])),
        param_bytes,
        len(offsets),
        len(shared),
        format_array("ParamInfo", (f"{{{offset}, {v.size}, {v.align}}}" for v, offset in offsets.items())),
        format_array("SharedInfo", (f"{{{index}, {size}, {align}}}" for index, size, align in shared)),
    ]
    return f"\n{{{', '.join(map(str, fields))}}}"


def describe_variable(variable: Variable, layout: ModuleLayout) -> str:
    """Return the VariableInfo initializer of a global or constant variable."""
    data, relocations, width = b"", [], BITS[variable.type] // 8
    for value in variable.values:
        if isinstance(value, Name):
            target = layout.module.scope.find_symbol(value.text)
            if not isinstance(target, Variable) or target not in layout.globals or width != 8:
                raise PtxError(f"unsupported address of {value.text} in the initializer of {variable.name}")
            relocations.append(f"{{{len(data)}, {layout.globals[target]}, {value.offset}}}")
        data += (0 if isinstance(value, Name) else encode_number(value, variable.type)).to_bytes(width, "little")
    if len(data) > variable.size:
        raise PtxError(f"too many values in the initializer of {variable.name}")
    text = "".join(f"\\{byte:o}" for byte in data)
    counts = f"{variable.size}, {len(data)}, {int(variable.space == 'const')}, {len(relocations)}"
    return f'\n{{"{variable.name}", {counts}, "{text}", {format_array("Relocation", relocations)}}}'


def emit_module(module: Module) -> str:
    """Return the C source for `module`. It exports one symbol, `sim_module`."""
    layout = ModuleLayout(module)
    frames = {name: Frame(layout, function) for name, function in module.functions.items()}
    prototypes = [format_signature(frame) + ";" for frame in frames.values()]
    definitions = [define_function(frame) for frame in frames.values()]
    kernels = [describe_kernel(frame, frames) for frame in frames.values() if frame.function.is_kernel]
    if (constant := assign_offsets([v for v in layout.globals if v.space == "const"])[1]) > CONSTANT_LIMIT:
        raise PtxError(f"the module uses too much constant data ({constant} bytes, {CONSTANT_LIMIT} max)")
    fields = [
        *(module.version, module.sm, int(module.target[-1] == "a")),
        *(len(kernels), len(layout.globals), len(layout.site_lines)),
        format_array("KernelInfo", kernels),
        format_array("VariableInfo", (describe_variable(variable, layout) for variable in layout.globals)),
        format_array("u32", layout.site_lines),
    ]
    table = f"const ModuleInfo sim_module = {{{', '.join(map(str, fields))}}};\n"
    compact = ["#define MANY_ACCESSES"] if len(layout.site_lines) > INLINED_ACCESS_LIMIT else []
    return "\n".join([*compact, '#include "ops.h"', *prototypes, *definitions, table])
