"""mbarrier instructions; driver/mbarrier.c executes them."""

from .memory import C_SPACES, take_space
from .op import Op, handles
from .parse import Name, PtxError


def take_mbarrier(op: Op, index: int, allows_remote: bool = False) -> str:
    """Consume the common modifiers; return the C arguments (thread, space, address) for operand `index`."""
    op.require_sm(80)
    op.frame.cooperative = True
    op.require_modifier("b64")
    op.take_modifier("relaxed", "release", "acquire")
    op.take_modifier("cta", "cluster")
    space = take_space(op)
    if space == "global" or (space == "cluster" and not allows_remote):
        raise PtxError("unsupported state space: expected .shared::cta or a generic address")
    return f"t, {C_SPACES[space]}, {op.read_address(index, space)}"


@handles("mbarrier.init")
def initialize_mbarrier(op: Op) -> str:
    return f"sim_init_mbarrier({take_mbarrier(op, 0)}, {op.read_operand(1, 'u32')}, {op.allocate_site()});"


@handles("mbarrier.inval")
def invalidate_mbarrier(op: Op) -> str:
    return f"sim_invalidate_mbarrier({take_mbarrier(op, 0)}, {op.allocate_site()});"


@handles("mbarrier.expect_tx", "mbarrier.complete_tx")
def update_tx_count(op: Op) -> str:
    op.require_sm(90)
    mbarrier, update = take_mbarrier(op, 0, allows_remote=True), op.name.removeprefix("mbarrier.").upper()
    return f"sim_update_mbarrier({mbarrier}, {update}, {op.read_operand(1, 'u32')}, {op.allocate_site()});"


@handles("mbarrier.arrive", "mbarrier.arrive_drop")
def signal_arrival(op: Op) -> str:
    if "shared::cluster" in op.modifiers and op.get_operand(0) != Name("_"):
        raise PtxError("the destination of an arrival on .shared::cluster must be _")
    mbarrier, update = take_mbarrier(op, 1, allows_remote=True), op.name.removeprefix("mbarrier.").upper()
    code, count, site = "", "1", op.allocate_site()
    if op.take_modifier("expect_tx"):
        op.require_sm(90)
        code = f"sim_update_mbarrier({mbarrier}, EXPECT_TX, {op.read_operand(2, 'u32')}, {site}); "
    elif op.take_modifier("noComplete"):
        count = op.read_operand(2, "u32")
    elif len(op.operands) > 2:
        op.require_sm(90)
        count = op.read_operand(2, "u32")
    return code + op.write_operand(0, "b64", f"sim_update_mbarrier({mbarrier}, {update}, {count}, {site})")


@handles("mbarrier.test_wait", "mbarrier.try_wait")
def test_phase(op: Op) -> str:
    mbarrier = take_mbarrier(op, 1)
    parity = (
        op.read_operand(2, "u32") if op.take_modifier("parity") else f"(Mbarrier){{{op.read_operand(2, 'b64')}}}.parity"
    )
    if op.name == "mbarrier.try_wait":
        op.require_sm(90)
        if len(op.operands) > 3:
            op.read_operand(3, "u32")  # the suspend time hint
    return op.write_operand(0, "pred", f"sim_test_mbarrier({mbarrier}, {parity}, {op.allocate_site()})")


@handles("mbarrier.pending_count")
def get_pending_count(op: Op) -> str:
    op.require_sm(80)
    return op.write_operand(0, "u32", f"(Mbarrier){{{op.read_operand(1, op.require_modifier('b64'))}}}.pending_count")


@handles("cp.async.mbarrier")
def signal_copy_arrival(op: Op) -> str:
    """Complete the thread's cp.async copies immediately. Without .noinc, the pending count does not change."""
    op.require_modifier("arrive")
    mbarrier = take_mbarrier(op, 0)
    arrival = f"sim_update_mbarrier({mbarrier}, ARRIVE, 1, {op.allocate_site()});" if op.take_modifier("noinc") else ""
    return f"sim_flush_copies(t); {arrival}"
