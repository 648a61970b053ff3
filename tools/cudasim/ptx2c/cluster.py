"""The cluster's barrier, and addresses in the shared memory of its other blocks."""

from .op import Op, handles


@handles("barrier.cluster")
def synchronize_cluster(op: Op) -> str:
    op.require_sm(90)
    op.frame.cooperative = True
    form = op.require_modifier("arrive", "wait")
    op.take_modifier(*(("release", "relaxed") if form == "arrive" else ("acquire",)))
    op.take_modifier("aligned")
    return f"sim_{form}_cluster(t, {op.allocate_site()});"


def take_address_type(op: Op) -> str:
    op.require_sm(90)
    op.frame.compact_shared = True
    return op.require_modifier("u32", "u64") if op.take_modifier("shared::cluster") else op.require_modifier("u64")


@handles("mapa")
def map_address(op: Op) -> str:
    type_ = take_address_type(op)
    return op.write_operand(
        0, type_, f"sim_map_address(t, {op.read_operand(1, type_)}, {op.read_operand(2, 'u32')}, {op.allocate_site()})"
    )


@handles("getctarank")
def get_block_rank(op: Op) -> str:
    return op.write_operand(0, "u32", f"(u32){op.read_operand(1, take_address_type(op))} >> RANK_SHIFT")
