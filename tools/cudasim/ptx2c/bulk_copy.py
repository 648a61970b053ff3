"""cp.async.bulk and cp.async.bulk.tensor (TMA); driver/bulk_copy.c executes them."""

from .op import Op, handles
from .parse import Address, PtxError

SPACES = ("global", "shared::cta", "shared::cluster")


def take_dimension_count(op: Op) -> int:
    """Consume .tensor and return its dimension count, or return 0 for a copy without a tensor map."""
    if not op.take_modifier("tensor"):
        return 0
    op.take_modifier("tile")
    return int(op.require_modifier("1d", "2d", "3d", "4d", "5d")[0])


def read_tensor_fields(op: Op, index: int, dimension_count: int) -> dict[str, object]:
    """Return the BulkCopy fields for operand `index`, which has the form [tensor_map, {coordinates}]."""
    operand = op.get_operand(index)
    if not isinstance(operand, Address) or len(operand.coordinates) != dimension_count:
        raise PtxError(f"operand {index + 1} must be a tensor map with {dimension_count} coordinates")
    return {
        "other": op.read_operand(operand.base, "u64"),
        "dimension_count": dimension_count,
        "coordinates": "{" + ", ".join(op.read_operand(item, "s32") for item in operand.coordinates) + "}",
    }


def take_cache_hint(op: Op) -> None:
    if op.take_modifier("L2::cache_hint"):
        op.read_operand(len(op.used_operand_indices), "b64")


def translate_prefetch(op: Op) -> str:
    op.require_modifier("L2")
    op.require_modifier("global")
    if dimension_count := take_dimension_count(op):
        read_tensor_fields(op, 0, dimension_count)
    else:
        op.read_address(0, "global")
        op.read_operand(1, "u32")
    take_cache_hint(op)
    return ""


def translate_copy(op: Op) -> str:
    dimension_count, destination, source = (
        take_dimension_count(op),
        op.require_modifier(*SPACES),
        op.require_modifier(*SPACES),
    )
    is_store = (destination, source) == ("global", "shared::cta")
    is_between_blocks = (destination, source) == ("shared::cluster", "shared::cta") and not dimension_count
    if not (is_store or is_between_blocks or (source == "global" != destination)):
        raise PtxError(f"cannot copy from .{source} to .{destination}")
    op.require_modifier("bulk_group" if is_store else "mbarrier::complete_tx::bytes")
    shared_index, other_index = (1, 0) if is_store else (0, 1)
    other_space = "shared" if is_between_blocks else "global"
    fields: dict[str, object] = {"shared": op.read_address(shared_index, "shared"), "other_space": other_space.upper()}
    if dimension_count:
        fields |= read_tensor_fields(op, other_index, dimension_count)
    else:
        fields |= {"other": op.read_address(other_index, other_space), "size": op.read_operand(2, "u32")}
    # Each remaining operand follows those read so far.
    if not is_store:
        fields["mbarrier"] = op.read_address(len(op.used_operand_indices), "shared")
    if (destination, source) == ("shared::cluster", "global") and op.take_modifier("multicast::cluster"):
        op.frame.compact_shared = True
        fields |= {"is_multicast": 1, "rank_mask": op.read_operand(len(op.used_operand_indices), "b16")}
    take_cache_hint(op)
    initializer = ", ".join(f".{name} = {value}" for name, value in fields.items())
    return f"sim_{'store' if is_store else 'load'}_bulk(t, &(BulkCopy){{{initializer}}}, {op.allocate_site()});"


@handles("cp.async.bulk")
def copy_bulk(op: Op) -> str:
    op.require_sm(90)
    op.frame.cooperative = True
    if op.take_modifier("commit_group"):
        return "sim_commit_bulk(t);"
    if op.take_modifier("wait_group"):
        return f"sim_wait_bulk(t, {op.read_constant(0)}, {bool(op.take_modifier('read')):d}, {op.allocate_site()});"
    return translate_prefetch(op) if op.take_modifier("prefetch") else translate_copy(op)
