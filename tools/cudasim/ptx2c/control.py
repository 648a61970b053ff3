"""Branches, calls, block-wide barriers and other execution control."""

from .op import Op, handles
from .parse import Group, Label, Name, Operand, PtxError, Variable
from .warp import require_sync_aligned


def get_label(op: Op, index_or_operand: int | Operand) -> Label:
    target = op.find_symbol(index_or_operand)
    if not isinstance(target, Label):
        raise PtxError("unknown label")
    return target


@handles("bra")
def translate_branch(op: Op) -> str:
    op.take_modifier("uni")
    return f"goto {op.frame.get_c_name(get_label(op, 0))};"


@handles("brx")
def branch_by_index(op: Op) -> str:
    op.require_modifier("idx")
    op.take_modifier("uni")
    targets = [op.frame.get_c_name(get_label(op, Name(name))) for name in get_label(op, 1).targets]
    cases = " ".join(f"case {i}: goto {target};" for i, target in enumerate(targets))
    return f"switch ({op.read_operand(0, 'u32')}) {{ {cases} }} sim_trap(t, {op.allocate_site()});"


@handles("ret", "exit")
def translate_return(op: Op) -> str:
    op.take_modifier("uni")
    return "goto leave;" if op.name == "ret" or op.frame.function.is_kernel else "sim_exit(t);"


@handles("trap", "brkpt")
def translate_trap(op: Op) -> str:
    return f"sim_trap(t, {op.allocate_site()});"


@handles("nanosleep")
def translate_nanosleep(op: Op) -> str:
    op.require_sm(70)
    return f"(void){op.read_operand(0, op.require_modifier('u32'))};"


@handles("griddepcontrol")
def control_grid_dependency(op: Op) -> str:
    """Emit nothing for either form, since launches never overlap."""
    op.require_sm(90)
    op.require_modifier("launch_dependents", "wait")
    return ""


@handles("setmaxnreg")
def set_register_count(op: Op) -> str:
    op.require_sm_90a()
    increases, register_count = op.require_modifier("inc", "dec") == "inc", op.read_constant(0)
    require_sync_aligned(op, "u32")
    if register_count not in range(24, 257, 8):
        raise PtxError(f"the register count {register_count} is not a multiple of 8 from 24 to 256")
    op.frame.cooperative = True
    if increases:
        op.frame.increased_register_count = max(op.frame.increased_register_count, register_count)
    return f"sim_set_register_count(t, {register_count}, {increases:d}, {op.allocate_site()});"


def get_call_arguments(op: Op, index: int) -> list[Variable]:
    variables = [op.find_symbol(item) for item in op.get_elements(index)]
    params = [v for v in variables if isinstance(v, Variable) and v.space == "param"]
    if len(params) != len(variables):
        raise PtxError("arguments must be .param variables")
    return params


@handles("call")
def translate_call(op: Op) -> str:
    """Translate a call to a .func of this module, to vprintf or to __assertfail."""
    op.take_modifier("uni")
    callee_index = int(isinstance(op.get_operand(0), Group))
    results = get_call_arguments(op, 0) if callee_index else []
    arguments = get_call_arguments(op, callee_index + 1) if len(op.operands) > callee_index + 1 else []
    name = getattr(op.get_operand(callee_index), "text", "")
    c = [op.frame.get_c_name(variable) for variable in results + arguments]
    callee = op.frame.layout.module.functions.get(name)
    if callee and not callee.is_kernel:
        if [v.size for v in results + arguments] != [v.size for v in callee.results + callee.params]:
            raise PtxError(f"the arguments do not match {name}")
        op.frame.callees[name] = None
        return f"{op.frame.layout.function_names[name]}({', '.join(['t', *c])});"
    if (name, len(c)) == ("vprintf", 3):
        return f"*(u32 *){c[0]} = sim_printf(t, *(u64 *){c[1]}, *(u64 *){c[2]}, {op.allocate_site()});"
    if (name, len(c)) == ("__assertfail", 5):
        return f"sim_assert_fail(t, *(u64 *){c[0]}, *(u64 *){c[1]}, *(u32 *){c[2]}, {op.allocate_site()});"
    raise PtxError(f"unsupported call to {name}, which is not a .func of this module")


@handles("bar", "barrier")
def translate_barrier(op: Op) -> str:
    op.frame.cooperative = True
    if op.take_modifier("warp"):
        op.require_modifier("sync")
        return f"sim_collective(t, WARP_SYNC, {op.read_operand(0, 'b32')}, 0, {op.allocate_site()});"
    op.take_modifier("cta")
    aligned = op.name == "bar" or bool(op.take_modifier("aligned"))
    form = op.require_modifier("sync", "arrive", "red")
    reduces = int(form == "red")
    count = op.read_operand(reduces + 1, "u32") if len(op.operands) > 1 + 2 * reduces else "0"
    vote = op.read_operand(len(op.operands) - 1, "pred") if reduces else "0"
    barrier_id = op.read_operand(reduces, "u32")
    code = (
        f"sim_barrier(t, {barrier_id}, {count}, {int(form != 'arrive')}, {int(aligned)}, {vote}, {op.allocate_site()});"
    )
    if reduces:
        result = {"popc": "t->out[0]", "and": "t->out[0] == t->out[1]", "or": "t->out[0] != 0"}
        code += op.write_operand(0, op.require_modifier("u32", "pred"), result[op.require_modifier(*result)])
    return code
