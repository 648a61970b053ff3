"""Warp collectives and matrix instructions; driver/warp.c executes them."""

from .op import Op, handles
from .parse import Operand, PtxError

ALL_LANES = "~0u"
MMA_INPUTS = {  # bits per element, the oldest target of each supported K, and the accumulators
    "f16": (16, {8: 75, 16: 80}, ("f16", "f32")),
    "bf16": (16, {8: 80, 16: 80}, ("f32",)),
    "tf32": (32, {4: 80, 8: 80}, ("f32",)),
    "s8": (8, {16: 80, 32: 80}, ("s32",)),
    "u8": (8, {16: 80, 32: 80}, ("s32",)),
    "e4m3": (8, {16: 89, 32: 89}, ("f16", "f32")),
    "e5m2": (8, {16: 89, 32: 89}, ("f16", "f32")),
}


def emit_collective(op: Op, kind: str, mask: str, inputs: dict[int, str], detail: str = "0") -> str:
    """Return C that stores `inputs` in Thread.in by index, then runs the collective `kind` on the lanes of `mask`."""
    op.frame.cooperative = True
    stores = "".join(f"t->in[{i}] = {value}; " for i, value in inputs.items())
    return f"{stores}sim_collective(t, {kind.upper()}, {mask}, {detail}, {op.allocate_site()});"


def write_results(op: Op, targets: tuple[Operand, ...], *types: str) -> str:
    """Return C that copies a collective's results from Thread.out to the registers `targets`."""
    return " ".join(op.write_operand(target, types[i], f"t->out[{i}]") for i, target in enumerate(targets))


def read_member_mask(op: Op, index: int) -> str:
    op.require_modifier("sync")
    return op.read_operand(index, "b32")


@handles("shfl")
def translate_shuffle(op: Op) -> str:
    mode, type_ = op.require_modifier("up", "down", "bfly", "idx"), op.require_modifier("b32")
    inputs = dict(enumerate(op.read_sources(type_, type_, type_)))
    return emit_collective(op, f"shfl_{mode}", read_member_mask(op, 4), inputs) + write_results(
        op, op.get_elements(0, 1, 2), type_, "pred"
    )


@handles("vote")
def translate_vote(op: Op) -> str:
    mode = op.require_modifier("all", "any", "uni", "ballot")
    code = emit_collective(op, f"vote_{mode}", read_member_mask(op, 2), {0: op.read_operand(1, "pred")})
    return code + write_results(op, op.get_elements(0, 1), op.require_modifier("b32" if mode == "ballot" else "pred"))


@handles("match")
def translate_match(op: Op) -> str:
    op.require_sm(70)
    mode, type_ = op.require_modifier("any", "all"), op.require_modifier("b32", "b64")
    code = emit_collective(op, f"match_{mode}", read_member_mask(op, 2), {0: op.read_operand(1, type_)})
    return code + write_results(op, op.get_elements(0, 1, 2 if mode == "all" else 1), "b32", "pred")


@handles("redux")
def translate_reduction(op: Op) -> str:
    op.require_sm(80)
    operation, type_ = (
        op.require_modifier("add", "min", "max", "and", "or", "xor"),
        op.require_modifier("s32", "u32", "b32"),
    )
    code = emit_collective(op, f"redux_{operation}", read_member_mask(op, 2), {0: op.read_operand(1, type_)})
    return code + write_results(op, op.get_elements(0, 1), type_)


@handles("elect")
def elect_lane(op: Op) -> str:
    op.require_sm(90)
    return emit_collective(op, op.name, read_member_mask(op, 1), {}) + write_results(
        op, op.get_elements(0, 2), "b32", "pred"
    )


@handles("activemask")
def translate_active_mask(op: Op) -> str:
    return emit_collective(op, "activemask", ALL_LANES, {}) + write_results(
        op, op.get_elements(0, 1), op.require_modifier("b32")
    )


def require_sync_aligned(op: Op, *modifiers: str) -> None:
    """Consume .sync, .aligned and `modifiers`, all of which must be present."""
    for modifier in ("sync", "aligned", *modifiers):
        op.require_modifier(modifier)


@handles("ldmatrix", "stmatrix")
def move_matrices(op: Op) -> str:
    loads = op.name == "ldmatrix"
    op.require_sm(75 if loads else 90)
    require_sync_aligned(op, "m8n8", "b16")
    count, space = int(op.require_modifier("x1", "x2", "x4")[1]), op.take_modifier("shared", "shared::cta")[:6]
    form = [
        op.read_address(int(loads), space),
        str(count),
        space.upper() or "GENERIC",
        str(int(bool(op.take_modifier("trans")))),
    ]
    if loads:
        code = emit_collective(op, op.name, ALL_LANES, dict(enumerate(form)))
        return code + write_results(op, op.get_elements(0, count), *["b32"] * count)
    data = [op.read_operand(item, "b32") for item in op.get_elements(1, count)]
    return emit_collective(op, op.name, ALL_LANES, dict(enumerate(form + data)))


@handles("movmatrix")
def transpose_matrix(op: Op) -> str:
    op.require_sm(75)
    require_sync_aligned(op, "m8n8", "trans", "b16")
    return emit_collective(op, op.name, ALL_LANES, {0: op.read_operand(1, "b32")}) + write_results(
        op, op.get_elements(0, 1), "b32"
    )


@handles("mma")
def multiply_matrices(op: Op) -> str:
    if op.take_modifier("row", "col") != "row" or op.take_modifier("row", "col") != "col":
        raise PtxError("unsupported layout: only .row.col")
    require_sync_aligned(op)
    k = int(op.require_modifier("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")[6:])
    d, a, b = (
        op.require_modifier("f16", "f32", "s32"),
        op.require_modifier(*MMA_INPUTS),
        op.require_modifier(*MMA_INPUTS),
    )
    c = op.require_modifier(d)
    bits, targets, accumulators = MMA_INPUTS[a]
    if k not in targets or d not in accumulators or MMA_INPUTS[b] != MMA_INPUTS[a]:
        raise PtxError("unsupported combination of shape and types")
    op.require_sm(targets[k])
    saturate = int(d == "s32" and bool(op.take_modifier("satfinite")))
    b_count, c_count = k * bits // 128, 2 if d == "f16" else 4
    inputs: dict[int, str] = {}
    for index, start, count in ((1, 0, 2 * b_count), (2, 4, b_count), (3, 6, c_count)):
        inputs |= {start + i: op.read_operand(item, "b32") for i, item in enumerate(op.get_elements(index, count))}
    shape = f"static const MmaShape shape = {{{k}, {f'{a}, {b}, {c}, {d}'.upper()}, {saturate}}}; "
    code = emit_collective(op, op.name, ALL_LANES, inputs, "&shape")
    return shape + code + write_results(op, op.get_elements(0, c_count), *["b32"] * c_count)
