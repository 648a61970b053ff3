"""The row template for GPUs: `threads_per_row` threads share a row, which stays in their registers if it fits.

  row = block * rows_per_block + thread // threads_per_row
  for each sweep:
      for step in this thread's columns (unrolled if the row fits): accumulate
      all-reduce by warp shuffles and shared memory

Invariant: every thread of a block reaches every barrier and shuffle. Threads past the last row repeat it.
"""

from collections.abc import Iterator

from kernelpost_compiler.backends.gpu.all_reduce import reduce_across_threads
from kernelpost_compiler.backends.gpu.vectorization import choose_gpu_lanes
from kernelpost_compiler.emit.accumulators import Combiner, State
from kernelpost_compiler.integer_math import ceil_power_of_two, ceildiv, floor_power_of_two
from kernelpost_compiler.ir.lanes import LANE, get_lane_index
from kernelpost_compiler.ir.poly import Poly
from kernelpost_compiler.ir.tensor import STATISTICS_PARTS, Reduce
from kernelpost_compiler.ir.values import MAX_LANES, Value
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.target import Target
from kernelpost_compiler.templates.row_reduction import RowTemplate, Step, Sweep

MAX_ELEMENTS_PER_THREAD = 32
"""The elements of a row that one thread keeps in registers."""
MAX_STATE_BYTES = 16
"""The size of the largest reduction state: a float64 and its index."""
MIN_BLOCK_THREADS = 128
"""Short rows share a block of this many threads."""
MAX_STATISTICS_THREADS = 512
"""A statistics reduction has several accumulators for each lane, for which a larger block has too few registers."""


def get_max_register_row_length(target: Target) -> int:
    """Return the length of the longest row that a block keeps in registers."""
    threads = _get_max_threads(target)
    return threads * _get_max_elements(threads)


def _get_max_threads(target: Target) -> int:
    """OpenCL may refuse a large work-group for its registers."""
    return min(floor_power_of_two(target.max_threads), 1024 if target.language == "cuda" else 256)


def _get_max_elements(threads_per_row: int) -> int:
    """Return the elements that a thread can keep. A smaller block has more registers for each thread."""
    return MAX_ELEMENTS_PER_THREAD if threads_per_row > 512 else 2 * MAX_ELEMENTS_PER_THREAD


class GpuRowTemplate(RowTemplate):
    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        super().__init__(group, lowering)
        target = lowering.target
        swept_stages = [stage for sweep in self.sweeps for stage in sweep.stages]
        accesses = self.get_accesses_at(Poly.of("%row"), Poly.of("%vector") * MAX_LANES + LANE, swept_stages)
        self.lanes = min(choose_gpu_lanes(lowering, accesses), floor_power_of_two(self.max_row_length))
        max_threads = _get_max_threads(target)
        if target.language != "cuda":  # each reduction needs local memory
            max_threads = min(
                max_threads, floor_power_of_two(target.shared_bytes // (MAX_STATE_BYTES * len(swept_stages)))
            )
        if any(isinstance(stage.body, Reduce) and stage.body.kind in STATISTICS_PARTS for stage in swept_stages):
            max_threads = min(max_threads, MAX_STATISTICS_THREADS)
        threads_per_row = min(max_threads, self._choose_threads_per_row())
        candidates = [
            threads
            for threads in (threads_per_row // 2, threads_per_row * 2, threads_per_row * 4)
            if 1 <= threads <= max_threads
        ]
        self.threads_per_row = lowering.get_tuning_parameter(group.stages[0], "threads", threads_per_row, candidates)
        self.threads = max(self.threads_per_row, min(MIN_BLOCK_THREADS, max_threads))
        self.thread = self.emitter.emit_thread_index()
        self.rank = self.thread % self.threads_per_row if self.threads_per_row < self.threads else self.thread

    def _choose_threads_per_row(self) -> int:
        """Return the fewest threads that hold the row in registers and fill the device, since fewer threads reduce
        faster.
        """
        to_hold_row = ceil_power_of_two(
            ceildiv(
                self.max_row_length,
                MAX_ELEMENTS_PER_THREAD // 2 if self.max_row_length <= 2048 else MAX_ELEMENTS_PER_THREAD,
            )
        )
        to_fill_device = ceil_power_of_two(
            ceildiv(1024 * self.lowering.target.compute_units, self.sizes(self.row_count))
        )
        max_useful = ceil_power_of_two(ceildiv(self.max_row_length, max(self.lanes, 4)))
        return max(to_hold_row if len(self.sweeps) > 1 else min(to_hold_row, 256), min(to_fill_device, max_useful))

    def emit(self) -> None:
        emitter, rows_per_block = self.emitter, self.threads // self.threads_per_row
        row = emitter.emit_block_index()
        if rows_per_block > 1:  # threads past the end repeat the last row, so that all reach each barrier and shuffle
            row = emitter.bind_symbol(
                "row",
                emitter.emit_index(
                    (row * rows_per_block + self.thread // self.threads_per_row).min(self.row_count - 1)
                ),
            )
        self.emit_row(row)
        emitter.finish_kernel(ceildiv(self.sizes(self.row_count), rows_per_block), self.threads)

    def iter_steps(self, sweep: Sweep, extent: Poly) -> Iterator[Step]:
        length = self.sizes.try_evaluate(extent)
        if length is not None and 0 < length <= _get_max_elements(self.threads_per_row) * self.threads_per_row:
            return self._iter_unrolled_steps(extent, length)
        return self._iter_looped_steps(sweep, extent if length is not None else extent.max(0))

    def _iter_unrolled_steps(self, extent: Poly, length: int) -> Iterator[Step]:
        """Yield unrolled, branch-free steps, so that a later sweep reuses the values of an earlier one."""
        emitter, threads_per_row, lanes = self.emitter, self.threads_per_row, self.lanes
        if lanes > 1 and length % lanes == 0:
            for item in range(ceildiv(length, threads_per_row * lanes)):
                start = (self.rank + item * threads_per_row) * lanes
                if (item + 1) * threads_per_row * lanes <= length:
                    yield Step(start + LANE, lanes)
                else:
                    yield Step(start.min(extent - lanes) + LANE, lanes, emitter.emit_less_than(start, extent))
            return
        done_count, items = 0, ceildiv(length, threads_per_row)
        while done_count < items:  # the lanes are `threads_per_row` apart, so that accesses still coalesce
            lanes = min(8, floor_power_of_two(items - done_count - (length % threads_per_row != 0)))
            column = self.rank + (get_lane_index(lanes) + done_count) * threads_per_row
            done_count += lanes
            if done_count * threads_per_row <= length:
                yield Step(column, lanes)
            else:
                yield Step(column.min(extent - 1), lanes, emitter.emit_less_than(column, extent))

    def _iter_looped_steps(self, sweep: Sweep, extent: Poly) -> Iterator[Step]:
        emitter, lanes = self.emitter, self.lanes
        with self.emit_sweep_loop(
            sweep,
            "vector",
            self.rank,
            extent // lanes,
            lanes * self.threads_per_row,
            self.threads_per_row,
            4 if lanes > 2 else 8,
        ) as vector:
            yield Step(vector * lanes + get_lane_index(lanes), lanes)
        if self.sizes.get_known_divisor(extent) % lanes:
            with emitter.emit_loop(
                "column", extent // lanes * lanes + self.rank, extent, self.threads_per_row
            ) as column:
                yield Step(column, 1)

    def get_columns_per_step(self) -> int:
        return self.threads_per_row

    def combine_across_threads(self, combiner: Combiner, state: State) -> State:
        return reduce_across_threads(combiner, state, self.thread, self.threads, self.threads_per_row)

    def emit_is_leader(self) -> Value | None:
        return self.emitter.emit_index(self.rank).eq(0) if self.threads_per_row > 1 else None
