"""Moves, loads, stores, atomics and asynchronous copies."""

from .floating import emit_encode, emit_flush_to_zero, get_scalar_type, join_lanes, split_lanes
from .layout import get_c_type
from .op import BYTES, FLOATS, HALVES, INTEGERS, UNTYPED, Op, handles
from .parse import BITS, Group, Name, PtxError, Variable

STORABLE = (*BYTES, *INTEGERS, *UNTYPED, "f32", "f64")
C_SPACES = {"": "GENERIC", "const": "GLOBAL"} | {
    name: name.upper() for name in ("global", "shared", "cluster", "local")
}

# All threads run on one host thread, so ordering and caching modifiers have no effect.
ORDERING = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gl", "gpu", "sys")
EVICTION = ("evict_normal", "evict_first", "evict_last", "evict_unchanged", "no_allocate")
CACHING = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{policy}" for level in ("L1", "L2") for policy in EVICTION),
)
ATOMICS = {
    "add": "old + b",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "min": "old < b ? old : b",
    "max": "old > b ? old : b",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "exch": "b",
    "cas": "old == b ? c : old",
}


def take_space(op: Op, *others: str) -> str:
    """Consume and return the state space: "" for generic, and "cluster" for .shared::cluster."""
    if op.take_modifier("shared::cluster"):
        op.require_sm(90)
        return "cluster"
    return op.take_modifier("global", "shared", "shared::cta", *others).split("::")[0]


def take_hints(op: Op) -> None:
    """Consume the ordering and caching modifiers, and the cache policy operand if there is one."""
    while op.take_modifier(*ORDERING, *CACHING):
        pass
    if op.take_modifier("L2::cache_hint"):
        op.require_sm(80)
        op.read_operand(len(op.operands) - 1, "b64")


def take_vector_length(op: Op) -> int:
    return int(op.take_modifier("v2", "v4", "v8")[1:] or 1)


def emit_pointer(op: Op, index: int, space: str, size: int, direction: str) -> str:
    """Return a C pointer to the `size` bytes that operand `index` addresses, with a bounds check."""
    if size > 16:
        raise PtxError("accesses wider than 16 bytes are not supported")
    if space == "param":
        base = op.get_address_base(index)
        variable = op.find_symbol(base)
        if isinstance(base, Name) and isinstance(variable, Variable) and variable.space == "param":
            if not 0 <= base.offset <= variable.size - size:
                raise PtxError(f"outside {variable.name}")
            offset = op.frame.get_param_offset(variable)
            start = op.frame.get_c_name(variable) if offset is None else f"(u8 *)sim_block.params + {offset}"
            return f"({start} + {base.offset})"
        space = "const" if op.frame.function.is_kernel else "local"
    address = op.read_address(index, space)
    return f"locate_access(t, {C_SPACES[space]}, {address}, {size}, {direction}, {op.allocate_site()})"


@handles("ld", "ldu", "st")
def translate_load_or_store(op: Op) -> str:
    space = take_space(op, "local", "const", "param", "param::entry", "param::func")
    type_, count = op.require_modifier(*STORABLE), take_vector_length(op)
    take_hints(op)
    size, c = count * BITS[type_] // 8, get_c_type(type_)
    if op.name == "st":
        start = emit_pointer(op, 0, space, size, "STORE")
        moves = [
            f"p[{i}] = {op.read_operand(item, type_, wider=True)};" for i, item in enumerate(op.get_elements(1, count))
        ]
    else:
        start = emit_pointer(op, 1, space, size, "LOAD")
        moves = [
            op.write_operand(item, type_, f"p[{i}]", wider=True) for i, item in enumerate(op.get_elements(0, count))
        ]
    return f"{c} *p = ({c} *){start}; {' '.join(moves)}"


@handles("mov")
def translate_move(op: Op) -> str:
    type_ = op.require_modifier("pred", *INTEGERS, *UNTYPED, "f32", "f64")
    if not any(isinstance(op.get_operand(i), Group) for i in (0, 1)):
        return op.write_operand(0, type_, op.read_operand(1, type_, wider=op.find_symbol(1) is None))
    targets, sources = op.get_elements(0, 1, 2, 4), op.get_elements(1, 1, 2, 4)
    to_bits, from_bits = BITS[type_] // len(targets), BITS[type_] // len(sources)
    if min(to_bits, from_bits) < 8:
        raise PtxError("too many elements")
    packed = join_lanes([op.read_operand(source, f"b{from_bits}") for source in sources], from_bits)
    parts = (op.write_operand(target, f"b{to_bits}", f"packed >> {to_bits * i}") for i, target in enumerate(targets))
    return f"u64 packed = {packed}; {' '.join(parts)}"


@handles("cvta")
def convert_address(op: Op) -> str:
    sign, space, type_ = (
        "-" if op.take_modifier("to") else "+",
        take_space(op, "local", "const", "param"),
        op.require_modifier("u64"),
    )
    base = {"shared": "SHARED_BASE", "cluster": "SHARED_BASE", "local": "LOCAL_BASE"}.get(space, "0")
    return op.write_operand(0, type_, f"{op.read_operand(1, type_)} {sign} {base}")


@handles("isspacep")
def translate_isspacep(op: Op) -> str:
    is_own_block = "(sim_block.cluster_nctarank == 1 || (u32)a >> RANK_SHIFT == sim_block.cluster_ctarank)"
    tests = {
        "global": "slot != SHARED_SLOT && slot != LOCAL_SLOT",
        "shared": f"slot == SHARED_SLOT && {is_own_block}",
        "cluster": "slot == SHARED_SLOT",
        "local": "slot == LOCAL_SLOT",
    }
    test = tests[take_space(op, "local") or op.require_modifier("global", "shared", "local")]
    return f"u64 a = {op.read_operand(1, 'u64')}, slot = a >> SLOT_BITS; {op.write_operand(0, 'pred', test)}"


def emit_float_atomic_update(op: Op, type_: str, space: str, count: int) -> str:
    """Return a C expression for the new bits of a float atomic, in terms of the C variables `old` and `b`."""
    operation = op.require_modifier("add", *(("min", "max") if count > 1 and type_ in HALVES else ()))
    op.require_sm({"f32": 20, "f64": 60, "f16x2": 60, "f16": 70}.get(type_, 90))
    if BITS[get_scalar_type(type_)] == 16:
        op.require_modifier("noftz")
    scalar, ftz = get_scalar_type(type_), "ftz" if type_ == "f32" and space not in ("shared", "cluster") else ""
    results = []
    for lane in zip(split_lanes(type_, "old"), split_lanes(type_, "b"), strict=True):
        a, b = (f"(double)dec_{scalar}({emit_flush_to_zero(scalar, bits, ftz)})" for bits in lane)
        value = f"{a} + {b}" if operation == "add" else f"float_{operation}({a}, {b})"
        results.append(emit_flush_to_zero(scalar, emit_encode(scalar, value), ftz))
    return join_lanes(results)


@handles("atom", "red")
def translate_atomic(op: Op) -> str:
    space, type_, count = take_space(op), op.require_modifier(*INTEGERS, *UNTYPED, *FLOATS), take_vector_length(op)
    take_hints(op)
    if count > 1:
        op.require_sm(90)
        if space not in ("", "global") or type_ not in ("f32", *HALVES):
            raise PtxError("a vector atomic requires global memory and a float type of at most 32 bits")
    address_index, c = int(op.name == "atom"), get_c_type(type_)
    code = (
        f"{c} *p = ({c} *){emit_pointer(op, address_index, space, count * BITS[type_] // 8, 'STORE')}, before[{count}];"
    )
    if "cas" in op.modifiers:
        code += f" {c} c = {op.read_operand(address_index + 2, type_)};"
    update = (
        emit_float_atomic_update(op, type_, space, count) if type_ in FLOATS else ATOMICS[op.require_modifier(*ATOMICS)]
    )
    for i, item in enumerate(op.get_elements(address_index + 1, count)):
        code += f" {{ {c} old = before[{i}] = p[{i}], b = {op.read_operand(item, type_)}; p[{i}] = {update}; }}"
    results = op.get_elements(0, count) if address_index else ()
    return code + " ".join(op.write_operand(item, type_, f"before[{i}]") for i, item in enumerate(results))


@handles("cp")
def copy_async(op: Op) -> str:
    op.require_modifier("async")
    op.require_sm(80)
    form = op.require_modifier("ca", "cg", "commit_group", "wait_group", "wait_all")
    if form == "commit_group":
        return "sim_copy_commit(t);"
    if form == "wait_group":
        return f"sim_copy_wait(t, {op.read_constant(0)});"
    if form == "wait_all":
        return "sim_copy_commit(t); sim_copy_wait(t, 0);"
    op.require_modifier("shared", "shared::cta")
    op.require_modifier("global")
    take_hints(op)
    size = op.read_constant(2)
    if size not in ((16,) if form == "cg" else (4, 8, 16)):
        raise PtxError(f"cannot copy {size} bytes")
    from_size = str(size)
    if len(op.operands) > 3 and 3 not in op.used_operand_indices:
        ignore = op.find_symbol(3)
        is_predicate = isinstance(ignore, Variable) and ignore.type == "pred"
        from_size = f"{op.read_operand(3, 'pred')} ? 0 : {size}" if is_predicate else op.read_operand(3, "u32")
    site, _source_site = op.allocate_site(), op.allocate_site()  # the driver uses site + 1 for the read
    destination, source = op.read_address(0, "shared"), op.read_address(1, "global")
    return f"sim_copy_async(t, {destination}, {source}, {size}, {from_size}, {site});"


@handles("membar", "fence")
def translate_fence(op: Op) -> str:
    """Validate the modifiers and emit nothing: all threads run on one host thread."""
    if op.take_modifier("mbarrier_init"):
        op.require_sm(90)
        op.require_modifier("release")
        op.require_modifier("cluster")
    elif op.take_modifier("proxy"):
        kind = op.require_modifier("alias", "async", "tensormap::generic")
        op.require_sm(70 if kind == "alias" else 90)
        if kind == "async":
            take_space(op)
        elif kind == "tensormap::generic" and "acquire" in op.modifiers:
            op.read_address(0, "")
            op.read_constant(1)
    elif op.take_modifier("sync_restrict::shared::cta", "sync_restrict::shared::cluster"):
        op.require_sm(90)
    take_hints(op)
    return ""


@handles("prefetch", "prefetchu")
def translate_prefetch(op: Op) -> str:
    """Validate the operand; there is no cache to fill."""
    if op.take_modifier("tensormap"):
        op.require_sm(90)
        return f"(void)({op.read_address(0, op.take_modifier('const', 'param'))});"
    op.require_modifier("L1", "L2", "L2::evict_last", "L2::evict_normal")
    return f"(void)({op.read_address(0, take_space(op, 'local'))});"


@handles("createpolicy")
def create_policy(op: Op) -> str:
    """Write 0 as the cache policy, which every access ignores."""
    op.require_sm(80)
    op.require_modifier("fractional")
    take_hints(op)
    if len(op.operands) > 1:
        op.read_operand(1, "f32")
    return op.write_operand(0, op.require_modifier("b64"), "0")
