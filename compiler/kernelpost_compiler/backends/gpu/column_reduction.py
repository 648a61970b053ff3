"""The column template for GPUs. A block takes a few vectors of results, and divides their terms among its threads.

    vector = block * vectors_per_block + thread % vectors_per_block
    for term in range(thread // vectors_per_block, extent, threads // vectors_per_block): accumulate
    all-reduce over the threads that share the vector; the first of them runs the epilogue

Invariant: every thread reaches the all-reduce. Threads past the last vector repeat it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelpost_compiler.backends.gpu.all_reduce import reduce_across_threads
from kernelpost_compiler.backends.gpu.vectorization import choose_gpu_domain
from kernelpost_compiler.emit.accumulators import Accumulator
from kernelpost_compiler.integer_math import ceil_power_of_two, ceildiv, floor_power_of_two
from kernelpost_compiler.ir.poly import ZERO
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.column_reduction import ColumnTemplate

MAX_STATE_BYTES_PER_THREAD = 96
"""The states of all threads must fit in shared memory together."""


class GpuColumnTemplate(ColumnTemplate):
    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        super().__init__(group, lowering, choose_gpu_domain(group, lowering))

    def emit(self) -> None:
        emitter, domain, sizes, target = self.emitter, self.domain, self.sizes, self.lowering.target
        state_bytes = sum(part.dtype.itemsize for part in self.combiner.make_identity(1))
        max_lanes = floor_power_of_two(MAX_STATE_BYTES_PER_THREAD // state_bytes)
        lanes = min(domain.lanes, sizes(domain.width) & -sizes(domain.width), max_lanes)
        vectors = domain.width // lanes
        vector_count = domain.height * vectors
        threads = min(256, floor_power_of_two(target.max_threads))
        max_extent = sizes.get_interval(self.extent, sizes.get_bounds(self.stage))[1]
        vectors_per_block = max(
            128 // (lanes * 4), min(32, floor_power_of_two(sizes(vector_count) // (2 * target.compute_units)))
        )
        vectors_per_block = min(
            threads,
            max(
                min(vectors_per_block, ceil_power_of_two(sizes(vectors))), threads // ceil_power_of_two(max_extent // 4)
            ),
        )
        vectors_per_block = self.lowering.get_tuning_parameter(
            self.stage, "across", vectors_per_block, [count for count in (8, 16, 32, 64) if count <= threads]
        )
        thread = emitter.emit_thread_index()
        vector = emitter.bind_symbol(
            "vector",
            emitter.emit_index(
                (emitter.emit_block_index() * vectors_per_block + thread % vectors_per_block).min(vector_count - 1)
            ),
        )
        row, column = (vector // vectors, vector % vectors * lanes) if domain.outer else (ZERO, vector * lanes)
        point, accumulators = self._make_point(row, column, lanes), [Accumulator(self.combiner, lanes)]

        @contextmanager
        def open_scope() -> Iterator[None]:
            accumulators.append(Accumulator(self.combiner, lanes))
            yield
            partial_sum = accumulators.pop()
            accumulators[-1].assign(self.combiner.combine(accumulators[-1].state, partial_sum.state))

        step, extent = threads // vectors_per_block, self.extent.substitute(point.values)
        with emitter.emit_blocked_loop(
            "term", thread // vectors_per_block, extent, self._plan_block_lengths(step), open_scope, step, 4
        ) as term:
            self._add_terms(point, term, lambda: accumulators[-1].state, accumulators[-1].assign)
        state = reduce_across_threads(self.combiner, accumulators[0].state, thread, threads, step, vectors_per_block)
        with emitter.emit_if(emitter.emit_less_than(thread, vectors_per_block)):
            self._emit_results(row, column, lanes, state)
        emitter.finish_kernel(ceildiv(sizes(vector_count), vectors_per_block), threads)
