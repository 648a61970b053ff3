"""The minimum arithmetic and memory traffic of a program as it is written, for roofline figures.

The counts depend only on the typed program, never on how it is lowered.
"""

from collections import Counter
from collections.abc import Iterator

from kernelpost_compiler.ir.sizes import Interval, Sizes
from kernelpost_compiler.ir.tensor import Apply, Expr, Index, Loop, Program, Read, Reduce, Scan, Scatter
from kernelpost_compiler.ir.walk import get_children


def count_flops(program: Program) -> int:
    """Return the number of float operations. Each operator or function counts as one."""
    arithmetic_nodes = Apply | Reduce | Scan | Scatter
    return sum(
        evaluation_count
        for node, evaluation_count in _count_evaluations(program)
        if isinstance(node, arithmetic_nodes) and node.dtype.is_float
    )


def count_traffic_bytes(program: Program) -> int:
    """Return the bytes of the outputs plus the bytes read from each input. A gather may read little of its table."""
    sizes, tensors = Sizes(program), program.tensors
    read_counts: Counter[str] = Counter()
    for node, evaluation_count in _count_evaluations(program):
        if isinstance(node, Read):
            read_counts[node.tensor] += evaluation_count
    transfers = [
        (tensor, min(read_counts[tensor.name], sizes.count_elements(tensor.shape))) for tensor in program.inputs
    ]
    transfers += [(tensors[name], sizes.count_elements(tensors[name].shape)) for name in program.outputs]
    return sum(elements * tensor.dtype.itemsize for tensor, elements in transfers)


def _count_evaluations(program: Program) -> Iterator[tuple[Expr, int]]:
    """Yield each node with the number of times that it is evaluated; for a reduction, with its number of terms."""
    sizes = Sizes(program)
    largest_input_size = max([sizes.count_elements(tensor.shape) for tensor in program.inputs], default=0)

    def estimate_trip_count(loop: Loop, bounds: dict[str, Interval], evaluation_count: int) -> int:
        if not isinstance(loop.start, Index) or not isinstance(loop.stop, Index):
            return max(
                1, largest_input_size // max(evaluation_count, 1)
            )  # as if ragged rows covered the largest input once
        ends = (*sizes.get_interval(loop.start.poly, bounds), *sizes.get_interval(loop.stop.poly, bounds))
        bounds[loop.var] = min(ends), max(ends)
        return max(0, sum(sizes.get_interval(loop.stop.poly - loop.start.poly, bounds)) // (2 * loop.step))

    for stage in program.stages:
        bounds = {axis: (0, sizes(extent) - 1) for axis, extent in zip(stage.axes, stage.shape, strict=True)}
        seen: set[Expr] = set()
        pending = [(stage.body, sizes.count_elements(stage.shape))]
        while pending:
            node, evaluation_count = pending.pop()
            if node not in seen:
                seen.add(node)
                for loop in node.loops if isinstance(node, Reduce) else ():
                    evaluation_count *= estimate_trip_count(loop, bounds, evaluation_count)
                if isinstance(node, Scatter):
                    evaluation_count = sizes.count_elements((node.extent, *stage.shape[1:]))
                yield node, evaluation_count
                pending += [(child, evaluation_count) for child in get_children(node)]
