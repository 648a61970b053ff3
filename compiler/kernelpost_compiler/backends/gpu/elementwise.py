"""The elementwise template for GPUs: maps, gathers, and any group that other templates decline.

    for item in range(items):     # unrolled; all loads come before all stores
        vector = min((block * items + item) * threads + thread, last vector)
        store(stages(vector))

Invariant: threads past the end repeat the last vector and store the same values, so the body needs no branch.
"""

from kernelpost_compiler.backends.gpu.vectorization import choose_gpu_domain
from kernelpost_compiler.emit.stages import Emitter, emit_epilogue, emit_stages
from kernelpost_compiler.integer_math import ceildiv, floor_power_of_two
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ZERO
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group


def emit_elementwise(group: Group, lowering: LoweringContext) -> bool:
    """Emit `group`. This template accepts every group without a scan or a scatter."""
    emitter, domain = Emitter(lowering, "map", group), choose_gpu_domain(group, lowering)
    sizes, target, lanes, stages = lowering.sizes, lowering.target, domain.lanes, group.stages
    max_threads = floor_power_of_two(target.max_threads)
    candidates = [count for count in (128, 512) if count <= max_threads]
    threads = lowering.get_tuning_parameter(stages[-1], "threads", min(256, max_threads), candidates)
    vectors_per_row = domain.width // lanes
    vector_count = domain.height * vectors_per_row
    is_large = sizes(vector_count) >= 4 * 2048 * target.compute_units and emitter.estimate_terms_per_element() == 1
    items = lowering.get_tuning_parameter(stages[-1], "items", (2 if lanes > 2 else 4) if is_large else 1, (1, 2, 4))
    block, thread = emitter.emit_block_index(), emitter.emit_thread_index()

    results = []
    for item in range(items):
        vector = (block * items + item) * threads + thread
        vector = emitter.bind_symbol("vector", emitter.emit_index(vector.min(vector_count - 1)))
        row, column = (vector // vectors_per_row, vector % vectors_per_row) if domain.outer else (ZERO, vector)
        position = domain.get_position(row, column * lanes + get_lane_index(lanes))
        results += emit_stages(emitter, domain.rows, stages, [position], lanes)
    for point, value in results:
        emitter.store_stage(point, value)
    if sizes(domain.width) % lanes:
        with emitter.emit_if(emitter.emit_less_than(block * threads + thread, domain.width % lanes)):
            emit_epilogue(emitter, domain.rows, domain.get_position(ZERO, vectors_per_row * lanes + thread), 1)
    emitter.finish_kernel(ceildiv(sizes(vector_count), threads * items), threads)
    return True
